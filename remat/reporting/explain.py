"""Explains why each value of the forward is saved, recomputed or offloaded."""

from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase

from remat.plan.check import Instance
from remat.plan.graph import Action, Kind
from remat.reporting.breakdown import is_saved, module_of
from remat.reporting.model import GraphReport
from remat.util.units import seconds_text, size_text


@dataclass
class Explanation:
    graph: str
    name: str
    op: str
    module: str
    source: str
    dtype: str
    shape: tuple[int, ...]
    autocast: str | None  # The op ran in an autocast block of this dtype.
    bytes: int
    flops: int
    seconds: float  # One run of the op takes this long.
    fate: str  # The plan does this with the value, such as "saved" or "recomputed".
    reason: str


def explain(report: GraphReport, pattern: str) -> list[Explanation]:
    """Return an explanation of each forward value that matches `pattern`.

    The pattern is a glob for any run of parts of a module path, an op's or a value's name, or a source line.
    """
    graph, glob = report.graph, f"*.{pattern.strip().lower().replace('::', '.').replace(':', '.')}.*"
    lives: dict[int | None, list[Instance]] = defaultdict(list)
    for instance in report.playback.instances:
        lives[instance.value].append(instance)
    found = []
    for op in graph.ops[: graph.boundary]:
        for index, value in ((index, graph.values[index]) for index in op.outputs if index in lives):
            names = (op.module, op.target, op.source.replace(":", "."), value.name)
            if any(fnmatchcase(f".{name.lower()}.", glob) for name in names):
                origin = (report.name, value.name, op.target, module_of(op), op.source)
                tensor = (value.dtype, value.shape, op.autocast.rpartition(" ")[2] or None, value.bytes)
                decision = _decision(report, index, lives[index])
                found.append(Explanation(*origin, *tensor, op.flops, op.seconds, *decision))
    return found


def _decision(report: GraphReport, index: int, instances: list[Instance]) -> tuple[str, str]:
    graph, value, playback = report.graph, report.graph.values[index], report.playback
    op, actions = graph.ops[graph.producer[index]], [instance.action for instance in instances]
    trade = f"{size_text(value.bytes)} for {seconds_text(op.seconds)}"
    if Action.LOAD in actions:
        return (
            "offloaded",
            "that was asked for" if value.override else "moving it costs less than the other ways to fit",
        )
    if repeats := actions.count(Action.RERUN):
        saved_too = is_saved(instances[0], playback)
        what = "saved, then " * saved_too + "recomputed" + f" {repeats} times" * (repeats > 1)
        if not any(graph.ops[user].backward for user in graph.users[index]):
            return what, "other recomputed values are made from it"
        if value.override and instances[0].action is Action.RERUN and report.tiles:
            return what, "only the backward reads this tile"
        return what, "that was asked for" if value.override else f"that frees {trade}, which the budget calls for"
    if value.kind is Kind.OUTPUT:
        return "returned", "the caller holds it until the backward ends"
    if not any(is_saved(instance, playback) for instance in instances):
        return "freed", "the backward does not read it"
    if reason := graph.why_kept(index):
        return "saved", f"it may not be recomputed: {reason}"
    if any(graph.ops[i].inputs.count(index) for action, i in report.plan.schedule if action is Action.RERUN):
        return "saved", "recomputation starts from it"
    if instances[0].birth <= playback.peak_time <= instances[0].death and report.plan.extra_seconds:
        return "saved", f"freeing {trade}, and remaking its inputs, is a worse trade than those taken"
    return "saved", "the budget has room for it" if report.budget_bytes is not None else "it does not add to the peak"
