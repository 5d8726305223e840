"""Puts together what the user is told of a step: its report, its line in a log, and a warning or a refusal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from remat.errors import BudgetError
from remat.plan.memory.gradients import GradientUse
from remat.plan.stages import Stage, uncompiled_bytes
from remat.reporting import messages
from remat.reporting.model import GraphReport, merged, variant_notes
from remat.reporting.report import Report, with_accumulated
from remat.step.graph import CompiledGraph, PlannedCall
from remat.step.history import KnownStep
from remat.step.job import WORTH_A_WARNING
from remat.step.observe.gradients import GradientHistory
from remat.step.running import Forecast
from remat.util.units import size_text


def call_report(call: PlannedCall, budget: int | None, calls: int = 1) -> GraphReport:
    graph, (variant, plan), candidates = call.graph, call.choice, call.graph.program.candidates(call.conditions)
    return GraphReport(
        graph.frame.name,
        variant.graph,
        plan,
        candidates.baseline,
        candidates.untiled.graph,
        candidates.variants,
        call.with_spare.peak_bytes,
        budget,
        graph.program.device.name,
        calls,
        (*variant_notes(variant), *graph_notes(call)),
        variant.tiles,
        tuple(advice(call)),
    )


def plan_line(call: PlannedCall, budget: int | None) -> str:
    return messages.plan_line(call_report(call, budget))


def advice(call: PlannedCall) -> list[str]:
    """Return notes on what keeps a call's peak from going lower."""
    program, is_lazy = call.graph.program, call.graph.program.setting.options.lazy_outputs
    outputs = (output.note(is_lazy) for output in call.graph.wide_outputs if output.why_not_lazy or not is_lazy)
    return [*program.variants(call.conditions).left_whole(call.plan.peak_bytes), *filter(None, outputs)]


def _model_notes(graph: CompiledGraph) -> list[str]:
    """Return notes on where `remat.compile` had to fall back, and on what Dynamo left uncompiled."""
    if not graph.strategy:
        return []
    obstacles = [messages.dynamos_reason(graph.strategy.obstacle)] if graph.strategy.obstacle else []
    return [*graph.strategy.notes, *(" ".join(text.splitlines()[:2]) for text in obstacles)]


def graph_notes(call: PlannedCall) -> list[str]:
    graph, program, conditions = call.graph, call.graph.program, call.conditions
    notes = list(graph.notes)
    if sizes := [f"{s.source} = {conditions.sizes.values[s.expr]}" for s in program.symbols if s.is_size and s.hint]:
        notes.append(f"The figures are for {', '.join(sizes)}.")
    if program.setting.options.lazy_outputs:
        notes += filter(None, (output.note(True) for output in graph.wide_outputs if not output.why_not_lazy))
    elif (spare := program.tangent_bytes(conditions.sizes, conditions.absent_tangents)) >= WORTH_A_WARNING:
        notes.append(f"Returning only the loss would save up to {size_text(spare)} of outputs.")
    return notes + advice(call) + program.notes(conditions)


def _graph_reports(forecast: Forecast) -> list[GraphReport]:
    """Return one report for each graph that has a backward, however many plans its calls take."""
    counts = Counter(call for call in forecast.planned if call.graph.has_backward)
    by_graph: dict[CompiledGraph, list[GraphReport]] = {}
    for call, count in counts.items():
        by_graph.setdefault(call.graph, []).append(call_report(call, forecast.limit.bytes, count))
    return list(map(merged, by_graph.values()))


def step_report(forecast: Forecast, known: KnownStep | None, gradients: GradientHistory, unmet: list[str]) -> Report:
    """Return the report of a step. `known` is None if the step has had no backward yet."""
    graphs, limit, first = tuple(_graph_reports(forecast)), forecast.limit, forecast.planned[0]
    notes = [note for note in unmet if not any(note in graph.notes for graph in graphs)]
    notes += _model_notes(first.graph)
    notes += [messages.capacity_note(limit.capacity)] if limit.capacity else []
    if not known:
        notes.append("These are first plans, made before the step was known.")
    elif not known.measurements:
        notes.append("No step has been measured, so the memory of uncompiled code is an estimate.")
    elif any(graph.is_captured for graph in known.graphs):
        notes.append("No profiler sees the memory of a CUDA graph, so no peak is given as measured.")
    peak, baseline = graphs[0].peak_bytes, graphs[0].baseline_peak_bytes
    if len(forecast.calls) > 1:
        peak, baseline = forecast.peak_bytes, forecast.baseline_peak_bytes
        if held := uncompiled_bytes(forecast.stages):
            notes.append(f"Uncompiled code takes up to {size_text(held)}, which the step's peaks include.")
    report = Report(
        graphs, peak, baseline, limit.bytes, tuple(notes), measured_peak_bytes=known.measured_peak if known else None
    )
    if not known or not (accumulated := gradients.accumulated_bytes(known.parameters)):
        return report
    report = with_accumulated(report, accumulated)
    if len(forecast.calls) > 1 or any(parameter.latest_use is not GradientUse.KEPT for parameter in known.parameters):
        return report
    note = "The peak is that of the latest micro-batch, which was the first to make them."
    kept = first.under(first.conditions._replace(released=frozenset())).with_spare.peak_bytes
    return replace(report, peak_bytes=min(report.peak_bytes, kept), notes=(*report.notes, note))


