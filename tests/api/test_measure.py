"""Checks `measure` and the planner's count of FLOPs against known figures and PyTorch's own FLOP counter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from remat.api.measure import measure
from remat.passes.cost import work
from remat.passes.fx.sizes import Sizes

aten = torch.ops.aten
MIB = 2**20


def mebibytes(count, device="cpu"):
    return torch.empty(count * MIB, dtype=torch.uint8, device=device)


def test_the_step_runs_exactly_once():
    calls = []
    measurement = measure(lambda: calls.append(1))
    assert calls == [1]
    assert (measurement.peak_bytes, measurement.flops) == (0, 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_peak_is_the_most_that_is_live_at_once_on_top_of_what_was_there(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    held = [mebibytes(8, device)]

    def step():
        held.append(mebibytes(2, device))
        mebibytes(4, device)  # 2 + 4 MiB are live.
        mebibytes(2, device)  # 2 + 2 MiB are live.

    assert measure(step).peak_bytes == 6 * MIB


def test_freeing_a_block_from_an_earlier_measurement_does_not_hide_the_peak():
    held = []
    measure(lambda: held.append(mebibytes(4)))

    def step():
        held.clear()
        mebibytes(1)

    assert measure(step).peak_bytes == MIB


def test_an_error_in_the_step_comes_through_and_leaves_measuring_usable():
    with pytest.raises(ZeroDivisionError):
        measure(lambda: 1 / 0)
    assert measure(lambda: mebibytes(1)).peak_bytes == MIB


@pytest.mark.parametrize("needs_input_gradient", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(8, 6), (3, 5, 8)),
        (nn.Linear(8, 6, bias=False), (5, 8)),
        (nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 11)),
        (nn.Conv2d(4, 6, (3, 2), stride=2, padding=1), (2, 4, 9, 7)),
        (nn.Conv2d(4, 6, 3, padding="valid"), (4, 9, 7)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    ],
)
def test_the_flops_of_a_layer_match_pytorchs_counter(layer, shape, needs_input_gradient):
    x = torch.randn(shape, requires_grad=needs_input_gradient)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert measure(lambda: layer(x).sum().backward()).flops == counter.get_total_flops()


def planned_flops(function, *inputs):
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    return sum(work.flops(node, Sizes({})) for node in graph.nodes)


def assert_both_count(expected, function, *inputs):
    assert (planned_flops(function, *inputs), measure(lambda: function(*inputs)).flops) == (expected, expected)


@pytest.mark.parametrize(
    ("left", "right", "offsets", "products"),
    [
        ((16, 32), (2, 32, 48), [8, 16], 1),  # The groups split the rows.
        ((2, 16, 32), (32, 48), [16, 48], 1),  # The groups split the columns.
        ((16, 32), (32, 48), [16, 32], 1),  # The groups split the inner dimension.
        ((2, 16, 32), (2, 32, 48), None, 2),
    ],
)
def test_groups_that_split_a_matrix_cost_one_product(left, right, offsets, products):
    inputs = [torch.ones(shape, dtype=torch.bfloat16) for shape in (left, right)]
    inputs += [torch.tensor(offsets, dtype=torch.int32)] if offsets else []
    assert_both_count(products * 2 * 16 * 32 * 48, lambda *args: aten._grouped_mm(*args), *inputs)


def test_a_product_of_integers_counts():
    left, right = torch.ones(32, 16, dtype=torch.int8), torch.ones(16, 8, dtype=torch.int8)
    assert_both_count(2 * 32 * 16 * 8, lambda left, right: aten._int_mm(left, right), left, right)


@pytest.mark.parametrize(("convolve", "positions"), [(F.conv2d, 3 * 3), (F.conv_transpose2d, 5 * 5)])
def test_each_gradient_of_a_grouped_convolution_costs_as_much_as_its_forward(convolve, positions):
    def step(image, weight):
        return torch.autograd.grad(convolve(image, weight, groups=2).sum(), (image, weight))

    image, weight = torch.randn(2, 4, 5, 5, requires_grad=True), torch.randn(4, 2, 3, 3, requires_grad=True)
    assert_both_count(3 * 2 * len(image) * positions * weight.numel(), step, image, weight)


def test_attention_counts_every_head_of_the_query_though_they_share_keys():
    def step(query, memory):
        return torch.autograd.grad(F.scaled_dot_product_attention(query, memory, memory, enable_gqa=True).sum(), query)

    query, memory = torch.randn(2, 4, 16, 8, requires_grad=True), torch.randn(2, 2, 32, 8)
    assert_both_count(7 * 2 * (2 * 4) * 16 * 32 * 8, step, query, memory)


@pytest.mark.parametrize("packed", [False, True])
def test_attention_with_its_heads_after_its_positions_is_planned_at_the_same_cost(packed):
    def attend(x, offsets):
        return aten._flash_attention_forward(x, x, x, offsets, offsets, 16, 16, 0.0, False, False)

    x = torch.empty((2 * 16, 4, 8) if packed else (2, 16, 4, 8), device="meta")
    offsets = torch.empty(3, dtype=torch.int32, device="meta") if packed else None
    assert planned_flops(attend, x, offsets) == 2 * 2 * (2 * 4) * 16 * 16 * 8


def test_a_custom_op_that_is_only_named_like_attention_is_planned_at_no_flops():
    @torch.library.custom_op("measure::packed_attention", mutates_args=())
    def packed_attention(packed: torch.Tensor, heads: int, scale: float) -> torch.Tensor:
        return packed.clone()

    packed_attention.register_fake(lambda packed, heads, scale: torch.empty_like(packed))
    assert planned_flops(lambda x: packed_attention(x, 2, 1.0), torch.ones(4, 8)) == 0


def test_a_batched_product_is_not_counted_again_for_the_products_inside_it():
    left, right = torch.randn(3, 40, 100)[..., ::2], torch.randn(3, 50, 60)
    assert measure(lambda: left @ right).flops == 2 * 3 * 40 * 50 * 60


def test_a_product_that_selective_checkpointing_saved_is_not_counted_as_recomputed():
    x = torch.randn(8, 8, requires_grad=True)

    def saving_products():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def step():
        checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=saving_products).sum().backward()

    assert measure(step).flops == 3 * 2 * 8**3


def test_attention_costs_two_products_forward_and_five_backward():
    query = torch.randn(2, 4, 16, 8, requires_grad=True)
    memory = torch.randn(2, 4, 32, 8, requires_grad=True)
    product = 2 * (2 * 4) * 16 * 32 * 8
    assert measure(lambda: F.scaled_dot_product_attention(query, memory, memory)).flops == 2 * product
    assert measure(lambda: F.scaled_dot_product_attention(query, memory, memory).sum().backward()).flops == 7 * product


def test_allocations_and_products_inside_inductors_code_are_seen():
    x = torch.randn(512, 512)  # It takes 1 MiB.
    cube = torch.compile(lambda x: x @ x @ x)
    cube(x)
    measurement = measure(lambda: cube(x))
    assert (measurement.peak_bytes, measurement.flops) == (2 * MIB, 2 * 2 * 512**3)
