"""Tests the memory of a step at each of its moments, and the plans that its calls are given."""

from dataclasses import replace

import numpy as np

from remat.plan.budget import Limit
from remat.plan.candidates import Candidates, Variant
from remat.plan.giving_back import restricted
from remat.plan.graph import Action, Kind
from remat.plan.search.allotment import CallGroup, allot
from remat.plan.stages import CallCost, Moment, Moments, Phase, Stage
from remat.plan.step import SizedGraph, StepModel, plan_step
from tests.plan.graphs import chain

# Each has a forward peak, held bytes, a backward peak and seconds.
SAVING, RECOMPUTING = CallCost(10, 10, 12, 1.0), CallCost(4, 1, 12, 2.0)


def order(text):
    phases = {"f": Phase.FORWARD, "b": Phase.BACKWARD, "x": Phase.FREED}
    return [Moment(int(word[1:]), phases[word[0]]) for word in text.split()]


def picks(costs, limit, **options):
    groups = [CallGroup([index], np.array(offers, dtype=float)) for index, offers in enumerate(costs)]
    return allot(Moments([Stage(0)] * len(costs)), groups, limit, **options)


def stack(depth=8):
    """Return a chain in which each layer's backward reads the layer's result, and the last result is an output."""
    graph = chain(depth)
    values = [replace(value, kind=Kind.OUTPUT) if n == depth else value for n, value in enumerate(graph.values)]
    return replace(graph, values=tuple(values))


def part(graph=None):
    variant = Variant(graph or stack())
    return SizedGraph(Candidates(lambda number: None if number else variant))


def test_every_call_but_the_last_adds_what_it_holds():
    moments = Moments([Stage(0)] * 4)
    assert [moments.peak(dict.fromkeys(range(4), cost)) for cost in (SAVING, RECOMPUTING)] == [3 * 10 + 12, 3 * 1 + 12]


def test_only_the_calls_that_are_in_flight_together_add_up():
    def peak(text):
        return Moments([Stage(0)] * 4, order(text)).peak(dict.fromkeys(range(4), SAVING))

    assert peak("f0 f1 f2 f3 b0 b1 b2 b3") == 3 * 10 + 12
    assert peak("f0 f1 b0 f2 b1 f3 b2 b3") == 10 + 12
    assert peak("f0 x0 f1 x1 f2 x2 f3 b3") == 12


def test_gradients_of_later_stages_are_live_in_the_backward_of_earlier_ones():
    assert Moments([Stage(0), Stage(None, gradient_bytes=100)]).peak({0: SAVING}) == 100 + 12


def test_a_retained_call_holds_its_values_to_the_end():
    assert Moments([Stage(0), Stage(0, retained=True)]).peak({0: RECOMPUTING._replace(held_bytes=0), 1: SAVING}) == 22


def test_each_call_has_its_own_plan_and_the_last_ones_keep_most():
    assert [picks([[SAVING, RECOMPUTING]] * 4, limit) for limit in (42, 41, 24)] == [
        [0, 0, 0, 0],
        [1, 0, 0, 0],
        [1, 1, 0, 0],
    ]


def test_memory_goes_to_the_call_that_saves_most_time_with_it():
    assert picks([[SAVING, CallCost(4, 1, 12, 9.0)], [SAVING, RECOMPUTING], [SAVING, RECOMPUTING]], 1 + 10 + 12) == [
        0,
        1,
        0,
    ]


def test_a_call_whose_step_is_unknown_holds_little_even_at_a_higher_peak():
    assert picks([[SAVING, CallCost(4, 1, 15, 2.0)]], 100, holds_least=True) == [1]


def test_a_lower_limit_never_gives_a_faster_step_and_one_out_of_reach_gives_the_lowest_peak():
    model = StepModel({0: part()}, [Stage(0)] * 3)
    lowest = plan_step(model, Limit()).peak_bytes
    found = [plan_step(model, Limit(limit)) for limit in range(model.baseline_peak, lowest - 1, -4)]
    seconds = [sum(choice.plan.seconds for choice in each.choices.values()) for each in found]
    assert all(each.fits for each in found) and seconds == sorted(seconds) and seconds[0] < seconds[-1]
    refused = plan_step(model, Limit(lowest - 1))
    assert not refused.fits and refused.peak_bytes == lowest


def test_a_guess_holds_least_unless_the_fastest_plans_take_little_of_the_limit():
    def held(limit):
        model = StepModel({0: part()}, [Stage(0)] * 2, share_for_a_guess=1 / 4)
        return sum(choice.plan.held_bytes for choice in plan_step(model, Limit(limit)).choices.values())

    baseline = StepModel({0: part()}, [Stage(0)] * 2).baseline_peak
    assert held(2 * baseline) < held(4 * baseline) == 2 * part().candidates.baseline.held_bytes


def test_a_call_that_gives_memory_back_saves_only_values_that_it_still_holds():
    graph = stack()
    still_held = {0, 2, 4, 6, 8}
    candidates = part(restricted(graph, still_held, set(), set(), set())).candidates
    for plan in (candidates.fastest().plan, candidates.lowest().plan):
        reruns = {graph.ops[index].outputs[0] for action, index in plan.schedule if action is Action.RERUN}
        assert reruns >= {1, 3, 5, 7} and plan.held_bytes <= 4 * len(still_held)
