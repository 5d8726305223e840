"""Plans a graph that is its whole step, or whose step has not been seen yet."""

import warnings

from remat.options import Budget
from remat.plan.allot import most_frugal
from remat.program import Choice
from remat.reporting.messages import refusal
from remat.step import ranges
from remat.step.compiled import MOST_ATTEMPTS, CompiledGraph, Standing
from remat.step.room import in_bytes, is_relative
from remat.units import size_text

AMPLE = 128  # a graph whose peak fits the budget this many times over needs no caution


def decide(graph: CompiledGraph, budget: Budget, tight_ranges: list[ranges.Bounds]) -> None:
    graph.provisional = graph.settled = graph.last_resort = False
    if not is_relative(budget) and _take_roomy_range(graph, budget):
        return
    for bounds in tight_ranges:
        graph.bounds, graph.choice = bounds, graph.program.fastest(ranges.sizes_at(graph.program, bounds))
        _choose(graph, budget)
        if not graph.last_resort:
            return


def _take_roomy_range(graph: CompiledGraph, budget: Budget) -> bool:
    program, size = graph.program, in_bytes(budget, graph.room, 0) or 0
    limit = size if graph.standing is Standing.WHOLE else size // AMPLE
    if graph.attempts > 1 or program.fastest(program.hints).plan.peak_bytes > limit:
        return False
    for bounds in ranges.roomy_ranges(program):
        choice = program.fastest(ranges.sizes_at(program, bounds))
        if choice.plan.peak_bytes <= limit:
            graph.choice, graph.bounds, graph.budget, graph.limit = choice, bounds, size, size
            return True
    return False


def _choose(graph: CompiledGraph, budget: Budget) -> None:
    """`graph.choice` is the fastest plan on the way in."""
    size = in_bytes(budget, graph.room, graph.baseline.peak_bytes)
    is_part = graph.standing is Standing.PART
    if is_relative(budget):
        graph.provisional, frugal = graph.standing is not Standing.WHOLE, is_part and size is None
    else:
        frugal = graph.standing is not Standing.WHOLE and graph.choice.plan.peak_bytes * AMPLE > (size or 0)
        graph.provisional = frugal
    choice = None
    if graph.attempts <= MOST_ATTEMPTS:
        choice = (_most_frugal(graph, size) if frugal else None) or fastest_within(graph, size)
    graph.last_resort = choice is None
    if choice is None and is_part:
        choice = _most_frugal(graph, None, tiled=True)
    graph.choice = choice or graph.program.lowest(graph.choice.sizes)
    graph.budget = size
    graph.limit = None if is_part and is_relative(budget) else size  # a share is of the whole step


def fastest_within(graph: CompiledGraph, size: int | None) -> Choice | None:
    return None if size is None else graph.program.within(size - graph.excess, graph.choice.sizes)


def _most_frugal(graph: CompiledGraph, size: int | None, tiled: bool = False) -> Choice | None:
    choices = graph.program.choices(graph.choice.sizes, tiled)
    fitting = [choice for choice in choices if size is None or choice.plan.peak_bytes + graph.excess <= size]
    return fitting[most_frugal([graph.offer(choice.plan) for choice in fitting])] if fitting else None


def review(graph: CompiledGraph) -> bool:
    peak = graph.footprint.peak_bytes
    if graph.limit is None or peak <= graph.limit:
        return True
    if not graph.last_resort:
        return False
    if graph.standing is not Standing.PART:
        live, device = graph.report(1, False).live_at_peak(), graph.room.explain_refusal(peak) if graph.room else ""
        raise refusal(graph.limit, peak, graph.baseline.peak_bytes, live, device)
    # A refusal names a budget that would do, and only the whole step can tell which.
    warnings.warn(
        f"{graph.name} alone needs {size_text(peak)}, which is over the budget of {size_text(graph.limit)}. It runs on "
        "a frugal plan until the rest of the step is known, and then BudgetError will name a budget that holds.",
        stacklevel=2,
    )
    return True
