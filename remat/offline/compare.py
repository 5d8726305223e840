"""Predicts what PyTorch's own partitioner would reach, by remat's model of memory and time.

That partitioner chooses what to save. Its backward makes every other value once, at its first use, and keeps it until
its last.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from remat.adapter.stock import saved_by_pytorch
from remat.offline.planning import reported_peak
from remat.passes.fx.nodes import storage_root
from remat.plan.cost.seconds import priced
from remat.plan.fuse import choose_kernels, fuse, unfused
from remat.plan.graph import Graph, Plan
from remat.plan.search.tasks import Tasks
from remat.plan.search.timeline import Timeline
from remat.plan.step import StepModel
from remat.reporting.model import PyTorchPlan, StepReport
from remat.reporting.summary import share
from remat.step.graph import PlannedCall

SETTINGS = (1.0, 0.7, 0.5, 0.2, 0.1)  # These values of `activation_memory_budget` are tried. Its default is 1.


class Comparison:
    def __init__(self) -> None:
        self.saved: dict[tuple[fx.GraphModule, float], set[str]] = {}

    def partition(self, joint: fx.GraphModule, context: dict[str, Any]) -> None:
        for setting in SETTINGS:
            self.saved[joint, setting] = {storage_root(node).name for node in saved_by_pytorch(joint, context, setting)}

    def plans(self, calls: Mapping[int, PlannedCall]) -> dict[float, dict[int, Plan]]:
        """Return each setting's plans, by the graph's number. A graph with no backward has only one plan."""

        def plan(call: PlannedCall, setting: float) -> Plan:
            return _plan(call, self.saved[call.graph.program.joint, setting]) if call.graph.has_backward else call.plan

        return {setting: {number: plan(call, setting) for number, call in calls.items()} for setting in SETTINGS}


def compared(report: StepReport, model: StepModel, setting: float, plans: dict[int, Plan]) -> PyTorchPlan:
    seconds = sum(graph.baseline.seconds * graph.calls for graph in report.graphs)
    flops = sum(graph.flops * graph.calls for graph in report.graphs)
    calls = {index: plans[stage.graph] for index, stage in enumerate(model.stages) if stage.graph is not None}
    return PyTorchPlan(
        setting,
        reported_peak(model, calls) + report.accumulated_bytes,
        share(sum(plan.seconds for plan in calls.values()) - seconds, seconds),
        share(sum(plan.extra_flops for plan in calls.values()), flops),
    )


def _plan(call: PlannedCall, names: set[str]) -> Plan:
    program = call.graph.program
    ops = program.untiled.lowering.at(call.conditions.sizes, call.conditions.absent_tangents)
    saved = {index for index, value in enumerate(ops.values) if value.name in names}
    values = (replace(v, override=None, stored=True if i in saved else v.stored) for i, v in enumerate(ops.values))
    # PyTorch also moves into the forward the backward's ops that need no gradient, and saves their results.
    early = _ancestors(ops, saved) | set(range(ops.boundary))
    reordered = (
        replace(ops.ops[i], backward=i not in early) for i in sorted(range(len(ops.ops)), key=lambda i: i not in early)
    )
    graph = Graph(tuple(values), tuple(reordered))
    kernels = choose_kernels(graph, program.device) if program.setting.inductor else unfused(graph)
    tasks = Tasks(priced(fuse(graph, kernels), program.device))
    return Timeline(tasks, tasks.just_in_time(saved)).plan()


def _ancestors(graph: Graph, values: set[int]) -> set[int]:
    found: set[int] = set()
    pending = list(values)
    while pending:
        index = graph.producer.get(pending.pop())
        if index is not None and index not in found:
            found.add(index)
            pending += graph.ops[index].inputs
    return found
