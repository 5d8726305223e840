import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import remat
from remat import backend
from tests.step.models import UNIT, WIDTH, Block, Stack, batch, by_block, gradients, peak, train, whole
from tests.support import recomputed_ops

BUDGET = 34 * UNIT  # Stack() takes about 45 units with nothing recomputed.


def blocks(depth=8, **options):
    return by_block(Stack(depth), **options)


def halves(depth=4, **options):
    return whole(Stack(depth, broken=True), **options)


CUTS = [pytest.param(blocks, BUDGET, id="each block"), pytest.param(halves, 19 * UNIT, id="a graph break")]


@pytest.mark.parametrize(("cut", "budget"), CUTS)
def test_graphs_share_one_budget_and_are_traced_once(cut, budget):
    model, x = cut(budget=budget), batch()
    assert train(model, x) > 0
    assert train(model, x, steps=3) == 0
    assert 0.75 * budget <= peak(model, x) <= remat.report().peak_bytes <= budget < remat.report().baseline_peak_bytes
    assert recomputed_ops()
    plain = Stack(len(model.blocks))
    plain.load_state_dict(model.state_dict())
    train(plain, x)
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_the_first_step_holds_little():
    model, x = blocks(budget=BUDGET), batch()
    model(x)
    assert peak(model, x) <= 0.75 * BUDGET


def test_a_model_that_is_one_graph_compiles_once():
    assert train(whole(Stack(4), budget=19 * UNIT), batch(), steps=3) == 1
    assert recomputed_ops()


def test_blocks_with_memory_to_spare_compile_once_and_repeat_no_product():
    assert train(blocks(), batch(), steps=3) == 1
    assert remat.report().graphs[0].calls == 8
    assert remat.report().extra_flops == 0


@pytest.mark.parametrize("cut", [blocks, halves])
def test_an_impossible_budget_is_refused_from_the_second_step_with_one_that_holds(cut):
    model, x = cut(budget=UNIT), batch()
    with pytest.warns(UserWarning, match="This step needs"):
        train(model, x)
    for _ in range(2):
        with pytest.raises(remat.BudgetError, match="lowest peak") as refused:
            train(model, x)
    lowest = refused.value.lowest_peak_bytes
    model = cut(budget=lowest)
    train(model, x, steps=2)
    assert train(model, x) == 0
    assert peak(model, x) <= lowest < 20 * UNIT


def test_the_last_blocks_of_a_stack_keep_more_than_the_first():
    model, x = blocks(budget=BUDGET), batch()
    train(model, x, steps=2)
    loss = model(x)
    (coordinator,) = backend._coordinators.values()
    held = [call.plan.held_bytes for call in coordinator.step.calls]
    loss.backward()
    assert held == sorted(held) and held[0] < held[-1]


def test_a_share_is_of_the_whole_step():
    model, x = blocks(budget="75%"), batch()
    train(model, x, steps=2)
    report = remat.report()
    assert report.budget_bytes == int(0.75 * report.baseline_peak_bytes)
    assert peak(model, x) <= report.budget_bytes
    assert recomputed_ops()


def test_min_holds_little_more_than_the_input_of_each_block():
    model, x = blocks(budget="min"), batch()
    train(model, x, steps=2)
    assert train(model, x) == 0
    assert peak(model, x) <= (8 + 9) * UNIT


def test_min_stops_recomputing_once_the_peak_turns_out_to_be_a_gradient():
    model, tokens = Stack(2, broken=True), torch.zeros(512, dtype=torch.long)
    model.stem = nn.Embedding(2**15, 32)
    loss = whole(model, budget="min")(tokens)
    assert recomputed_ops()
    loss.backward()
    train(model, tokens, steps=2)
    assert not recomputed_ops()


@pytest.mark.slow
def test_graphs_share_one_budget_under_inductor():
    model, x = halves(budget=19 * UNIT, compiler="inductor"), batch()
    train(model, x, steps=2)
    assert train(model, x) == 0
    assert peak(model, x) <= 19 * UNIT
    assert recomputed_ops()


def test_evaluations_do_not_disturb_a_step():
    model, x = blocks(budget=BUDGET), batch()
    train(model, x, steps=2)
    before = peak(model, x)
    with torch.no_grad():
        model(batch(2048))
    model(x)
    assert train(model, x, steps=2) == 0
    assert peak(model, x) == before
    assert remat.report().graphs[0].calls == 8


def test_another_model_with_equal_options_has_the_whole_budget_too():
    first, second, x = blocks(budget=BUDGET), halves(budget=BUDGET), batch()
    for model in (first, second, first, second):
        train(model, x)
    assert train(first, x) + train(second, x) == 0
    assert remat.report().extra_flops == 0
    assert 0.75 * BUDGET <= peak(first, x) <= BUDGET


