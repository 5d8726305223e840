"""Estimates the workspace of an op that cannot be run, from how its library's kernel works."""

import math

import torch
from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.passes.cost import work
from remat.passes.cost.masks import INDEX
from remat.passes.cost.scatters import adds_at_indices, scatter_bytes, with_rounding
from remat.passes.cost.scratch import takes_structured_integers
from remat.passes.fx.libraries import FLASH_ATTENTION, GROUPED_PRODUCTS, PRODUCT_4BIT, arguments_of, called_op
from remat.passes.fx.nodes import is_tensor, tensors_involved, val
from remat.passes.fx.sizes import Sizes
from remat.runtime.embedding import ADD_ROWS

ATTENTION_BLOCK_ROWS = 128  # FlashAttention pads its accumulators to a multiple of this many rows.
# For each index, `embedding_bag` finds its bag by a running sum. The backward also sorts the indices, with their bags.
BAG_INTEGERS, BAG_BACKWARD_INTEGERS = 2, 5
BAG_REQUESTS = 12  # On a GPU `embedding_bag` makes at most this many lists, and the allocator may round each.
BAG_SEGMENT = 10  # A GPU sums the gradients of at most this many indices at once.
BAG_MAX_MODE = 2  # In this mode the backward reads where each maximum came from, and not the indices.
# `add_rows` needs at most this many integers for each token, in its own sort and inside the kernels that it calls.
ADD_ROWS_INTEGERS = 16


def estimate(node: fx.Node, sizes: Sizes, for_a_gpu: bool = False) -> int:
    """Return an op's estimated workspace. With `for_a_gpu`, fake CPU tensors stand for a GPU's, as offline."""
    name = op_name(node.target)
    inputs = [val(other) for other in node.all_input_nodes if is_tensor(other)]
    on_cpu = not for_a_gpu and all(tensor.is_cpu for tensor in inputs[:1])
    if name in work.CONVOLUTIONS:
        # Weights are repacked; a backward also repacks their gradient, and a GPU may transpose an activation.
        weight = sizes.span_bytes(inputs[2 if "backward" in name else 1])
        return weight * (2 if "backward" in name else 1) + (0 if on_cpu else sizes.span_bytes(inputs[0]))
    if name in work.MATMULS:
        # BLAS takes a matrix only if its rows or its columns are dense.
        strides = [(t, sorted(map(sizes, t.stride()[-2:]))) for t in inputs[-2:] if min(sizes.shape(t)[-2:] or [0]) > 1]
        return sum(sizes.elements(t) * t.itemsize for t, (least, *_) in strides if least != 1 and t.ndim > 1)
    if work.is_attention(node) and "backward" in name:
        if not on_cpu and "query" in named_arguments(node):
            arguments = named_arguments(node)
            return _gpu_attention_backward_bytes(val(arguments["query"]), val(arguments["key"]), sizes)
        # The CPU kernel wants the incoming gradient with its heads innermost.
        return 0 if inputs[0].ndim != 4 or inputs[0].transpose(1, 2).is_contiguous() else sizes.span_bytes(inputs[0])
    if called_op(node) in FLASH_ATTENTION:
        return _flash_attention_bytes(node, sizes)
    if name in GROUPED_PRODUCTS:  # These kernels write straight into their results.
        return 0
    if name == PRODUCT_4BIT:  # The kernel may dequantize the whole weight.
        return math.prod(named_arguments(node)["shapeB"]) * inputs[0].itemsize
    if name == "bitsandbytes.int8_scaled_mm":  # Its product is in int32 before it is scaled.
        return sizes.elements(val(node)) * torch.int32.itemsize
    if node.target is ADD_ROWS:
        return add_rows_bytes(inputs[0], inputs[1], sizes)
    if "embedding_bag" in name:
        lists = sizes.elements(val(named_arguments(node)["indices"])) * INDEX
        rounding = 0 if on_cpu else BAG_REQUESTS * (with_rounding(lists) - lists)
        return _embedding_bag_bytes(node, sizes, on_cpu) + rounding
    if adds_at_indices(node) and not on_cpu:
        return scatter_bytes(node, sizes)
    if name == "aten.masked_scatter" and not on_cpu:
        # The kernel takes a running sum of the mask, and first makes the mask and the source contiguous.
        source = val(named_arguments(node)["source"])
        return sizes.elements(val(node)) * (INDEX + 1) + _copy_bytes(source, sizes) * (not source.is_contiguous())
    sorts = name in ("aten.sort", "aten.multinomial")
    if node.meta.get("unbacked_bindings") or sorts or takes_structured_integers(node):
        return sum(_copy_bytes(tensor, sizes) for tensor in tensors_involved(node))
    return 0


