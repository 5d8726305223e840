"""Finds how much work an op does, and how Inductor treats it."""

import torch
from torch import fx

from remat.adapter.ops import has_tag, inductor_generates, named_arguments, op_name
from remat.adapter.triton import is_triton_kernel, triton_ir
from remat.passes.cost.masks import selects_by_mask
from remat.passes.cost.scatters import LEFT_TO_ATEN
from remat.passes.fx.libraries import (
    FLASH_ATTENTION,
    GROUPED_PRODUCTS,
    QUANTIZED_PRODUCTS,
    arguments_of,
    called_op,
)
from remat.passes.fx.nodes import (
    ADDS_IN_PLACE,
    SIZE_OPS,
    is_random,
    is_tensor,
    namespace,
    op_names,
    tensors_involved,
    tensors_of,
    val,
)
from remat.passes.fx.sizes import Sizes
from remat.plan.cost import flops as formulas
from remat.plan.cost.devices import Device
from remat.plan.graph import Fusion, Unit

MATMULS = op_names("mm bmm addmm baddbmm addbmm mv addmv dot _int_mm _scaled_mm _grouped_mm remat.addmm_in_fp32")
CONVOLUTIONS = op_names("convolution _convolution convolution_backward")
# These take [batch, positions, heads, width], where `scaled_dot_product_attention` has the heads first.
HEADS_AFTER_POSITIONS = ("aten._flash_attention_", "aten._efficient_attention_")
CAUSAL_FLAGS = ("is_causal", "causal", "custom_mask_type")  # Each kernel has its own name for this argument.
LIBRARY_PRODUCTS = FLASH_ATTENTION | GROUPED_PRODUCTS | QUANTIZED_PRODUCTS
GATHERS = op_names("embedding gather index index_select _unsafe_index _unsafe_masked_index")
ELEMENTWISE = op_names("clone _to_copy copy where prims.convert_element_type prims.fma")
# Inductor can compute these inside their readers, as it does elementwise ops.
INLINED = op_names(
    "full full_like scalar_tensor constant_pad_nd slice_scatter select_scatter repeat prims.iota prims.rev "
    "prims.inductor_random prims.inductor_randint prims.inductor_lookup_seed "
    "prims._low_memory_max_pool_offsets_to_indices"
)
# Inductor fuses the ops that feed these into them, and writes their results to memory.
ROOTS = op_names(
    "sum mean prod amax amin max min any var var_mean argmax argmin cat copy_ prims.sum prims.var _assert_scalar "
    "index_put _unsafe_index_put _unsafe_masked_index_put_accumulate scatter_add"
) | frozenset(SIZE_OPS)
# This is the cost of one element, in additions, for the ops where it is far from one. The costs are rough, since they
# only have to rank what is cheapest to recompute. A transcendental function is a polynomial, a random draw is many
# rounds of a generator, and a sort is many passes.
ARITHMETIC = (
    dict.fromkeys(
        op_names("exp exp2 expm1 log log1p log2 sigmoid sin cos silu silu_backward _softmax _log_softmax"), 12
    )
    | dict.fromkeys(op_names("tanh erf erfc atan2 gelu gelu_backward softplus"), 20)
    | dict.fromkeys(op_names("div sqrt rsqrt reciprocal var_mean"), 3)
    | dict.fromkeys(op_names("prims.inductor_random prims.inductor_randint"), 60)
    | dict.fromkeys(op_names("native_dropout bernoulli rand rand_like randn randn_like"), 120)
    | dict.fromkeys(op_names("sort topk"), 100)
)
# A Triton kernel's loops are not counted. One with a matrix product is priced as if its inner size were 4,096.
TRITON_PRODUCT_ARITHMETIC = 200


def is_attention(node: fx.Node) -> bool:
    name = op_name(node.target)
    # It takes a query, a key and a value, and a backward also takes a gradient.
    operands = 4 if "backward" in name else 3
    return "attention" in name and len(node.args) >= operands


def unit(node: fx.Node) -> Unit:
    if is_attention(node) or called_op(node) in FLASH_ATTENTION:
        arguments = arguments_of(node)
        return Unit.CAUSAL_ATTENTION if any(map(arguments.get, CAUSAL_FLAGS)) else Unit.ATTENTION
    return Unit.CONVOLUTION if op_name(node.target) in CONVOLUTIONS else Unit.MATMUL


def flops(node: fx.Node, sizes: Sizes) -> int:
    """Return the FLOPs of a matrix product, a convolution or attention, and 0 for any other op."""
    name = op_name(node.target)
    if name not in MATMULS and name not in CONVOLUTIONS and not is_attention(node):
        return _library_flops(node, sizes)
    shapes = [
        sizes.shape(val(argument)) for argument in node.args if isinstance(argument, fx.Node) and is_tensor(argument)
    ]
    if name in MATMULS:
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        return formulas.grouped_matmul(left, right) if name == "aten._grouped_mm" else formulas.matmul(left, right)
    if name in CONVOLUTIONS:
        return _convolution_flops(node, shapes, sizes)
    return _attention_flops(node, shapes, sizes)


def least_seconds(node: fx.Node, sizes: Sizes, device: Device) -> float:
    """Return a matrix product's time at the nominal rate, which no tiling or kernel can beat.

    Other ops may fuse, so they count as 0.
    """
    if op_name(node.target) not in MATMULS:
        return 0.0
    rates = (device.flops(Unit.MATMUL, str(t.dtype).removeprefix("torch.")) for t in tensors_involved(node))
    return flops(node, sizes) / max(rates)


