"""Tests what is not tiled, and how the user learns why."""

import re

import pytest
import torch
import torch.nn.functional as F

import remat
from tests.support import compiled
from tests.tiling.joints import WIDE, assert_same_results, trace
from tests.tiling.losses import head_inputs, padded_labels, returns_logits

aten = torch.ops.aten


def compared_with_the_largest(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight)
    return ((wide == wide.detach().amax((0, 1))) * wide) @ weight


def most_rows_picked(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).flatten(0, 1)[torch.arange(120)].logsumexp(-1)


def rows_against_each_other(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight).flatten(0, 1)
    return (wide[1:] * wide[:-1]).sum(-1)


def dropout_inside(hidden, weight, bias, labels, classes):
    return F.dropout(F.linear(hidden, weight).relu()) @ weight


def op_without_a_rule(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).mode(-1, keepdim=True).values * hidden


def only_logits(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight)


def mutates_its_input(hidden, weight, bias, labels, classes):
    results = returns_logits(hidden, weight, classes, labels, classes)
    classes.add_(1)
    return results


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (compared_with_the_largest, r"aten.amax at test_obstacles.py:\d+ mixes the rows"),
        (most_rows_picked, r"aten.index at test_obstacles.py:\d+ mixes the rows"),
        (rows_against_each_other, "mixes the rows"),
        (dropout_inside, "draws random numbers|is not known to work row by row"),
        (op_without_a_rule, r"aten.mode at test_obstacles.py:\d+ is not known to work row by row"),
        (only_logits, ""),
        (mutates_its_input, "reads a value that cannot be cut"),
    ],
)
def test_what_cannot_safely_run_row_by_row_is_not_tiled(step, reason):
    tilings = trace(step, head_inputs(), "aten").tilings()
    assert tilings.schemes == []
    assert re.search(reason, " ".join(tilings.obstacles(0)))


def test_a_refusal_and_the_report_name_the_op_that_keeps_a_value_whole():
    def loss(*inputs):
        return op_without_a_rule(*inputs).sum()

    why = r"mm \(1.06 MiB\) is not tiled: aten.mode at test_obstacles.py:\d+"
    with pytest.raises(remat.BudgetError, match=why):
        compiled(loss, budget="1MiB")(*head_inputs())
    assert re.search(why, " ".join(remat.analyze(loss, head_inputs(), budget="min", compiler="eager").graphs[0].notes))


def test_an_adapter_that_cannot_be_tiled_hides_no_region():
    def loss(hidden, down, up, weight):
        hidden = (hidden + hidden @ down @ up).cumsum(0)
        return F.linear(hidden, weight).logsumexp(-1)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(1024, 256), (256, 4), (4, 256), (WIDE, 256)]]
    assert next(trace(loss, inputs, "aten").variants()).descriptions == ("mm_2: 1024 rows in 2 tiles",)


def test_a_small_region_is_not_tiled():
    assert list(trace(padded_labels, head_inputs(length=30), "aten").variants()) == []


def test_a_frozen_node_is_not_tiled():
    joint = trace(padded_labels, head_inputs(), "aten")

    assert list(joint.variants(frozen=lambda node: node.target is aten._log_softmax.default)) == []


def test_an_axis_that_an_op_mixes_is_passed_over_for_another():
    def softmax_over_positions(hidden, weight):
        return F.linear(hidden, weight).softmax(1) @ weight

    joint = trace(softmax_over_positions, head_inputs()[:2], "aten")
    tiling = joint.finest()

    assert tiling.descriptions == ("mm: 132 rows in 4 tiles",)  # Each sequence of the batch is one tile.
    assert_same_results(joint, tiling)