def _copy_bytes(tensor: torch.Tensor, sizes: Sizes) -> int:
    return sizes.elements(tensor) * tensor.itemsize


def add_rows_bytes(table: torch.Tensor, rows: torch.Tensor, sizes: Sizes) -> int:
    """Return the workspace of `add_rows`, which holds a row of sums for each token.

    Beside those it first holds the rows made contiguous and a GPU's segments, and later the rounded sums.
    """
    width = sizes(table.size(1))
    tokens = sizes.elements(rows) // max(width, 1) + 1
    segments = 0 if rows.is_cpu else tokens + tokens // BAG_SEGMENT
    summing = (segments + tokens * (not rows.is_contiguous())) * rows.itemsize
    rounding = tokens * table.itemsize * (table.dtype != rows.dtype)
    return width * (tokens * rows.itemsize + max(summing, rounding)) + tokens * INDEX * ADD_ROWS_INTEGERS


def _embedding_bag_bytes(node: fx.Node, sizes: Sizes, on_cpu: bool) -> int:
    """Return the workspace of `embedding_bag` or of its backward.

    It needs several integers for each index, and copies of its other arguments. A contiguous table is read in place.
    """
    arguments = {name: val(other) for name, other in named_arguments(node).items() if is_tensor(other)}
    table, indices = arguments.pop("weight", None), arguments.pop("indices")
    is_table_gradient = table is None
    if is_table_gradient and named_arguments(node)["mode"] == BAG_MAX_MODE:
        return sum(_copy_bytes(tensor, sizes) for name, tensor in arguments.items() if name != "offset2bag") * 2
    total = sizes.elements(indices) * INDEX * (BAG_BACKWARD_INTEGERS if is_table_gradient else BAG_INTEGERS)
    total += sum(_copy_bytes(tensor, sizes) * (2 if name == "grad" else 1) for name, tensor in arguments.items())
    if table is not None:
        return total + (0 if table.is_contiguous() else _copy_bytes(table, sizes)) + 2 * INDEX
    # A GPU sums each row's gradient in fp32, in segments of a few indices.
    rows, width = sizes.shape(val(node))
    segments = min(rows, sizes.elements(indices)) + sizes.elements(indices) // BAG_SEGMENT
    return total + (0 if on_cpu else segments * (width * torch.float32.itemsize + 2 * INDEX))


def _flash_attention_bytes(node: fx.Node, sizes: Sizes) -> int:
    """Return the workspace of a flash-attn kernel, which is torch's own with the heads after the positions."""
    arguments = arguments_of(node)
    if "dout" not in arguments:
        return 0
    query, key = (val(arguments[name]).transpose(-3, -2) for name in ("q", "k"))
    return _gpu_attention_backward_bytes(query, key, sizes)


def _gpu_attention_backward_bytes(query: torch.Tensor, key: torch.Tensor, sizes: Sizes) -> int:
    """Return the workspace of attention's backward on a GPU.

    It has an fp32 accumulator for the query's gradient and a sum for each row. If heads share keys and values, it also
    has their gradients for each head.
    """
    *_, rows, width = shape = sizes.shape(query)
    padded_rows = math.prod(shape[:-2]) * math.ceil(rows / ATTENTION_BLOCK_ROWS) * ATTENTION_BLOCK_ROWS
    groups = math.prod(shape[:-2]) // max(math.prod(sizes.shape(key)[:-2]), 1)
    keys_and_values = 2 * groups * sizes.elements(key) * key.itemsize if groups > 1 else 0
    return torch.float32.itemsize * padded_rows * (width + 1) + keys_and_values
