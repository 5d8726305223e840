"""Rewrites a joint graph so that its regions run tile after tile."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from remat.adapter import aot
from remat.adapter.tracing import faking
from remat.passes.nodes import UNTILED_DTYPES, dtypes_of, val
from remat.passes.shapes import Shape, Size, Symbols, as_size, product, shape_of, tensor_of
from remat.passes.tiling.builder import Builder
from remat.passes.tiling.joins import concatenate, total_for, unflattened
from remat.passes.tiling.regions import Axis, Loop, Region
from remat.passes.tiling.rows import RESULT, Rows, TiledOp, follow
from remat.passes.tiling.rules import FROM_NOTHING, RESHAPES, TRANSPOSES, WINDOWS, argument, aten, operands_of


class Tiles:
    """A region cut at `cuts`, positions on its axis in rising order."""

    def __init__(self, region: Region, axis: Axis, cuts: Sequence[Size]) -> None:
        self.region = region
        self.ops = axis.ops
        self.cuts = cuts
        self.count = len(cuts) + 1

    def bounds(self, rows: Rows, tile: int) -> tuple[Size, Size]:
        """Where a tile starts and ends on the axis. The outer tiles take whatever a value has beyond the cuts."""
        edges = [rows.start, *self.cuts, as_size(rows.start + rows.length)]
        return edges[tile], edges[tile + 1]

    def length(self, rows: Rows, tile: int) -> Size:
        start, end = self.bounds(rows, tile)
        return as_size(end - start)

    def shape(self, node: fx.Node, rows: Rows, tile: int) -> Shape:
        shape = list(shape_of(node))
        shape[rows.dim] = product([rows.outer, self.length(rows, tile), rows.inner])
        return tuple(shape)


class _Tile:
    """Emits the ops of one tile, and remembers their nodes from the forward to the backward."""

    def __init__(self, builder: Builder, tiles: Tiles, index: int) -> None:
        self._builder = builder
        self._tiles = tiles
        self._index = index
        self.pieces: dict[tuple[fx.Node, Rows | None], fx.Node] = {}

    def run(self, node: fx.Node) -> fx.Node:
        op = self._tiles.ops[node]
        self.pieces[node, op.result] = piece = self._emit(node, op)
        return piece

    def arguments(self, node: fx.Node, op: TiledOp) -> tuple[Any, Any]:
        rows = iter(op.operands)

        def on_tile(source: fx.Node) -> Any:
            return self._piece(source, None if tensor_of(source) is None else next(rows))

        return fx.map_arg((node.args, node.kwargs), on_tile)

    def _piece(self, node: fx.Node, rows: Rows | None) -> Any:
        if rows is None:
            return self._builder.whole[node]
        if (node, rows) not in self.pieces:
            # Slicing before a transpose spares a transposing copy, and lets both products share the slice.
            is_remade = node.target in (*FROM_NOTHING, *TRANSPOSES) or node in self._tiles.region.remade
            op = follow(node, RESULT, rows) if is_remade else None
            self.pieces[node, rows] = self._emit(node, op) if op else self._slice(node, rows)
        return self.pieces[node, rows]

    def _slice(self, node: fx.Node, rows: Rows) -> fx.Node:
        shape, dim = unflattened(shape_of(node), rows, rows.length)
        start, end = (as_size(bound - rows.start) for bound in self._tiles.bounds(rows, self._index))
        whole = self._builder.reshape(self._builder.whole[node], shape)
        piece = self._builder.call(aten.slice.Tensor, whole, dim, start, end)
        if rows.outer != 1:  # the piece has gaps, and so cannot be flattened again as a view
            piece = self._builder.contiguous(piece)
        return self._builder.reshape(piece, self._tiles.shape(node, rows, self._index))

    def _emit(self, node: fx.Node, op: TiledOp) -> fx.Node:
        assert op.result is not None
        args, kwargs = self.arguments(node, op)
        takes_a_shape = node.target in (*RESHAPES, *WINDOWS, *FROM_NOTHING)
        shape = list(self._tiles.shape(node, op.result, self._index)) if takes_a_shape else []
        if node.target in RESHAPES:
            piece = self._builder.reshape(args[0], shape)
            if piece is args[0]:
                return piece
        else:
            if node.target in WINDOWS:
                args, kwargs = self._window_arguments(node, op, args, kwargs, shape)
            elif node.target in FROM_NOTHING:
                position = 1 if operands_of(node) else 0
                args = (*args[:position], shape, *args[position + 1 :])
            piece = self._builder.call(node.target, *args, **kwargs)
        self._builder.inherit(piece, node)
        piece.meta[UNTILED_DTYPES] = dtypes_of(val(node))
        return piece

    def _window_arguments(self, node: fx.Node, op: TiledOp, args: Any, kwargs: Any, shape: list[Size]) -> Any:
        """A slice along the axis counts from the start of the tile."""
        is_slice = node.target is aten.slice.Tensor
        dim_position = 1 if is_slice else 2
        if node.target is aten.slice_backward.default:
            args = (args[0], shape, *args[2:])
        part, around = (op.result, op.operands[0]) if is_slice else (op.operands[-1], op.result)
        assert part is not None and around is not None
        if argument(node, dim_position, "dim", 0) % len(shape) != part.dim:
            return args, kwargs
        start = part.start - around.start if self._index == 0 else 0
        size = product([part.outer, self._tiles.length(part, self._index), part.inner])
        return (*args[:dim_position], part.dim, start, as_size(start + size), 1), {}


class _RegionWriter:
    def __init__(self, builder: Builder, tiles: Tiles, may_recompute: Callable[[fx.Node], bool]) -> None:
        self._builder = builder
        self._tiles = tiles
        self._repeated = list(filter(may_recompute, tiles.region.derived))
        self._each = [_Tile(builder, tiles, index) for index in range(tiles.count)]

    def write(self, loop: Loop) -> None:
        ops = self._tiles.ops
        totals = {node: total_for(self._builder, node) for node in loop.nodes if ops[node].result is None}
        for index, tile in enumerate(self._each):
            if loop.backward:
                self._repeat_forward(tile, index)
            for node in loop.nodes:
                with self._builder.on_behalf_of(node, f"tile{index}", loop.backward):
                    if node in totals:
                        rows = ops[node].operands[0]
                        assert rows is not None
                        totals[node].add(tile.arguments(node, ops[node])[0], rows, self._tiles.length(rows, index))
                    else:
                        tile.run(node)
        for node in loop.nodes:
            with self._builder.on_behalf_of(node, "joined", loop.backward):
                if node in totals:
                    self._builder.whole[node] = totals[node].result()
                elif node in loop.leaving:
                    self._builder.whole[node] = self._concatenate(node)

    def _repeat_forward(self, tile: _Tile, index: int) -> None:
        """Gives the backward tiles that do not come from the returned value, which the caller may edit.

        They are ops of the forward that only the backward reads, so a plan runs them as it does any recomputation.
        """
        for node in self._repeated:
            with self._builder.on_behalf_of(node, f"again{index}", backward=False, repeats=True):
                tile.run(node)

    def _concatenate(self, node: fx.Node) -> fx.Node:
        rows = self._tiles.ops[node].result
        assert rows is not None
        pieces = [tile.pieces[node, rows] for tile in self._each]
        lengths = [self._tiles.length(rows, index) for index in range(len(pieces))]
        return concatenate(self._builder, pieces, lengths, rows, node.meta["val"])


def rewrite(
    joint: fx.GraphModule, tiled: Sequence[Tiles], symbols: Symbols, may_recompute: Callable[[fx.Node], bool]
) -> fx.GraphModule:
    """A new module in which every region is unrolled into its tiles."""
    builder = Builder(joint.graph, symbols)
    writers = {}
    for tiles in tiled:
        writers.update(dict.fromkeys(tiles.region.loops, _RegionWriter(builder, tiles, may_recompute)))
    with faking(tensor_of(tiled[0].region.seed)):
        for item in _schedule(joint.graph, list(writers)):
            if isinstance(item, Loop):
                writers[item].write(item)
            else:
                builder.copy(item)
    module = aot.module_of(joint, builder.finish())
    module.meta.update(joint.meta)
    return module


def _schedule(graph: fx.Graph, loops: list[Loop]) -> list[fx.Node | Loop]:
    """The original order, with each loop where its last node was, followed by the nodes that it delays."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    times: dict[fx.Node | Loop, tuple[int, int]] = {node: (index, index) for node, index in position.items()}
    for loop in loops:
        end = position[loop.nodes[-1]]
        times[loop] = (end, -1)
        for node in loop.nodes:
            del times[node]
        for node in loop.delayed:
            times[node] = max(times[node], (end, position[node]))
    return sorted(times, key=times.__getitem__)
