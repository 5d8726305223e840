"""A body says what one loop of a region computes on a tile, what it reads, and what it returns.

A loop keeps no tile. So a later one computes again what it needs of an earlier one's values, except for those that
exist whole anyway, and those that may not be recomputed, which are made whole for it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from torch import fx

from remat.passes.tiling.regions import Axis, Loop, Region
from remat.passes.tiling.rows import Rows, TiledOp, adds_to_a_sum, remaking
from remat.passes.tiling.rules import FROM_NOTHING, TRANSPOSES, operands_of

Piece: TypeAlias = tuple[fx.Node, Rows | None]  # A piece is a value and where it is cut, or None if it is read whole.


@dataclass(frozen=True, eq=False)
class Body:
    region: Region
    axis: Axis
    loop: Loop
    inputs: tuple[Piece, ...]
    ops: tuple[tuple[fx.Node, TiledOp], ...]
    results: tuple[fx.Node, ...]

    @property
    def counts_rows(self) -> bool:
        """Return whether the body needs its tile's positions on the axis, which are then one more input."""
        return self.axis.overlaps or any(op.counts_rows for _, op in self.ops)

    def repeats(self, node: fx.Node) -> bool:
        """Return whether `node` is an op of the forward that this loop of the backward computes again."""
        return self.loop.backward and node in self.region.forward


def bodies_of(region: Region, axis: Axis, may_recompute: Callable[[fx.Node], bool]) -> list[Body]:
    bodies: list[Body] = []
    wanted = {node for loop in region.loops for node in loop.leaving}
    leaving = region.saved | wanted
    for loop in reversed(region.loops):
        walk = _Walk(region, axis, loop, leaving if loop.backward else leaving | region.whole, may_recompute)
        if results := tuple(node for node in loop.nodes if node in wanted or axis.ops[node].is_total):
            needed = {node for node, _ in walk.from_(results)[1]}
            inputs, ops = walk.from_(node for node in loop.nodes if node in needed)
            wanted.update(node for node, _ in inputs)
            bodies.insert(0, Body(region, axis, loop, tuple(inputs), tuple(ops), results))
    return bodies


@dataclass
class _Walk:
    region: Region
    axis: Axis
    loop: Loop
    whole: frozenset[fx.Node]  # These values of the region exist whole by the time that the loop runs.
    may_recompute: Callable[[fx.Node], bool]

    def from_(self, nodes: Iterable[fx.Node]) -> tuple[list[Piece], list[tuple[fx.Node, TiledOp]]]:
        """Return the inputs and the ops that `nodes` need. An op from outside comes just before its first reader."""
        inputs: list[Piece] = []
        ops: list[tuple[fx.Node, TiledOp]] = []
        seen: set[Piece] = set()
        own = set(self.loop.nodes)

        def visit(node: fx.Node, rows: Rows | None) -> None:
            if (node, rows) in seen:
                return
            seen.add((node, rows))
            if op := self.axis.ops[node] if node in own else self._op_from_outside(node, rows):
                for operand, cut in islice(zip(operands_of(node), op.operands), adds_to_a_sum(node, op), None):
                    visit(operand, cut)
                ops.append((node, op))
            else:
                inputs.append((node, rows))

        for node in nodes:
            visit(node, self.axis.ops[node].result)
        return inputs, ops

    def _op_from_outside(self, node: fx.Node, rows: Rows | None) -> TiledOp | None:
        """Return how each tile computes its piece of a node from outside the loop, or None if the node is an input.

        A transpose is computed in the tile, since slicing first spares a transposing copy, and lets two products share
        the slice.
        """
        if rows is None:
            return None
        if node in self.axis.ops:
            return self.axis.ops[node] if self.axis.ops[node].result == rows and self._may_repeat(node) else None
        is_remade = node.target in (*FROM_NOTHING, *TRANSPOSES) or node in self.region.remade
        op = remaking(node, rows) if is_remade and self.may_recompute(node) else None
        return op if op and (not self.axis.overlaps or op.fits_among_halos) else None

    def _may_repeat(self, node: fx.Node) -> bool:
        return node not in self.whole and self.may_recompute(node)
