"""This module finds how far beyond a tile each value has to be computed, working back from the loop's results."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from remat.passes.fx.shapes import Size, as_size
from remat.passes.tiling.reach import Range, Sliding
from remat.passes.tiling.rows import Rows, TiledOp
from remat.passes.tiling.rules import CONVOLUTION, operands_of


class Span(NamedTuple):
    """The ends of a piece, counted from those of the tile in positions of the axis, or in fractions of one."""

    low: Size = 0
    high: Size = 0

    def elements(self, rows: Rows) -> Range:
        return int(self.low * rows.inner), int(self.high * rows.inner)

    def __or__(self, other: "Span") -> "Span":
        return Span(min(self.low, other.low), max(self.high, other.high))


class Spans(NamedTuple):
    made: Span  # The op computes this span. Its ends may be wrong where nothing reads them.
    read: tuple[Span, ...]  # The op reads this span of each operand.


def owned(op: TiledOp, end: int, is_last: bool) -> Span:
    """Return the part of an op's value, or of its sum, that belongs to this tile and to no other."""
    return Span(0, as_size(_own_rows(op).length - end) if is_last else 0)


def spans_of(
    ops: Sequence[tuple[fx.Node, TiledOp]], results: Iterable[fx.Node], end: int, is_last: bool
) -> tuple[list[Spans], dict[tuple[fx.Node, Rows | None], Span]]:
    """Return the spans of each op, and all that is read of each value. The axis has `end` positions."""
    results, found = set(results), list[Spans]()
    wanted: dict[tuple[fx.Node, Rows | None], Span] = {}
    for node, op in reversed(ops):
        span = wanted.get((node, op.result)) if op.result else None
        if node in results or span is None:
            span = owned(op, end, is_last) | (span or owned(op, end, is_last))
        found.insert(0, _spans(node, op, span, end))
        for operand, rows, read in zip(operands_of(node), op.operands, found[0].read):
            if rows:
                wanted[operand, rows] = wanted.get((operand, rows), read) | read
    return found, wanted


def _own_rows(op: TiledOp) -> Rows:
    with_halo = op.halo.operands if op.halo else ()
    return op.result or next(rows for index, rows in enumerate(op.operands) if rows and index not in with_halo)


def _span(elements: Range, inner: int) -> Span:
    return Span(*(as_size(sympy.Rational(count, inner)) for count in elements))


def _spans(node: fx.Node, op: TiledOp, wanted: Span, end: int) -> Spans:
    if not op.halo:  # The two sides of a reshape can be cut only where both have whole elements.
        grain = math.gcd(*(rows.inner for rows in (*op.operands, op.result) if rows))
        made = _span((math.floor(wanted.low * grain), math.ceil(wanted.high * grain)), grain)
        return Spans(made, (made,) * len(op.operands))
    own, other, reach = _own_rows(op), op.operands[op.halo.operands[0]], op.halo.reach
    assert other
    elements = wanted.elements(own)
    if not isinstance(reach, Sliding):
        read = (reach.scattered if reach.scatters else reach.gathered)(elements, own.inner, other.inner, end)
    elif not reach.transposed:
        read = reach.fine(elements)
    else:
        low, high = reach.fine(read := reach.coarse(elements))
        # A transposed convolution can leave out as much at one end as at the other.
        crop = min(elements[0] - low, high - elements[1]) if node.target is CONVOLUTION else 0
        elements = low + crop, high - crop
    made, around = _span(elements, own.inner), _span(read, other.inner)
    return Spans(made, tuple(around if index in op.halo.operands else made for index in range(len(op.operands))))
