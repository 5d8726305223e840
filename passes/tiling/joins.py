"""Makes whole values from the results of tiles: rows are concatenated, and sums over rows are added up."""

from typing import Any

import torch
from torch import fx

from remat.passes.autocast import exempt_from_autocast
from remat.passes.nodes import ADDS_IN_PLACE, is_getitem
from remat.passes.shapes import Shape, Size, exact_quotient, memory_order, product, shape_of, tensor_of
from remat.passes.tiling.builder import Builder
from remat.passes.tiling.rows import Rows
from remat.passes.tiling.rules import MEAN_REDUCTION, MEANS, NLL_LOSSES, NO_REDUCTION, SUM_REDUCTION, SUMS, aten


def unflattened(shape: Shape, rows: Rows, length: Size) -> tuple[Shape, int]:
    """`shape` with the axis, `length` long, as a dimension of its own; and which dimension that is."""
    outer, inner = ([] if size == 1 else [size] for size in (rows.outer, rows.inner))
    return (*shape[: rows.dim], *outer, length, *inner, *shape[rows.dim + 1 :]), rows.dim + len(outer)


def concatenate(builder: Builder, tiles: list[fx.Node], lengths: list[Size], rows: Rows, like: torch.Tensor) -> fx.Node:
    """The tiles as one tensor with the strides of `like`, on which the views that follow it rely."""
    order = memory_order(like) or []
    rows = Rows(order.index(rows.dim), rows.length, rows.outer, rows.inner)
    pieces = []
    for tile, length in zip(tiles, lengths):
        piece = builder.permute(tile, order)
        shape, dim = unflattened(shape_of(piece), rows, length)
        pieces.append(builder.reshape(piece, shape))
    joined = builder.call(aten.cat.default, pieces, dim)
    if memory_order(joined.meta["val"]) != list(range(len(shape))):
        joined = builder.contiguous(joined)
    joined = builder.reshape(joined, [product([like.shape[dim]]) for dim in order])
    return builder.permute(joined, [order.index(dim) for dim in range(len(order))])


class Total:
    """The running sum of one op's results over the tiles so far, held in at least single precision."""

    def __init__(self, builder: Builder, node: fx.Node) -> None:
        self._builder = builder
        self._node = node
        like = tensor_of(node)
        assert like is not None
        self._like = like
        low_precision = self._like.is_floating_point() and self._like.element_size() < torch.float32.itemsize
        self._dtype = torch.float32 if low_precision else self._like.dtype
        self._total: Any = None

    def add(self, args: tuple[Any, ...], rows: Rows, length: Size) -> None:
        """Adds one tile. `args` are the op's on that tile; `rows` and `length` describe its first operand."""
        raise NotImplementedError

    def result(self) -> Any:
        return self._builder.cast(self._total, self._like.dtype)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        piece = self._builder.call(target, *args, **kwargs)
        self._builder.inherit(piece, self._node)
        return piece

    def _plus(self, total: fx.Node | None, part: fx.Node) -> fx.Node:
        if total is None:
            return self._builder.cast(part, self._dtype)
        return self._builder.call(aten.add.Tensor, total, part)


class _ProductTotal(Total):
    def add(self, args: tuple[Any, ...], rows: Rows, length: Size) -> None:
        if self._like.dtype != self._dtype and self._like.device.type != "cpu":
            # Accelerators multiply far faster in low precision, which is worth one rounding of each tile's product.
            self._total = self._plus(self._total, self._call(self._node.target, *args))
            return
        left, right = (self._builder.cast(factor, self._dtype) for factor in args)
        if self._total is None:
            self._total = self._call(self._node.target, left, right)
        else:
            accumulate = aten.addmm.default if self._node.target is aten.mm.default else aten.baddbmm.default
            self._total = self._call(accumulate, self._total, left, right)
            self._total.meta[ADDS_IN_PLACE] = True
        exempt_from_autocast(self._total)


class _SumTotal(Total):
    def add(self, args: tuple[Any, ...], rows: Rows, length: Size) -> None:
        tile, *dims = args
        target = (
            aten.sum.dim_IntList if self._node.target in (aten.sum.dim_IntList, aten.mean.dim) else aten.sum.default
        )
        self._total = self._plus(
            self._total, self._call(target, tile, *dims, **{**self._node.kwargs, "dtype": self._dtype})
        )

    def result(self) -> fx.Node:
        if self._node.target in MEANS:
            count = exact_quotient(product(shape_of(self._node.all_input_nodes[0])), product(shape_of(self._node)))
            self._total = self._builder.call(aten.div.Tensor, self._total, count)
        return super().result()


class _ResultTotal(Total):
    """One of an op's several results, such as attention's gradient of the keys."""

    def add(self, args: tuple[Any, ...], rows: Rows, length: Size) -> None:
        self._total = self._plus(self._total, self._call(self._node.target, *args))


class _LossTotal(Total):
    """`nll_loss_forward` gives the loss and the total weight of the rows. A mean is the quotient of their sums."""

    def __init__(self, builder: Builder, node: fx.Node) -> None:
        super().__init__(builder, node)
        self._weight: Any = None

    def add(self, args: tuple[Any, ...], rows: Rows, length: Size) -> None:
        scores, targets, weights, _, ignored = args
        scores, weights = (each and self._builder.cast(each, self._dtype) for each in (scores, weights))
        both = self._call(self._node.target, scores, targets, weights, SUM_REDUCTION, ignored)
        loss, weight = self._builder.unpack(both)
        self._total, self._weight = self._plus(self._total, loss), self._plus(self._weight, weight)

    def result(self) -> tuple[fx.Node, fx.Node]:
        if self._node.args[3] == MEAN_REDUCTION:
            self._total = self._builder.call(aten.div.Tensor, self._total, self._weight)
        return super().result(), self._builder.cast(self._weight, self._like.dtype)


class _LossPerRow(Total):
    """`nll_loss_forward` with no reduction: a loss for each row, and a total weight that means nothing."""

    def __init__(self, builder: Builder, node: fx.Node) -> None:
        super().__init__(builder, node)
        self._losses: list[fx.Node] = []
        self._lengths: list[Size] = []

    def add(self, args: tuple[Any, ...], rows: Rows, length: Size) -> None:
        loss, self._weight = self._builder.unpack(self._call(self._node.target, *args))
        self._losses.append(loss)
        self._lengths.append(length)
        self._rows = Rows(max(rows.dim - 1, 0), rows.length, rows.outer, rows.inner)  # the classes are gone

    def result(self) -> tuple[fx.Node, fx.Node]:
        return concatenate(self._builder, self._losses, self._lengths, self._rows, self._like), self._weight


def total_for(builder: Builder, node: fx.Node) -> Total:
    if is_getitem(node):
        return _ResultTotal(builder, node)
    if node.target in NLL_LOSSES:
        return _LossPerRow(builder, node) if node.args[3] == NO_REDUCTION else _LossTotal(builder, node)
    return _SumTotal(builder, node) if node.target in SUMS else _ProductTotal(builder, node)
