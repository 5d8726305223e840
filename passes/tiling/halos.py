"""Convolutions, pools, pads, slices and resizes read positions beside a tile, which are called its *halo*.

This module follows the tiled axis through those ops. Their values differ in length, so each has its own number of
elements for one position of the axis, and may end within a position.

A norm over space, such as `GroupNorm`, ends a loop in each pass, and each later loop computes the layers before it
again. The lowest peak can then take several times as long.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from remat.adapter.ops import named_arguments
from remat.adapter.tracing import outside_the_step
from remat.passes.fx.nodes import is_random, is_tensor, namespace
from remat.passes.fx.shapes import as_size, shape_of
from remat.passes.tiling.reach import Halo, Resampling, Sliding
from remat.passes.tiling.rows import Rows, TiledOp
from remat.passes.tiling.rules import (
    BY_LISTS,
    CONVOLUTION,
    GATHERS,
    TORCH_NAMESPACES,
    WEIGHT_GRADIENT,
    argument,
    aten,
    for_each_dim,
    is_pool,
    operands_of,
    pooled_dims,
    rule_of,
)

MOST_INDEX_OPS = 64  # A resize computes its indices in far fewer.


class Relation(NamedTuple):
    """A relation says how two sets of an op's values lie along an axis. Each maps a value's index to its dimension."""

    own: dict[int, int]  # These are the result and what is cut as it is.
    read: dict[int, int]  # These are read with a halo.
    ratio: Fraction  # A tile has this many elements of the second set for each of the first.
    reach: Sliding | Resampling


def relation_of(node: fx.Node, value: int, dim: int) -> Relation | None:
    """Return how the op reads its neighbours along dimension `dim` of one of its values, or None if that is unknown.

    `value` is an index into the operands followed by the result.
    """
    relate = _pool if is_pool(node) else _RELATIONS.get(node.target)
    values = [*operands_of(node), node]
    value %= len(values)
    found = relate(node, value, dim) if relate else None
    if not found or (dims := found.own | found.read).get(value) != dim:
        return None
    return found if all(isinstance(shape_of(values[index])[each], int) for index, each in dims.items()) else None


def coarsening(relation: Relation, node: fx.Node, value: int, rows: Rows) -> int:
    """Return how many positions have to become one, for each value to have whole elements to a position."""
    is_own = value % (len(operands_of(node)) + 1) in relation.own
    return (rows.inner * (relation.ratio if is_own else 1 / relation.ratio)).denominator


def follow_with_halo(relation: Relation, node: fx.Node, value: int, rows: Rows) -> TiledOp:
    values = [*operands_of(node), node]
    own = rows.inner if value % len(values) in relation.own else int(rows.inner / relation.ratio)
    found = {
        index: Rows(dim, as_size(sympy.Rational(shape_of(values[index])[dim], inner)), inner=inner)
        for dims, inner in ((relation.own, own), (relation.read, int(own * relation.ratio)))
        for index, dim in dims.items()
    }
    *operands, result = map(found.get, range(len(values)))
    return TiledOp(tuple(operands), result, halo=Halo(relation.reach, tuple(relation.read)))


def _sliding(node: fx.Node, dim: int, reach: Sliding) -> Relation | None:
    if not all(isinstance(number, int) for number in (reach.stride, reach.padding, reach.extent)):
        return None
    ratio = Fraction(1, reach.stride) if reach.transposed else Fraction(reach.stride)
    return Relation({len(operands_of(node)): dim}, {0: dim}, ratio, reach)


def _convolution(node: fx.Node, _: int, dim: int) -> Relation | None:
    if dim < 2 or not rule_of(node):
        return None
    given = named_arguments(node)
    kernel = shape_of(given["weight"])[2:]
    stride, padding, dilation = (
        for_each_dim(given[name], len(kernel))[dim - 2] for name in ("stride", "padding", "dilation")
    )
    if not all(isinstance(number, int) for number in (stride, padding, dilation, kernel[dim - 2])):
        return None
    extent, transposed = dilation * (kernel[dim - 2] - 1) + 1, given["transposed"]
    reach = Sliding(
        stride, padding, extent, transposed and node.target is CONVOLUTION, 0 if padding or transposed else None
    )
    if node.target is CONVOLUTION:
        return _sliding(node, dim, reach)
    # A weight's gradient is a sum over the coarse side, so each tile takes its own part of that.
    return Relation({int(transposed): dim}, {int(not transposed): dim}, Fraction(stride), reach)


def _pool(node: fx.Node, _: int, dim: int) -> Relation | None:
    given, count = named_arguments(node), pooled_dims(node)
    if (spatial := dim - len(shape_of(node))) < -count or given["ceil_mode"]:
        return None
    options = (
        given["kernel_size"],
        given["stride"] or given["kernel_size"],
        given["padding"],
        given.get("dilation", [1]),
    )
    kernel, stride, padding, dilation = numbers = [for_each_dim(sizes, count)[spatial] for sizes in options]
    if padding or not all(isinstance(number, int) for number in numbers):
        return None
    extent, result = dilation * (kernel - 1) + 1, len(operands_of(node))
    if "grad_output" not in given:
        return _sliding(node, dim, Sliding(stride, 0, extent))
    # A backward takes the gradient, the pool's input, and for a maximum the indices.
    reach = Sliding(stride, 0, extent, transposed=True, fill=0)
    return Relation({1: dim, result: dim}, dict.fromkeys(range(0, result, 2), dim), Fraction(1, stride), reach)


def _pad(node: fx.Node, _: int, dim: int) -> Relation | None:
    widths = argument(node, 1, "pad")[2 * (len(shape_of(node)) - 1 - dim) :][:2]
    fill = argument(node, 2, "value", 0)
    if not any(widths) or not all(isinstance(number, int | float) for number in (*widths, fill)):
        return None
    return _sliding(node, dim, Sliding(1, widths[0], 1, fill=fill if max(widths) > 0 else None))


def _slice(node: fx.Node, _: int, dim: int) -> Relation | None:
    given, is_slice = named_arguments(node), node.target is aten.slice.Tensor
    whole = shape_of(operands_of(node)[0] if is_slice else node)
    start = given["start"] or 0
    if (
        given["dim"] % len(whole) != dim
        or given["step"] != 1
        or not all(isinstance(n, int) for n in (start, whole[dim]))
    ):
        return None
    start = slice(start, None).indices(whole[dim])[0]
    return _sliding(node, dim, Sliding(1, -start, 1) if is_slice else Sliding(1, start, 1, fill=0))


def _slice_scatter(node: fx.Node, value: int, dim: int) -> Relation | None:
    """Return the relation for a scatter into a constant, which is how Inductor writes a slice's backward."""
    given, length = named_arguments(node), shape_of(node)[dim]
    start, into = given["start"] or 0, given["self"]
    if given["dim"] % len(shape_of(node)) != dim or given["step"] != 1 or not isinstance(start, int):
        return None
    if into.target is not aten.full.default or not isinstance(into.args[1], int | float) or not isinstance(length, int):
        return None
    reach = Sliding(1, slice(start, None).indices(length)[0], 1, fill=into.args[1])
    return Relation({0: dim, 2: dim}, {1: dim}, Fraction(1), reach)


