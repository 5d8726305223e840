"""Tests tiles that overlap. `REMAT_EXAMPLES`, `REMAT_SEED` and `REMAT_COMPILER` run more of the random stacks."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.passes.tiling import growth, seeds
from tests.support import compiled
from tests.tiling.convolutions import Stack
from tests.tiling.joints import run, trace

COMPILER, FIRST = os.environ.get("REMAT_COMPILER", "eager"), int(os.environ.get("REMAT_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("REMAT_EXAMPLES", 8)))


@pytest.fixture(autouse=True)
def small_values_are_tiled(monkeypatch):
    for module in (growth, seeds):
        monkeypatch.setattr(module, "MIN_INNER_BYTES", 4096)


def assert_overlapping_tiles_change_nothing(model, source, dialect):
    joint = trace(model, [source], dialect)
    tiling, arguments = joint.finest(), joint.arguments()

    assert "that overlap" in " ".join(tiling.descriptions)
    torch.testing.assert_close(run(tiling.joint, arguments), run(joint.module, arguments), rtol=1e-9, atol=1e-9)


class Summed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sin().sum(1)


LAYERS = {
    "strided": lambda: [nn.Conv2d(8, 8, (4, 3), (3, 1), (2, 1), dilation=(2, 1)), nn.Tanh()],
    "transposed": lambda: [nn.ConvTranspose2d(8, 8, (3, 1), (2, 1), (1, 0), (1, 0), groups=2)],
    "resized": lambda: [nn.Upsample(scale_factor=(3, 1), mode="bilinear", align_corners=True)],
    "normalised": lambda: [nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1, padding_mode="replicate")],
    "pooled": lambda: [nn.MaxPool2d((3, 2), (2, 1)), nn.AvgPool2d((2, 1), (1, 1))],
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_gives_the_same_results_in_tiles(name):
    torch.manual_seed(0)
    model = Summed(nn.Conv2d(1, 8, 3, padding=1), *LAYERS[name]()).double()
    source = torch.randn(1, 1, 101, 7, dtype=torch.float64, requires_grad=True)
    assert_overlapping_tiles_change_nothing(model, source, "aten")


def test_the_indices_of_a_pool_are_right_when_the_axis_is_not_the_outermost():
    torch.manual_seed(0)
    model = Summed(nn.Conv3d(1, 8, 3, padding=1), nn.MaxPool3d(2)).double()
    source = torch.randn(1, 1, 4, 90, 4, dtype=torch.float64, requires_grad=True)
    for dialect in ("aten", "inductor"):
        assert_overlapping_tiles_change_nothing(model, source, dialect)


def test_a_large_mean_does_not_spoil_the_variance_of_a_norm():
    torch.manual_seed(0)
    weight, source = torch.randn(8, 1, 3, requires_grad=True), torch.randn(1, 1, 2048)

    def loss(weight, source):
        return F.group_norm(F.conv1d(source, weight) + 300, 2).sin().sum(1)

    joint = trace(loss, [weight, source], "aten")
    exact = loss(weight.double(), source.double()).float()
    torch.testing.assert_close(run(joint.finest().joint, joint.arguments())[0], exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 7)) for seed in range(4, 28)])
def test_random_stacks_give_the_same_results_in_tiles(seed):
    model = Stack(seed)
    assert_overlapping_tiles_change_nothing(model, model.input, ("aten", "inductor")[seed % 2])


def is_tiled_with_halos(seed):
    torch.compiler.reset()
    model = Stack(seed)
    leaves = [*model.parameters(), *[model.input] * model.input.requires_grad]

    def results(function):
        result = function(model.input)
        return [result, *torch.autograd.grad(result.sum(), leaves)]

    tiled = compiled(model, COMPILER, budget="min")
    for _ in range(2):
        torch.testing.assert_close(results(tiled), results(model), rtol=1e-8, atol=1e-8)
    peak, report = remat.measure(lambda: results(tiled)).peak_bytes, remat.report()
    assert peak <= report.peak_bytes + 2 * results(model)[0].nbytes + 8  # The sum is not compiled.
    return "that overlap" in " ".join(report.graphs[0].tiles)


@pytest.mark.slow
@pytest.mark.parametrize("start", SEEDS[::2])
def test_random_stacks_give_the_results_of_eager_within_the_planned_peak(start):
    assert any([is_tiled_with_halos(seed) for seed in (start, start + 1)])  # noqa: C419 (every seed has to run)
