"""Works out what fills memory: by kind over the step, and by module and source line at its peak."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from remat.plan.check import Instance, Playback
from remat.plan.graph import Action, Graph, Kind, Plan
from remat.reporting.breakdown import folded, is_saved, module_of, producer_of
from remat.reporting.model import GraphReport

# A chart stacks the kinds in this order, from the bottom up.
KINDS = ("outputs", "gradients", "saved", "recomputed", "temporaries")


@dataclass(frozen=True)
class MemoryByKind:
    ends: np.ndarray  # Each instruction ends at this time, in seconds.
    memory: np.ndarray  # The bytes have a row for each kind, and a column for each instruction.
    backward_start: int


@dataclass
class LiveRow:
    module: str
    source: str
    kind: str
    values: int
    bytes: int


def kind_of(graph: Graph, playback: Playback, instance: Instance) -> str:
    if instance.value is not None and graph.values[instance.value].kind is Kind.GRADIENT:
        return "gradients"
    if instance.held:
        return "outputs"
    if instance.action in (Action.RERUN, Action.LOAD):
        return "recomputed"
    return "saved" if is_saved(instance, playback) else "temporaries"


def _live_ranges(graph: Graph, plan: Plan, playback: Playback) -> list[tuple[Instance, int]]:
    """Return each instance with the last position in the schedule at which it counts.

    An instance that an op overwrites stops counting just before that op.
    """
    change = np.zeros(len(plan.schedule) + 1, dtype=np.int64)
    for instance in playback.instances:
        change[instance.birth] += instance.bytes
        change[instance.death + 1] -= instance.bytes
    overwritten = (change.cumsum()[:-1] + playback.workspace - playback.memory).tolist()
    ranges = []
    for instance in playback.instances:
        last = instance.death
        if (
            instance.bytes == overwritten[last] > 0
            and instance.value in graph.ops[plan.schedule[last].subject].overwrites
        ):
            overwritten[last], last = 0, last - 1
        ranges.append((instance, last))
    return ranges


def memory_by_kind(graph: Graph, plan: Plan, playback: Playback, accumulated: int = 0) -> MemoryByKind:
    change = np.zeros((len(KINDS), len(plan.schedule) + 1), dtype=np.int64)
    for instance, last in _live_ranges(graph, plan, playback):
        kind = KINDS.index(kind_of(graph, playback, instance))
        change[kind, instance.birth] += instance.bytes
        change[kind, last + 1] -= instance.bytes
    memory = change.cumsum(axis=1)[:, :-1]
    memory[KINDS.index("temporaries")] += playback.workspace
    memory[KINDS.index("gradients")] += accumulated
    seconds = [graph.ops[i].seconds if action in (Action.RUN, Action.RERUN) else 0.0 for action, i in plan.schedule]
    return MemoryByKind(np.cumsum(seconds), memory, playback.backward_start)


def live_at_peak(report: GraphReport, accumulated: int = 0) -> list[LiveRow]:
    """Return what is live at the peak, largest first. The rows add up to the plan's peak plus `accumulated`."""
    graph, playback = report.graph, report.playback
    time = playback.peak_time
    live = [i for i, last in _live_ranges(graph, report.plan, playback) if i.birth <= time <= last and i.bytes]
    labels = folded(graph, (module_of(producer_of(graph, instance.value)) for instance in live))
    sizes: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for instance in live:
        op = producer_of(graph, instance.value)
        module = "(generator states)" if instance.value is None else labels[module_of(op)]
        sizes[module, op.source if op else "", kind_of(graph, playback, instance)].append(instance.bytes)
    if workspace := playback.workspace[time]:
        op = graph.ops[report.plan.schedule[time].subject]
        sizes[module_of(op), op.source, "workspace"].append(workspace)
    rows = [LiveRow(*key, len(found), sum(found)) for key, found in sizes.items()]
    rows += [LiveRow("(earlier micro-batches)", "", "gradients", 0, accumulated)] if accumulated else []
    return sorted(rows, key=lambda row: -row.bytes)
