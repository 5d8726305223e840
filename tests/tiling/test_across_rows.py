"""Tests regions whose ops reach across the tiled rows: sums and softmaxes, gathers, and the groups of experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.exact.checks import assert_close, both_compilers
from tests.support import compiled, recomputed_ops
from tests.tiling.joints import HIDDEN, WIDE, assert_same_results, full_size_values, trace
from tests.tiling.losses import head_inputs


def softmax_over_rows(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).flatten(0, 1).softmax(0) @ weight


def centred_over_rows(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight)
    return (wide - wide.mean((0, 1))).tanh() @ weight


def running_sum_of_rows(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight).flatten(0, 1)
    return (wide * wide.mean(-1, keepdim=True).cumsum(0)).sin() @ weight


def picked_by_row_and_label(hidden, weight, bias, labels, classes):
    scores = F.linear(hidden, weight).log_softmax(-1).flatten(0, 1)
    return scores[torch.arange(len(scores)), labels.flatten().clamp_min(0)]


def a_few_rows(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight)
    some = labels.flatten()[:5] % 100
    return (
        wide.logsumexp(-1),
        wide[:, 1:].flatten(0, 1)[some - 50].sin(),
        wide.flatten(0, 1).index_select(0, some).cos(),
    )


@pytest.mark.parametrize("dialect", ["aten", "inductor"])
@pytest.mark.parametrize(
    "step", [softmax_over_rows, centred_over_rows, running_sum_of_rows, picked_by_row_and_label, a_few_rows]
)
def test_tiles_give_the_same_results_with_no_full_size_value(step, dialect):
    joint = trace(step, head_inputs(), dialect)
    tiling = joint.in_four_tiles()

    assert_same_results(joint, tiling)
    assert full_size_values(tiling) == []


def contrastive(images, texts):
    logits, pairs = images @ texts.T, torch.arange(len(images))
    return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)


@both_compilers
def test_a_contrastive_loss_fits_in_less_than_its_logits(compiler):
    inputs, budget = [torch.randn(1024, HIDDEN, requires_grad=True) for _ in range(2)], 1024 * 1024 * 2
    run = compiled(contrastive, compiler, budget=budget, inductor={"cpp.simdlen": 1} if compiler == "inductor" else {})

    assert_close(torch.autograd.grad(run(*inputs), inputs), torch.autograd.grad(contrastive(*inputs), inputs))
    assert "aten.mm" in recomputed_ops()
    assert remat.measure(lambda: torch.autograd.grad(run(*inputs), inputs)).peak_bytes <= budget


def test_an_index_that_is_out_of_range_is_still_an_error():
    hidden, weight = torch.randn(256, HIDDEN, requires_grad=True), nn.Parameter(torch.randn(WIDE, HIDDEN))
    run = compiled(lambda rows: F.linear(hidden, weight).log_softmax(-1)[rows, 0].sum(), budget="1.5MiB")
    run(torch.tensor([-256, 255])).backward()
    assert remat.report().graphs[0].tiles
    with pytest.raises(IndexError):
        run(torch.tensor([0, 256]))


def test_groups_of_rows_may_end_anywhere_in_a_tile():
    def experts(hidden, up, down, ends):
        return torch._grouped_mm(F.silu(torch._grouped_mm(hidden, up, ends)), down, ends)

    shapes = [(256, HIDDEN), (4, HIDDEN, 2112), (4, 2112, HIDDEN)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    joint = trace(experts, [*inputs, torch.tensor([7, 7, 150, 256], dtype=torch.int32)], "aten")
    tiling = joint.in_four_tiles()

    assert_same_results(joint, tiling, tolerance=1e-2)
    assert full_size_values(tiling, rows=256) == []
