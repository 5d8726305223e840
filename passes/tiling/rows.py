"""Given where the tiled axis lies in one of an op's values, this module finds where it lies in the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import sympy
from torch import fx

from remat.passes.fx.nodes import is_getitem, producer, tensors_of
from remat.passes.fx.shapes import Shape, Size, as_size, exact_quotient, product, shape_of
from remat.passes.tiling.reach import Halo
from remat.passes.tiling.rules import (
    GROUPED,
    RESHAPES,
    SCATTERS,
    SPLITS,
    WINDOWS,
    Labels,
    Rule,
    argument,
    aten,
    is_indexed,
    is_pool,
    operands_of,
    rule_of,
)

RESULT = -1  # An op's values are its operands and then its result, so the result has this index.
# Parts of unequal sizes are cut into blocks of one size. A shorter block than this would allow too few tiles.
MIN_BLOCK = 16


@dataclass(frozen=True)
class Rows:
    """The place of the tiled axis in one value.

    Dimension `dim` is a flattened [outer, length, inner], and its middle factor covers the axis from `start` on. With
    the sequence as the axis, [batch * sequence, vocabulary] has `outer` = batch, and `x[:, 1:]` has `start` = 1.
    Where tiles overlap, `length` may be a fraction.
    """

    dim: int
    length: Size
    outer: Size = 1
    inner: Size = 1
    start: int = 0

    @property
    def is_whole_dim(self) -> bool:
        return bool(self.outer == 1 and self.inner == 1)

    @property
    def block(self) -> Size:
        """Return how many elements of the dimension each step of the outer factor covers."""
        return product([self.length, self.inner])

    @property
    def ends_within_a_position(self) -> bool:
        return isinstance(self.length, sympy.Rational)


@dataclass(frozen=True)
class TiledOp:
    """The way that one op's operands and result are cut when it runs on a tile."""

    operands: tuple[Rows | None, ...]  # An entry is None for an operand that every tile reads whole.
    result: Rows | None  # This is None if the tiles' results have to be added up.
    # If true, one operand holds positions on the axis, which each tile counts from its own start.
    counts_rows: bool = False
    halo: Halo | None = None
    shifts: bool = False  # If true, the op is a slice along the axis, or the backward of one.
    # If true, a tile's share of this sum is added to other shares within the tile, so it needs no total of its own.
    is_term: bool = False

    @property
    def is_total(self) -> bool:
        """Return whether the loop adds up the op's results over all its tiles."""
        return self.result is None and not self.is_term

    @property
    def fits_among_halos(self) -> bool:
        every = [rows for rows in (*self.operands, self.result) if rows]
        return not (self.counts_rows or self.shifts) and all(isinstance(rows.inner, int) for rows in every)


def follow(node: fx.Node, value: int, rows: Rows, is_block: bool = False) -> TiledOp | None:
    """Return how `node` runs on tiles if one of its values has `rows`, or None if it cannot be cut there.

    `value` is the index of an operand, or RESULT. `is_block` says that the value may be one of several blocks that each
    hold the whole axis. A slice then picks that block out, where otherwise it would shift the axis.
    """
    shapes = [shape_of(each) for each in (*operands_of(node), node)]
    if node.target in RESHAPES:
        other = _reshaped(rows, shapes[value], shapes[RESULT if value == 0 else 0])
        if other is None:
            return None
        return TiledOp((rows,), other) if value == 0 else TiledOp((other,), rows)
    if (value == 0 or (value == RESULT and node.target in SCATTERS)) and is_indexed(node, rows.dim):
        return TiledOp((rows, *[None] * (len(shapes) - 2)), rows if node.target in SCATTERS else None, counts_rows=True)
    if is_getitem(node) and is_pool(producer(node)):
        return TiledOp((rows,), rows)
    if sizes := _parts(node, rows.dim):
        is_slice = node.target in WINDOWS
        if (is_block or not is_slice or not rows.is_whole_dim) and _are_multiples(sizes, rows.block):
            outers: list[Any] = [exact_quotient(shape[rows.dim], rows.block) for shape in shapes]
            *operands, result = (replace(rows, outer=outer) for outer in outers)
            return TiledOp(tuple(operands), result, shifts=is_slice)
    op = (rule := rule_of(node)) and _by_labels(rule, shapes, value % len(shapes), rows)
    if op and node.target is GROUPED:
        return replace(op, counts_rows=True) if rows.outer == 1 else None
    return op or None


