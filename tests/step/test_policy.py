"""The policy as tables. Plans are written by hand, so nothing here needs torch or runs a search."""

from dataclasses import dataclass, replace

import pytest

from remat.plan.allot import Cost, Stage
from remat.plan.budget import Budget
from remat.plan.graph import Graph, Plan, Value
from remat.plan.memory.audit import Footprint
from remat.plan.select import Candidates, Choice, Variant
from remat.step import policy
from remat.step.records import Compilation, Frame, Goal, GraphRecord, Phase, Scope, SizeRange, StepRecord, Verdict

# For each row of input: the bytes held between forward and backward, the peak, and the seconds.
PLANS = {"fast": (100, 120, 1.0), "middle": (40, 80, 1.2), "frugal": (10, 70, 1.5), "lowest": (20, 60, 2.0)}


def plan(name, rows=1):
    held, peak, seconds = PLANS[name]
    return Plan((name,), held * rows, held * rows, peak * rows, seconds, seconds - 1, 0)


@dataclass(frozen=True)
class WrittenFrontier:
    rows: int
    least_peak = 0

    def plans(self):
        return [plan(name, self.rows) for name in PLANS]

    def within(self, budget):
        return next((found for found in self.plans() if found.peak_bytes <= budget), None)

    fastest = baseline = property(lambda self: plan("fast", self.rows))
    lowest = property(lambda self: plan("lowest", self.rows))


def sizes(rows=None):
    """`rows` is the bound of a symbolic size."""
    variant = Variant(Graph((Value("x", 0, shape=(rows or 1,)),), ()))
    vars(variant).update(dict.fromkeys(["frontier", "frontier_in_step"], WrittenFrontier(rows or 1)))
    bounds = {"rows": rows} if rows else {}
    return SizeRange(Candidates(lambda number: None if number else variant), bounds, bounds)


def budget_of(given):
    return Budget("min") if given == "min" else Budget("share" if given <= 1 else "bytes", given)


def compilation(scope, key=0, **fields):
    fixed = sizes()
    return replace(Compilation(Frame(key, "graph", scope), fixed, [fixed], [fixed], fixed), **fields)


def graph(name, phase, key=0, rows=None, **fields):
    of = sizes(rows)
    choice = Choice(of.candidates.untiled, plan(name, rows or 1))
    return GraphRecord(Frame(key, "graph", Scope.PART), of, choice, Budget("min"), phase, **fields)


def blocks(record, calls=4, **fields):
    """All calls but the last add what they hold: four peak at 420 when fast, 200, 100 when frugal, and 120."""
    return StepRecord([record], [Stage(0)] * calls, **fields)


def with_head(record, size=50):
    """One call, and then uncompiled code that takes `size` on top of what the call holds."""
    return StepRecord([record], [Stage(0), Stage(None, Cost(size, size, size))])


def name_of(decision):
    return decision.record.choice.plan.schedule[0]


@pytest.mark.parametrize(
    ("scope", "budget", "chosen", "phase", "fits"),
    [
        (Scope.WHOLE, 120, "fast", Phase.INITIAL, True),
        (Scope.WHOLE, 119, "middle", Phase.INITIAL, True),
        (Scope.WHOLE, 59, "lowest", Phase.INITIAL, False),
        (Scope.WHOLE, 0.7, "middle", Phase.INITIAL, True),  # 84 of 120
        (Scope.WHOLE, "min", "lowest", Phase.INITIAL, False),
        (Scope.UNKNOWN, 120, "frugal", Phase.PROVISIONAL, True),
        (Scope.PART, 120, "frugal", Phase.PROVISIONAL, True),
        (Scope.PART, 65, "lowest", Phase.PROVISIONAL, True),
        (Scope.PART, 59, "frugal", Phase.PROVISIONAL, False),
        (Scope.PART, 128 * 120, "fast", Phase.INITIAL, True),
        (Scope.PART, "min", "frugal", Phase.PROVISIONAL, True),
        (Scope.PART, 0.7, "middle", Phase.PROVISIONAL, True),
    ],
)
def test_a_graph_that_no_step_has_run(scope, budget, chosen, phase, fits):
    decision = policy.decide(compilation(scope), budget_of(budget))
    assert (name_of(decision), decision.record.phase, decision.fits) == (chosen, phase, fits)


@pytest.mark.parametrize(
    ("budget", "chosen", "bound"),
    [(64 * 120, "fast", 64), (16 * 120, "fast", 16), (4 * 80, "middle", 4), (3 * 60, "lowest", 3)],
)
def test_a_wide_range_is_taken_if_it_is_free_and_a_narrower_one_if_nothing_else_fits(budget, chosen, bound):
    new = compilation(Scope.WHOLE, exact=sizes(3), wide=[sizes(64), sizes(16)], tight=[sizes(4), sizes(3)])
    decision = policy.decide(new, budget_of(budget))
    assert (name_of(decision), decision.record.range.bounds) == (chosen, {"rows": bound})


