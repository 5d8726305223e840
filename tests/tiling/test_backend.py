"""Tests tiling as a user meets it, under a budget that recomputation alone cannot meet."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import remat
from remat.backend import coordinator_for
from tests.support import WithLoss

ROWS, HIDDEN, VOCABULARY = 512, 16, 2048
LOGITS_BYTES = ROWS * VOCABULARY * 4


class Head(torch.nn.Module):
    def __init__(self, returns_logits: bool):
        super().__init__()
        torch.manual_seed(0)
        self.returns_logits = returns_logits
        self.embed = torch.nn.Embedding(VOCABULARY, HIDDEN)
        self.head = torch.nn.Linear(HIDDEN, VOCABULARY)
        self.tokens = torch.randint(VOCABULARY, (2, ROWS // 2))

    def forward(self):
        logits = self.head(self.embed(self.tokens))
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), self.tokens[:, 1:].flatten())
        return loss, logits if self.returns_logits else None


def compiled(model, budget, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="remat", options={"budget": budget, "compiler": "eager", **options})


def gradients(model, forward, objective=lambda loss, logits: loss):
    outputs = forward()
    return torch.autograd.grad(objective(*outputs), list(model.parameters()))


def assert_close(actual, expected):
    for tiled, untiled in zip(actual, expected, strict=True):
        assert (tiled - untiled).norm() <= 1e-5 * untiled.norm()


@pytest.mark.parametrize(("returns_logits", "budget"), [(False, LOGITS_BYTES), (True, 2 * LOGITS_BYTES)])
def test_tiles_fit_a_budget_below_the_floor_of_recomputation(returns_logits, budget):
    model = Head(returns_logits)
    forward = compiled(model, budget)

    assert_close(gradients(model, forward), gradients(model, model))
    assert remat.measure(lambda: gradients(model, forward)).peak_bytes <= budget


def test_tiles_that_repeat_more_than_a_plan_that_fits_are_not_made():
    def block():
        return torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 64))

    model = WithLoss(torch.nn.Sequential(block(), block(), block()))
    compiled(model, "90%")(torch.randn(512, 64)).backward()
    coordinator = coordinator_for({"mode": None, "budget": "90%", "compiler": "eager"})
    (call,) = coordinator.planner.settled(coordinator.history.latest).planned
    variants = call.graph.program.variants(call.conditions)
    assert call.plan.extra_seconds > 0 and len(variants.so_far) == 1

    candidates = variants.candidates(call.conditions)
    tiled = list(itertools.takewhile(bool, map(candidates.variant, itertools.count(1))))
    assert tiled
    for variant in tiled:
        added = variant.frontier.fastest.seconds - candidates.baseline.seconds
        assert call.plan.extra_seconds < candidates.added_seconds(variant.number) <= added


def test_without_tiles_that_budget_is_refused():
    with pytest.raises(remat.BudgetError):
        compiled(Head(returns_logits=False), LOGITS_BYTES, tile=False)()


def test_a_caller_can_differentiate_through_the_returned_logits():
    def objective(loss, logits):
        return loss + logits.sin().mean()

    model = Head(returns_logits=True)
    forward = compiled(model, 2 * LOGITS_BYTES)

    assert_close(gradients(model, forward, objective), gradients(model, model, objective))


def test_a_caller_can_overwrite_the_returned_logits_before_the_backward():
    def objective(loss, logits):
        logits.detach().zero_()
        return loss

    model = Head(returns_logits=True)
    forward = compiled(model, 2 * LOGITS_BYTES)

    assert_close(gradients(model, forward, objective), gradients(model, model))
