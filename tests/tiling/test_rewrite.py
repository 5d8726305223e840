"""Tiled joint graphs against untiled ones, run op by op on real tensors."""

import pytest
import torch
import torch.nn.functional as F

from tests.tiling.joints import HIDDEN, WIDE, assert_same_results, flops, full_size_values, relative_error, run, trace

aten = torch.ops.aten
both_dialects = pytest.mark.parametrize("dialect", ["aten", "inductor"])


def head_inputs(batch=4, length=33, dtype=torch.float32) -> list:
    """Hidden states, the head's weight and bias, labels of which some are ignored, and class weights."""
    torch.manual_seed(0)
    labels = torch.randint(WIDE, (batch, length))
    labels[:, 2::5] = -100
    leaves = [torch.randn(batch, length, HIDDEN), torch.randn(WIDE, HIDDEN) / 4, torch.randn(WIDE)]
    return [*(leaf.to(dtype).requires_grad_() for leaf in leaves), labels, torch.rand(WIDE).to(dtype)]


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def padded_labels(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight).float(), F.pad(labels, (0, 1), value=-100)[:, 1:])


def sliced_logits(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight, bias)[:, :-1], labels[:, 1:])


def sliced_at_both_ends(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight)[:, 2:][:, :-1], labels[:, 3:], reduction="sum")


def smoothed_and_weighted(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight, bias), labels, weight=classes, label_smoothing=0.1)


def soft_capped(hidden, weight, bias, labels, classes):
    return cross_entropy(torch.tanh(F.linear(hidden, weight) / 3) * 3, labels, reduction="sum")


def tied_weights(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(F.embedding(labels.clamp_min(0), weight).sin(), weight), labels)


def loss_per_token(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight), labels, reduction="none")


def classes_in_the_middle(hidden, weight, bias, labels, classes):
    return F.cross_entropy(F.linear(hidden, weight).transpose(1, 2), labels)


def with_z_loss_and_accuracy(hidden, weight, bias, labels, classes):
    logits = F.linear(hidden, weight)
    extras = logits.logsumexp(-1).square().mean() + logits.square().mean()
    return cross_entropy(logits, labels) + extras, (logits.argmax(-1) == labels).sum()


def gathered_log_probabilities(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None])


def gelu_mlp(hidden, weight, bias, labels, classes):
    return hidden + F.gelu(F.linear(hidden, weight, bias)) @ weight


def swiglu_mlp(hidden, weight, bias, labels, classes):
    return (F.silu(F.linear(hidden, weight)) * F.linear(hidden, weight.cos())) @ weight


def fused_swiglu_mlp(hidden, weight, bias, labels, classes):
    gate, up = F.linear(hidden, weight).chunk(2, dim=-1)
    return (F.silu(gate) * up) @ weight[: WIDE // 2]


def scaled_by_position(hidden, weight, bias, labels, classes):
    scale = torch.arange(hidden.shape[1])[:, None] * 0.1
    return (F.linear(hidden, weight) * scale).tanh().transpose(0, 1).sum(-1)


def summed_over_the_batch(hidden, weight, bias, labels, classes):
    return (F.linear(hidden, weight) * hidden[:, :1, :1]).sin().sum((0, 2))


def returns_logits(hidden, weight, bias, labels, classes):
    logits = F.linear(hidden, weight, bias)
    return cross_entropy(logits[:, :-1], labels[:, 1:]), logits


def under_autocast(hidden, weight, bias, labels, classes):
    with torch.autocast("cpu", torch.bfloat16, enabled=hidden.dtype != torch.float64):
        return sliced_logits(hidden, weight, bias, labels, classes)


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
    ],
)
def test_tiles_give_the_same_results_with_no_full_size_value(step, dialect):
    joint = trace(step, head_inputs(), dialect)
    tiling = joint.in_four_tiles()

    assert_same_results(joint, tiling)
    assert full_size_values(tiling.joint) == []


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
    for batch, length in [(5, 30), (2, 3)]:  # the second leaves some tiles empty
        other = {(each.dim(), each.dtype): each.detach() for each in head_inputs(batch, length)[:4]}
        assert_same_results(joint, tiling, [other[each.dim(), each.dtype] for each in joint.inputs])