@pytest.mark.parametrize(("attempt", "chosen"), [(2, "frugal"), (4, "lowest")])
def test_another_attempt_sets_the_overshoot_aside(attempt, chosen):
    new = compilation(Scope.WHOLE, attempt=attempt, audits={plan("middle"): Footprint(40, 40, 95)})
    assert name_of(policy.decide(new, budget_of(90))) == chosen  # 90 less 15 leaves 75


@pytest.mark.parametrize(
    ("scope", "budget", "compiled_peak", "verdict"),
    [
        (Scope.WHOLE, 90, 90, Verdict.ACCEPT),
        (Scope.WHOLE, 90, 91, Verdict.RETRY),
        (Scope.WHOLE, 59, 60, Verdict.REFUSE),
        (Scope.WHOLE, 59, 58, Verdict.ACCEPT),
        (Scope.PART, 59, 70, Verdict.WARN),
        (Scope.PART, 0.1, 70, Verdict.ACCEPT),
        (Scope.WHOLE, "min", 999, Verdict.ACCEPT),
    ],
)
def test_compiled_code(scope, budget, compiled_peak, verdict):
    decision = policy.decide(compilation(scope), budget_of(budget))
    compiled = replace(decision.record, audits={decision.record.choice.plan: Footprint(0, 0, compiled_peak)})
    assert policy.check(decision, compiled) is verdict


KEEP, REPLAN, WAIT, REFUSE = (set(), False, False), ({0}, False, False), (set(), False, True), (set(), True, True)
TWICE = [Stage(0), Stage(0)]


@pytest.mark.parametrize(
    ("step", "budget", "goal", "outcome"),
    [
        (blocks(graph("frugal", Phase.PROVISIONAL)), 200, Goal.STEP_PEAK, REPLAN),
        (blocks(graph("frugal", Phase.PROVISIONAL)), 199, Goal.STEP_PEAK, KEEP),
        (blocks(graph("frugal", Phase.SETTLED)), 420, Goal.STEP_PEAK, KEEP),
        (blocks(graph("fast", Phase.INITIAL)), 419, Goal.STEP_PEAK, REPLAN),
        (blocks(graph("lowest", Phase.INITIAL)), "min", Goal.STEP_PEAK, REPLAN),
        (blocks(graph("frugal", Phase.PROVISIONAL)), "min", Goal.STEP_PEAK, KEEP),
        (with_head(graph("lowest", Phase.INITIAL), 100), "min", Goal.STEP_PEAK, REPLAN),  # 120, and 110 when frugal
        (with_head(graph("frugal", Phase.PROVISIONAL), 100), "min", Goal.STEP_PEAK, KEEP),
        (with_head(graph("lowest", Phase.INITIAL), 0), "min", Goal.OWN_PEAK, KEEP),
        # Nothing fits: first the lowest plans, then a refusal, but never in the first step.
        (blocks(graph("fast", Phase.INITIAL)), 99, Goal.LOWEST_PEAK, REPLAN),
        (blocks(graph("frugal", Phase.PROVISIONAL)), 99, Goal.LOWEST_PEAK, WAIT),
        (blocks(graph("frugal", Phase.SETTLED)), 99, Goal.LOWEST_PEAK, REFUSE),
        (blocks(graph("middle", Phase.LOWEST)), 99, Goal.LOWEST_PEAK, REFUSE),
        (blocks(graph("fast", Phase.SETTLED, replans=2)), 200, Goal.LOWEST_PEAK, REPLAN),
        # It is planned for 4 rows and called with 2, where it would take 200.
        (blocks(graph("frugal", Phase.SETTLED, rows=4), headroom={0: 2}), 200, Goal.STEP_PEAK, REPLAN),
        (blocks(graph("frugal", Phase.PROVISIONAL), calls=1), 120, Goal.OWN_PEAK, REPLAN),
        (blocks(graph("fast", Phase.INITIAL), calls=1), 120, Goal.OWN_PEAK, KEEP),
        (with_head(graph("fast", Phase.INITIAL)), 150, Goal.STEP_PEAK, KEEP),
        (with_head(graph("fast", Phase.INITIAL)), 149, Goal.STEP_PEAK, REPLAN),
        (with_head(graph("frugal", Phase.SETTLED), 500), 120, Goal.STEP_PEAK, KEEP),  # never refused for its head
        # The calls fit, and only what was measured between them does not.
        (
            StepRecord([graph("frugal", Phase.LOWEST)], [*TWICE, Stage(None, Cost(500, 0, 0))]),
            99,
            Goal.LOWEST_PEAK,
            KEEP,
        ),
        (blocks(graph("fast", Phase.SETTLED), retains=True), 999, Goal.STEP_PEAK, REPLAN),
    ],
)
def test_a_step_that_has_run(step, budget, goal, outcome):
    revision = policy.review(step, budget_of(budget))
    assert (revision.goal, (revision.stale, revision.refuse, revision.review_again)) == (goal, outcome)


