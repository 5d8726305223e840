"""Plans a graph for its part in a step that has been seen."""

from remat.options import Budget
from remat.plan.audit import Footprint
from remat.step import ranges
from remat.step.compiled import MOST_ATTEMPTS, CompiledGraph
from remat.step.room import in_bytes, is_relative
from remat.step.sharing import KnownStep, Search, Sharing


def decide(graph: CompiledGraph, step: KnownStep, budget: Budget, tight_ranges: list[ranges.Bounds]) -> None:
    graph.provisional, graph.settled, graph.last_resort = False, True, step.last_resort
    if budget.kind != "min" and not step.last_resort and graph.attempts <= MOST_ATTEMPTS:
        roomy_ranges = [] if is_relative(budget) else ranges.roomy_ranges(graph.program)
        if any(_fit(graph, step, budget, bounds, [Search.FASTEST]) for bounds in roomy_ranges):
            return
        if any(_fit(graph, step, budget, bounds, list(Search)) for bounds in tight_ranges):
            return
    _take_lowest(graph, step, budget, tight_ranges)


def _sharing_at(graph: CompiledGraph, step: KnownStep, budget: Budget, bounds: ranges.Bounds) -> Sharing:
    graph.bounds, graph.choice = bounds, graph.program.fastest(ranges.sizes_at(graph.program, bounds))
    for replaced in step.replaced_by(graph):
        graph.replans = max(graph.replans, replaced.replans + 1 if replaced.stale else 0)
        graph.audits = replaced.audits | graph.audits if replaced.is_same_graph(graph) else graph.audits
    sharing = Sharing(step, graph)
    graph.budget, graph.limit = in_bytes(budget, step.room, sharing.baseline_peak()), None
    return sharing


def _fit(graph: CompiledGraph, step: KnownStep, budget: Budget, bounds: ranges.Bounds, searches: list[Search]) -> bool:
    sharing = _sharing_at(graph, step, budget, bounds)
    assert graph.budget is not None
    if share := sharing.within(graph.budget, searches):
        graph.choice = share.choices[graph]
        calls = sum(map(step.calls.count, step.replaced_by(graph)))
        graph.limit = graph.choice.plan.peak_bytes + (graph.budget - share.peak) // calls
    return share is not None


def _take_lowest(graph: CompiledGraph, step: KnownStep, budget: Budget, tight_ranges: list[ranges.Bounds]) -> None:
    """A step of several calls is refused by what it takes at its real sizes. A single one, only by its own peak."""
    for bounds in tight_ranges if len(step.calls) == 1 else tight_ranges[-1:]:
        share = _sharing_at(graph, step, budget, bounds).lowest()
        graph.choice = share.choices[graph]
        if graph.budget is None or graph.choice.plan.peak_bytes <= graph.budget:
            return


def review(graph: CompiledGraph, step: KnownStep, expected: Footprint) -> bool:
    """Code that overshoots may run if the step still fits, with the graphs yet to be compiled making room for it."""
    if len(step.calls) == 1 and graph.budget is not None and graph.footprint.peak_bytes > graph.budget:
        return False
    if (
        graph.limit is None
        or graph.budget is None
        or all(real <= told for real, told in zip(graph.footprint, expected))
    ):
        return True
    return Sharing(step, graph).within(graph.budget, fixed=graph) is not None