@both_dialects
def test_returned_logits_are_the_only_full_size_value_and_the_backward_does_not_read_them(dialect):
    joint = trace(returns_logits, head_inputs(), dialect)
    tiling = joint.finest()

    assert_same_results(joint, tiling)
    assert len(full_size_values(tiling.joint)) == 1
    nodes = [node for node in tiling.joint.graph.nodes if node.op != "output"]
    backward = [node for node in nodes if node.meta["remat_backward"] or "remat_repeats" in node.meta]
    read = {source for node in backward for source in node.all_input_nodes}.difference(backward)
    assert all(node.meta["val"].numel() <= WIDE * HIDDEN for node in read)
    products = [node for node in backward if node.target in (aten.mm.default, aten.addmm.default)]
    assert sum("remat_repeats" in node.meta for node in products) == 8
    assert flops(tiling.joint, joint.arguments()) * 3 == flops(joint.module, joint.arguments()) * 4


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


def test_tiles_run_one_after_another_and_add_to_one_weight_gradient():
    graph = next(trace(padded_labels, head_inputs(), "aten").variants()).joint.graph

    products = [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]

    logits, hidden, weight = (66, WIDE), (66, HIDDEN), (WIDE, HIDDEN)
    assert [node.meta["val"].shape for node in products] == [logits, logits, weight, hidden, weight, hidden]
    assert (products[4].target, products[4].args[0]) == (aten.addmm.default, products[2])


class TwoBlocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = torch.nn.Linear(128, 512), torch.nn.Linear(512, 128), torch.nn.Linear(128, 2048)

    def forward(self, hidden, labels):
        return F.cross_entropy(self.head(self.down(self.up(hidden).relu())), labels)


def test_the_largest_region_is_tiled_first_and_none_past_the_size_of_its_inputs():
    joint = trace(TwoBlocks(), [torch.randn(1024, 128), torch.randint(2048, (1024,))], "aten")

    variants = list(joint.variants())

    # The logits are 8 MiB, the block's inner values 2 MiB, and the inputs of both 0.5 MiB.
    assert [tiling.descriptions for tiling in variants] == [
        ("head: 1024 rows in 2 tiles",),
        ("head: 1024 rows in 4 tiles",),
        ("up: 1024 rows in 2 tiles", "head: 1024 rows in 8 tiles"),
        ("up: 1024 rows in 4 tiles", "head: 1024 rows in 16 tiles"),
    ]
    assert_same_results(joint, variants[-1])


def softmax_over_rows(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).flatten(0, 1).softmax(0) @ weight


def centred_over_rows(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight)
    return (wide - wide.mean((0, 1))).tanh() @ weight


def rows_against_each_other(hidden, weight, bias, labels, classes):
    wide = F.linear(hidden, weight).flatten(0, 1)
    return (wide[1:] * wide[:-1]).sum(-1)


def dropout_inside(hidden, weight, bias, labels, classes):
    return F.dropout(F.linear(hidden, weight).relu()) @ weight


def op_without_a_rule(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).roll(1, dims=1) @ weight


def only_logits(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight)


def mutates_its_input(hidden, weight, bias, labels, classes):
    results = returns_logits(hidden, weight, classes, labels, classes)
    classes.add_(1)
    return results


@pytest.mark.parametrize(
    "step",
    [
        softmax_over_rows,
        centred_over_rows,
        rows_against_each_other,
        dropout_inside,
        op_without_a_rule,
        only_logits,
        mutates_its_input,
    ],
)
def test_what_cannot_safely_run_row_by_row_is_not_tiled(step):
    assert list(trace(step, head_inputs(), "aten").variants()) == []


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

    assert tiling.descriptions == ("mm: 132 rows in 4 tiles",)  # one for each sequence of the batch
    assert_same_results(joint, tiling)
