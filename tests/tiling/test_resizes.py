"""A resize that is not tiled takes no more memory than it does in eager."""

import pytest
import torch
import torch.nn.functional as F

import remat
from tests.exact.checks import assert_close
from tests.support import compiled, recomputed_ops

COMPILERS = ["eager", pytest.param("inductor", marks=pytest.mark.slow)]
RESIZES = {
    "linear": ((1, 3, 2000), (10001,), {}),
    "bilinear": ((1, 3, 300, 300), (73, 101), {}),
    "bicubic": ((1, 8, 48, 48), (200, 200), {"tile": False}),
    "trilinear": ((1, 3, 16, 16, 16), (37, 41, 43), {}),
}


def peak_and_gradients(loss, *inputs):
    for _ in range(2):
        gradients = torch.autograd.grad(loss(*inputs), inputs)
    return remat.measure(lambda: torch.autograd.grad(loss(*inputs), inputs)).peak_bytes, gradients


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("mode", RESIZES)
def test_the_lowest_peak_is_no_higher_than_eagers(mode, compiler):
    shape, size, options = RESIZES[mode]
    x = torch.randn(shape, requires_grad=True)

    def loss(x):
        return F.interpolate(x, size, mode=mode).sin().sum()

    most, expected = peak_and_gradients(loss, x)
    peak, found = peak_and_gradients(compiled(loss, compiler, budget="min", **options), x)
    assert peak <= most + 64 * 2**10
    assert_close(found, expected)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_resize_that_shrinks_a_wide_value_runs_inside_its_tiles(compiler):
    inputs = torch.randn(8, 2, 64, 64, requires_grad=True), torch.randn(32, 2, 1, 1, requires_grad=True)

    def loss(x, weight):
        return F.interpolate(F.conv2d(x, weight).tanh(), (9, 11), mode="bilinear").sin().sum()

    most, expected = peak_and_gradients(loss, *inputs)
    peak, found = peak_and_gradients(compiled(loss, compiler, budget="min"), *inputs)
    assert remat.report().graphs[0].tiles and recomputed_ops() and peak < most / 3
    assert_close(found, expected)


def test_verify_traces_a_wide_resize_alike_with_and_without_recomputation():
    def loss(x):
        return F.interpolate(x.tanh(), (200, 200), mode="bilinear").sin().sum()

    report = remat.verify(loss, torch.randn(1, 8, 48, 48, requires_grad=True), compiler="eager", budget="1GiB")
    assert not report.graphs[0].tiles


def test_a_wide_resize_is_a_lazy_output_even_without_tiles():
    def run(x):
        return (wide := F.interpolate(x, (300, 300), mode="bilinear")).sin().sum(), wide

    _, wide = compiled(run, lazy_outputs=True, tile=False)(torch.randn(1, 8, 48, 48, requires_grad=True))
    assert "only if it is read" in " ".join(remat.report().graphs[0].notes) and wide.shape[-1] == 300
