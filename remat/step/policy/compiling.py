"""Plans a graph that is being compiled, and judges the code that comes of the plan."""

from collections.abc import Iterable
from dataclasses import replace

from remat.plan.budget import Budget
from remat.plan.search.timeline import replanned_for
from remat.plan.select import Choice, Part, Search, StepCandidates
from remat.step.policy.sharing import candidates_with, with_history
from remat.step.records import (
    NEGLIGIBLE,
    Compilation,
    Decision,
    Goal,
    GraphRecord,
    LastRun,
    Phase,
    RestOfStep,
    Scope,
    SizeRange,
    StepRecord,
    Verdict,
)

MOST_STATE = 4  # times the parameters: two moments in fp32, of parameters in bf16
ROOMY = 1 / 4  # of the budget: a step that is estimated to take no more leaves enough for what the estimate misses
MOST_ATTEMPTS = 3  # each is a whole compilation, so after this many have overshot, only the lowest plan is tried


def decide(new: Compilation, budget: Budget, step: StepRecord | None = None, goal: Goal = Goal.OWN_PEAK) -> Decision:
    """`step` is the one that the graph's frame was last seen in, if any, and `goal` what its review asked for."""
    if step is None or goal is Goal.OWN_PEAK:
        return _by_own_peak(new, budget)
    decision = _by_step_peak(new, budget, step, goal)
    graph = decision.record
    too_large = _is_over(graph) or (new.attempt > MOST_ATTEMPTS and graph.budget.bytes is not None)
    if len(step.calls) > 1 or not too_large:
        return decision
    # What measuring finds only warns, so a step's one graph that cannot make room for it goes by its own peak.
    decision = _by_own_peak(replace(new, audits=graph.audits), budget)
    return replace(decision, record=replace(decision.record, replans=graph.replans))


def resume(new: Compilation, budget: Budget, last_run: LastRun, sizes: SizeRange, choice: Choice) -> Decision | None:
    """The last run's plan, if it still fits by itself. It is a guess, since the rest of the step may have changed."""
    graph = GraphRecord(new.frame, sizes, choice, budget.of(last_run.baseline_peak), Phase.PROVISIONAL)
    return None if _is_over(graph) else Decision(graph, last_run=last_run)


def needs_a_guess(decision: Decision) -> bool:
    """Whether a plan that keeps all gradients will not do for a first step, in which hooks may turn out to free them.

    An optimizer in hooks makes its state inside that step's backward, so a device needs room for that too.
    """
    graph, frame = decision.record, decision.record.frame
    state = MOST_STATE * frame.trained_bytes if graph.budget.capacity else 0
    return not decision.fits or graph.choice.plan.peak_bytes + state > (graph.budget.bytes or 0)


def guess(new: Compilation, budget: Budget) -> Decision:
    """The lowest plan, for a first step whose gradients are hoped to be freed. Only that step can tell what fits."""
    if budget.kind == "min":
        return _by_own_peak(new, budget)
    sizes = new.exact if budget.is_relative else new.tight[0]
    budget = budget.of(sizes.candidates.baseline.peak_bytes)
    frugal = Part(sizes.candidates).most_frugal(None, Search.TILED) if new.frame.scope is Scope.PART else None
    graph = GraphRecord(new.frame, sizes, frugal or sizes.candidates.lowest(), budget, Phase.PROVISIONAL, new.audits)
    return Decision(graph, fits=False, may_refuse=not budget.capacity)


def check(decision: Decision, compiled: GraphRecord, step: StepRecord | None = None) -> Verdict:
    """`compiled` is the decision's record, with the audit of its code added."""
    if step and compiled.phase in (Phase.SETTLED, Phase.LOWEST):
        return Verdict.ACCEPT if _step_still_fits(decision, compiled, step) else Verdict.RETRY
    is_part = compiled.frame.scope is Scope.PART
    if not decision.may_refuse:
        return Verdict.ACCEPT
    if not _is_over(compiled) or (is_part and compiled.budget.is_relative):  # a share is of the whole step
        return Verdict.ACCEPT
    return Verdict.RETRY if decision.fits else Verdict.WARN if is_part else Verdict.REFUSE


def _is_over(graph: GraphRecord) -> bool:
    return graph.budget.bytes is not None and graph.footprint.peak_bytes > graph.budget.bytes


def _step_still_fits(decision: Decision, compiled: GraphRecord, step: StepRecord) -> bool:
    """Code that overshoots may run if the graphs that have yet to compile can make room for it."""
    if len(step.calls) == 1 and _is_over(compiled):
        return False
    as_expected = all(real <= expected for real, expected in zip(compiled.footprint, decision.record.footprint))
    if as_expected or not decision.fits or compiled.budget.bytes is None:
        return True
    return candidates_with(compiled, step, frozen=True)[0].within(compiled.budget.bytes) is not None


def _by_own_peak(new: Compilation, budget: Budget) -> Decision:
    if budget.is_relative:
        decision = _within_range(new, budget, new.exact)
        return _guard_share(new, decision) if budget.kind == "share" and new.frame.scope is not Scope.PART else decision
    # A wide range spares later compilations. It is taken if it costs nothing: the fastest plan fits all of it.
    if new.attempt == 1 and _has_room(new, new.exact, budget):
        for wide in new.wide:
            if _has_room(new, wide, budget):
                record = GraphRecord(new.frame, wide, wide.candidates.fastest(), budget, Phase.INITIAL)
                return Decision(record, limit=budget.bytes)
    for tight in new.tight:
        if (decision := _within_range(new, budget, tight)).fits:
            break
    return decision


