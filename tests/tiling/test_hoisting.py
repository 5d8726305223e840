"""Tests computing a head's gradient in the forward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.exact.checks import assert_close, assert_close_where_finite, both_compilers
from tests.support import compiled, recomputed_ops
from tests.tiling import losses
from tests.tiling.joints import WIDE, assert_same_results, flops, full_size_values, tiled_flops, trace

HOISTED = "with their gradients in the forward"


def hoisting(step, dialect="aten", dtype=torch.float32):
    joint = trace(step, losses.head_inputs(length=33 * 4 // dtype.itemsize, dtype=dtype), dialect)
    joint.hoists = True
    return joint, joint.in_four_tiles()


def weighted_rows(hidden, weight, bias, labels, classes):
    kept = (labels >= 0).float()
    return (F.linear(hidden, weight).logsumexp(-1) * kept).sum() / kept.sum()


def perplexity(*inputs):
    return losses.padded_labels(*inputs).exp()


@pytest.mark.parametrize("dialect", ["aten", "inductor"])
@pytest.mark.parametrize(
    "step", [losses.sliced_logits, losses.soft_capped, losses.tied_weights, weighted_rows, perplexity]
)
def test_the_results_are_the_same_for_any_tangent_and_the_backward_reads_no_tile(step, dialect):
    joint, tiling = hoisting(step, dialect)

    assert HOISTED in tiling.descriptions[0]
    assert_same_results(joint, tiling)
    assert full_size_values(tiling) == []
    assert tiled_flops(tiling, joint.arguments()) == flops(joint.module, joint.arguments())
    assert not any("mm" in str(node.target) for node in tiling.nodes(backward=True))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def clipped_gradient(hidden, weight, bias, labels, classes):
    return losses.cross_entropy(Clipped.apply(F.linear(hidden, weight)), labels)


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (clipped_gradient, torch.float32),
        (losses.loss_per_token, torch.float32),
        (losses.returns_logits, torch.float32),
        (losses.soft_capped, torch.float16),
    ],
)
def test_a_backward_stays_where_it_is_unless_one_scalar_scales_it_exactly(step, dtype):
    _, tiling = hoisting(step, dtype=dtype)
    assert HOISTED not in tiling.descriptions[0]


def head(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden.sin(), weight), labels)


@both_compilers
def test_a_step_recomputes_no_product_and_can_be_retained_or_have_no_label(compiler):
    hidden, weight = torch.randn(256, 256, requires_grad=True), nn.Parameter(torch.randn(WIDE, 256) / 16)
    options = {"inductor": {"cpp.simdlen": 1}} if compiler == "inductor" else {}
    run, labels = compiled(head, compiler, budget="4.2MiB", **options), torch.randint(WIDE, (256,))

    def gradients(function, labels, times=1):
        loss = function(hidden, weight, labels) / 3
        return [
            g for n in reversed(range(times)) for g in torch.autograd.grad(loss, (hidden, weight), retain_graph=n > 0)
        ]

    assert_close(gradients(run, labels), gradients(head, labels))
    assert HOISTED in remat.report().graphs[0].tiles[0] and "aten.mm" not in recomputed_ops()
    assert remat.measure(lambda: gradients(run, labels)).peak_bytes <= 4.2 * 2**20
    assert not any(gradient.any() for gradient in gradients(run, torch.full_like(labels, -100)))
    assert_close(gradients(run, labels, times=2), gradients(head, labels, times=2))


def test_calls_that_wait_for_one_backward_do_not_each_hold_the_weights_gradient():
    hidden, weight = torch.randn(256, 64, requires_grad=True), nn.Parameter(torch.randn(WIDE, 64))
    run, labels = compiled(head, budget="min"), torch.randint(WIDE, (256,))
    for _ in range(2):
        sum(run(hidden * n, weight, labels) for n in range(3)).backward()
    (graph,) = remat.report().graphs
    assert HOISTED not in graph.tiles[0] and graph.plan.held_bytes < weight.nbytes


def summed(z, labels):
    return F.cross_entropy(z, labels, reduction="sum")


def masked_by_product(z, labels):
    return (F.cross_entropy(z, labels.clamp_min(0), reduction="none") * (labels >= 0)).sum()


def masked_by_choice(z, labels):
    return torch.where(labels >= 0, z.logsumexp(-1), 0).sum()


def partly_masked(z, labels):
    return summed(z, labels) + (z.square().mean(-1) * (labels >= 0)).sum()


@both_compilers
@pytest.mark.parametrize("loss", [summed, masked_by_product, masked_by_choice, partly_masked])
def test_any_tangent_gives_finite_gradients_where_eager_does_and_only_if_all_of_eagers_are(loss, compiler):
    hidden, weight = torch.randn(256, 16, requires_grad=True), nn.Parameter(torch.randn(WIDE, 16))
    options = {"inductor": {"cpp.simdlen": 1}} if compiler == "inductor" else {}

    def step(labels):
        return loss(F.linear(hidden.sin(), weight), labels)

    run = compiled(step, compiler, budget="min", **options)
    for ignored in (0, 100, 256):
        labels = torch.randint(WIDE, (256,)).masked_fill(torch.arange(256) < ignored, -100)
        for tangent in torch.tensor([0, -2, torch.inf, -torch.inf, torch.nan]):
            found, expected = (torch.autograd.grad(f(labels), (hidden, weight), tangent) for f in (run, step))
            assert_close_where_finite(found, expected)
    assert HOISTED in remat.report().graphs[0].tiles[0]
