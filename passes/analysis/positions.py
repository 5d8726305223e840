"""This module works out the elements of a tensor that is made from `arange` and constants, whatever its sizes are."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.passes.fx.nodes import is_tensor, val
from remat.passes.fx.shapes import shape_of

FILLS = {"aten.full": "fill_value", "aten.scalar_tensor": "s", "aten.new_ones": 1, "aten.ones": 1, "aten.zeros": 0}
SAME_VALUES = ("aten.expand", "aten.alias", "aten.detach", "aten.clone")
RESHAPES = ("aten.unsqueeze", "aten.squeeze", "aten.view", "aten.reshape", "aten._unsafe_view")
# For each comparison, this gives the operand that is the larger if it holds, and by how much at least.
ORDERS = {"aten.ge": (0, 0), "aten.gt": (0, 1), "aten.le": (1, 0), "aten.lt": (1, 1)}
EQUALITIES = {"aten.eq": operator.eq, "aten.ne": operator.ne}


class Affine(NamedTuple):
    """Each element is `start`, plus its index times the step in each dimension. Dimensions count from the last."""

    start: Any
    steps: Mapping[int, int] = {}

    def plus(self, other: "Affine", factor: int = 1) -> "Affine":
        steps = {dim: self.steps.get(dim, 0) + factor * other.steps.get(dim, 0) for dim in {*self.steps, *other.steps}}
        return Affine(self.start + factor * other.start, {dim: step for dim, step in steps.items() if step})


class Positions:
    def __init__(self) -> None:
        self._known: dict[fx.Node, Affine | None] = {}

    def of(self, value: Any) -> Affine | None:
        if not isinstance(value, fx.Node):
            return Affine(value) if isinstance(value, int | float) else None
        if value not in self._known:
            found = self._derive(value) if value.op == "call_function" and is_tensor(value) else None
            # A dimension of 1 is broadcast, so its index says nothing of the reader's.
            steps = {dim: step for dim, step in found.steps.items() if shape_of(value)[dim] != 1} if found else {}
            self._known[value] = found and Affine(found.start, steps)
        return self._known[value]

    def not_negative(self, comparison: fx.Node) -> Affine | None:
        """Return integers that are at least 0 exactly where the comparison holds, or None if they are not known."""
        if (name := op_name(comparison.target)) not in ORDERS:
            return None
        index, margin = ORDERS[name]
        larger, smaller = self.of(comparison.args[index]), self.of(comparison.args[1 - index])
        if not (larger and smaller and isinstance(larger.start + smaller.start, int)):
            return None
        return larger.plus(smaller, -1).plus(Affine(margin), -1)

    def _derive(self, node: fx.Node) -> Affine | None:
        name, given, dtype = op_name(node.target), named_arguments(node), val(node).dtype
        if name in FILLS:
            fill = given.get(str(FILLS[name]), FILLS[name])
            return Affine(fill) if fill in (0, 1) or (fill == -torch.inf and dtype.is_floating_point) else None
        if name in SAME_VALUES:
            return self.of(node.args[0])
        if dtype is torch.bool:
            return self._truth(node, name)
        # Other types could overflow or round.
        derive = _ON_INTEGERS.get(name) if dtype is torch.int64 else None
        return derive(self, node, given) if derive else None

    def _truth(self, node: fx.Node, name: str) -> Affine | None:
        if name in EQUALITIES:
            left, right = map(self.of, node.args)
            difference = left and right and left.plus(right, -1)
            return Affine(EQUALITIES[name](difference.start, 0)) if difference and not difference.steps else None
        margin = self.not_negative(node)
        if margin is None:
            return None
        lengths = [(shape_of(node)[dim], step) for dim, step in margin.steps.items() if step < 0]
        if not all(isinstance(length, int) for length, _ in lengths):
            return None
        return Affine(True) if margin.start + sum((length - 1) * step for length, step in lengths) >= 0 else None


def _range(_: Positions, node: fx.Node, given: dict[str, Any]) -> Affine | None:
    start, step = given.get("start", 0), given.get("step", 1)
    return Affine(start, {-1: step}) if isinstance(start, int) and isinstance(step, int) else None


def _sum(known: Positions, node: fx.Node, given: dict[str, Any]) -> Affine | None:
    left, right, sign = known.of(node.args[0]), known.of(node.args[1]), -1 if "sub" in op_name(node.target) else 1
    return left and right and left.plus(right, sign) if given["alpha"] == 1 else None


def _reshape(known: Positions, node: fx.Node, _: dict[str, Any]) -> Affine | None:
    """Follow a reshape, if it only adds or drops dimensions of 1."""
    source = known.of(node.args[0])
    shapes = shape_of(node.all_input_nodes[0]), shape_of(node)
    before, after = ({dim: size for dim, size in enumerate(shape, -len(shape)) if size != 1} for shape in shapes)
    if (
        not source
        or val(node.all_input_nodes[0]).dtype is not torch.int64
        or list(before.values()) != list(after.values())
    ):
        return None
    return Affine(source.start, {new: source.steps[old] for old, new in zip(before, after) if old in source.steps})


def _slice(known: Positions, node: fx.Node, given: dict[str, Any]) -> Affine | None:
    source, start = known.of(node.args[0]), given["start"] or 0
    if not (source and isinstance(start, int) and start >= 0 and given["step"] == 1):
        return None
    return source.plus(Affine(start * source.steps.get(_from_the_last(node, given["dim"]), 0)))


def _cat(known: Positions, node: fx.Node, given: dict[str, Any]) -> Affine | None:
    """Follow a concatenation that prepends one element which continues the rest backwards, as `diff` does."""
    parts, dim = given["tensors"], _from_the_last(node, given["dim"])
    if len(parts) != 2 or shape_of(parts[0])[dim:][:1] != (1,):
        return None
    first, rest = map(known.of, parts)
    if not (first and rest):
        return None
    step = rest.steps.get(dim, 0)
    return Affine(first.start, rest.steps) if first.plus(Affine(step, {dim: step})) == rest else None


def _cumsum(known: Positions, node: fx.Node, _: dict[str, Any]) -> Affine | None:
    return Affine(0) if known.of(node.args[0]) == Affine(0) else None


def _index(known: Positions, node: fx.Node, given: dict[str, Any]) -> Affine | None:
    """Follow an `index` of a constant, or one with an index for every dimension, none of which counts from the end."""
    source, indices = known.of(node.args[0]), list(map(known.of, given["indices"]))
    if not source or not source.steps:
        return source
    if len(indices) != val(node.all_input_nodes[0]).ndim or None in given["indices"]:
        return None
    found = Affine(source.start)
    for dim, step in source.steps.items():
        index = indices[dim]
        if not index or min(index.start, *index.steps.values(), 0) < 0:
            return None
        found = found.plus(index, step)
    return found if all(val(index).dtype is torch.int64 for index in given["indices"]) else None


def _from_the_last(node: fx.Node, dim: int) -> int:
    return int(dim % val(node).ndim - val(node).ndim)


_ON_INTEGERS: dict[str, Callable[[Positions, fx.Node, dict[str, Any]], Affine | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("aten.arange", "prims.iota"), _range),
    **dict.fromkeys(("aten.add", "aten.sub"), _sum),
    "aten.cat": _cat,
    "aten.cumsum": _cumsum,
    "aten.index": _index,
    "aten.slice": _slice,
}