def test_two_models_that_share_compiled_code_both_fit_and_settle():
    shallow, deep, x = blocks(4, budget=BUDGET), blocks(12, budget=BUDGET), batch()
    for model in (shallow, deep) * 3:
        train(model, x)
    assert sum(train(model, x) for model in (shallow, deep) * 2) == 0
    assert max(peak(shallow, x), peak(deep, x)) <= BUDGET


def test_a_refused_model_does_not_stop_a_smaller_one_of_its_class():
    deep, shallow, x = blocks(40, budget=BUDGET), blocks(4, budget=BUDGET), batch()
    with pytest.raises(remat.BudgetError):
        train(deep, x, steps=2)
    train(shallow, x, steps=2)
    assert peak(shallow, x) <= BUDGET


def test_a_model_that_is_gone_is_freed_and_no_longer_counted():
    model, x = blocks(12, budget=BUDGET), batch()
    train(model, x, steps=2)
    assert recomputed_ops()
    weight = weakref.ref(model.blocks[0].up.weight)
    model = blocks(3, budget=BUDGET)
    gc.collect()
    assert weight() is None
    train(model, x, steps=2)
    assert remat.report().extra_flops == 0


def test_a_steady_loop_reads_the_autograd_graph_no_more(monkeypatch):
    model, x = blocks(budget=BUDGET), batch()
    train(model, x, steps=2)
    monkeypatch.delattr("remat.step.measuring.ObservedBackwards")
    assert train(model, x, steps=2) == 0


def test_a_block_inside_a_checkpoint_keeps_its_plan_through_the_backward():
    block, x = whole(Block(), budget=20 * UNIT), batch().requires_grad_()
    plain = copy.deepcopy(block.up.weight), copy.deepcopy(block.down.weight)
    for _ in range(3):
        block.zero_grad()
        checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False).sum().backward()
    for _ in range(2):
        x = x + F.linear(F.linear(x, plain[0]).sin(), plain[1])
    torch.testing.assert_close(gradients(block), list(torch.autograd.grad(x.sum(), plain)))


def test_planning_again_uses_none_of_dynamos_limit():
    model, x = blocks(budget=BUDGET), batch()
    with torch._dynamo.config.patch(recompile_limit=1), warnings.catch_warnings(action="ignore"):
        assert train(model, x, steps=3) == 1
        assert peak(model, x) <= BUDGET


class WithHead(nn.Module):
    """One compiled graph, and then an uncompiled head whose logits take `units`."""

    def __init__(self, units, **options):
        super().__init__()
        body = nn.Sequential(*(Block() for _ in range(4)))
        self.body = torch.compile(body, backend="remat", options={"compiler": "eager", **options})
        self.head = nn.Linear(WIDTH, units * WIDTH)

    def forward(self, x):
        return F.cross_entropy(self.head(self.body(x)), torch.zeros(len(x), dtype=torch.long))


def test_a_single_graph_makes_room_for_an_uncompiled_loss():
    model, x = WithHead(6, budget=30 * UNIT), batch()
    train(model, x, steps=2)
    assert train(model, x) == 0
    assert peak(model, x) <= 30 * UNIT
    assert recomputed_ops()


def test_a_single_graph_is_warned_of_and_never_refused_for_uncompiled_code():
    model, x = WithHead(64, budget=30 * UNIT), batch()
    with pytest.warns(UserWarning, match="Most of this step's memory"):
        train(model, x, steps=2)
    assert train(model, x, steps=2) == 0


def test_a_part_that_turns_out_to_be_the_only_graph_is_refused_by_its_own_peak():
    model, x = WithHead(1, budget=UNIT), batch()
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(remat.BudgetError) as refused:
            train(model, x, steps=2)
        model = WithHead(1, budget=refused.value.lowest_peak_bytes)
        train(model, x, steps=3)
    assert train(model, x) == 0


def test_a_model_with_its_own_checkpointing_on_is_warned_of():
    model = whole(Stack(2))
    model.blocks[0].gradient_checkpointing = True
    with pytest.warns(UserWarning, match="gradient_checkpointing_disable"):
        train(model, batch())


def test_the_plans_of_a_model_with_a_graph_break_are_those_that_the_design_page_gives():
    model, x, held, is_guess = halves(budget=19 * UNIT), batch(), [], []
    for _ in range(3):
        loss = model(x)
        (coordinator,) = backend._coordinators.values()
        held.append([call.plan.held_bytes for call in coordinator.step.calls])
        is_guess.append(coordinator.step.forecast.is_guess)
        loss.backward()
    assert is_guess == [True, False, False] and held[1] == held[2]
    assert sum(held[0]) < sum(held[1]) and len(held[0]) == 2
    assert recomputed_ops()
