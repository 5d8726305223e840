"""This module writes the graph that runs a loop's body on one tile."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.adapter.symbols import simplified
from remat.passes.fx.nodes import REPEATS, UNTILED_DTYPES, dtypes_of, producer, val
from remat.passes.fx.shapes import Shape, Size, Symbols, as_size, exact_quotient, product, shape_of, tensor_of
from remat.passes.tiling.attention import rows_of_statistics, with_length_of_strip
from remat.passes.tiling.bodies import Body, Piece
from remat.passes.tiling.builder import Builder
from remat.passes.tiling.indexing import arguments_on_tile
from remat.passes.tiling.joins import Join, ScatterJoin, join_for, unflattened
from remat.passes.tiling.rows import Rows, TiledOp
from remat.passes.tiling.rules import (
    FROM_NOTHING,
    RESHAPES,
    RESIZE_BACKWARDS,
    SCATTERS,
    SPLITS,
    WINDOWS,
    argument,
    aten,
    operands_of,
    rule_of,
)
from remat.passes.tiling.scatters import total_of

# Under this key, a node's meta has what `Legality.stored` says of the op that the node is a piece of.
STORED = "remat_stored_in_tile"


class Tile(NamedTuple):
    length: Size  # The length is measured along the stretch of the axis that all the values cover.
    is_first: bool  # This is true of the first tile only if some value begins before that stretch.
    is_last: bool  # This is true of the last tile only if some value ends after that stretch.


class Writer:
    def __init__(self, body: Body, tile: Tile, symbols: Symbols, stored: Callable[[fx.Node], bool | None]) -> None:
        self._body, self._tile, self._symbols, self._stored = body, tile, symbols, stored
        self._builder = Builder(fx.Graph(), symbols)
        self._inputs: dict[Piece, fx.Node] = {}
        self._pieces: dict[Piece, Any] = {}

    def graph(self, examples: Sequence[torch.Tensor], on_cpu: bool) -> fx.Graph:
        builder, body = self._builder, self._body
        for symbol in self._symbols.variables:
            builder.whole[symbol] = builder.input(simplified(val(symbol)))
        for (node, rows), whole in zip(body.inputs, examples):
            self._inputs[node, rows] = builder.input(self._example(node, rows, whole) if rows else whole)
        if body.counts_rows:
            self._positions = builder.input(examples[-1].as_strided(builder.numbers([self._tile.length]), [1], 1))
        joins = {node: join_for(node, body.axis.ops[node], body.axis.start, on_cpu) for node in body.results}
        sums = {
            node: [builder.input(builder.empty(part.shape, part.result)) for part in join.parts if not part.result.cut]
            for node, join in joins.items()
        }
        results = self._write(joins, sums)
        builder.graph.output([part for node in body.results for part in results[node]])
        return builder.finish()

    def _write(self, joins: dict[fx.Node, Join], sums: dict[fx.Node, list[fx.Node]]) -> dict[fx.Node, list[fx.Node]]:
        """Add the ops, and return the parts of each result."""
        builder, body, results = self._builder, self._body, {}
        terms: dict[fx.Node, fx.Node] = {}  # For each sum of scatters, this has the tile's share so far.
        for node, op in body.ops:
            with builder.on_behalf_of(node, "tile", backward=False):
                args, kwargs = self._given(node, map(self._piece, operands_of(node), op.operands))
                args = self._counted_from_the_tile(node, op, args) if op.counts_rows else args
                if op.result:
                    self._pieces[node, op.result] = self._emit(node, op, args, kwargs)
                elif op.is_term and node.target in SCATTERS:
                    # Each scatter goes on from the one before, or Inductor would hold them all for one fused addition.
                    total = total_of(node, body.axis.ops)
                    terms[total] = ScatterJoin(node, op, body.axis.start).onto(builder, terms.get(total), args)
                if node in joins:
                    given = (self._pieces[node, op.result],) if op.result else (terms[node],) if node in terms else args
                    results[node] = joins[node].of_tile(builder, given, sums[node], self._length)
        return results

    def _length(self, rows: Rows) -> Size:
        axis, tile = self._body.axis, self._tile
        before, after = axis.start - rows.start, rows.start + rows.length - axis.end
        return as_size(tile.length + before * tile.is_first + after * tile.is_last)

    def _shape(self, node: fx.Node, rows: Rows) -> Shape:
        shape = list(shape_of(node))
        shape[rows.dim] = product([rows.outer, self._length(rows), rows.inner])
        return tuple(shape)

    def _on_tile(self, size: Size, rows: Rows) -> Size:
        """Return what is left on a tile of a stretch of whole blocks, each of which holds the axis once."""
        blocks = exact_quotient(size, rows.block)
        assert blocks is not None
        return product([blocks, self._length(rows), rows.inner])

    def _example(self, node: fx.Node, rows: Rows, whole: torch.Tensor) -> torch.Tensor:
        """Return a fake tile of `whole`.

        The tile starts at the second position, so that the compiler assumes no alignment that some tile lacks.
        """
        shape, dim = unflattened(shape_of(node), rows, self._length(rows))
        offset = whole.storage_offset() + whole.stride(dim) * (rows.length != self._length(rows))
        return whole.as_strided(self._builder.numbers(shape), whole.stride(), offset)

    def _given(self, node: fx.Node, pieces: Iterable[Any]) -> tuple[Any, Any]:
        """Return the op's arguments with `pieces` in place of its tensors."""
        pieces = iter(pieces)

        def on_tile(source: fx.Node) -> Any:
            return self._builder.number(source) if tensor_of(source) is None else next(pieces)

        return fx.map_arg((node.args, node.kwargs), on_tile)

    def _counted_from_the_tile(self, node: fx.Node, op: TiledOp, args: Any) -> Any:
        builder, rows = self._builder, op.operands[0]
        start: fx.Node | int = 0
        assert rows
        if not self._tile.is_first:
            first = builder.call(aten.select.int, self._positions, 0, 0)
            start = builder.call(aten.add.Tensor, first, self._body.axis.start - rows.start)
        return arguments_on_tile(builder, node, args, rows, start, self._length(rows))

    def _piece(self, node: fx.Node, rows: Rows | None) -> Any:
        if rows is None:
            return self._inputs.get((node, None))  # Neither a term nor the tensor that a scatter adds to is an input.
        if (node, rows) not in self._pieces:
            piece = self._inputs[node, rows]
            if rows.outer != 1:  # The piece has gaps, and so cannot be flattened again as a view.
                piece = self._builder.contiguous(piece)
            piece = self._builder.reshape(piece, self._shape(node, rows))
            self._pieces[node, rows] = self._as_the_kernel_gave_it(node, rows, piece)
        return self._pieces[node, rows]

    def _as_the_kernel_gave_it(self, node: fx.Node, rows: Rows, piece: fx.Node) -> fx.Node:
        """Return a piece of attention's statistics as its backward needs it: dense, and for one kernel padded.

        The padding is infinity, which gives a weight of 0. A piece of any other value is returned as it is.
        """
        if node not in self._body.region.saved or node.args[1] == 0:
            return piece
        length = self._length(rows)
        if padding := as_size(rows_of_statistics(producer(node), length) - length):
            piece = self._builder.call(aten.constant_pad_nd.default, piece, [0, padding], math.inf)
        return self._builder.contiguous(piece)

    def _emit(self, node: fx.Node, op: TiledOp, args: Any, kwargs: Any) -> fx.Node:
        assert op.result is not None
        fills = (*FROM_NOTHING, aten.select_backward.default)
        takes_a_shape = node.target in (*RESHAPES, *WINDOWS, *fills, *SPLITS, *RESIZE_BACKWARDS)
        shape = list(self._shape(node, op.result)) if takes_a_shape else []
        if node.target in RESHAPES:
            piece = self._builder.reshape(args[0], shape)
            if piece is args[0]:
                return piece
        else:
            if node.target in WINDOWS:
                args, kwargs = self._window_arguments(node, op, args, kwargs, shape)
            elif node.target in fills:
                position = 1 if operands_of(node) else 0
                args = (*args[:position], shape, *args[position + 1 :])
            elif node.target in RESIZE_BACKWARDS:
                args = (*args[:2], shape, *args[3:])
            elif node.target in SPLITS and argument(node, 2, "dim", 0) % len(shape) == op.result.dim:
                sizes = [self._on_tile(as_size(part.shape[op.result.dim]), op.result) for part in val(node)]
                args = (args[0], sizes[0] if node.target is aten.split.Tensor else sizes, *args[2:])
            args = with_length_of_strip(node, args, self._length(op.result))
            piece = self._builder.call(node.target, *args, **kwargs)
        self._piece_of(node, piece)
        if op.counts_rows and node.target in SCATTERS:
            return self._builder.call(
                aten.slice.Tensor, piece, op.result.dim, 0, self._shape(node, op.result)[op.result.dim]
            )
        return piece

    def _piece_of(self, node: fx.Node, piece: fx.Node) -> fx.Node:
        self._builder.inherit(piece, node)
        piece.meta |= {UNTILED_DTYPES: dtypes_of(val(node)), STORED: self._stored(node)}
        piece.meta |= {REPEATS: node.name} if self._body.repeats(node) else {}
        return piece

    def _window_arguments(self, node: fx.Node, op: TiledOp, args: Any, kwargs: Any, shape: list[Size]) -> Any:
        """Return the arguments of a slice or its backward. Along the axis, they count from the tile's start."""
        is_slice = node.target is aten.slice.Tensor
        dim_position = 1 if is_slice else 2
        if node.target is aten.slice_backward.default:
            args = (args[0], shape, *args[2:])
        part, around = (op.result, op.operands[0]) if is_slice else (op.operands[-1], op.result)
        assert part is not None and around is not None
        if argument(node, dim_position, "dim", 0) % len(shape) != part.dim:
            return args, kwargs
        start: Size = part.start - around.start if self._tile.is_first else 0
        if part.outer != around.outer and (rule := rule_of(node)) and rule.window and rule.window.start:
            start = self._on_tile(rule.window.start, part)
        size = product([part.outer, self._length(part), part.inner])
        return (*args[:dim_position], part.dim, start, as_size(start + size), 1), {}
