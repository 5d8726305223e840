"""Each case matches eager PyTorch, at three budgets and under both compilers."""

import functools
from dataclasses import dataclass

import pytest
import torch

import remat
from tests.exact import cases_of_state, cases_of_structure  # noqa: F401 (they fill CASES)
from tests.exact.cases import CASES
from tests.exact.checks import assert_close, ignore_overruled
from tests.support import recomputed_ops

pytestmark = ignore_overruled
EAGER_DRAWS = {"fallback_random": True}
# This one tests a safeguard that only Inductor needs: a value that the backward compares is computed once.
QUICK_INDUCTOR = ("maximum_of_transcendental_values",)


@dataclass(frozen=True)
class Run:
    results: list
    peak_bytes: int
    recomputed: list[str]


def results_of(name, compile_):
    torch.compiler.reset()
    torch.manual_seed(0)
    return CASES[name].run(compile_)


def run_under_remat(name, **options):
    def compile_(function, fullgraph=True, **settings):
        return torch.compile(function, backend="remat", options=options, fullgraph=fullgraph, **settings)

    return Run(results_of(name, compile_), remat.report().peak_bytes, recomputed_ops())


@functools.cache
def run_at(name, compiler, budget):
    draws = {"inductor": EAGER_DRAWS} if compiler == "inductor" and CASES[name].random else {}
    return run_under_remat(name, compiler=compiler, budget=budget, **draws)


def assert_matches_eager(name, run):
    assert_close(run.results, results_of(name, lambda function, **_: function), CASES[name].dtype)


def test_there_are_forty_cases():
    assert len(CASES) == 40


@pytest.mark.parametrize(
    ("name", "compiler"),
    [(name, "eager") for name in CASES]
    + [pytest.param(name, "inductor", marks=() if name in QUICK_INDUCTOR else pytest.mark.slow) for name in CASES],
)
def test_a_case_matches_eager_at_its_lowest_peak(name, compiler):
    run = run_at(name, compiler, "min")
    assert_matches_eager(name, run)
    assert run.recomputed or not CASES[name].recomputes


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_case_matches_eager_at_the_default_budget(name, compiler):
    assert_matches_eager(name, run_at(name, compiler, "auto"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_case_matches_eager_midway_between_those_peaks(name, compiler):
    peaks = [run_at(name, compiler, budget).peak_bytes for budget in ("min", "auto")]
    budget = sum(peaks) // 2 + 1
    run = run_at(name, compiler, budget)
    assert_matches_eager(name, run)
    assert run.peak_bytes <= budget


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.random])
def test_a_random_case_is_unchanged_by_recomputation_from_inductors_own_seeds(name):
    run = run_under_remat(name, budget="min", recompute="*")
    reference = run_under_remat(name, keep="*")
    assert run.recomputed and not reference.recomputed
    assert_close(run.results, reference.results)
