import random

import pytest
import torch
from torch import nn

import remat
from bench.harness.stock import graphs_compiled
from remat.passes.lowering import Lowering
from remat.step import limits
from tests.step.models import UNIT, Block, Stack, batch, by_block, notes, peak, train, whole
from tests.support import WithLoss, mlp, recomputed_ops

SETUPS = {
    "one graph": (lambda **options: whole(Stack(3), **options), 14 * UNIT, 1),
    "each block": (lambda **options: by_block(Stack(8), **options), 34 * UNIT, 1),
    "a graph break": (lambda **options: whole(Stack(4, broken=True), **options), 19 * UNIT, 2),
}


def peaks_over(model, lengths):
    """Yield each length's peak. Dynamo's tracing allocates, so a step that compiles is measured on a second run."""
    for x in map(batch, lengths):
        before = graphs_compiled()
        measured = peak(model, x)
        yield measured if graphs_compiled() == before else peak(model, x)


@pytest.mark.parametrize("name", ["one graph", "each block", pytest.param("a graph break", marks=pytest.mark.slow)])
def test_the_budget_holds_while_lengths_grow_and_is_used_at_the_longest(name):
    make, budget, graphs = SETUPS[name]
    model, before = make(budget=budget), graphs_compiled()
    peaks = list(peaks_over(model, range(96, 513, 52)))
    assert max(peaks) <= budget
    assert peaks[-1] >= 0.75 * budget
    assert recomputed_ops()
    assert sum(train(model, batch(rows)) for rows in (500, 300, 100)) == 0
    assert graphs_compiled() - before == 2 * graphs  # Dynamo traces a static graph, and then a dynamic one.
    assert not recomputed_ops()


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_two_hundred_random_lengths_never_exceed_the_budget(name):
    make, budget, graphs = SETUPS[name]
    model, before = make(budget=budget), graphs_compiled()
    assert max(peaks_over(model, random.Random(0).choices(range(96, 513), k=200))) <= budget
    assert graphs_compiled() - before == 2 * graphs


@pytest.fixture
def calls_of(monkeypatch):
    def count(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
        return calls

    return count


@pytest.mark.parametrize("name", ["one graph", "each block"])
def test_with_ample_room_a_shorter_batch_is_not_priced_until_it_is_reported(name, calls_of):
    model = SETUPS[name][0](budget="1GiB")
    for rows in (500, 512, 512, 512):
        train(model, batch(rows))
    longest, priced = remat.report().peak_bytes, calls_of(Lowering, "at")
    for rows in (300, 100, 200):
        train(model, batch(rows))
    assert not priced
    predicted = remat.report().peak_bytes
    assert priced and peak(model, batch(200)) <= predicted < 0.6 * longest


@pytest.mark.parametrize("name", ["one graph", "each block"])
def test_a_batch_a_little_shorter_keeps_a_plan_that_recomputes_and_a_much_shorter_one_does_not(name, calls_of):
    make, budget, _ = SETUPS[name]
    model = make(budget=budget)
    for rows in (500, 512, 512, 512):
        train(model, batch(rows))
    chosen = calls_of(limits, "plan_step")
    assert peak(model, batch(490)) <= remat.report().peak_bytes <= budget
    assert recomputed_ops() and not chosen
    train(model, batch(100))
    assert chosen and not recomputed_ops()


def test_a_short_batch_whose_gradients_are_freed_is_within_its_report_and_costs_a_long_one_nothing():
    model = whole(WithLoss(mlp(8, 256)), budget="30MiB")
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    for rows in (2000, *[2048] * 3, *[32] * 35):
        train(model, torch.randn(rows, 256))
    assert peak(model, torch.randn(32, 256)) <= remat.report().peak_bytes
    assert peak(model, torch.randn(2048, 256)) > 16 * 2**20  # All eight activations are saved.


def test_one_trace_serves_a_declared_range():
    model, x = whole(Stack(3), budget=14 * UNIT), batch(16)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=512)
    assert train(model, x) + train(model, batch(512)) == 1
    assert peak(model, batch(512)) <= 14 * UNIT
    assert recomputed_ops()


def test_an_unbacked_dimension_of_an_input_is_planned_for_like_any_other():
    model = whole(Stack(3), budget=14 * UNIT)
    for rows, compilations in ((100, 1), (120, 0), (512, 0)):
        x = batch(rows)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        assert train(model, x) == compilations
        assert peak(model, x) <= 14 * UNIT
    assert recomputed_ops()


def test_with_memory_to_spare_one_dynamic_graph_serves_all_lengths():
    model = whole(Stack(1))
    assert sum(train(model, batch(rows)) for rows in (8, 16, 100, 1000)) == 2


def test_an_input_that_outgrows_every_plan_is_refused_and_smaller_ones_still_run():
    model = whole(Stack(2), budget=14 * UNIT)
    train(model, batch(256))
    with pytest.raises(remat.BudgetError):
        train(model, batch(2**15))
    assert train(model, batch(256)) == 0


def test_a_share_holds_at_larger_sizes():
    model = whole(Stack(3), budget="80%")
    for rows in (128, 256, 2048):
        train(model, batch(rows))
    assert peak(model, batch(2048)) <= 0.8 * remat.report().baseline_peak_bytes
    assert recomputed_ops()


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x[x[:, 0] > 0]).sum()


def test_a_size_that_depends_on_data_is_planned_at_its_bound_and_the_report_says_so():
    model = torch.compile(Selecting(), backend="remat", fullgraph=True, options={"compiler": "eager"})
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        train(model, batch())
        assert peak(model, batch().abs()) <= remat.report().peak_bytes
    assert "data-dependent size" in notes()
    assert "512" in notes()


SELECTIONS = {
    "index": lambda x: x[x > 0],
    "masked_select": lambda x: x.masked_select(x[:, :1] > 0),
    "nonzero": lambda x: x.flatten()[(x.flatten() > 0).nonzero()[:, 0]],
    "twice": lambda x: (y := x[x > 0])[y < 9],
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_mask_of_a_symbolic_size_is_planned_to_select_every_element(selection):
    options = {"compiler": "eager", "budget": "min"}

    def loss(x):
        return SELECTIONS[selection](x).sin().cos().sin().sum()

    run = torch.compile(loss, backend="remat", fullgraph=True, dynamic=True, options=options)
    x = torch.ones(96, 48, requires_grad=True)
    run(x)
    assert remat.measure(lambda: torch.autograd.grad(run(x), x)).peak_bytes <= remat.report().peak_bytes
    assert f"is planned at its bound, {x.numel()}" in notes() and "no known bound" not in notes()


def test_dynamos_limit_is_warned_of_before_it_is_reached():
    model = whole(Stack(1))
    with torch._dynamo.config.patch(recompile_limit=3):
        train(model, batch(8))
        with pytest.warns(UserWarning, match="mark_dynamic"):
            train(model, batch(16))
