"""Facts about the kernels of bitsandbytes, torchao, flash-attn and transformers, taken from their source.

Liger has no custom ops: its kernels are Triton's, whose IR shows whether they are safe to run again.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from remat.adapter.autograd import local_bytes
from remat.adapter.ops import named_arguments, op_name
from remat.adapter.triton import is_triton_kernel, kernel_name
from remat.passes.fx.nodes import op_names

# These wrap a custom op that writes to its arguments, and give it copies.
FUNCTIONALIZED = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")
PRODUCT_4BIT = "bitsandbytes.gemm_4bit"
DEQUANTIZATIONS = op_names("dequantize_4bit dequantize_blockwise", "bitsandbytes")
# The namespaces are those of flash-attn's own packages, and then of its kernels on the Hugging Face hub.
FLASH_ATTENTION = frozenset(
    f"{namespace}._flash_attn_{name}"
    for namespace in ("flash_attn", "flash_attn_3", "flash_attn2", "flash_attn3")
    for name in ("forward", "backward", "varlen_forward", "varlen_backward")
)
# These are transformers' loop over the experts, which stands in for torch's grouped product in any dtype but bf16.
GROUPED_PRODUCTS = op_names("grouped_mm_fallback grouped_mm_fallback_backward", "transformers")
# Each of these products takes the rows as its first argument.
QUANTIZED_PRODUCTS = (
    op_names("gemm_4bit gemv_4bit int8_linear_matmul int8_scaled_mm int8_mixed_scaled_mm", "bitsandbytes")
    | op_names("int_matmul int_scaled_matmul scaled_int8_mm", "torchao")
    | op_names("blockwise_fp8_gemm", "ao")
)
# These ops are functions of their arguments alone. torchao's usual weights need no entry, since they are traced to
# torch's own ops.
PURE_OPS = (
    DEQUANTIZATIONS
    | FLASH_ATTENTION
    | GROUPED_PRODUCTS
    | QUANTIZED_PRODUCTS
    | op_names("addmm_in_fp32", "remat")
    | op_names("quantize_4bit quantize_blockwise int8_double_quant int8_vectorwise_quant", "bitsandbytes")
    | op_names("int8_mm_dequant int8_vectorwise_dequant", "bitsandbytes")
    | op_names("quantize_affine_float8_non_decomposed dequantize_affine_float8_non_decomposed", "torchao")
)
# With any of these, flash-attn draws random numbers or writes to an argument, and its schema says neither.
UNDECLARED_EFFECTS = ("dropout_p", "k_new", "out_")
# Dynamo's name for an input ends like this if bitsandbytes keeps the input beside a weight: the scales of a 4-bit
# weight, or the values and scales of an 8-bit one.
BESIDE_A_WEIGHT = re.compile(r"quant_state\w*_(absmax|code|offset)$|_(state|weight)_+s?cb$")
MOST_FUSED_ROWS = 1536  # Above this many rows, bitsandbytes itself dequantizes the weight and calls torch's product.
SCALES_IN_A_BLOCK = 256  # Where the scales are quantized too, a block has this many of them.


def called_op(node: fx.Node) -> str:
    if is_triton_kernel(node):
        return kernel_name(node)
    return op_name(node.args[0] if op_name(node.target) in FUNCTIONALIZED else node.target)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return by name the arguments of the op that the node calls, even through a functionalizing wrapper."""
    return dict(node.kwargs) if op_name(node.target) in FUNCTIONALIZED else named_arguments(node)


def is_known_pure(node: fx.Node) -> bool:
    return called_op(node) in PURE_OPS and not any(map(arguments_of(node).get, UNDECLARED_EFFECTS))


def parameter_positions(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Return the positions of the parameters among the inputs of Dynamo's graph.

    A packed weight's scales count, though they are plain tensors.
    """
    named = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs))
    return {n for n, (node, value) in named if isinstance(value, nn.Parameter) or _is_beside_a_weight(node, value)}


def _is_beside_a_weight(node: fx.Node, value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.requires_grad and bool(BESIDE_A_WEIGHT.search(node.name))


def split_4bit_products(module: fx.GraphModule) -> None:
    """Split each 4-bit product in Dynamo's graph into a dequantization and torch's own product.

    Each part can then be priced, measured and tiled. A product of few rows in a graph with no backward, as in decoding,
    keeps the fused kernel that it may have.
    """
    for owner in module.modules():
        products = [n for n in owner.graph.nodes if _is_4bit_product(n)] if isinstance(owner, fx.GraphModule) else []
        for node in products:
            if torch.is_grad_enabled() or _rows(node.meta["example_value"]) > MOST_FUSED_ROWS:
                node.target = _dequantize_and_multiply
        if products:
            owner.recompile()  # type: ignore[operator]


def _is_4bit_product(node: fx.Node) -> bool:
    return node.op == "call_function" and op_name(node.target) == PRODUCT_4BIT


def _rows(result: torch.Tensor) -> int:
    return local_bytes(result) // result.itemsize // max(result.size(-1), 1)


def _dequantize_and_multiply(
    rows: torch.Tensor,
    packed: torch.Tensor,
    shape: Sequence[int],
    scales: torch.Tensor,
    block: int,
    kind: str,
    bias: torch.Tensor | None = None,
    absmax_8bit: torch.Tensor | None = None,
    absmax_code: torch.Tensor | None = None,
    absmax_offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `gemm_4bit` from its arguments. Its result has the dtype of `rows`, whatever autocast says."""
    ops = torch.ops.bitsandbytes
    if absmax_8bit is not None:
        unpacked = ops.dequantize_blockwise.default(absmax_8bit, scales, absmax_code, SCALES_IN_A_BLOCK, torch.float32)
        scales = unpacked + absmax_offset
    with torch.autocast(rows.device.type, enabled=False):
        return F.linear(rows, ops.dequantize_4bit.default(packed, scales, block, kind, shape, rows.dtype), bias)
