"""Compares tiled joint graphs with untiled ones, run op by op on real tensors."""

import pytest
import torch
import torch.nn.functional as F

from tests.tiling.joints import (
    HIDDEN,
    WIDE,
    assert_same_results,
    flops,
    full_size_values,
    relative_error,
    run,
    tiled_flops,
    trace,
)
from tests.tiling.losses import (
    classes_in_the_middle,
    decomposed_losses,
    every_pair,
    fused_swiglu_mlp,
    gathered_log_probabilities,
    gelu_mlp,
    head_inputs,
    loss_per_token,
    mixture_of_two,
    padded_labels,
    returns_logits,
    scaled_by_position,
    selected_classes,
    sliced_at_both_ends,
    sliced_logits,
    smoothed_and_weighted,
    soft_capped,
    summed_over_the_batch,
    swiglu_mlp,
    tied_weights,
    under_autocast,
    with_an_adapter,
    with_z_loss_and_accuracy,
)

aten = torch.ops.aten
both_dialects = pytest.mark.parametrize("dialect", ["aten", "inductor"])


@both_dialects
@pytest.mark.parametrize(
    "step",
    [
        padded_labels,
        sliced_logits,
        sliced_at_both_ends,
        smoothed_and_weighted,
        soft_capped,
        tied_weights,
        loss_per_token,
        classes_in_the_middle,
        with_z_loss_and_accuracy,
        gathered_log_probabilities,
        gelu_mlp,
        swiglu_mlp,
        fused_swiglu_mlp,
        scaled_by_position,
        summed_over_the_batch,
        mixture_of_two,
        selected_classes,
        decomposed_losses,
        with_an_adapter,
    ],
)
def test_tiles_give_the_same_results_with_no_full_size_value(step, dialect):
    joint = trace(step, head_inputs(), dialect)
    tiling = joint.in_four_tiles()

    assert_same_results(joint, tiling)
    assert full_size_values(tiling) == []


def test_a_broadcast_is_a_seed_too():
    joint = trace(every_pair, head_inputs(), "aten")
    tiling = joint.in_four_tiles()

    assert_same_results(joint, tiling)
    assert full_size_values(tiling, rows=120 * HIDDEN) == []


@pytest.mark.parametrize(("batch", "length"), [(1, 131), (67, 2), (7, 19)])
def test_rows_need_not_divide_evenly(batch, length):
    joint = trace(padded_labels if length == 2 else sliced_logits, head_inputs(batch, length), "inductor")
    tiling = joint.finest()

    assert tiling.descriptions[0].endswith(f": {batch * length} rows in 8 tiles")
    assert_same_results(joint, tiling)


@pytest.mark.parametrize(
    ("step", "dialect"), [(padded_labels, "aten"), pytest.param(returns_logits, "inductor", marks=pytest.mark.slow)]
)
def test_symbolic_sizes_add_no_guard_and_work_at_other_sizes(step, dialect):
    joint = trace(step, head_inputs(3, 45), dialect, dynamic=True)
    shape_env = next(iter(joint.module.graph.nodes)).meta["val"].node.shape_env
    before = list(shape_env.guards), dict(shape_env.replacements), dict(shape_env.var_to_range)

    tiling = joint.in_four_tiles()

    assert (shape_env.guards, shape_env.replacements, shape_env.var_to_range) == before
    assert_same_results(joint, tiling)
    for batch, length in [(5, 30), (2, 3)]:  # The second size leaves some tiles empty.
        other = {(each.dim(), each.dtype): each.detach() for each in head_inputs(batch, length)[:4]}
        assert_same_results(joint, tiling, [other[each.dim(), each.dtype] for each in joint.inputs])


@both_dialects
def test_returned_logits_are_the_only_full_size_value_and_the_backward_does_not_read_them(dialect):
    joint = trace(returns_logits, head_inputs(), dialect)
    tiling = joint.finest()

    assert_same_results(joint, tiling)
    assert len(full_size_values(tiling)) == 1
    backward = tiling.nodes(backward=True)
    read = {source for node in backward for source in node.all_input_nodes}.difference(backward)
    assert all(node.meta["val"].numel() <= WIDE * HIDDEN for node in read)
    products = [node for node in backward if node.target in (aten.mm.default, aten.addmm.default)]
    assert any("remat_repeats" in node.meta for node in products)
    assert tiled_flops(tiling, joint.arguments()) * 3 == flops(joint.module, joint.arguments()) * 4


