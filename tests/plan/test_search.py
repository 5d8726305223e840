import math
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.suites.optimum import compare, random_graph
from remat.plan.check import check
from remat.plan.graph import Action, Kind, Override
from remat.plan.search.frontier import (
    LARGE_GRAPH_EFFORT,
    MEDIUM_GRAPH_EFFORT,
    SMALL_GRAPH_EFFORT,
    Effort,
    Frontier,
    default_effort,
    search,
)
from tests.plan.graphs import awkward_graph, chain, graph_of, reruns


def test_a_chain_that_fits_recomputes_nothing():
    graph = chain(4)  # Four results and the first gradient take 4 bytes each, or 20 in all.
    plan = Frontier(graph).within(20)
    assert (plan.peak_bytes, plan.held_bytes, reruns(graph, plan)) == (20, 16, [])


def test_one_byte_less_recomputes_one_value_just_before_its_use():
    graph = chain(4)
    plan = Frontier(graph).within(19)
    assert (plan.peak_bytes, reruns(graph, plan)) == (16, ["f0"])
    assert [graph.ops[index].name for _, index in plan.schedule[-2:]] == ["f0", "d0"]


def test_a_budget_below_one_op_and_its_inputs_is_refused():
    frontier = Frontier(chain(4))  # A gradient, a result and the next gradient take 12 bytes.
    assert frontier.within(11) is None
    assert frontier.lowest.peak_bytes == 12


def test_the_cheaper_of_two_equal_values_is_recomputed():
    graph = graph_of(
        ("a", "x", 8, {"seconds": 10}),
        ("b", "x", 8, {"seconds": 1}),
        ("c", "a b", 1),
        ("d2", "c", 8),
        ("d1", "d2", 1),
        ("d0", "d1 a b", 1),
    )
    assert reruns(graph, Frontier(graph).within(24)) == ["b"]


def test_a_banned_op_is_never_run_again():
    graph = chain(4, ban="it is random")
    plans = Frontier(graph).plans()
    assert len(plans) > 1
    assert all("f0" not in reruns(graph, plan) for plan in plans)


def test_an_override_to_recompute_holds_with_memory_to_spare():
    graph = chain(4, override=Override.RECOMPUTE)
    frontier = Frontier(graph)
    assert reruns(graph, frontier.within(10**6)) == ["f0"]
    assert reruns(graph, frontier.baseline) == []


def test_an_expensive_value_is_offloaded_rather_than_recomputed():
    graph = chain(4, offloadable=True, seconds=50)
    plan = Frontier(graph).within(16)
    check(graph, plan)
    assert [action for action, value in plan.schedule if value == 1 and action is not Action.RUN] == [
        Action.STORE,
        Action.WAIT_STORE,
        Action.LOAD,
    ]


def test_an_output_that_the_caller_may_edit_is_copied_or_recomputed():
    graph = graph_of(
        ("y", "x", 8, {"kind": Kind.OUTPUT, "volatile": True}), ("d1", "x", 8), ("d2", "d1", 1), ("d0", "d2 y", 1)
    )
    frontier = Frontier(graph)
    assert (Action.COPY, 1) in frontier.fastest.schedule
    assert (frontier.fastest.peak_bytes, frontier.lowest.peak_bytes) == (25, 18)
    assert reruns(graph, frontier.lowest) == ["y"]


def test_an_op_that_frees_memory_moves_ahead_of_one_that_takes_it():
    graph = graph_of(("a", "x", 1), ("d3", "a", 10), ("d2", "a", 10), ("d1", "d3", 1), ("d0", "d1 d2", 1))
    frontier = Frontier(graph)
    assert (frontier.baseline.peak_bytes, frontier.within(12).extra_seconds) == (21, 0)


def test_an_op_may_write_over_an_input_that_dies():
    rows = [("a", "x", 8), ("b", "a", 8, {"overwrites": "a"}), ("d0", "b", 1)]
    assert Frontier(graph_of(*rows)).baseline.forward_peak_bytes == 8


@pytest.mark.parametrize("depth", [64, 256])
def test_a_deep_chain_needs_less_than_the_square_root_of_its_depth(depth):
    graph = chain(depth, size=1)
    plan = Frontier(graph).lowest
    check(graph, plan)
    assert plan.peak_bytes <= 1.25 * math.sqrt(depth)
    assert max(Counter(reruns(graph, plan)).values()) > 1
    assert plan.extra_seconds <= 2 * depth


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(3, 14))
def test_a_larger_budget_is_never_slower_and_never_refused(seed, depth):
    graph = random_graph(random.Random(seed), depth)
    frontier = Frontier(graph)
    budgets = range(frontier.lowest.peak_bytes, frontier.baseline.peak_bytes + 2)
    plans = [frontier.within(budget) for budget in budgets]
    assert all(max(check(graph, plan).memory) <= budget for plan, budget in zip(plans, budgets))
    assert all(tighter.seconds >= looser.seconds for tighter, looser in pairwise(plans))


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 20), st.sampled_from([0, 30]))
def test_every_plan_of_an_awkward_graph_passes_the_checker(seed, depth, gap):
    graph = awkward_graph(random.Random(seed), depth)
    for plan in Frontier(graph, gap).plans():
        assert max(check(graph, plan).memory) == plan.peak_bytes


@pytest.mark.parametrize("seed", [11, 12, 13])
def test_the_bounds_cuts_give_faster_plans_and_no_slower_one(seed):
    graph = awkward_graph(random.Random(seed), 5 + seed)
    plain, seeded = (Frontier(graph, effort=Effort(stride=0.03, bounds=bounds)) for bounds in (0, 8))
    gains = [plan.seconds - seeded.within(plan.peak_bytes).seconds for plan in plain.plans()]
    assert min(gains) >= 0 and max(gains) > 1e-9
    for plan in seeded.plans():
        check(graph, plan)


def test_a_graph_that_is_compiled_again_is_not_searched_again():
    search.cache_clear()
    for retained in (False, True):
        assert len(Frontier(replace(random_graph(random.Random(7), 40), retained=retained)).plans()) > 1
    assert search.cache_info().misses == 1


def test_the_same_graph_always_gives_the_same_plans():
    first = Frontier(random_graph(random.Random(7), 40)).plans()
    search.cache_clear()
    second = Frontier(random_graph(random.Random(7), 40)).plans()
    assert len(first) > 5
    assert first == second


def test_a_larger_graph_gets_less_effort():
    efforts = [default_effort(chain(depth)) for depth in (30, 31, 400, 401)]
    assert efforts == [SMALL_GRAPH_EFFORT, MEDIUM_GRAPH_EFFORT, MEDIUM_GRAPH_EFFORT, LARGE_GRAPH_EFFORT]


def test_the_search_finds_plans_without_the_cuts(monkeypatch):
    monkeypatch.delattr("remat.plan.search.frontier.seeds_from_cuts")
    graph = chain(8)
    plan = Frontier(graph, effort=replace(LARGE_GRAPH_EFFORT, seeds=False)).within(20)
    assert max(check(graph, plan).memory) <= 20


def test_plans_are_close_to_the_exact_optimum_at_every_effort():
    results = [compare(seed) for seed in range(6)]
    for effort in results[0]:
        assert sum(result[effort] for result in results) / len(results) <= 1.03
