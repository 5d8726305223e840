"""A step that is far under its budget is not watched at every run."""

import pytest
import torch

import remat
from remat.step.observe import GradientHistory
from tests.support import compiled, mlp


@pytest.mark.parametrize(("budget", "watched"), [("1GiB", range(16, 24)), ("100%", [80])])
def test_its_gradients_are_right_either_way(budget, watched, monkeypatch):
    calls, call = [], GradientHistory.call
    monkeypatch.setattr(GradientHistory, "call", lambda *args: calls.append(0) or call(*args))
    model, x = mlp(), torch.randn(4, 32)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    run = compiled(lambda x: model(x).sum(), budget=budget)
    for _ in range(80):
        model.zero_grad()
        run(x).backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), rtol=0, atol=0)
    assert len(calls) in watched
    assert remat.report().is_one_call

    sum(run(x) for _ in range(2)).backward()
    assert not remat.report().is_one_call
