"""Reviews a step that has run: its graphs keep their plans, or are compiled again, or the budget is refused."""

from collections.abc import Hashable
from itertools import dropwhile

from remat.plan.budget import Budget
from remat.plan.select import Part, Selection
from remat.step.policy.sharing import candidates_of
from remat.step.records import NEGLIGIBLE, Goal, GraphRecord, Phase, Revision, StepRecord

WORTH_RECOMPILING = 0.99  # of the step's predicted time or its peak: the cost model cannot tell a smaller gain
WORTH_IT_AT_MIN = 0.999  # of its peak, which is all that "min" asks about
MOST_REPLANS = 2  # of one frame, so that plans which keep missing end in the lowest plans, and not in a loop
NOT_REVIEWED = (Phase.INITIAL, Phase.PROVISIONAL)


def review(step: StepRecord, budget: Budget) -> Revision:
    """The first of the REASONS that applies decides. If none does, every graph keeps its plan."""
    revisions = (reason(step, budget) for reason in REASONS)
    return next(filter(None, revisions), None) or Revision(_goal(step, budget))


def _goal(step: StepRecord, budget: Budget) -> Goal:
    if len(step.calls) > 1:
        return Goal.STEP_PEAK
    # Code before the call does not run beside what the call holds, so no plan changes what it takes.
    around = max(max(stage.fixed) for stage in dropwhile(lambda stage: stage.graph is None, step.stages))
    limit = step.peak if budget.bytes is None else budget.bytes
    return Goal.OWN_PEAK if around <= NEGLIGIBLE * limit and step.peak <= limit else Goal.STEP_PEAK


def _saved_values_are_retained(step: StepRecord, budget: Budget) -> Revision | None:
    return Revision(Goal.STEP_PEAK, frozenset(range(len(step.graphs)))) if step.retains else None


def _one_call_is_over_the_budget(step: StepRecord, budget: Budget) -> Revision | None:
    """The graph makes what room it can for the code around it, and is never refused for it."""
    if len(step.calls) > 1 or budget.bytes is None or step.peak <= budget.bytes:
        return None
    (graph,), candidates = step.graphs, candidates_of(step)
    if graph.replans >= MOST_REPLANS:
        return Revision(Goal.STEP_PEAK)
    replan = graph.footprint.peak_bytes > budget.bytes or candidates.within(budget.bytes) is not None
    if not replan and graph.phase in NOT_REVIEWED:
        replan = bool(step.headroom) or candidates.lowest().peak < step.peak * WORTH_RECOMPILING
    return Revision(Goal.STEP_PEAK, frozenset({0} if replan else ()))


def _several_calls_are_over_the_budget(step: StepRecord, budget: Budget) -> Revision | None:
    """Tries other plans, then narrower ranges of sizes, then the lowest plans, and only then refuses."""
    if len(step.calls) == 1 or budget.bytes is None or step.peak <= budget.bytes:
        return None
    candidates, oversized = candidates_of(step), frozenset(step.headroom)
    if all(graph.replans < MOST_REPLANS for graph in step.graphs):
        if (selection := candidates.within(budget.bytes)) and (changed := _changed(step, selection)):
            return Revision(Goal.STEP_PEAK, changed)
        # Narrower ranges divide the peak by their headroom at best.
        if oversized and candidates.lowest().peak <= budget.bytes * max(step.headroom.values()):
            return Revision(Goal.STEP_PEAK, oversized)
    could_shrink = oversized | _changed(step, candidates.lowest())
    if stale := frozenset(number for number in could_shrink if step.graphs[number].phase is not Phase.LOWEST):
        return Revision(Goal.LOWEST_PEAK, stale)
    if step.planned_peak <= budget.bytes:  # what measuring finds only warns
        return Revision(Goal.LOWEST_PEAK)
    # A first step is let through: its plans are guesses, and the refusal has to name a peak that was compiled.
    is_first = any(graph.phase in NOT_REVIEWED for graph in step.graphs)
    return Revision(Goal.LOWEST_PEAK, refuse=not is_first, review_again=True)


def _a_guess_can_be_bettered(step: StepRecord, budget: Budget) -> Revision | None:
    """A provisional plan is a guess. So is one for a share of several calls, or for "min" beside any other code."""
    goal, candidates = _goal(step, budget), candidates_of(step)
    is_shared = goal is Goal.STEP_PEAK and (budget.bytes is None or (budget.is_relative and len(step.calls) > 1))
    if not any(graph.phase in (NOT_REVIEWED if is_shared else (Phase.PROVISIONAL,)) for graph in step.graphs):
        return None
    is_only_faster = budget.bytes is not None
    if goal is Goal.OWN_PEAK:
        return (
            Revision(goal, frozenset({0}), is_only_faster=is_only_faster)
            if _has_better_plan(step.graphs[0], budget)
            else None
        )
    selection = candidates.lowest() if budget.bytes is None else candidates.within(budget.bytes)
    if selection is None:
        return None
    better = selection.seconds < step.seconds * WORTH_RECOMPILING
    if budget.bytes is None:
        better = selection.peak < step.peak * WORTH_IT_AT_MIN or (better and selection.peak <= step.peak)
    return Revision(goal, _changed(step, selection), is_only_faster=is_only_faster) if better else None


# In order of precedence. A new reason to plan again goes here, and what it needs to know goes in StepRecord.
REASONS = (
    _saved_values_are_retained,
    _one_call_is_over_the_budget,
    _several_calls_are_over_the_budget,
    _a_guess_can_be_bettered,
)


def _has_better_plan(graph: GraphRecord, budget: Budget) -> bool:
    plan, candidates = graph.choice.plan, graph.range.candidates
    if budget.bytes is None:
        return candidates.lowest().plan.peak_bytes < plan.peak_bytes * WORTH_IT_AT_MIN
    fastest = Part(candidates, graph.audits).within(budget.bytes)
    return fastest is not None and fastest.plan.seconds < plan.seconds * WORTH_RECOMPILING


def _changed(step: StepRecord, selection: Selection) -> frozenset[int]:
    return frozenset(n for n, choice in selection.choices.items() if choice.plan != step.graphs[n].choice.plan)


def keeps_frame(earlier: StepRecord, later: StepRecord, key: Hashable) -> bool:
    """Whether a frame that two steps call, as two models of one class do, stays planned for the earlier one.

    It does if the earlier step still waits for it to be compiled again, or if that step calls it more often.
    """
    before, now = ([call for call in step.calls if call.frame.key == key] for step in (earlier, later))
    return any(call.phase is Phase.STALE and not call.successor for call in before) or len(before) > len(now)
