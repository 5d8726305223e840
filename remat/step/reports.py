"""What the user is told of a step: its report, the warnings and the refusals."""

from collections import Counter
from dataclasses import replace

from remat.adapter.optimizer_step import OptimizerStep
from remat.errors import BudgetError
from remat.passes.fx.sizes import Sizes
from remat.plan.allot import uncompiled_bytes
from remat.plan.memory.gradients import Fate
from remat.reporting.messages import (
    COMPILE_MORE,
    SMALLER_BATCH,
    blocks_over_the_budget,
    capacity_note,
    dynamos_reason,
    last_runs_plan_missed,
    mostly_uncompiled,
    optimizer_peaks,
    over_the_budget,
    plan_figures,
    refusal,
)
from remat.reporting.model import GraphReport, variant_notes
from remat.reporting.report import Report, with_accumulated
from remat.step import policy
from remat.step.graph import CompiledGraph
from remat.step.observe import ObservedStep
from remat.step.records import Phase, StepRecord
from remat.util.units import size_text

WORTH_A_WARNING = 2**20  # bytes; below this, uncompiled code is no cause of running out of memory
FEW_SCALARS = 4096  # bytes; arithmetic on a loss takes this much on a GPU, and no plan could make room for less


def graph_report(graph: CompiledGraph, calls: int = 1, sizes: Sizes | None = None) -> GraphReport:
    """By default at the sizes that the graph is planned for."""
    record, (variant, plan), sizes = graph.record, graph.choice, sizes or graph.sizes
    candidates, peak = graph.program.candidates(sizes), record.footprint.peak_bytes
    if sizes != graph.sizes:
        variant, plan = graph.program.replanned(graph.choice, sizes)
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
        (*variant_notes(variant), *graph_notes(graph)),
        variant.tiles,
        tuple(_advice(graph)),
    )


def _advice(graph: CompiledGraph) -> list[str]:
    """What keeps its peak from going lower."""
    is_lazy = graph.program.setting.options.lazy_outputs
    outputs = (output.note(is_lazy) for output in graph.wide_outputs if output.why_not_lazy or not is_lazy)
    return [*graph.program.left_whole(graph.choice.plan.peak_bytes), *filter(None, outputs)]


def _model_notes(graph: CompiledGraph) -> list[str]:
    """Return what `remat.compile` did otherwise than it would have, and what Dynamo left uncompiled."""
    if not graph.strategy:
        return []
    obstacles = [dynamos_reason(graph.strategy.obstacle)] if graph.strategy.obstacle else []
    return [*graph.strategy.notes, *(" ".join(text.splitlines()[:2]) for text in obstacles)]


def graph_notes(graph: CompiledGraph) -> list[str]:
    record, notes = graph.record, []
    if text := graph.program.ranges.describe(record.range.bounds):
        notes.append(f"The plan holds for {text}. It is made for a peak of {size_text(record.footprint.peak_bytes)}.")
    if graph.program.setting.options.lazy_outputs:
        notes += filter(None, (output.note(True) for output in graph.wide_outputs if not output.why_not_lazy))
    elif spare := graph.program.tangent_bytes(graph.sizes, absent_only=True):
        notes.append(f"Returning only the loss would save up to {size_text(spare)} of outputs.")
    if record.phase_of_plan is Phase.PROVISIONAL:
        notes.append("This is a first plan, made before the rest of the step was known.")
    return notes + _advice(graph) + graph.program.notes()


def step_report(compiled: list[CompiledGraph], observed: ObservedStep | None, unmet: list[str]) -> Report:
    """At the sizes of the latest calls. `observed` is None for a graph that no backward has run yet."""
    step, measured = (observed.record(), observed.measured_peak) if observed else (None, None)
    calls = Counter(stage.graph for stage in step.stages if stage.graph is not None) if step else Counter([0])
    graphs = tuple(graph_report(graph, calls[number], graph.called_sizes) for number, graph in enumerate(compiled))
    budget = compiled[0].record.budget
    notes = [note for note in unmet if not any(note in graph.notes for graph in graphs)]
    notes += _model_notes(compiled[0])
    notes += [capacity_note(budget.capacity)] if budget.capacity else []
    if observed and not observed.measurements:
        notes.append("No step has been measured, so the peak leaves out the code that remat did not compile.")
    peak, baseline = graphs[0].peak_bytes, graphs[0].baseline_peak_bytes
    if step and calls.total() > 1:
        peak, baseline = step.peak, policy.candidates_of(step).baseline_peak()
        if held := uncompiled_bytes(step.stages):
            notes.append(f"Uncompiled code takes up to {size_text(held)}, which the step's peaks include.")
        if any(graph.latest_sizes for graph in compiled):
            notes.append("The step's peaks are for the sizes that its plans are made for.")
    report = Report(graphs, peak, baseline, budget.bytes, tuple(notes), measured_peak_bytes=measured)
    if not (observed and observed.accumulated_bytes):
        return report
    report = with_accumulated(report, observed.accumulated_bytes)
    if calls.total() > 1 or any(parameter.latest_fate is not Fate.KEPT for parameter in observed.all_parameters):
        return report
    note = "The peak is that of the latest micro-batch, which was the first to make them."
    peak = min(report.peak_bytes, compiled[0].peak_with_gradients_kept())
    return replace(report, peak_bytes=peak, notes=(*report.notes, note))


