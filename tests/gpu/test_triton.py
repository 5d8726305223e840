"""The user's own Triton kernels are planned, audited and, where they are safe, recomputed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests import emulator
from tests.exact.checks import assert_close, ignore_overruled
from tests.gpu.support import peak_of
from tests.support import compiled, recomputed_ops

pytest.importorskip("triton")
from tests.gpu.kernels import AtomicSum, DoubleInPlace, Gate, Norm, gate_op

pytestmark = [pytest.mark.gpu, ignore_overruled]
both_compilers = pytest.mark.parametrize("compiler", ["eager", "inductor"])

# Each entry has the kernel's name, a layer that calls it, and the same layer in ATen's ops.
LAYERS = {
    "gate": ("_gate_forward", lambda h: Gate.apply(h.sin(), h.cos()), lambda h: F.silu(h.sin()) * h.cos()),
    "norm": ("_norm_forward", Norm.apply, lambda h: F.rms_norm(h, h.shape[1:], eps=1e-6)),
    "in place": ("_double", lambda h: DoubleInPlace.apply(h + 1).sin(), lambda h: (2 * (h + 1)).sin()),
    "triton_op": (
        "_gate_forward",
        lambda h: h * gate_op(h.detach(), h.detach()),
        lambda h: h * (F.silu(h) * h).detach(),
    ),
}


class Tower(nn.Module):
    def __init__(self, depth=2, width=16):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, device="cuda") for _ in range(depth))

    def forward(self, h, activation):
        for layer in self.layers:
            h = activation(layer(h))
        return h.sin().sum()

    def gradients(self, run, x, activation):
        return list(torch.autograd.grad(run(x, activation), list(self.parameters())))


@both_compilers
@pytest.mark.parametrize("layer", LAYERS)
def test_a_safe_kernel_is_recomputed(layer, compiler):
    (name, kernel, aten), model, x = LAYERS[layer], Tower(), torch.randn(8, 16, device="cuda")
    assert_close(model.gradients(compiled(model, compiler, recompute="*"), x, kernel), model.gradients(model, x, aten))
    assert f"triton.{name}" in recomputed_ops()


def test_a_kernel_runs_at_changing_sizes_and_on_a_retained_graph():
    (_, kernel, aten), model = LAYERS["gate"], Tower()
    run = compiled(model, "inductor", dynamic=True)
    for rows in (8, 5):
        x = torch.randn(rows, 16, device="cuda")
        loss, expected = run(x, kernel), model.gradients(model, x, aten)
        for retain_graph in (True, False):
            assert_close(torch.autograd.grad(loss, list(model.parameters()), retain_graph=retain_graph), expected)


@pytest.mark.parametrize("pure", [[], ["triton::_add_rows"]])
def test_a_kernel_with_atomics_is_saved_unless_it_is_named(pure):
    model, x = Tower(), torch.randn(8, 16, device="cuda")
    found = model.gradients(compiled(model, recompute="*", pure=pure), x, lambda h: h * AtomicSum.apply(h))
    assert_close(found, model.gradients(model, x, lambda h: h * h.sum(0)))
    assert "aten.addmm" in recomputed_ops()
    assert ("triton._add_rows" in recomputed_ops()) == bool(pure) == ("atomics" not in str(remat.report()))


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_with_a_kernel_in_every_layer_the_budget_holds_and_the_floor_is_near_atens(compiler):
    model, x = Tower(6, 512), torch.zeros(8192, 512, device="cuda")
    floors = []
    for activation in LAYERS["norm"][1:]:
        run = compiled(model, compiler, budget="min", tile=False)
        with emulator.allocating_only():
            floors.append(peak_of(lambda run=run, activation=activation: model.gradients(run, x, activation)))
        assert floors[-1] <= remat.report().peak_bytes and recomputed_ops()
    assert floors[0] <= 1.4 * floors[1]
