"""Tests graphs that outlive a backward: retained ones, and forwards that are still in flight."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import remat
from tests.step.models import UNIT, Stack, batch, by_block, gradients, whole
from tests.support import measured_peak, recomputed_ops


def twice(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    model.zero_grad()
    loss.backward()


@pytest.mark.parametrize("ordinary_steps", [0, 2])
@pytest.mark.parametrize(
    ("cut", "compiler"),
    [(whole, "eager"), (by_block, "eager"), pytest.param(whole, "inductor", marks=pytest.mark.slow)],
)
def test_a_retained_graph_holds_the_budget_from_its_second_step(cut, compiler, ordinary_steps):
    plain, x, budget = Stack(), batch(), 28 * UNIT
    model = cut(copy.deepcopy(plain), budget=budget, compiler=compiler)
    for _ in range(ordinary_steps):
        model(x).backward()
    for _ in range(2):
        twice(model, x)
    assert measured_peak(model, lambda: twice(model, x)) <= remat.report().peak_bytes <= budget
    assert recomputed_ops()
    twice(plain, x)
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_a_budget_that_only_a_freed_graph_fits_is_refused_with_one_that_holds():
    model, x = whole(Stack(), budget="min"), batch()
    model(x).backward()
    model = whole(Stack(), budget=remat.report().peak_bytes)
    with pytest.raises(remat.BudgetError) as refused:
        for _ in range(2):
            twice(model, x)
    model = whole(Stack(), budget=refused.value.lowest_peak_bytes)
    for _ in range(2):
        twice(model, x)
    assert measured_peak(model, lambda: twice(model, x)) <= refused.value.lowest_peak_bytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_flight_is_run_again_with_the_plan_of_its_forward(reentrant):
    plain, x = Stack(4), batch().requires_grad_()
    model = by_block(copy.deepcopy(plain), budget=64 * UNIT)

    def forward(stack):
        h = x
        for block in stack.blocks:
            h = checkpoint(block, h, use_reentrant=reentrant)
        return h.square().mean()

    for stack in (plain, model):
        in_flight = [forward(stack)]
        for _ in range(4):
            in_flight.append(forward(stack))
            in_flight.pop(0).backward()
    torch.testing.assert_close(gradients(model.blocks), gradients(plain.blocks))