def _has_room(new: Compilation, sizes: SizeRange, budget: Budget) -> bool:
    """Return whether the fastest plan for these sizes is sure to fit, whatever the rest of the step turns out to be."""
    limit, plan = budget.bytes or 0, sizes.candidates.fastest().plan
    if not (rest := new.frame.rest_of_step):
        return plan.peak_bytes <= limit * (1 if new.frame.scope is Scope.WHOLE else NEGLIGIBLE)
    now = new.exact.candidates.fastest().plan
    return (rest.peak(now) + rest.possible_bytes) * plan.peak_bytes / max(now.peak_bytes, 1) <= limit * ROOMY


def _within_range(new: Compilation, budget: Budget, sizes: SizeRange) -> Decision:
    part, scope = Part(sizes.candidates, new.audits), new.frame.scope
    budget = budget.of(sizes.candidates.baseline.peak_bytes)
    if budget.is_relative:
        provisional, frugal = scope is not Scope.WHOLE, scope is Scope.PART and budget.kind == "min"
    else:
        provisional = frugal = scope is not Scope.WHOLE and not _has_room(new, sizes, budget)
    choice: Choice | None = None
    if new.attempt <= MOST_ATTEMPTS and (rest := new.frame.rest_of_step) and not budget.is_relative:
        choice = _first_that_leaves_room(part, rest, budget.bytes or 0, frugal)
    elif new.attempt <= MOST_ATTEMPTS:
        choice = part.most_frugal(budget.bytes) if frugal else None
        choice = choice or (None if budget.bytes is None else part.within(budget.bytes))
    fits = choice is not None
    if not fits and scope is Scope.PART:
        choice = part.most_frugal(None, Search.TILED)
    phase = Phase.PROVISIONAL if provisional else Phase.INITIAL
    graph = GraphRecord(new.frame, sizes, choice or sizes.candidates.lowest(), budget, phase, new.audits)
    return Decision(graph, fits, None if scope is Scope.PART and budget.is_relative else budget.bytes)


def _first_that_leaves_room(part: Part, rest: RestOfStep, budget: int, frugal: bool) -> Choice | None:
    """Return a plan with which the whole first step is expected to fit. Tiles are searched only if they are needed."""
    for search in (Search.UNTILED, Search.TILED) if frugal else Search:
        if (choice := part.most_frugal(budget, search)) and rest.peak(choice.plan) + part.overshoot <= budget:
            return choice
    return None


def _guard_share(new: Compilation, decision: Decision) -> Decision:
    """Lets in the widest range at whose end the plan for this call's sizes still takes no more than its share."""
    graph, (variant, plan) = decision.record, decision.record.choice

    def holds(wide: SizeRange) -> bool:
        larger, allowed = wide.candidates.variant(variant.number), graph.budget.of(wide.candidates.baseline.peak_bytes)
        return larger is not None and replanned_for(larger.graph, plan).peak_bytes <= (allowed.bytes or 0)

    bounds = next((wide for wide in new.wide if wide.bounds and holds(wide)), new.doubled).bounds
    return replace(decision, record=replace(graph, range=replace(graph.range, bounds=bounds)))


def _by_step_peak(new: Compilation, budget: Budget, step: StepRecord, goal: Goal) -> Decision:
    phase = Phase.LOWEST if goal is Goal.LOWEST_PEAK else Phase.SETTLED
    wide, tight = ([], [new.exact]) if budget.is_relative else (new.wide, new.tight)

    def in_step(sizes: SizeRange) -> tuple[GraphRecord, StepCandidates, int]:
        graph = with_history(GraphRecord(new.frame, sizes, sizes.candidates.fastest(), budget, phase, new.audits), step)
        candidates, number = candidates_with(graph, step)
        return replace(graph, budget=budget.of(candidates.baseline_peak())), candidates, number

    def fit(sizes: SizeRange, searches: Iterable[Search]) -> Decision | None:
        graph, candidates, number = in_step(sizes)
        if graph.budget.bytes is None or not (selection := candidates.within(graph.budget.bytes, searches)):
            return None
        choice, calls = selection.choices[number], sum(stage.graph == number for stage in candidates.stages)
        limit = choice.plan.peak_bytes + (graph.budget.bytes - selection.peak) // calls
        return Decision(replace(graph, choice=choice), limit=limit)

    if goal is Goal.STEP_PEAK and new.attempt <= MOST_ATTEMPTS:
        for ranges, searches in ((wide, [Search.FASTEST]), (tight, [Search.FASTEST, Search.TILED])):
            if decision := next(filter(None, (fit(sizes, searches) for sizes in ranges)), None):
                return decision
    # Nothing fits. Several calls take their lowest plans at the exact sizes, so that a refusal names the least peak.
    # One call is never refused for the code around it, so it keeps the widest range in which its own peak fits.
    for sizes in tight if len(step.calls) == 1 else tight[-1:]:
        graph, candidates, number = in_step(sizes)
        graph = replace(graph, choice=candidates.lowest().choices[number])
        if not _is_over(graph):
            break
    return Decision(graph, fits=False)
