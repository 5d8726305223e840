"""A join makes a whole value from the tiles' results: it puts rows side by side, or adds up sums over rows."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.passes.dynamo.autocast import exempt_from_autocast
from remat.passes.fx.nodes import ADDS_IN_PLACE, is_getitem, val
from remat.passes.fx.shapes import Shape, Size, as_size, exact_quotient, memory_order, product, shape_of, tensor_of
from remat.passes.tiling.builder import Builder
from remat.passes.tiling.linearity import is_zeros
from remat.passes.tiling.rows import Rows, TiledOp
from remat.passes.tiling.rules import (
    BY_LISTS,
    EXTREMES,
    MATMULS,
    MEAN_REDUCTION,
    MEANS,
    NLL_LOSSES,
    NO_REDUCTION,
    SCATTERS,
    SUM_REDUCTION,
    SUMS,
    VARIANCE,
    WEIGHT_GRADIENT,
    aten,
)
from remat.runtime.loops import Cut, Result
from remat.runtime.products import ADDMM_IN_FP32

Length = Callable[[Rows], Size]  # This gives the length of one tile in a value that has these rows.


class LoopResult(NamedTuple):
    """One of the results of a loop."""

    shape: Shape
    result: Result


def unflattened(shape: Shape, rows: Rows, length: Size, in_elements: bool = False) -> tuple[Shape, int]:
    """Return `shape` with the axis, `length` long, as a dimension of its own, and which dimension that is.

    That dimension takes in the inner factor too if it is counted `in_elements`, or ends within a position.
    """
    outer, inner = ([] if size == 1 else [size] for size in (rows.outer, rows.inner))
    if in_elements or rows.ends_within_a_position:
        length, inner = product([length, *inner]), []
    return (*shape[: rows.dim], *outer, length, *inner, *shape[rows.dim + 1 :]), rows.dim + len(outer)


class Join:
    """A join brings one op's value out of a loop, with the op's own strides, on which the views that follow rely.

    This class adds up the op's results on the tiles, as suits a gather, or attention's gradient of the keys.
    """

    def __init__(self, node: fx.Node, op: TiledOp, start: int) -> None:
        like = tensor_of(node)
        assert like is not None
        self._node, self._op, self._start, self._like = node, op, start, like
        self._order = memory_order(like) or list(range(like.ndim))
        is_narrow = like.is_floating_point() and like.element_size() < torch.float32.itemsize
        self._dtype = torch.float32 if is_narrow else like.dtype  # Sums are taken in this dtype.
        self.parts = self._parts()

    def _parts(self) -> list[LoopResult]:
        return [LoopResult(shape_of(self._node), Result(self._dtype, self._like.device, tuple(self._order), None))]

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        """Add the op to the loop's body, and return a node for each of `parts`.

        `args` are the op's arguments on the tile, or its result on the tile if that has rows.
        """
        return [self._plus(builder, sums[0], self.share(builder, args))]

    def share(self, builder: Builder, args: Any) -> fx.Node:
        """Add the op to the loop's body, and return what the tile contributes to its sum."""
        return self._call(builder, self._node.target, *args, **self._node.kwargs)

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        """Return the op's whole value, which is made after the loop from the loop's results."""
        return builder.cast(parts[0], self._like.dtype)

    def _call(self, builder: Builder, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        piece = builder.call(target, *args, **kwargs)
        builder.inherit(piece, self._node)
        return piece

    def _plus(self, builder: Builder, total: fx.Node, part: fx.Node, combine: Any = aten.add.Tensor) -> fx.Node:
        total = builder.call(combine, total, part)
        total.meta[ADDS_IN_PLACE] = True
        return total


class _RowJoin(Join):
    @property
    def _rows(self) -> Rows:
        assert self._op.result
        return self._op.result

    def _parts(self) -> list[LoopResult]:
        rows = self._rows
        shape, dim = unflattened(shape_of(self._node), rows, rows.length)
        added = len(shape) - self._like.ndim
        order = [new for d in self._order for new in range(d + added * (d > rows.dim), d + added * (d >= rows.dim) + 1)]
        cut = Cut(dim, self._start - rows.start, rows.inner if rows.ends_within_a_position else 1)
        return [LoopResult(shape, Result(self._like.dtype, self._like.device, tuple(order), cut))]

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        piece, rows = args[0], self._rows
        if shape_of(piece)[rows.dim] != (size := product([rows.outer, length(rows), rows.inner])):
            piece = builder.call(aten.slice.Tensor, piece, rows.dim, 0, size)  # A kernel has padded the piece.
        return [builder.reshape(piece, unflattened(shape_of(piece), rows, length(rows))[0])]

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        shape, rows = list(shape_of(self._node)), self._rows
        shape[rows.dim] = product([rows.outer, rows.length, rows.inner])
        return builder.reshape(parts[0], shape)


class _Product(Join):
    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        accumulate = aten.addmm.default if self._node.target is aten.mm.default else aten.baddbmm.default
        total = self._call(builder, accumulate, sums[0], *(builder.cast(factor, self._dtype) for factor in args))
        total.meta[ADDS_IN_PLACE] = True
        exempt_from_autocast(total)
        return [total]


class _HalfProduct(Join):
    """A GPU multiplies far faster in half precision, and can add the product to an fp32 sum without storing it."""

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        total = self._call(builder, ADDMM_IN_FP32, sums[0], *args)
        total.meta[ADDS_IN_PLACE] = True
        exempt_from_autocast(total)
        return [total]


class _Sum(Join):
    def share(self, builder: Builder, args: Any) -> fx.Node:
        has_dims = self._node.target in (aten.sum.dim_IntList, aten.mean.dim)
        kwargs = {**self._node.kwargs, "dtype": self._dtype}
        return self._call(builder, aten.sum.dim_IntList if has_dims else aten.sum.default, *args, **kwargs)

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        if self._node.target in MEANS:
            count = exact_quotient(product(shape_of(self._node.all_input_nodes[0])), product(shape_of(self._node)))
            parts = [builder.call(aten.div.Tensor, parts[0], count)]
        return super().whole(builder, parts)


class _Extreme(Join):
    def _parts(self) -> list[LoopResult]:
        ((shape, result),) = super()._parts()
        return [
            LoopResult(shape, result._replace(start=-math.inf if self._node.target is aten.amax.default else math.inf))
        ]

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        combine = aten.maximum.default if self._node.target is aten.amax.default else aten.minimum.default
        return [self._plus(builder, sums[0], self.share(builder, args), combine)]


class _WeightGradient(Join):
    def share(self, builder: Builder, args: Any) -> fx.Node:
        return builder.call(operator.getitem, super().share(builder, args), 1)

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        return None, super().whole(builder, parts), None


class ScatterJoin(Join):
    """Each tile adds its rows to zeros, so that what the op adds them to is counted once."""

    def share(self, builder: Builder, args: Any) -> fx.Node:
        return self.onto(builder, None, args)

    def onto(self, builder: Builder, earlier: fx.Node | None, args: Any) -> fx.Node:
        """Scatter the tile's rows into the result of an earlier scatter on this tile, or else into zeros."""
        values, shape = 2 if self._node.target in BY_LISTS else 3, list(shape_of(self._node))
        into = earlier or builder.call(aten.full.default, shape, 0, dtype=self._dtype, device=self._like.device)
        return super().share(
            builder, (into, *args[1:values], builder.cast(args[values], self._dtype), *args[values + 1 :])
        )

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        into = self._node.all_input_nodes[0]
        return super().whole(
            builder, parts if is_zeros(into) else [builder.call(aten.add.Tensor, parts[0], builder.whole[into])]
        )


class _SumOfScatters(Join):
    """The tile's scatters have already been added up, each into the result of the one before."""

    def share(self, builder: Builder, args: Any) -> fx.Node:
        return args[0]


class _Variance(Join):
    """The elements and their squares are added up in fp64, from each tile's own variance and mean."""

    def _parts(self) -> list[LoopResult]:
        ((shape, result),) = super()._parts()
        return [LoopResult(shape, result._replace(dtype=torch.float64))] * 2

    def _count(self, source: fx.Node) -> Size:
        return exact_quotient(product(shape_of(source)), product(shape_of(self._node)))

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        kwargs = {**self._node.kwargs, "correction": 0}
        both = self._call(builder, VARIANCE, builder.cast(args[0], self._dtype), *args[1:], **kwargs)
        variance, mean = (builder.cast(each, torch.float64) for each in builder.unpack(both))
        squares = builder.call(aten.add.Tensor, variance, builder.call(aten.mul.Tensor, mean, mean))
        parts = (builder.call(aten.mul.Tensor, each, self._count(args[0])) for each in (squares, mean))
        return [self._plus(builder, total, part) for total, part in zip(sums, parts)]

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        call, count = builder.call, self._count(self._node.all_input_nodes[0])
        correction: Any = self._node.kwargs.get("correction")
        mean = call(aten.div.Tensor, parts[1], count)
        spread = call(aten.clamp_min.default, call(aten.sub.Tensor, parts[0], call(aten.mul.Tensor, parts[1], mean)), 0)
        variance = call(aten.div.Tensor, spread, as_size(count - (1 if correction is None else int(correction))))
        return builder.cast(variance, self._like.dtype), builder.cast(mean, self._like.dtype)


class _Loss(Join):
    """`nll_loss_forward` gives the loss and the total weight of the rows. A mean is the quotient of their sums."""

    def _parts(self) -> list[LoopResult]:
        return super()._parts() * 2

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        scores, targets, weights, _, ignored = args
        scores, weights = (each and builder.cast(each, self._dtype) for each in (scores, weights))
        both = self._call(builder, self._node.target, scores, targets, weights, SUM_REDUCTION, ignored)
        return [self._plus(builder, total, part) for total, part in zip(sums, builder.unpack(both))]

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        loss, weight = parts
        if self._node.args[3] == MEAN_REDUCTION:
            loss = builder.call(aten.div.Tensor, loss, weight)
        return builder.cast(loss, self._like.dtype), builder.cast(weight, self._like.dtype)


class _LossPerRow(_RowJoin):
    """With no reduction, `nll_loss_forward` gives a loss for each row, and a total weight of 0."""

    @property
    def _rows(self) -> Rows:
        scores = self._op.operands[0]
        assert scores
        # The loss lacks the scores' dimension of classes.
        return Rows(max(scores.dim - 1, 0), scores.length, scores.outer, scores.inner, scores.start)

    def of_tile(self, builder: Builder, args: Any, sums: list[fx.Node], length: Length) -> list[fx.Node]:
        return super().of_tile(builder, builder.unpack(self._call(builder, self._node.target, *args)), sums, length)

    def whole(self, builder: Builder, parts: Sequence[fx.Node]) -> Any:
        weight = builder.call(aten.full.default, [], 0, dtype=self._like.dtype, device=self._like.device)
        return super().whole(builder, parts), weight


def join_for(node: fx.Node, op: TiledOp, start: int, on_cpu: bool = True) -> Join:
    """Return the join that suits this op. `start` is the first position on the axis that all the values cover."""
    if op.result or op.counts_rows or is_getitem(node):
        return (_RowJoin if op.result else Join)(node, op, start)
    if node.target in EXTREMES:
        return _Extreme(node, op, start)
    if node.target in NLL_LOSSES:
        return (_LossPerRow if node.args[3] == NO_REDUCTION else _Loss)(node, op, start)
    if node.target in SUMS:
        return _Sum(node, op, start)
    if node.target in SCATTERS:
        return ScatterJoin(node, op, start)
    if node.target is aten.add.Tensor:
        return _SumOfScatters(node, op, start)
    if node.target is VARIANCE:
        return _Variance(node, op, start)
    if node.target not in MATMULS:
        return (_WeightGradient if node.target is WEIGHT_GRADIENT else Join)(node, op, start)
    if on_cpu or val(node).itemsize >= torch.float32.itemsize:
        return _Product(node, op, start)
    # Each tile of a batched product is rounded once, which is still far faster than multiplying in fp32.
    return (_HalfProduct if node.target is aten.mm.default else Join)(node, op, start)
