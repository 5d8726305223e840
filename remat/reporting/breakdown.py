"""Adds up what a plan does with the forward's values: by module, by reason, and by run of recomputed ops."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter

from remat.plan.check import Instance, Playback
from remat.plan.graph import Action, Graph, Op
from remat.reporting.model import GraphReport

TOP_LEVEL = "(top level)"
INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # This matches a part of a dotted name that is all digits.


@dataclass
class ModuleRow:
    module: str  # The indices of repeated layers are written as *.
    count: int
    baseline_saved_bytes: int = 0
    saved_bytes: int = 0
    recomputed_bytes: int = 0  # Each value counts once, however often it is made.
    offloaded_bytes: int = 0
    extra_flops: int = 0
    extra_seconds: float = 0


@dataclass
class Reason:
    reason: str
    values: int
    bytes: int
    modules: list[str]


@dataclass
class RecomputedRun:
    """Ops that run again in a row, between two ops of the backward."""

    modules: list[str]  # The modules are in the order that they run.
    ops: int
    bytes: int
    flops: int
    seconds: float
    before: str  # The backward of this module follows the run.


def producer_of(graph: Graph, value: int | None) -> Op | None:
    return graph.ops[graph.producer[value]] if value in graph.producer else None


def module_of(op: Op | None) -> str:
    return (op.module or TOP_LEVEL) if op else "(inputs)"


def is_saved(instance: Instance, playback: Playback) -> bool:
    return instance.birth < playback.backward_start < instance.death and not instance.held


def folded(graph: Graph, modules: Iterable[str]) -> dict[str, str]:
    """Return a label for each module. Those that differ only in their indices share one, such as `layers.*.mlp`."""
    calls: dict[str, set[str]] = defaultdict(set)
    for op in graph.ops[: graph.boundary]:
        if op.module.rpartition(".")[2].isdigit():  # The members of a Sequential are told apart by their ops.
            calls[op.module].add(op.target)
    groups: dict[object, list[str]] = defaultdict(list)
    for module in dict.fromkeys(modules):
        groups[INDEX.sub("*", module), module.count("."), frozenset(calls[module])].append(module)
    uses = Counter(map(_label, groups.values()))
    labels: dict[str, str] = {}
    for group in groups.values():
        label = _label(group)
        labels |= dict.fromkeys(group, label if uses[label] == 1 else f"{label} (like {group[0]})")
    return labels


def _label(group: list[str]) -> str:
    levels = zip(*(module.split(".") for module in group))
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in levels)


def by_module(report: GraphReport) -> list[ModuleRow]:
    """Return a row for each module that saves, recomputes or offloads anything.

    The largest shares of the baseline's saved bytes or of the extra FLOPs come first.
    """
    entries = _entries(report)
    labels = folded(report.baseline_graph, (module for module, _, _ in entries))
    rows = {label: ModuleRow(label, count) for label, count in Counter(labels.values()).items()}
    for module, column, amount in entries:
        row = rows[labels[module]]
        setattr(row, column, getattr(row, column) + amount)
    saved = sum(row.baseline_saved_bytes for row in rows.values()) or 1
    flops = sum(row.extra_flops for row in rows.values()) or 1

    def weight(row: ModuleRow) -> float:
        return max(row.baseline_saved_bytes / saved, row.extra_flops / flops)

    return sorted(rows.values(), key=lambda row: (-weight(row), -row.recomputed_bytes, row.module))


def _entries(report: GraphReport) -> list[tuple[str, str, float]]:
    """Return entries that each have a module, a field of `ModuleRow`, and an amount to add to that field."""
    graph, entries = report.graph, list[tuple[str, str, float]]()
    for column, its_graph, playback in (
        ("baseline_saved_bytes", report.baseline_graph, report.baseline_playback),
        ("saved_bytes", graph, report.playback),
    ):
        saved = [i for i in playback.instances if is_saved(i, playback) and i.bytes and i.value is not None]
        entries += [(module_of(producer_of(its_graph, i.value)), column, i.bytes) for i in saved]
    for column, action in (("recomputed_bytes", Action.RERUN), ("offloaded_bytes", Action.LOAD)):
        sizes = {i.value: i.bytes for i in report.playback.instances if i.action is action}
        entries += [(module_of(producer_of(graph, value)), column, size) for value, size in sizes.items()]
    for op in (graph.ops[index] for action, index in report.plan.schedule if action is Action.RERUN):
        entries += [(module_of(op), "extra_flops", op.flops), (module_of(op), "extra_seconds", op.seconds)]
    return entries


def reasons(report: GraphReport) -> list[Reason]:
    """Return the reasons that saved values could not have been recomputed, whatever the budget."""
    graph, playback = report.graph, report.playback
    found: dict[str, list[Instance]] = defaultdict(list)
    for instance in playback.instances:
        if instance.value is not None and is_saved(instance, playback) and (reason := graph.why_kept(instance.value)):
            found[reason].append(instance)
    rows = []
    for reason, instances in found.items():
        labels = folded(graph, (module_of(producer_of(graph, instance.value)) for instance in instances))
        rows.append(
            Reason(reason, len(instances), sum(i.bytes for i in instances), list(dict.fromkeys(labels.values())))
        )
    return sorted(rows, key=lambda row: -row.bytes)


def regions(report: GraphReport) -> list[RecomputedRun]:
    graph = report.graph
    backward = report.plan.schedule[report.playback.backward_start :]
    computing = [instruction for instruction in backward if instruction.action in (Action.RUN, Action.RERUN)]
    runs = [(action, [graph.ops[i] for _, i in run]) for action, run in groupby(computing, key=attrgetter("action"))]
    return [
        RecomputedRun(
            list(dict.fromkeys(map(module_of, ops))),
            len(ops),
            sum(graph.values[value].bytes for op in ops for value in op.outputs),
            sum(op.flops for op in ops),
            sum(op.seconds for op in ops),
            module_of(following[0]),
        )
        for (action, ops), (_, following) in pairwise(runs)
        if action is Action.RERUN
    ]