def stale(name, key=0, was=Phase.PROVISIONAL):
    return graph(name, Phase.STALE, key, previous_phase=was)


TWO = [Stage(0), Stage(1)]  # peaks at what the first graph holds plus the second's peak


@pytest.mark.parametrize(
    ("step", "key", "goal", "budget", "chosen", "phase"),
    [
        (blocks(stale("frugal")), 0, Goal.STEP_PEAK, 420, "fast", Phase.SETTLED),
        (blocks(stale("frugal")), 0, Goal.STEP_PEAK, 200, "middle", Phase.SETTLED),
        (blocks(stale("frugal")), 0, Goal.STEP_PEAK, 0.5, "middle", Phase.SETTLED),  # 210 of 420
        (blocks(stale("fast")), 0, Goal.LOWEST_PEAK, 99, "frugal", Phase.LOWEST),
        (blocks(stale("middle", was=Phase.SETTLED)), 0, Goal.STEP_PEAK, 420, "middle", Phase.SETTLED),
        # The second graph keeps its peak of 120, or may be changed too.
        (
            StepRecord([stale("frugal"), graph("fast", Phase.SETTLED, 1)], TWO),
            0,
            Goal.STEP_PEAK,
            159,
            "frugal",
            Phase.SETTLED,
        ),
        (StepRecord([stale("frugal"), stale("fast", 1)], TWO), 0, Goal.STEP_PEAK, 159, "middle", Phase.SETTLED),
        # The first graph has been compiled again already, and holds 100.
        (
            StepRecord([replace(stale("frugal"), successor=graph("fast", Phase.SETTLED)), stale("frugal", 1)], TWO),
            *(1, Goal.STEP_PEAK, 180, "middle", Phase.SETTLED),
        ),
    ],
)
def test_a_graph_that_is_compiled_again(step, key, goal, budget, chosen, phase):
    decision = policy.decide(compilation(Scope.PART, key), budget_of(budget), step, goal)
    assert (name_of(decision), decision.record.phase, decision.record.replans) == (chosen, phase, 1)


@pytest.mark.parametrize("attempt", [1, 4])
@pytest.mark.parametrize("head", [20, 50, 500])
@pytest.mark.parametrize("budget", [60, 90, 120, 149])
def test_planning_again_comes_to_an_end(budget, head, attempt):
    """At attempt 4 every compilation has overshot three times, so the plan that a review asks for is never taken."""
    new, budget = compilation(Scope.WHOLE, attempt=attempt), budget_of(budget)
    record, compilations = policy.decide(new, budget).record, 1
    while (revision := policy.review(with_head(record, head), budget)).stale and compilations < 10:
        step = with_head(replace(record, phase=Phase.STALE, previous_phase=record.phase), head)
        record, compilations = policy.decide(new, budget, step, revision.goal).record, compilations + 1
    assert compilations <= 3


@pytest.mark.parametrize(("held", "verdict"), [(43, Verdict.ACCEPT), (44, Verdict.RETRY)])
def test_a_part_may_overshoot_as_far_as_its_step_has_room(held, verdict):
    step = blocks(stale("frugal"))
    decision = policy.decide(compilation(Scope.PART), budget_of(3 * 43 + 80), step, Goal.STEP_PEAK)
    compiled = replace(decision.record, audits={plan("middle"): Footprint(held, held, 80)})
    assert policy.check(decision, compiled, step) is verdict


@pytest.mark.parametrize(
    ("earlier", "keeps"),
    [
        (blocks(graph("fast", Phase.SETTLED), 5), True),
        (blocks(graph("fast", Phase.SETTLED), 4), False),
        (blocks(stale("fast"), 3), True),
        (blocks(replace(stale("fast"), successor=graph("frugal", Phase.SETTLED)), 3), False),
    ],
)
def test_a_frame_that_two_steps_call(earlier, keeps):
    assert policy.keeps_frame(earlier, blocks(graph("fast", Phase.SETTLED), 4), key=0) is keeps