def step_line(forecast: Forecast, accumulated: int, highest_peak: int) -> str:
    """Return a line with the job's highest peak so far, and with the cost of the latest plans."""
    counts = Counter(call for call in forecast.planned if call.graph.has_backward)
    graphs = [call_report(call, None, count) for call, count in counts.items()]
    extra_flops = sum(g.extra_flops * g.calls for g in graphs) / (sum(g.flops * g.calls for g in graphs) or 1)
    baseline, budget = forecast.baseline_peak_bytes + accumulated, forecast.limit.bytes
    peak = max(highest_peak, forecast.peak_bytes + accumulated)
    baseline = baseline * peak // max(forecast.peak_bytes + accumulated, 1)
    return messages.plan_figures(peak, budget and budget + accumulated, baseline, extra_flops)


def _cure(graph: CompiledGraph) -> str | None:
    """Return advice on how to leave less code uncompiled, if there is any.

    `remat.compile` has compiled all that it can, so under it the only advice is Dynamo's reason for skipping code.
    """
    if not graph.strategy:
        return messages.COMPILE_MORE
    return graph.strategy.obstacle and messages.dynamos_reason(graph.strategy.obstacle)


def _is_mostly_uncompiled(stages: Sequence[Stage], calls: Sequence[PlannedCall]) -> bool:
    return uncompiled_bytes(stages) > max(sum(call.baseline_peak for call in calls), WORTH_A_WARNING)


def mostly_uncompiled(known: KnownStep) -> list[str]:
    """Return a warning if most of a step's memory is out of any plan's reach."""
    left = known.observed.gradient_bytes if known.observed else {}
    stages = [Stage(None, cost, gradient_bytes=left.get(index, 0)) for index, cost in enumerate(known.fixed)]
    cure = _cure(known.latest[0].graph)
    return (
        [messages.mostly_uncompiled(uncompiled_bytes(stages), cure)]
        if cure and _is_mostly_uncompiled(stages, known.sized)
        else []
    )


def out_of_reach(forecast: Forecast, measured: int) -> str:
    """Return the warning for a step that no plan can fit beside its uncompiled code."""
    strategy, cure = forecast.planned[0].graph.strategy, _cure(forecast.planned[0].graph)
    if strategy and strategy.block_obstacle and not cure:
        cure = messages.dynamos_reason(strategy.block_obstacle)
    is_most = _is_mostly_uncompiled(forecast.stages, forecast.planned)
    return messages.over_the_budget(
        forecast.limit.bytes or 0, measured, _live(forecast), is_most, cure or messages.SMALLER_BATCH
    )


def evaluation_over_the_budget(forecast: Forecast) -> list[str]:
    return (
        []
        if forecast.graphs_fit
        else [messages.no_backward_over_the_budget(call_report(forecast.planned[0], forecast.limit.bytes))]
    )


def refusal(forecast: Forecast) -> BudgetError:
    calls, limit = forecast.planned, forecast.limit
    lines = [
        *dict.fromkeys(line for call in dict.fromkeys(calls) for line in advice(call)),
        *_model_notes(calls[0].graph),
    ]
    peak, baseline = forecast.peak_bytes, forecast.baseline_peak_bytes
    live = _live(forecast) if len(calls) > 1 else call_report(calls[0], limit.bytes).live_at_peak()
    return messages.refusal(limit.bytes or 0, peak, baseline, live, limit.capacity, lines)


def _live(forecast: Forecast) -> Counter[str]:
    live, counts = (
        Counter({"uncompiled code": int(uncompiled_bytes(forecast.stages))}),
        Counter(c.graph for c in forecast.planned),
    )
    for call in forecast.planned:
        name, count = call.graph.frame.name, counts[call.graph]
        live[name if count == 1 else f"{count} calls of {name}"] += call.plan.held_bytes
        live["one graph at work"] = max(live["one graph at work"], call.plan.peak_bytes - call.plan.held_bytes)
    return +live
