"""What PyTorch's own partitioner would reach, judged by remat's model of memory and time.

It chooses what to save, and its backward makes everything else once, at its first use, and keeps it until its last.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from remat.adapter.stock import saved_by_pytorch
from remat.offline.planning import peak_of
from remat.passes.fx.nodes import storage_root
from remat.plan.allot import Stage
from remat.plan.cost.seconds import priced
from remat.plan.fuse import choose_kernels, fuse, unfused
from remat.plan.graph import Graph, Plan
from remat.plan.search.tasks import Tasks
from remat.plan.search.timeline import Timeline
from remat.reporting.model import PyTorchPlan, StepReport
from remat.reporting.summary import share
from remat.step.graph import CompiledGraph

SETTINGS = (1.0, 0.7, 0.5, 0.2, 0.1)  # of activation_memory_budget; 1 is its default


class Comparison:
    def __init__(self) -> None:
        self.saved: dict[tuple[CompiledGraph, float], set[str]] = {}

    def partition(self, graph: CompiledGraph, joint: fx.GraphModule, context: dict[str, Any]) -> None:
        for setting in SETTINGS:
            self.saved[graph, setting] = {storage_root(node).name for node in saved_by_pytorch(joint, context, setting)}

    def plans(self, graphs: Sequence[CompiledGraph]) -> dict[float, dict[int, Plan]]:
        """For each setting, by the graph's number."""
        return {s: {n: _plan(graph, self.saved[graph, s]) for n, graph in enumerate(graphs)} for s in SETTINGS}


def compared(report: StepReport, stages: Sequence[Stage], setting: float, plans: dict[int, Plan]) -> PyTorchPlan:
    seconds = sum(graph.baseline.seconds * graph.calls for graph in report.graphs)
    flops = sum(graph.flops * graph.calls for graph in report.graphs)
    calls = [plans[stage.graph] for stage in stages if stage.graph is not None]
    return PyTorchPlan(
        setting,
        peak_of(stages, plans) + report.accumulated_bytes,
        share(sum(plan.seconds for plan in calls) - seconds, seconds),
        share(sum(plan.extra_flops for plan in calls), flops),
    )


def _plan(compiled: CompiledGraph, names: set[str]) -> Plan:
    program = compiled.program
    ops = program.untiled.lowering.at(compiled.sizes)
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
