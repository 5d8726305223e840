"""Transfers to the host race with nothing. The emulator fails a test in which they do."""

import pytest
import torch
from torch import nn

import remat
from remat.plan.graph import Action
from remat.runtime import transfers
from tests.exact.checks import assert_close, instructions_of
from tests.support import WithLoss, compiled, mlp

pytestmark = pytest.mark.gpu


def gradients(model, run, x):
    return list(torch.autograd.grad(run(x), list(model.parameters())))


def offloading(model, compiler):
    return compiled(model, compiler, budget="min", keep="*", offload="host")


@pytest.mark.slow
def test_values_that_inductor_lays_out_channels_last_are_offloaded_without_a_race():
    parts = (part for _ in range(3) for part in (nn.Conv2d(72, 72, 3, padding=1), nn.Tanh()))
    model, x = WithLoss(nn.Sequential(*parts)).cuda(), torch.randn(8, 72, 16, 16, device="cuda")
    run = offloading(model, "inductor")
    assert_close(gradients(model, run, x), gradients(model, model, x))
    assert instructions_of(Action.LOAD)
    assert remat.measure(lambda: gradients(model, run, x)).peak_bytes <= remat.report().peak_bytes


def test_a_hook_may_read_what_was_offloaded():
    model, x = WithLoss(mlp(4)).cuda(), torch.randn(1024, 32, device="cuda")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        found = gradients(model, offloading(model, "eager"), x)
    assert instructions_of(Action.LOAD)
    assert_close(found, gradients(model, model, x))


def test_a_tensor_that_is_freed_in_flight_is_not_reused_before_its_copy_is_done():
    stored = torch.ops.remat.store(torch.ones(2**16, device="cuda"), "host")
    torch.zeros(2**16, device="cuda")
    torch.cuda.synchronize()
    assert stored.sum() == 2**16 and not transfers._waits
