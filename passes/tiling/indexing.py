"""An op whose indices or offsets count along the tiled axis needs them counted from the start of each tile.

A gather or a scatter gets one more position, of zeros, and an index that belongs to another tile points there.
"""

from typing import Any

import torch
from torch import fx

from remat.passes.fx.nodes import val
from remat.passes.fx.shapes import Size, product, shape_of
from remat.passes.tiling.builder import Builder
from remat.passes.tiling.rows import Rows
from remat.passes.tiling.rules import BY_LISTS, GROUPED, aten


def arguments_on_tile(builder: Builder, node: fx.Node, args: Any, rows: Rows, start: Any, length: Size) -> Any:
    """Return the op's arguments on one tile.

    `start` is the position at which the tile begins in the operand that has these `rows`. It is 0, or a tensor.
    """
    if node.target is GROUPED:
        ends = builder.call(aten.sub.Tensor, args[2], builder.call(aten.mul.Tensor, start, rows.inner) if start else 0)
        ends = builder.call(aten.maximum.default, ends, _constant(builder, 0, ends))
        ends = builder.call(aten.minimum.default, ends, _constant(builder, product([length, rows.inner]), ends))
        return *args[:2], builder.cast(ends, torch.int32), *args[3:]
    widths = [0, 0] * (len(shape_of(args[0])) - 1 - rows.dim) + [0, 1]
    padded = builder.call(aten.constant_pad_nd.default, args[0], widths, 0)
    if node.target not in BY_LISTS:
        return padded, args[1], _index_on_tile(builder, args[2], rows, start, length, wraps=False), *args[3:]
    indices = list(args[1])
    indices[rows.dim] = _index_on_tile(builder, indices[rows.dim], rows, start, length, wraps=True)
    return padded, indices, *args[2:]


def _index_on_tile(builder: Builder, index: fx.Node, rows: Rows, start: Any, length: Size, wraps: bool) -> fx.Node:
    """Return `index` counted within the tile. An index that is out of range stays so, and the op still reports it."""
    call, span = builder.call, product([rows.length, rows.inner])
    whole, size = product([rows.outer, span]), product([rows.outer, length, rows.inner])

    def within(number: fx.Node, end: Size) -> fx.Node:
        return call(aten.logical_and.default, call(aten.ge.Scalar, number, 0), call(aten.lt.Scalar, number, end))

    if wraps:
        index = call(aten.where.self, call(aten.lt.Scalar, index, 0), call(aten.add.Tensor, index, whole), index)
    outer = call(aten.div.Tensor_mode, index, span, rounding_mode="floor")
    offset = call(aten.sub.Tensor, index, call(aten.mul.Tensor, outer, span))
    offset = call(aten.sub.Tensor, offset, call(aten.mul.Tensor, start, rows.inner)) if start else offset
    local = call(aten.add.Tensor, offset, call(aten.mul.Tensor, outer, product([length, rows.inner])))
    local = call(aten.where.self, within(offset, product([length, rows.inner])), local, _constant(builder, size, local))
    local = call(aten.where.self, within(index, whole), local, _constant(builder, size + 1, local))
    return builder.cast(local, val(index).dtype)


def _constant(builder: Builder, number: Size, like: fx.Node) -> fx.Node:
    return builder.call(aten.full.default, [], number, dtype=val(like).dtype, device=val(like).device)
