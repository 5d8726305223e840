"""What the user is told of a step: its report, the warnings and the refusals."""

from collections import Counter

from remat.errors import BudgetError
from remat.passes.sizes import Sizes
from remat.plan.allot import uncompiled_held_bytes
from remat.plan.memory import replanned_for
from remat.reporting.messages import capacity_note, mostly_uncompiled, over_with_uncompiled, refusal
from remat.reporting.model import GraphReport
from remat.reporting.report import Report
from remat.step import policy
from remat.step.graph import CompiledGraph
from remat.step.records import Phase, StepRecord
from remat.units import size_text

WORTH_A_WARNING = 2**20  # bytes; below this, uncompiled code is no cause of running out of memory


def graph_report(graph: CompiledGraph, calls: int = 1, sizes: Sizes | None = None) -> GraphReport:
    """By default at the sizes that the graph is planned for."""
    record, (variant, plan), sizes = graph.record, graph.choice, sizes or graph.sizes
    candidates, peak = graph.program.candidates(sizes), record.footprint.peak_bytes
    if sizes != graph.sizes:
        variant = graph.program.lowered[variant.number].at(sizes)
        plan = replanned_for(variant.graph, plan)
        peak = round(peak * plan.peak_bytes / max(record.choice.plan.peak_bytes, 1))
    return GraphReport(
        graph.frame.name,
        variant.graph,
        plan,
        candidates.baseline,
        candidates.untiled.graph,
        candidates.variants,
        peak,
        record.budget.bytes,
        graph.program.device.name,
        calls,
        (*(f"Tiled {tiles}." for tiles in variant.tiles), *graph_notes(graph)),
        variant.tiles,
    )


def graph_notes(graph: CompiledGraph) -> list[str]:
    record, notes = graph.record, []
    if text := graph.program.ranges.describe(record.range.bounds):
        notes.append(f"The plan holds for {text}. It is made for a peak of {size_text(record.footprint.peak_bytes)}.")
    if spare := graph.program.tangent_bytes(graph.sizes, absent_only=True):
        notes.append(f"Returning only the loss would save up to {size_text(spare)} of outputs.")
    if record.phase_of_plan is Phase.PROVISIONAL:
        notes.append("This is a first plan, made before the rest of the step was known.")
    return notes + graph.program.notes()


def step_report(compiled: list[CompiledGraph], step: StepRecord | None, unmet: list[str]) -> Report:
    """At the sizes of the latest calls. `step` is None for a graph that no backward has run yet."""
    calls = Counter(stage.graph for stage in step.stages if stage.graph is not None) if step else Counter([0])
    sizes = [Sizes(graph.program.hints.values | graph.latest_sizes) for graph in compiled]
    graphs = tuple(graph_report(graph, calls[number], sizes[number]) for number, graph in enumerate(compiled))
    budget = compiled[0].record.budget
    notes = [note for note in unmet if not any(note in graph.notes for graph in graphs)]
    notes += [capacity_note(budget.capacity)] if budget.capacity else []
    if step is None or calls.total() == 1:
        return Report(graphs, graphs[0].peak_bytes, graphs[0].baseline_peak_bytes, budget.bytes, tuple(notes))
    if held := uncompiled_held_bytes(step.stages):
        notes.append(f"Uncompiled code is estimated to hold {size_text(held)}, which the step's peaks include.")
    if any(graph.latest_sizes for graph in compiled):
        notes.append("The step's peaks are for the sizes that its plans are made for.")
    return Report(graphs, step.peak, policy.candidates_of(step).baseline_peak(), budget.bytes, tuple(notes))


def out_of_reach(step: StepRecord) -> list[str]:
    """Warnings of memory that no plan can do anything about."""
    held, (graph, *others) = uncompiled_held_bytes(step.stages), step.calls
    if held > max(sum(call.range.candidates.baseline.held_bytes for call in step.calls), WORTH_A_WARNING):
        return [mostly_uncompiled(held)]
    if not others and graph.phase is not Phase.STALE and (budget := graph.budget.bytes) and step.peak > budget:
        return [over_with_uncompiled(graph.frame.name, step.peak, budget)]
    return []


def graph_refusal(graph: CompiledGraph) -> BudgetError:
    report, budget = graph_report(graph), graph.record.budget
    live = report.live_at_peak()
    return refusal(budget.bytes or 0, report.peak_bytes, report.baseline_peak_bytes, live, budget.capacity)


def step_refusal(step: StepRecord) -> BudgetError:
    live, budget = Counter({"uncompiled code": int(uncompiled_held_bytes(step.stages))}), step.graphs[0].budget
    for number, graph in enumerate(step.graphs):
        calls, footprint = sum(stage.graph == number for stage in step.stages), graph.footprint
        live[graph.frame.name if calls == 1 else f"{calls} calls of {graph.frame.name}"] += calls * footprint.held_bytes
        live["one graph at work"] = max(live["one graph at work"], footprint.peak_bytes - footprint.held_bytes)
    return refusal(budget.bytes or 0, step.peak, policy.candidates_of(step).baseline_peak(), +live, budget.capacity)