def _library_flops(node: fx.Node, sizes: Sizes) -> int:
    if (name := called_op(node)) not in LIBRARY_PRODUCTS:
        return 0
    shapes = {key: sizes.shape(val(argument)) for key, argument in arguments_of(node).items() if is_tensor(argument)}
    if name in GROUPED_PRODUCTS:  # The backward makes two gradients.
        return formulas.grouped_matmul(shapes["input"], shapes["weight"]) * (2 if "backward" in name else 1)
    if name in QUANTIZED_PRODUCTS:  # The weight is packed or transposed, so the result gives its shape.
        rows = next(iter(shapes.values()))
        return formulas.matmul(rows, (rows[-1], sizes.shape(tensors_of(node)[0])[-1]))
    key = (_keys_per_query(node, shapes["k"], sizes), shapes["k"][-1])
    return (formulas.attention_backward if "backward" in name else formulas.attention)(shapes["q"], key, shapes["v"])


def _convolution_flops(node: fx.Node, shapes: list[tuple[int, ...]], sizes: Sizes) -> int:
    arguments = named_arguments(node)
    if "output_mask" in arguments:
        output, image, weight = shapes[:3]
        return formulas.convolution_backward(image, weight, output, arguments["transposed"], arguments["output_mask"])
    return formulas.convolution(shapes[0], shapes[1], sizes.shape(val(node)), arguments["transposed"])


def _attention_flops(node: fx.Node, shapes: list[tuple[int, ...]], sizes: Sizes) -> int:
    name = op_name(node.target)
    # A backward takes the output's gradient first, except for that of flex attention.
    operands = shapes[1:4] if "backward" in name and "flex" not in name else shapes[:3]
    if len(operands) < 3 or min(map(len, operands)) < 2:
        return 0  # This is a custom op that merely has "attention" in its name.
    query, key, value = operands
    if name.startswith(HEADS_AFTER_POSITIONS):
        key = (_keys_per_query(node, key, sizes), key[-1])
    return (formulas.attention_backward if "backward" in name else formulas.attention)(query, key, value)


def _keys_per_query(node: fx.Node, key: tuple[int, ...], sizes: Sizes) -> int:
    """Return how many keys a query can see. If sequences are packed end to end, that is the longest one's length."""
    arguments = arguments_of(node)
    is_packed = arguments.get("cum_seq_k") or arguments.get("cu_seqlens_k")
    longest = arguments.get("max_k") or arguments.get("max_seqlen_k")
    if not (is_packed and longest):
        return key[-3]
    return min(sizes(val(longest) if isinstance(longest, fx.Node) else longest), key[-3])


def arithmetic(node: fx.Node, sizes: Sizes) -> int:
    """Return the work that `flops` leaves out, counted in elementwise additions."""
    name = op_name(node.target)
    if name in MATMULS or name in CONVOLUTIONS or name in SIZE_OPS:
        return 0
    involved = [node] if name in GATHERS or name in INLINED else [node, *node.all_input_nodes]
    tensors = [tensor for other in involved for tensor in tensors_of(other)]
    each = ARITHMETIC.get(name, 1)
    if is_triton_kernel(node):
        each = TRITON_PRODUCT_ARITHMETIC if "tt.dot" in (triton_ir(node) or "") else ARITHMETIC["aten.exp"]
    return max(map(sizes.elements, tensors), default=0) * each


def is_elementwise(node: fx.Node) -> bool:
    return has_tag(node.target, torch.Tag.pointwise) or op_name(node.target) in ELEMENTWISE


def scatters(node: fx.Node) -> bool:
    """Return whether an op is a scatter, which Inductor writes in place and never writes another result over."""
    name = op_name(node.target)
    return "index_put" in name or name.startswith("aten.scatter")


def fusion(node: fx.Node) -> Fusion:
    name = op_name(node.target)
    tensors = [val(other) for other in (node, *node.all_input_nodes) if is_tensor(other)]
    unusual = (
        any(t.is_complex() or t.layout is not torch.strided for t in tensors) or len({t.device for t in tensors}) > 1
    )
    if not inductor_generates(node.target) or unusual or node.meta.get("unbacked_bindings") or selects_by_mask(node):
        return Fusion.OPAQUE
    if node.meta.get(ADDS_IN_PLACE) or node.meta.get(LEFT_TO_ATEN):
        return Fusion.OPAQUE
    if is_tensor(node) and (is_elementwise(node) or name in INLINED or name in GATHERS):
        return Fusion.INLINE
    return Fusion.ROOT if name in ROOTS else Fusion.OPAQUE


def calls_a_library(node: fx.Node) -> bool:
    """Return whether Inductor calls an existing kernel for an op, which may have a workspace, and generates none."""
    name = op_name(node.target)
    draws = namespace(node) == "aten" and is_random(node)  # The draws that Inductor generates are prims by now.
    is_library = name in MATMULS or name in CONVOLUTIONS or node.meta.get(ADDS_IN_PLACE) or node.meta.get(LEFT_TO_ATEN)
    return is_library or draws or selects_by_mask(node) or not inductor_generates(node.target)
