"""Judges a step that has run: its graphs keep their plans, or are compiled again, or the budget is refused."""

from remat.reporting.messages import refusal
from remat.step.alone import AMPLE, fastest_within
from remat.step.compiled import CompiledGraph
from remat.step.sharing import KnownStep, Share, Sharing
from remat.step.stages import outside_peak

WORTH_RECOMPILING = 0.99  # of the step's predicted time or, where only that counts, of its peak
MOST_REPLANS = 2  # of one graph, before the lowest plans are the only ones left


def stale_graphs(step: KnownStep, budget: int | None) -> list[CompiledGraph]:
    if budget is not None and step.peak() > budget:
        return _to_fit_one(step, budget) if len(step.calls) == 1 else _to_fit_several(step, budget)
    if not any(graph.provisional for graph in step.graphs):
        return []
    if is_one_graph(step, budget):
        return _to_improve_one(step.calls[0], budget)
    if budget is None:
        lowest = Sharing(step).lowest()
        is_lower = lowest.peak < step.peak() * WORTH_RECOMPILING
        is_faster = lowest.peak <= step.peak() and lowest.seconds < step.seconds() * WORTH_RECOMPILING
        return _changed(lowest) if is_lower or is_faster else []
    share = Sharing(step).within(budget)
    return _changed(share) if share and share.seconds < step.seconds() * WORTH_RECOMPILING else []


def is_one_graph(step: KnownStep, budget: int | None) -> bool:
    """Whether the step is one call, with too little around it to plan for."""
    if len(step.calls) > 1:
        return False
    return budget is None or (outside_peak(step.stages) * AMPLE <= budget and step.peak() <= budget)


def _changed(share: Share) -> list[CompiledGraph]:
    return [graph for graph, choice in share.choices.items() if choice.plan != graph.choice.plan]


def _to_improve_one(graph: CompiledGraph, budget: int | None) -> list[CompiledGraph]:
    plan = graph.choice.plan
    if budget is None:
        better = graph.program.lowest(graph.choice.sizes).plan.peak_bytes < plan.peak_bytes * WORTH_RECOMPILING
    else:
        fastest = fastest_within(graph, budget)
        better = fastest is not None and fastest.plan.seconds < plan.seconds * WORTH_RECOMPILING
    return [graph] if better else []


def _to_fit_one(step: KnownStep, budget: int) -> list[CompiledGraph]:
    """What is known of uncompiled code is too rough to refuse a single graph by, so it only does what it can."""
    (graph,) = step.calls
    if graph.replans >= MOST_REPLANS:
        return []
    if graph.footprint.peak_bytes > budget or Sharing(step).within(budget):
        return [graph]
    helps = graph in step.loose or Sharing(step).lowest().peak < step.peak() * WORTH_RECOMPILING
    return [graph] if helps and not graph.settled else []


def _to_fit_several(step: KnownStep, budget: int) -> list[CompiledGraph]:
    sharing, loose = Sharing(step), list(step.loose)
    if all(graph.replans < MOST_REPLANS for graph in step.graphs):
        if (share := sharing.within(budget)) and (stale := _changed(share)):
            return stale
        if loose and sharing.lowest().peak <= budget * max(step.loose.values()):
            return loose  # narrower ranges may do
    step.last_resort = True
    if stale := [graph for graph in dict.fromkeys(loose + _changed(sharing.lowest())) if not graph.last_resort]:
        return stale
    step.unresolved = True
    if all(graph.settled for graph in step.graphs):
        device = step.room.explain_refusal(step.peak()) if step.room else ""
        raise refusal(budget, step.peak(), step.baseline_peak(), step.live(), device)
    return []