def remaking(node: fx.Node, rows: Rows) -> TiledOp | None:
    """Return how a tile computes its own piece of a value from outside its region, or None if it cannot.

    Every operand has to cover the tile's positions, which the part that `slice_scatter` writes does not.
    """
    op = follow(node, RESULT, rows)
    return op if op and not op.counts_rows and (node.target is aten.slice.Tensor or not op.shifts) else None


def adds_to_a_sum(node: fx.Node, op: TiledOp) -> bool:
    """Return whether the op scatters each tile's rows. Its first operand is then added once, after the loop."""
    return node.target in SCATTERS and op.result is None


def factors(node: fx.Node, value: int, rows: Rows) -> list[Rows]:
    """Return the shorter axes into which a reshape, a split, a slice or a join divides `rows`, outermost first."""
    if sizes := _parts(node, rows.dim):
        block = _common_divisor([rows.block, *sizes])
        if len(set(sizes)) > 1 and isinstance(block, int) and block < MIN_BLOCK:
            return []
        length = exact_quotient(block, rows.inner)
        outer = length and exact_quotient(rows.length, length)
        return [Rows(rows.dim, length, outer)] if length and outer and 1 not in (length, outer) else []
    if node.target not in RESHAPES:
        return []
    shapes = shape_of(operands_of(node)[0]), shape_of(node)
    source, target = shapes if value == 0 else reversed(shapes)
    before = product([*source[: rows.dim], rows.outer])
    found = []
    for dim, size in enumerate(target):
        outer = exact_quotient(product(target[:dim]), before)
        inner = outer and exact_quotient(rows.length, product([outer, size]))
        if inner and size not in (1, rows.length):
            found.append(Rows(rows.dim, size, outer, inner))
    return found


def _parts(node: fx.Node, dim: int) -> list[Size]:
    """Return the sizes of the parts into which a split, a slice or a concatenation divides this dimension.

    The list is empty for any other op. A `getitem` has the parts of the split that it reads.
    """
    node = producer(node)
    if node.target in WINDOWS:
        window = (rule := rule_of(node)) and rule.window
        if not window or window.dim != dim:
            return []
        sizes = [shape_of(value)[dim] for value in (*operands_of(node), node)]
        return [*sizes, *[window.start] * bool(window.start)]
    if node.target is not aten.cat.default and node.target not in SPLITS:
        return []
    is_split = node.target in SPLITS
    parts = tensors_of(node) if is_split else [tensors_of(operand)[0] for operand in operands_of(node)]
    rank = len(shape_of(node))
    if argument(node, 1 + is_split, "dim", 0) % rank != dim or any(part.ndim != rank for part in parts):
        return []
    return [as_size(part.shape[dim]) for part in parts]


def _are_multiples(sizes: Sequence[Size], block: Size) -> bool:
    return all(exact_quotient(size, block) for size in sizes)


def _common_divisor(sizes: Sequence[Size]) -> Size:
    """Return the largest divisor of all the sizes, or 1 if that cannot be found."""
    try:
        return as_size(reduce(sympy.gcd, dict.fromkeys(sizes)))
    except sympy.PolynomialError:
        return 1


def _reshaped(rows: Rows, source: Shape, target: Shape) -> Rows | None:
    """Return where the axis lands after a reshape, which keeps the number of elements outside it, or else None."""
    before = product([*source[: rows.dim], rows.outer])
    for dim, size in enumerate(target):
        outer = exact_quotient(before, product(target[:dim]))
        inner = outer and exact_quotient(size, product([outer, rows.length]))
        if inner:
            return replace(rows, dim=dim, outer=outer, inner=inner)
    return None


def _by_labels(rule: Rule, shapes: list[Shape], value: int, rows: Rows) -> TiledOp | None:
    labels: list[Labels] = [*rule.operands, rule.result]
    label = labels[value][rows.dim]
    if label is None or (label not in rule.result and label not in rule.summed):
        return None
    dims = {index: each.index(label) for index, each in enumerate(labels) if label in each}
    window = rule.window
    if window and window.dim == label:
        if not rows.is_whole_dim:
            return None
        start = rows.start - window.start * (value == window.value)
        found = {
            index: Rows(dim, shapes[index][dim], start=start + window.start * (index == window.value))
            for index, dim in dims.items()
        }
    elif all(shapes[index][dim] == shapes[value][rows.dim] for index, dim in dims.items()):
        found = {index: replace(rows, dim=dim) for index, dim in dims.items()}
    else:
        return None
    *operands, result = (found.get(index) for index in range(len(labels)))
    return TiledOp(tuple(operands), result, shifts=window is not None and window.dim == label)
