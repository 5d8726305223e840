"""Ops are run to measure their workspaces only where that is safe, and fits."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.passes.cost import workspace
from tests.support import WithLoss, compiled, measured_peak

WIDE_HEAD = """
import resource, torch, torch.nn.functional as F

head, x, labels = torch.nn.Linear(16, 16000), torch.randn(4096, 16), torch.zeros(4096, dtype=torch.long)
def grown_by(rows, budget):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    options = {"budget": budget, "compiler": "eager"}
    loss = torch.compile(lambda x, y: F.cross_entropy(head(x), y), backend="remat", dynamic=False, options=options)
    loss(x[:rows], labels[:rows]).backward()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024

grown_by(8, "min")
print(grown_by(4096, "BUDGET"))
"""


@pytest.mark.parametrize("budget", ["80MiB", pytest.param("min", marks=pytest.mark.slow)])
def test_compiling_does_not_run_what_tiling_removes(budget):
    """The logits are 250 MiB, and their softmax and gradient as much again."""
    command = [sys.executable, "-c", WIDE_HEAD.replace("BUDGET", budget)]
    assert int(subprocess.run(command, check=True, capture_output=True, text=True).stdout) < 200


@pytest.mark.parametrize("budget", ["min", "100%", 1])
def test_a_large_op_is_measured_once_the_plan_is_known_to_run_it(budget):
    model, x = WithLoss(nn.Sequential(nn.Conv2d(2, 16, 1), nn.Conv2d(16, 16, 1))), torch.randn(4, 2, 256, 256)
    try:
        compiled(model, budget=budget)(x).backward()
    except remat.BudgetError as error:
        budget = error.lowest_peak_bytes
    run = compiled(model, budget=budget)
    run(x).backward()
    assert measured_peak(model, lambda: run(x).backward()) == remat.report().peak_bytes


STRUCTURED = {
    "offsets": lambda x: F.embedding_bag(torch.arange(8), x, torch.tensor([0, 3])),
    "pivots": lambda x: torch.linalg.lu_solve(*torch.linalg.lu_factor(x), x),
    "lengths": lambda x: torch.segment_reduce(x, "sum", lengths=torch.tensor([3, 5]), unsafe=True),
}


@pytest.mark.parametrize("kind", STRUCTURED)
def test_no_op_is_run_on_integers_that_have_to_agree(kind, monkeypatch):
    calls, measured = [], workspace._measured
    monkeypatch.setattr(workspace, "_measured", lambda call, *rest: calls.append(call) or measured(call, *rest))
    x = torch.randn(8, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(STRUCTURED[kind](x).sin().sum(), x)
    compiled(lambda x: STRUCTURED[kind](x).sin().sum())(x).backward()
    torch.testing.assert_close(x.grad, expected)
    assert calls
    assert not [
        call for call in calls if any(word in str(call.op) for word in ("_bag", "lu_solve", "unpack", "segment"))
    ]
