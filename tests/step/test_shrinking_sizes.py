"""Tests sizes that do not grow with their symbols, and symbols that no shape shows."""

import pytest
import sympy
import torch

import remat
from bench.harness.stock import graphs_compiled
from remat.passes.fx.sizes import Sizes
from tests.step.models import UNIT, Stack, batch
from tests.support import compiled, measured_peak, recomputed_ops

BUDGET = 16 * UNIT
# Each entry has the rows that a model is given, and values of `n`, of which the later ones give more rows.
ROWS = {
    "a suffix": (lambda x, n: x[n:], (300, 320, 10)),
    "a negative end": (lambda x, n: x[:n], (-300, -320, -10)),
    "what another tensor leaves": (lambda x, n: x[n.shape[0] :], tuple(map(torch.ones, (300, 320, 10)))),
    "a quotient": (lambda x, n: x[: 2048 // n], (16, 20, 4)),
    "a step": (lambda x, n: x[::n], (16, 20, 2, 1)),
    "a remainder": (lambda x, n: x[: n % 500 + 2], (520, 600, 490, 999)),
    "padding": (lambda x, n: torch.nn.functional.pad(x[:2], (0, 0, 0, 512 - n)), (300, 320, 10)),
}
QUICK = ("a suffix", "a remainder")


def warm_peak(model, run, *inputs):
    run(*inputs).backward()
    run(*inputs).backward()
    return measured_peak(model, lambda: run(*inputs).backward())


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        pytest.param(name, compiler, marks=() if compiler == "eager" and name in QUICK else pytest.mark.slow)
        for name in ROWS
        for compiler in ("eager", "inductor")
    ],
)
def test_the_budget_holds_where_a_smaller_symbol_gives_larger_tensors(name, compiler):
    (rows, values), model, x = ROWS[name], Stack(4), batch()
    run = compiled(lambda x, n: model(rows(x, n)), compiler, budget=BUDGET)
    assert max(warm_peak(model, run, x, n) for n in values) <= BUDGET
    assert recomputed_ops()


def test_one_trace_serves_every_value_of_an_integer():
    model, x = Stack(4), batch()
    run = compiled(lambda x, n: model(x[n:]), dynamic=True, budget=BUDGET)
    warm_peak(model, run, x, 100)
    before = graphs_compiled()
    assert max(warm_peak(model, run, x, n) for n in (400, 110, 90)) <= BUDGET
    assert graphs_compiled() == before
    assert recomputed_ops()


def test_a_declared_range_holds_the_budget_at_both_ends():
    model, x, prompt = Stack(4), batch(), torch.ones(400)
    run = compiled(lambda x, prompt: model(x[prompt.shape[0] :]), budget=BUDGET)
    torch._dynamo.mark_dynamic(prompt, 0, min=4, max=500)
    warm_peak(model, run, x, prompt)
    before = graphs_compiled()
    assert warm_peak(model, run, x, torch.ones(4)) <= BUDGET
    assert graphs_compiled() == before
    assert recomputed_ops()


def test_the_rows_that_data_does_not_select_are_planned_at_their_most():
    model, x = Stack(4), batch()

    def loss(x):
        return model(torch.ones(x.shape[0] + 2 - (x[:, 0] > 0).nonzero().shape[0], x.shape[1]))

    run = torch.compile(loss, backend="remat", fullgraph=True, options={"compiler": "eager", "budget": BUDGET})
    assert warm_peak(model, run, -x.abs()) <= BUDGET
    assert recomputed_ops()


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_an_input_that_is_a_view_has_symbols_for_its_offset_and_its_base(compiler):
    model, data = Stack(4), torch.randn(2000, 40, requires_grad=True)
    run = compiled(model, compiler, dynamic=True, budget=BUDGET + 8 * UNIT)
    for rows in (300, 700):
        assert warm_peak(model, run, data[7 : 7 + rows, 4:36].detach()) <= BUDGET + 8 * UNIT
        run(data[7 : 7 + rows, 4:36]).backward()
    assert recomputed_ops()


def test_a_size_has_its_maximum_over_a_range():
    n = sympy.Symbol("n", integer=True)
    sizes = Sizes({n: 90, -n: -10})
    assert [sizes(size) for size in (n, 100 - n, n * (100 - n), n % 64)] == [90, 90, 2500, 63]


def test_a_symbol_without_a_number_is_not_guessed():
    with pytest.raises(remat.RematError, match="nothing bounds u7"):
        Sizes({})(8 * sympy.Symbol("u7"))
