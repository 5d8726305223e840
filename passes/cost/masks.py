"""Bounds the workspace of the ops that select elements by a mask, which grows with the number selected.

Measuring cannot find that bound, since the other arguments of such an op must agree with its mask.
"""

from typing import Any

import torch
from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.passes.fx.nodes import val
from remat.passes.fx.sizes import Sizes

READS = ("aten.index", "aten._unsafe_index")
WRITES = ("aten.index_put", "aten.index_put_", "aten._index_put_impl_", "aten._unsafe_index_put")
SELECTS = ("aten.masked_select", "aten.masked_scatter_backward", "aten.nonzero_static")
MASK_DTYPES = (torch.bool, torch.uint8)
INDEX = torch.int64.itemsize
# To accumulate, a GPU sorts flat indices. It holds them and their positions, before and after, and the sort's buffers.
SORTED_COPIES = 6


def selects_by_mask(node: fx.Node) -> bool:
    name = op_name(node.target)
    if name in READS or name in WRITES:
        return any(index.dtype in MASK_DTYPES for index in _indices(node)) and not _only_fills(node)
    return name in SELECTS


def selection_bytes(node: fx.Node, sizes: Sizes) -> int:
    """Return the workspace of an op that `selects_by_mask`, for the mask that needs the most."""
    name, arguments = op_name(node.target), named_arguments(node)
    if name == "aten.nonzero_static":
        return _positions_bytes(mask := val(arguments["self"]), sizes.elements(mask), sizes)
    if name in SELECTS:
        mask, source = val(arguments["mask"]), val(arguments.get("self") or arguments["grad_output"])
        shape = torch.broadcast_shapes(sizes.shape(mask), sizes.shape(source))
        # A CPU makes a running sum of the mask as integers, and a GPU lists the positions in it.
        each = 2 * INDEX if source.is_cpu else max(len(shape), 1) * INDEX + mask.itemsize
        # The backward pads what it selected with zeros, and joins the two.
        padded = sizes.span_bytes(val(node)) if "backward" in name else 0
        return max(shape.numel() * each + INDEX, padded)
    total, selected, indices = 0, _most_selected(node, sizes), _indices(node)
    for index in indices:
        if index.dtype in MASK_DTYPES:
            total += _positions_bytes(index, selected, sizes)
        elif index.dtype is not torch.int64:
            total += selected * INDEX  # The index is widened to int64 after it is broadcast.
    if len(indices) > 1 and not indices[0].is_cpu:
        total += selected * INDEX * sum(index.ndim if index.dtype in MASK_DTYPES else 1 for index in indices)
    if arguments.get("accumulate") and not val(node).is_cpu:
        values = val(arguments["values"])
        total += selected * INDEX * SORTED_COPIES + sizes.elements(values) * values.itemsize
    return total


def _indices(node: fx.Node) -> list[torch.Tensor]:
    return [val(index) for index in named_arguments(node)["indices"] if index is not None]


def _only_fills(node: fx.Node) -> bool:
    """Return whether an op is like `x[mask] = 0`, which runs as `masked_fill` if the number is on the host."""
    arguments = named_arguments(node)
    if "values" not in arguments or arguments["accumulate"] or len(_indices(node)) > 1:
        return False
    values = val(arguments["values"])
    return values.is_cpu and all(isinstance(size, int) and size == 1 for size in values.shape)


def _positions_bytes(mask: torch.Tensor, selected: int, sizes: Sizes) -> int:
    """Return the bytes that `nonzero` needs for a mask. On a GPU it first makes the mask contiguous."""
    copied = 0 if mask.is_cpu or mask.is_contiguous() else sizes.elements(mask) * mask.itemsize
    return min(selected, sizes.elements(mask)) * max(mask.ndim, 1) * INDEX + copied


def _most_selected(node: fx.Node, sizes: Sizes) -> int:
    """Return the most elements that an op's indices can pick.

    If a mask is the only index, the number of rows that the op reads or writes bounds that.
    """
    arguments, indices = named_arguments(node), _indices(node)
    if len(indices) > 1:
        # A mask's positions broadcast against the last dimension of the other indices.
        longest = max(sizes.elements(index) for index in indices if index.dtype in MASK_DTYPES)
        shape = torch.broadcast_shapes((1,), *(sizes.shape(i) for i in indices if i.dtype not in MASK_DTYPES))
        return shape.numel() * (longest if shape[-1] == 1 else 1)
    given: list[Any] = list(arguments["indices"])
    skipped = next(position for position, index in enumerate(given) if index is not None)
    trailing = val(arguments["self"]).ndim - skipped - indices[0].ndim
    rows = val(arguments.get("values") or node).shape[: -trailing or None][-1:]
    is_broadcast = not rows or (isinstance(rows[0], int) and rows[0] == 1)
    return sizes.elements(indices[0]) if is_broadcast else min(sizes(rows[0]), sizes.elements(indices[0]))