def _resize(node: fx.Node, value: int, dim: int) -> Relation | None:
    """A resize is traced as gathers with an index for each spatial dimension, and its backward as scatters."""
    scatters, operands = node.target not in GATHERS, operands_of(node)
    if not (rule := rule_of(node)) or (scatters and not argument(node, 3, "accumulate", False)):
        return None
    indexed = [each for each, index in enumerate(argument(node, 1, "indices")) if index is not None]
    labels, count = [*rule.operands, rule.result], len(indexed)
    for position, source_dim in enumerate(indexed, 1):
        varying = [label for label in labels[position] if label is not None]
        if len(varying) != 1 or sum(varying[0] in each for each in labels[1 : count + 1]) != 1:
            continue
        # The value after the indices is a gather's result, or what a scatter adds.
        listed = {
            index: labels[index].index(varying[0]) for index in (position, count + 1) if varying[0] in labels[index]
        }
        source = dict.fromkeys((0, len(operands)) if scatters else (0,), source_dim)
        length = shape_of(operands[0])[source_dim]
        if len(listed) != 2 or (listed | source).get(value) != dim or not isinstance(length, int):
            continue
        if not (known := _evaluated(operands[position])) or min(known[0]) < 0 or max(known[0]) >= length:
            return None
        ratio, reach = _slope(known[0], length), Resampling(*known, scatters)
        return Relation(source, listed, 1 / ratio, reach) if scatters else Relation(listed, source, ratio, reach)
    return None


def _slope(indices: tuple[int, ...], length: int) -> Fraction:
    """Return about how far the indices advance at each step. A wrong guess only makes the halo wider."""
    middle = indices[len(indices) // 4 : len(indices) - len(indices) // 4]
    if middle == tuple(range(middle[0], middle[0] + len(middle))) and len(middle) > 2:
        return Fraction(1)  # A pad that reflects or repeats is traced this way.
    ratio = Fraction(length, len(indices))
    return ratio.limit_denominator(2) if ratio >= 1 else 1 / (1 / ratio).limit_denominator(2)


def _evaluated(index: fx.Node) -> tuple[tuple[int, ...], int] | None:
    """Return the numbers of an index that is made from constants, and 1 if any float on the way was rounded."""
    values: dict[fx.Node, torch.Tensor] = {}
    rounded: list[bool] = []

    def call(node: fx.Node, read: Callable[[fx.Node], torch.Tensor]) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), read)
        return node.target(*args, **{**kwargs, **({"device": torch.device("cpu")} if "device" in kwargs else {})})  # type: ignore[operator]

    def in_double(node: fx.Node) -> torch.Tensor:
        return values[node].double() if values[node].is_floating_point() else values[node]

    needed, pending = set(), [index]
    while pending:
        node = pending.pop()
        if (
            node.op != "call_function"
            or namespace(node) not in TORCH_NAMESPACES
            or is_random(node)
            or not is_tensor(node)
        ):
            return None
        if node not in needed:
            needed.add(node)
            pending += node.all_input_nodes
        if len(needed) > MOST_INDEX_OPS:
            return None
    with outside_the_step():
        for node in sorted(needed):
            values[node] = result = call(node, values.__getitem__)
            if result.is_floating_point():
                is_exact = result.dtype is torch.float32 and torch.equal(
                    call(node, in_double).double(), result.double()
                )
                rounded.append(not is_exact)
        return tuple(values[index].flatten().tolist()), int(any(rounded))


_RELATIONS: dict[object, Callable[[fx.Node, int, int], Relation | None]] = {
    CONVOLUTION: _convolution,
    WEIGHT_GRADIENT: _convolution,
    aten.constant_pad_nd.default: _pad,
    aten.slice.Tensor: _slice,
    aten.slice_backward.default: _slice,
    aten.slice_scatter.default: _slice_scatter,
    **dict.fromkeys(BY_LISTS, _resize),
}
