"""This module writes the body of a loop whose tiles overlap: each also computes a *halo* of positions beside it.

Every tile has the same halo, so that one body serves them all. Where a halo lies outside a value, the piece holds
numbers that mean nothing, and an op that pads replaces them by its padding before it reads them.
"""

from typing import Any

import torch
from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.passes.fx.nodes import is_getitem, producer, val
from remat.passes.fx.shapes import Size, as_size, product, shape_of
from remat.passes.tiling.joins import Join
from remat.passes.tiling.reach import Resampling, Sliding
from remat.passes.tiling.rows import Rows, TiledOp
from remat.passes.tiling.rules import (
    CONVOLUTION,
    MAX_POOL_BACKWARDS,
    MAX_POOLS,
    WEIGHT_GRADIENT,
    aten,
    for_each_dim,
    operands_of,
)
from remat.passes.tiling.spans import Span, owned, spans_of
from remat.passes.tiling.writer import Writer


class OverlappingWriter(Writer):
    """The body that this writer makes takes its inputs whole, and gathers its pieces from them."""

    def _example(self, node: fx.Node, rows: Rows, whole: torch.Tensor) -> torch.Tensor:
        return whole

    def _write(self, joins: dict[fx.Node, Join], sums: dict[fx.Node, list[fx.Node]]) -> dict[fx.Node, list[fx.Node]]:
        builder, body, results = self._builder, self._body, {}
        spans, self._wanted = spans_of(body.ops, body.results, body.axis.end, self._tile.is_last)
        self._spans: dict[tuple[fx.Node, Rows], Span] = {}
        self._read: dict[fx.Node, tuple[Span, ...]] = {}
        self._first = builder.call(aten.select.int, self._positions, 0, 0)
        for (node, op), (made, read) in zip(body.ops, spans):
            with builder.on_behalf_of(node, "tile", backward=False):
                if is_getitem(node):  # Several results cannot be sliced before they are unpacked.
                    assert op.operands[0]
                    read = (made := self._spans[node.all_input_nodes[0], op.operands[0]],)
                pieces = [self._part(*each) for each in zip(operands_of(node), op.operands, read)]
                args, kwargs = self._with_halo(node, op, pieces, made, read) if op.halo else self._given(node, pieces)
                self._span = made
                if op.result:
                    self._pieces[node, op.result] = self._made(node, op, args, kwargs)
                    self._spans[node, op.result], self._read[node] = made, read
                if node in joins:
                    self._span = owned(op, body.axis.end, self._tile.is_last)
                    given = (self._part(node, op.result, self._span),) if op.result else args
                    results[node] = joins[node].of_tile(builder, given, sums[node], self._length)
        return results

    def _length(self, rows: Rows) -> Size:
        return as_size(self._tile.length + self._span.high - self._span.low)

    def _elements(self, rows: Rows, span: Span) -> int:
        return int((self._tile.length + span.high - span.low) * rows.inner)

    def _start(self, rows: Rows, span: Span) -> fx.Node:
        scaled = self._builder.call(aten.mul.Tensor, self._first, rows.inner)
        return self._builder.call(aten.add.Tensor, scaled, span.elements(rows)[0])

    def _indices(self, rows: Rows, span: Span) -> fx.Node:
        """Return where each element of a piece lies in the whole value."""
        options = {"start": 0, "step": 1, "dtype": torch.int64, "requires_grad": False}
        device = val(self._positions).device
        counted = self._builder.call(torch.ops.prims.iota.default, self._elements(rows, span), device=device, **options)
        return self._builder.call(aten.add.Tensor, counted, self._start(rows, span))

    def _within(self, indices: fx.Node, end: int) -> fx.Node:
        call = self._builder.call
        return call(aten.logical_and.default, call(aten.ge.Scalar, indices, 0), call(aten.lt.Scalar, indices, end))

    def _is_real(self, piece: fx.Node, rows: Rows, span: Span) -> fx.Node:
        inside = self._within(self._indices(rows, span), product([rows.length, rows.inner]))
        return self._builder.reshape(inside, [self._elements(rows, span), *[1] * (val(piece).ndim - rows.dim - 1)])

    def _or_else(self, condition: fx.Node, piece: fx.Node, number: float) -> fx.Node:
        other = self._builder.call(aten.full.default, [], number, dtype=val(piece).dtype, device=val(piece).device)
        return self._builder.call(aten.where.self, condition, piece, other)

    def _part(self, node: fx.Node, rows: Rows | None, span: Span) -> Any:
        """Return this span of a value, out of the longer one that its other readers may need."""
        if rows is None:
            return self._piece(node, None)
        builder, dim = self._builder, rows.dim + (rows.outer != 1)
        if (node, rows) not in self._pieces:
            self._spans[node, rows] = wanted = self._wanted[node, rows]
            last = product([rows.length, rows.inner]) - 1
            indices = builder.call(aten.clamp_min.default, self._indices(rows, wanted), 0)
            indices = builder.call(aten.clamp_max.default, indices, last)
            piece = builder.call(aten.index.Tensor, self._inputs[node, rows], [*[None] * dim, indices])
            self._pieces[node, rows] = builder.reshape(piece, self._sized(node, rows, wanted, flat=True))
        piece, there = self._pieces[node, rows], self._spans[node, rows]
        if span == there:
            return piece
        start = span.elements(rows)[0] - there.elements(rows)[0]
        piece = builder.reshape(piece, self._sized(node, rows, there, flat=False))
        piece = builder.call(aten.slice.Tensor, piece, dim, start, start + self._elements(rows, span))
        return builder.reshape(piece, self._sized(node, rows, span, flat=True))

    def _sized(self, node: fx.Node, rows: Rows, span: Span, flat: bool) -> list[Size]:
        shape, sizes = shape_of(node), [rows.outer, self._elements(rows, span)]
        return [*shape[: rows.dim], *([product(sizes)] if flat or rows.outer == 1 else sizes), *shape[rows.dim + 1 :]]

    def _made(self, node: fx.Node, op: TiledOp, args: Any, kwargs: Any) -> fx.Node:
        if not op.halo:
            piece, pool = self._emit(node, op, args, kwargs), producer(node)
            if is_getitem(node) and node.args[1] == 1 and op_name(pool.target) in MAX_POOLS:
                made_by = self._body.axis.ops[pool]
                return self._recounted(piece, pool, made_by, self._read[pool][0], 1) if made_by.halo else piece
            return piece
        assert op.result
        if node.target in (aten.slice.Tensor, aten.slice_backward.default, aten.slice_scatter.default):
            return args[op.halo.operands[0]]  # The piece has been read from where the op would move it.
        piece = self._piece_of(node, self._builder.call(node.target, *args, **kwargs))
        if isinstance(op.halo.reach, Resampling) and op.halo.reach.scatters:
            return self._builder.call(aten.slice.Tensor, piece, op.result.dim, 0, self._elements(op.result, self._span))
        return piece

    def _with_halo(self, node: fx.Node, op: TiledOp, pieces: list[Any], made: Span, read: tuple[Span, ...]) -> Any:
        """Return the op's arguments on the tile."""
        assert op.halo
        reach, index = op.halo.reach, op.halo.operands[0]
        rows, span = op.operands[index], read[index]
        assert rows
        if isinstance(reach, Resampling):
            return self._given(node, self._resampled(op, reach, pieces, made, read))
        if reach.fill is not None:
            pieces[index] = self._or_else(self._is_real(pieces[index], rows, span), pieces[index], reach.fill)
        if op_name(node.target) in MAX_POOL_BACKWARDS:  # This op's kernel does not check the indices.
            indices = self._recounted(pieces[2], node, op, made, -1)
            pieces[2] = self._or_else(self._is_real(indices, rows, span), indices, 0)
        args, kwargs = self._given(node, pieces)
        return _without_padding(node, args, rows.dim, self._crop(op, reach, made, span)), kwargs

    def _recounted(self, indices: fx.Node, pool: fx.Node, op: TiledOp, span: Span, direction: int) -> fx.Node:
        """Convert a pool's indices from this span of its input to the whole input, or back if `direction` is -1."""
        call, position = self._builder.call, 0 if direction == 1 else 1
        shape, rows = shape_of(operands_of(pool)[position]), op.operands[position]
        assert rows
        step, whole, part = product(shape[rows.dim + 1 :]), shape[rows.dim], self._elements(rows, span)
        before = product([part if direction == 1 else whole, step])
        outer = call(aten.div.Tensor_mode, indices, before, rounding_mode="floor")
        shift = call(aten.add.Tensor, call(aten.mul.Tensor, outer, whole - part), self._start(rows, span))
        return call(aten.add.Tensor, indices, call(aten.mul.Tensor, shift, product([step, direction])))

    def _crop(self, op: TiledOp, reach: Sliding, made: Span, read: Span) -> int:
        if not reach.transposed:
            return 0
        assert op.result and op.operands[0]
        return made.elements(op.result)[0] - reach.fine(read.elements(op.operands[0]))[0]

    def _resampled(
        self, op: TiledOp, reach: Resampling, pieces: list[Any], made: Span, read: tuple[Span, ...]
    ) -> list[Any]:
        """Count the indices from the piece's start. A scatter gets one more position, for what falls outside."""
        call, source = self._builder.call, op.operands[0]
        position, rows = next((position, rows) for position, rows in enumerate(op.operands) if position and rows)
        assert source
        pieces[position] = call(aten.sub.Tensor, pieces[position], self._start(source, read[0]))
        if reach.scatters:
            index, size = pieces[position], self._elements(source, made)
            counts = call(
                aten.logical_and.default, self._within(index, size), self._is_real(index, rows, read[position])
            )
            pieces[position] = self._or_else(counts, index, size)
            widths = [0, 0] * (val(pieces[0]).ndim - 1 - source.dim) + [0, 1]
            pieces[0] = call(aten.constant_pad_nd.default, pieces[0], widths, 0)
        return pieces


def _without_padding(node: fx.Node, args: tuple[Any, ...], dim: int, crop: int) -> tuple[Any, ...]:
    """Return the op's arguments without padding along the axis, where the halo takes its place."""
    given, rank = dict(zip(named_arguments(node), args)), len(shape_of(node))
    if node.target in (CONVOLUTION, WEIGHT_GRADIENT):
        for name, width in (("padding", crop), ("output_padding", 0)):
            given[name] = for_each_dim(given[name], rank - 2)
            given[name][dim - 2] = width
    elif node.target is aten.constant_pad_nd.default:
        given["pad"] = [0 if side // 2 == rank - 1 - dim else width for side, width in enumerate(given["pad"])]
    return tuple(given.values())