def step_line(observed: ObservedStep, highest_peak: int) -> tuple[int, str]:
    """Return the job's highest peak so far, with its uncompiled code, and a line that gives it with the latest plan."""
    step, accumulated = observed.record(), observed.accumulated_bytes
    graphs = [graph_report(graph, observed.calls.count(graph)) for graph in observed.graphs]
    extra_flops = sum(g.extra_flops * g.calls for g in graphs) / (sum(g.flops * g.calls for g in graphs) or 1)
    budget, baseline = step.graphs[0].budget.bytes, policy.candidates_of(step).baseline_peak()
    peak, baseline = step.peak + accumulated, baseline + accumulated
    if step.headroom and observed.measured_peak:  # Its plans are made for larger sizes than it has had.
        # A step is measured again only once a size has grown by a quarter, and until then it is taken to grow with it.
        growths = [size / g.measured_sizes.get(s, size) for g in observed.graphs for s, size in g.largest_sizes.items()]
        found = min(round(observed.measured_peak * max([1, *growths])), peak)
        peak, baseline = found, baseline * found // peak
    highest = max(peak, highest_peak)
    return highest, plan_figures(highest, budget and budget + accumulated, baseline * highest // peak, extra_flops)


def out_of_reach(observed: ObservedStep, measured: int | None, is_confirmed: bool) -> list[str]:
    """Warnings of memory that no plan can do anything about."""
    step, strategy = observed.record(), observed.graphs[0].strategy
    # `remat.compile` has compiled all that it can, so only an obstacle of Dynamo's leaves the user anything to cure.
    cure = strategy.obstacle and dynamos_reason(strategy.obstacle) if strategy else COMPILE_MORE
    budget, held = step.graphs[0].budget.bytes, uncompiled_bytes(step.stages)
    held_now = held / min(step.headroom.values(), default=1)  # `held` is for the largest sizes that the plans serve
    is_most = held > policy.candidates_of(step).baseline_peak() / 2 and held_now > WORTH_A_WARNING
    peak = step.peak if measured is None or step.headroom else min(measured, step.peak)
    if budget is None or peak <= budget + FEW_SCALARS:
        return [mostly_uncompiled(held_now, cure)] if is_most and cure else []
    if not is_confirmed or step.planned_peak > budget or any(graph.phase is Phase.STALE for graph in step.graphs):
        return []  # it is about to be measured again, refused or planned again
    if strategy and strategy.block_obstacle and not cure:
        cure = dynamos_reason(strategy.block_obstacle)
    return [over_the_budget(budget, measured, step.peak, _live(step), is_most, cure or SMALLER_BATCH)]


def blocks_missed(step: StepRecord, measured: int | None) -> list[str]:
    """Return a warning if a step was over the budget, once its model is to be compiled whole for the next."""
    budget, peak = step.graphs[0].budget.bytes, measured or step.peak
    return [blocks_over_the_budget(budget, peak)] if budget is not None and peak > budget else []


def step_has_changed(step: StepRecord, measured: int | None) -> list[str]:
    """A warning, if a first step on the last run's plans was over the budget, and others are on their way."""
    budget, peak = step.graphs[0].budget.bytes, measured or step.peak
    is_replanned = any(graph.phase is Phase.STALE for graph in step.graphs)
    return [last_runs_plan_missed(budget, peak)] if budget is not None and peak > budget and is_replanned else []


def optimizer_is_the_peak(step: ObservedStep, gradient_bytes: int, found: OptimizerStep) -> list[str]:
    """A warning, if it is. It is left out where the budget has much room to spare."""
    budget, accumulated = step.graphs[0].record.budget, step.accumulated_bytes
    own, peak = gradient_bytes + found.temporary_bytes, step.peak + accumulated
    if budget.bytes is not None:
        limit = budget.bytes + accumulated - (found.state_bytes if budget.capacity else 0)
        peak = max(min(peak, limit), limit // 2)
    if own <= peak or found.temporary_bytes < WORTH_A_WARNING:
        return []
    return [optimizer_peaks(found.name, gradient_bytes, found.temporary_bytes)]


def graph_refusal(graph: CompiledGraph) -> BudgetError:
    report, budget = graph_report(graph), graph.record.budget
    live, advice = report.live_at_peak(), [*report.advice, *_model_notes(graph)]
    return refusal(budget.bytes or 0, report.peak_bytes, report.baseline_peak_bytes, live, budget.capacity, advice)


def step_refusal(step: StepRecord, graphs: list[CompiledGraph]) -> BudgetError:
    budget, baseline = step.graphs[0].budget, policy.candidates_of(step).baseline_peak()
    advice = [line for graph in graphs for line in _advice(graph)] + _model_notes(graphs[0])
    return refusal(budget.bytes or 0, step.peak, baseline, _live(step), budget.capacity, advice)


def _live(step: StepRecord) -> Counter[str]:
    live = Counter({"uncompiled code": int(uncompiled_bytes(step.stages))})
    for number, graph in enumerate(step.graphs):
        calls, footprint = sum(stage.graph == number for stage in step.stages), graph.footprint
        live[graph.frame.name if calls == 1 else f"{calls} calls of {graph.frame.name}"] += calls * footprint.held_bytes
        live["one graph at work"] = max(live["one graph at work"], footprint.peak_bytes - footprint.held_bytes)
    return +live