@pytest.mark.parametrize(
    ("step", "dtype", "dialect"),
    [
        (under_autocast, torch.float32, "inductor"),
        (sliced_logits, torch.bfloat16, "aten"),
        (gelu_mlp, torch.bfloat16, "aten"),
    ],
)
def test_low_precision_error_is_within_one_and_a_half_times_the_untiled_error(step, dtype, dialect):
    joint = trace(step, head_inputs(length=65, dtype=dtype), dialect)
    exact = trace(step, head_inputs(length=65, dtype=torch.float64), "aten")
    arguments = joint.arguments()
    expected = run(exact.module, [each.double() if each.is_floating_point() else each for each in arguments])

    for tiled, untiled, reference in zip(run(joint.finest().joint, arguments), run(joint.module, arguments), expected):
        assert tiled.dtype == untiled.dtype
        assert relative_error(tiled, reference) <= 1.5 * relative_error(untiled, reference) + 1e-6


def test_an_op_with_several_results_can_feed_the_returned_value():
    def shifted_by_the_maximum(hidden, weight):
        logits = F.linear(hidden, weight)
        shifted = logits - logits.max(-1, keepdim=True).values
        return shifted.exp().mean(), shifted

    joint = trace(shifted_by_the_maximum, head_inputs()[:2], "inductor")

    assert_same_results(joint, joint.in_four_tiles())


def test_the_original_graph_is_left_alone_and_its_inputs_and_outputs_are_kept():
    joint = trace(smoothed_and_weighted, head_inputs(), "inductor")
    before = str(joint.module.graph), [dict(node.meta) for node in joint.module.graph.nodes]

    graph = joint.finest().joint.graph

    graph.lint()
    assert str(joint.module.graph) == before[0]
    assert all(
        node.meta["val"] is meta["val"] for node, meta in zip(joint.module.graph.nodes, before[1]) if "val" in meta
    )
    assert [node.name for node in graph.find_nodes(op="placeholder")] == [
        node.name for node in joint.module.graph.find_nodes(op="placeholder")
    ]
    assert graph.output_node().meta.keys() == joint.module.graph.output_node().meta.keys()


def test_each_pass_has_one_body_whatever_the_number_of_tiles_and_adds_to_one_weight_gradient():
    for tiling in trace(padded_labels, head_inputs(length=32), "aten").variants():
        rows = 128 // int(tiling.descriptions[0].split()[-2])
        products = [node for node in tiling.nodes() if node.target in (aten.mm.default, aten.addmm.default)]

        logits, hidden, weight = (rows, WIDE), (rows, HIDDEN), (WIDE, HIDDEN)
        assert [node.meta["val"].shape for node in products] == [logits, logits, weight, hidden]
        assert (products[2].target, products[2].args[0].op) == (aten.addmm.default, "placeholder")
    assert rows == 16


class TwoBlocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = torch.nn.Linear(128, 512), torch.nn.Linear(512, 128), torch.nn.Linear(128, 2048)

    def forward(self, hidden, labels):
        return F.cross_entropy(self.head(self.down(self.up(hidden).relu())), labels)


def test_the_largest_region_is_tiled_first_and_none_far_past_the_size_of_its_inputs():
    joint = trace(TwoBlocks(), [torch.randn(1024, 128), torch.randint(2048, (1024,))], "aten")

    variants = list(joint.variants())

    # The logits are 8 MiB, the block's inner values 2 MiB, and the inputs of both 0.5 MiB.
    assert [tiling.descriptions for tiling in variants] == [
        *((f"head: 1024 rows in {count} tiles",) for count in (2, 4, 8, 16, 32, 64)),
        *((f"up: 1024 rows in {count} tiles", f"head: 1024 rows in {4 * count} tiles") for count in (2, 4, 8, 16)),
    ]
    assert_same_results(joint, variants[-1])
