"""Keeps a graph that has no backward, such as an evaluation's, within the budget. Only tiles can lower its peak."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from remat.adapter.aot import Boxed
from remat.adapter.ops import tree_leaves
from remat.adapter.symbols import guard_at_most, symbols_of
from remat.compiler.program import Program, Setting
from remat.passes.fx.clean import results
from remat.passes.fx.editing import copy_of, pass_meta
from remat.passes.fx.nodes import is_tensor, storage_root, val
from remat.passes.fx.ranges import Ranges
from remat.passes.fx.sizes import Sizes
from remat.passes.tiling.growth import MIN_INNER_BYTES
from remat.plan.budget import Budget
from remat.plan.graph import Plan
from remat.plan.memory.audit import Footprint
from remat.plan.select import footprint_of
from remat.reporting.messages import no_backward_over_the_budget, plan_line
from remat.step import policy, reports, shapes
from remat.step.coordinator import Coordinator
from remat.step.device_usage import DeviceUsage
from remat.step.graph import CompiledGraph
from remat.step.records import Scope, Verdict

log = logging.getLogger("remat")

SURELY_FITS = 2  # times its values' own peak, which leaves as much again for workspaces and a compiler's own order

# Compiles a graph's latest plan, and gives what the code takes where that can differ from the plan.
CompilePlan = Callable[[CompiledGraph], tuple[Boxed, Footprint | None]]


def compile_within_budget(
    module: fx.GraphModule, graph: CompiledGraph, coordinator: Coordinator, setting: Setting, compile_: CompilePlan
) -> Boxed | None:
    """None if the graph needs no plan, and is to be compiled as it is."""
    values = [val(node) for node in module.graph.nodes]
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    device = next((t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu"))
    budget = _budget(coordinator, device)
    rest = graph.frame.rest_of_step
    if graph.strategy and rest and not budget.is_relative and rest.later_bytes / 2 > (budget.bytes or 0):
        graph.strategy.give_up_blocks()  # Half of what an uncompiled loss takes is for its backward.
    if _guard_if_it_fits(module.graph, Ranges(symbols_of(values), tensors, {}), budget):
        return None
    forward, _ = copy_of(module)
    for node in forward.graph.nodes:
        node.meta |= pass_meta(backward=False)  # tracing marks no pass here, or the wrong one for a write
    graph.program = program = Program(forward, len(results(module.graph)), setting)
    frame, audits = replace(graph.frame, scope=Scope.WHOLE, rest_of_step=None), dict[Plan, Footprint]()
    while True:
        new = replace(shapes.compilation_of(frame, program, {}, coarse=True), attempt=graph.attempts + 1, audits=audits)
        graph.decision = policy.decide(new, budget)
        graph.record, plan = graph.decision.record, graph.decision.record.choice.plan
        if program.measure_within(plan.peak_bytes):
            continue
        graph.attempts += 1
        compiled, footprint = compile_(graph)
        audits = {**audits, plan: footprint or footprint_of(plan)}
        graph.record = replace(graph.record, audits=audits)
        if (verdict := policy.check(graph.decision, graph.record)) is not Verdict.RETRY:
            break
    if verdict is Verdict.ACCEPT:  # otherwise it has its lowest plan, and larger inputs could get no better one
        guard_at_most(values, dict(graph.record.range.bounds))
    report = reports.graph_report(graph)
    log.info("%s", plan_line(report))
    # Under "min" a step's peak is only something to aim for.
    if verdict is Verdict.REFUSE and coordinator.options.budget.kind != "min":
        coordinator.warn_once([no_backward_over_the_budget(report)])
    return compiled


def _budget(coordinator: Coordinator, device: torch.device) -> Budget:
    """A share and "min" mean what they came to for the training step, if there has been one."""
    budget, step = coordinator.options.budget, coordinator.latest_step
    if budget.is_relative:
        return Budget("bytes", step.graphs[0].record.budget.bytes or step.peak) if step else budget
    return budget.on(DeviceUsage(budget, device, 0).capacity) if budget.is_for_the_job else budget


def _guard_if_it_fits(graph: fx.Graph, ranges: Ranges, budget: Budget) -> bool:
    """Spares the planner for the widest range of sizes that is far enough under the budget."""
    limit = SURELY_FITS * MIN_INNER_BYTES if budget.is_relative else budget.bytes or 0
    for factor in (*shapes.WIDE_FACTORS, 1):
        bounds = shapes.rounded_bounds(ranges, factor)
        if SURELY_FITS * _peak_of_values(graph, ranges.planned_for(bounds)) <= limit:
            guard_at_most([val(node) for node in graph.nodes], bounds)
            return True
        if not bounds:
            break
    return False


def _peak_of_values(graph: fx.Graph, sizes: Sizes) -> int:
    nodes = list(graph.nodes)
    last_reader = {storage_root(source): node for node in nodes for source in node.all_input_nodes}
    freed: Counter[fx.Node] = Counter()
    live = peak = 0
    for node in nodes:
        if node.op == "call_function" and is_tensor(node) and storage_root(node) is node:
            size = sizes.span_bytes(val(node))
            live, freed[last_reader.get(node, node)] = live + size, freed[last_reader.get(node, node)] + size
        peak, live = max(peak, live), live - freed[node]
    return peak
