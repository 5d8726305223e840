"""What the user is told of a step: its report, and the warnings."""

from remat.options import Options
from remat.reporting.model import Report
from remat.step.compiled import CompiledGraph
from remat.step.sharing import KnownStep
from remat.step.stages import outside_bytes
from remat.units import size_text

WORTH_A_WARNING = 2**20  # bytes
COMPILE_MORE = "Compile the whole model with its loss, and see TORCH_LOGS=graph_breaks for code that Dynamo skips."


def unmet_overrides(options: Options, graphs: list[CompiledGraph]) -> list[str]:
    overrides = [graph.program.untiled.overrides for graph in graphs]
    matched = set().union(*(found.matched for found in overrides))
    unmatched = [
        f"The {option} pattern {pattern!r} matches no op or module."
        for option in ("keep", "recompute")
        for pattern in getattr(options, option)
        if pattern not in matched
    ]
    called = set().union(*(graph.program.custom_ops | graph.program.triton_kernels for graph in graphs))
    unmatched += [f"The pure op {name!r} is never called." for name in sorted(graphs[0].program.pure - called)]
    return unmatched + list({message: None for found in overrides for message in found.overruled})


def out_of_reach(step: KnownStep) -> list[str]:
    """Warnings of memory that no plan can do anything about."""
    outside, inside = outside_bytes(step.stages), sum(graph.baseline.held_bytes for graph in step.calls)
    if outside > max(inside, WORTH_A_WARNING):
        return [
            f"Most of this step's memory, about {size_text(outside)}, is held by code that remat did not compile, "
            f"where it cannot be fitted to the budget. {COMPILE_MORE}"
        ]
    graph = step.calls[0]
    if len(step.calls) == 1 and not graph.stale and graph.budget is not None and step.peak() > graph.budget:
        return [
            f"{graph.name} fits the budget of {size_text(graph.budget)}, but the uncompiled code around it may take "
            f"the step to about {size_text(step.peak())}. {COMPILE_MORE}"
        ]
    return []


def report(calls: list[CompiledGraph], step: KnownStep | None, unmet: list[str]) -> Report:
    graphs = tuple(graph.report(calls.count(graph)) for graph in dict.fromkeys(calls))
    notes = [note for note in unmet if not any(note in graph.notes for graph in graphs)]
    if room := step.room if step else calls[0].room:
        notes.append(room.describe())
    if step is None or len(step.calls) == 1:
        peak, baseline = max(g.peak_bytes for g in graphs), max(g.baseline_peak_bytes for g in graphs)
        return Report(graphs, peak, baseline, graphs[0].budget_bytes, tuple(notes))
    if outside := outside_bytes(step.stages):
        notes.append(f"Uncompiled code is estimated to hold {size_text(outside)}, which the step's peaks include.")
    if any(graph.latest_sizes for graph in calls):
        notes.append("The step's peaks are for the sizes that its plans are made for.")
    return Report(graphs, step.peak(), step.baseline_peak(), graphs[0].budget_bytes, tuple(notes))
