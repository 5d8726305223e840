"""This pass pads the operands of a GPU's products, since tensor cores want each row to be a multiple of 16 bytes.

A head of 50,257 words is the usual case. Inductor has a pass for this, but it decides by timing each product whole, on
real tensors, which takes the memory that tiling is there to save. This one decides from the device's nominal rates.
It pads no dimension that only counts rows, so a loss can still be tiled by its tokens.
"""

from functools import partial
from typing import Any

import torch
from torch import fx

from remat.passes.cost import work
from remat.passes.fx.clean import remove_dead_nodes
from remat.passes.fx.editing import insert, trace_views_again, update_value
from remat.passes.fx.nodes import in_backward, val
from remat.passes.fx.shapes import shape_of
from remat.passes.fx.sizes import Sizes
from remat.plan.cost.devices import Device
from remat.plan.graph import Unit

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
ALIGNMENT = 16  # A row should be a multiple of this many bytes.

Padding = tuple[int, int]  # A matrix gets this many rows and this many columns of zeros.


def pad_products(joint: fx.GraphModule, sizes: Sizes, device: Device, device_type: str) -> None:
    """Pad each matrix product for which that saves time.

    `device_type` is that of the tensors that are on `device`: offline, a GPU's are fake ones on the CPU.
    """
    copies: dict[tuple[fx.Node, Padding], fx.Node] = {}
    for node in [node for node in joint.graph.nodes if node.target in PRODUCTS]:
        if val(node).device.type == device_type and _runs_on_tensor_cores(val(node).dtype, device):
            rows, inner, columns = _paddings(node)
            if _pays(node, (rows, inner, columns), sizes, device):
                _pad(node, rows, inner, columns, copies)
    if copies:
        remove_dead_nodes(joint)


def _runs_on_tensor_cores(dtype: torch.dtype, device: Device) -> bool:
    in_tf32 = dtype is torch.float32 and Unit.MATMUL in device.tf32_units
    return device.type == "cuda" and (in_tf32 or dtype in (torch.float16, torch.bfloat16))


def _factors(product: fx.Node) -> Any:
    return product.args[-2:]


def _untransposed(matrix: Any) -> tuple[fx.Node, bool]:
    """Return the matrix under any transposes of this one, and whether this one is its transpose."""
    is_transposed = False
    while matrix.target is aten.permute.default and list(matrix.args[1]) == _transposition(matrix):
        matrix, is_transposed = matrix.args[0], not is_transposed
    return matrix, is_transposed


def _transposition(matrix: fx.Node) -> list[int]:
    rank = val(matrix).ndim
    return [*range(rank - 2), rank - 1, rank - 2]


def _paddings(product: fx.Node) -> tuple[int, int, int]:
    """Return the padding of a product's rows, of its inner dimension and of its columns.

    Only a dimension that is innermost in some tensor needs any.
    """
    left, right = _factors(product)
    left_is_transposed, right_is_transposed = _untransposed(left)[1], _untransposed(right)[1]
    multiple = ALIGNMENT // val(product).itemsize

    def missing(size: Any, is_innermost: bool) -> int:
        return -size % multiple if is_innermost and isinstance(size, int) and size > 1 else 0

    rows, inner = shape_of(left)[-2:]
    is_inner_innermost = not left_is_transposed or right_is_transposed
    return missing(rows, left_is_transposed), missing(inner, is_inner_innermost), missing(shape_of(right)[-1], True)


def _pays(product: fx.Node, paddings: tuple[int, int, int], sizes: Sizes, device: Device) -> bool:
    """Return whether padding saves time.

    A product that is not aligned is taken to need twice its time, so the copies may take as long as it does.
    """
    (left, right), (rows, inner, columns) = _factors(product), paddings
    copied = [node for node, pad in ((left, rows + inner), (right, inner + columns), (product, columns)) if pad]
    moved = sum(sizes.elements(val(node)) * val(node).itemsize for node in copied)
    seconds = moved / device.bytes_per_second + len(copied) * device.launch_seconds
    return 0 < seconds < work.least_seconds(product, sizes, device)


def _pad(product: fx.Node, rows: int, inner: int, columns: int, copies: dict[tuple[fx.Node, Padding], fx.Node]) -> None:
    add = partial(insert, product, product, in_backward(product))

    def padded(matrix: fx.Node, padding: Padding) -> fx.Node:
        """Return `matrix` with this padding.

        Copies are shared: a weight's serves the forward and the backward, and a gradient's serves both of its products.
        """
        if not any(padding):
            return matrix
        base, is_transposed = _untransposed(matrix)
        below, beside = padding[::-1] if is_transposed else padding
        copy = copies.get(key := (base, (below, beside)))
        if copy is None or (in_backward(copy) and not in_backward(product)):
            copy = copies[key] = add(aten.constant_pad_nd.default, base, [0, beside, 0, below], 0.0)
        return add(aten.permute.default, copy, _transposition(copy)) if is_transposed else copy

    def padded_bias(bias: Any) -> fx.Node:
        widths = [n for size, pad in zip(shape_of(bias)[::-1], (columns, rows)) for n in (0, pad * (size != 1))]
        return add(aten.constant_pad_nd.default, bias, widths, 0.0) if any(widths) else bias

    (left, right), shape, readers = _factors(product), shape_of(product), list(product.users)
    product.args = *map(padded_bias, product.args[:-2]), padded(left, (rows, inner)), padded(right, (inner, columns))
    update_value(product)
    result, add_after = product, partial(insert, product, product.next, in_backward(product))
    for dim, padding in ((-2, rows), (-1, columns)):
        result = add_after(aten.slice.Tensor, result, len(shape) + dim, 0, shape[dim]) if padding else result
    # What follows was traced for a contiguous result. Inductor makes this copy only if a reader cannot do without it.
    if columns or (rows and len(shape) > 2):
        result = add_after(aten.clone.default, result, memory_format=torch.contiguous_format)
    for reader in readers:
        reader.replace_input_with(product, result)
    trace_views_again(result)
