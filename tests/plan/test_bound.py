import math
import random

import pytest

from bench.suites.optimum import bound_over_optimum
from remat.plan.search.bound import least_peak
from remat.plan.search.frontier import LARGE_GRAPH_EFFORT, Frontier
from tests.plan.graphs import awkward_graph, chain


def test_each_result_that_does_not_fit_costs_its_op_again():
    # At the peak the second gradient is made from the first, beside five results. Each takes 4 bytes.
    bound = Frontier(chain(6)).bound
    assert [bound.seconds(budget) - 12 for budget in (28, 24, 20)] == pytest.approx([0, 1, 2], abs=0.01)


def test_no_plan_fits_below_one_op_and_its_inputs():
    assert least_peak(chain(4)) == 12
    assert Frontier(chain(4)).bound.seconds(11) == math.inf


def test_no_plan_of_an_awkward_graph_beats_the_bound():
    raised = 0
    for seed in range(60):
        graph = awkward_graph(random.Random(seed), 8)
        frontier = Frontier(graph, effort=LARGE_GRAPH_EFFORT)
        bound = frontier.bound
        for plan in frontier.plans():
            assert least_peak(graph) <= plan.peak_bytes
            assert bound.seconds(plan.peak_bytes) <= plan.seconds + 1e-9
            raised += bound.seconds(plan.peak_bytes) > frontier.baseline.seconds
    assert raised > 20


@pytest.mark.parametrize("graphs", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_bound_is_never_above_the_optimum_and_is_a_good_part_of_it(graphs):
    pairs = list(map(bound_over_optimum, range(graphs)))
    assert all(bound <= optimum + 1e-6 for bound, optimum in pairs)
    assert sum(bound for bound, _ in pairs) > 0.4 * sum(optimum for _, optimum in pairs)
