"""The passes treat sizes as plain algebra.

Comparing two SymInts can add a guard to the compiled code. Comparing their expressions cannot, so passes reason about
expanded polynomials, and two sizes are equal only if they are so for every input.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from remat.adapter.symbols import Symbolic, expression
from remat.adapter.tracing import FloorDiv

Size: TypeAlias = Any  # A size is an int, or a sympy expression that is not an integer.
Shape: TypeAlias = tuple[Size, ...]


def as_size(size: Any) -> Size:
    if isinstance(size, int):
        return size
    expanded = sympy.expand(expression(size))
    return int(expanded) if expanded.is_Integer else expanded


def product(sizes: Iterable[Size]) -> Size:
    return as_size(math.prod(sizes))


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Return the quotient, or None unless it is a whole number for every input."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(dividend) / divisor)))
    return as_size(numerator) if denominator == 1 else None


def tensor_of(node: fx.Node) -> torch.Tensor | None:
    """Return the node's fake tensor. For an op with several results, return the first that it computes."""
    value = node.meta.get("val")
    if isinstance(value, (tuple, list)):
        value = next((each for each in value if each is not None), None)
    return value if isinstance(value, torch.Tensor) else None


def shape_of(node: fx.Node) -> Shape:
    tensor = tensor_of(node)
    return () if tensor is None else tuple([size if type(size) is int else as_size(size) for size in tensor.shape])


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Return the dimensions from outermost to innermost in memory, or None if the elements have gaps or overlap."""
    remaining = {dim: as_size(size) for dim, size in enumerate(tensor.shape)}
    order: list[int] = []
    stride = 1
    while remaining:
        fitting = [dim for dim, size in remaining.items() if size == 1 or _stride(tensor, dim) == stride]
        if not fitting:
            return None
        order.insert(0, fitting[-1])
        stride = product([stride, remaining.pop(fitting[-1])])
    return order


def _stride(tensor: torch.Tensor, dim: int) -> Size:
    """Return a stride with each `Max(1, size)` as `size`. The two differ only for a tensor that has no elements."""
    stride = as_size(tensor.stride(dim))
    if isinstance(stride, int):
        return stride
    return as_size(stride.replace(_is_at_least_one, lambda clamp: clamp.args[1]))


def _is_at_least_one(term: sympy.Expr) -> bool:
    return type(term).__name__ == "Max" and len(term.args) == 2 and term.args[0] == 1


class Symbols:
    """The symbolic sizes that a graph receives as inputs."""

    def __init__(self, graph: fx.Graph, size_of: Callable[[int | torch.SymInt], int]) -> None:
        self._size_of = size_of
        self._elements: dict[fx.Node, int] = {}
        self.inputs: dict[sympy.Expr, fx.Node] = {}
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(node.meta.get("val"), torch.SymInt):
                self.inputs.setdefault(as_size(node.meta["val"]), node)
        self.variables = [node for size, node in self.inputs.items() if not isinstance(size, int)]

    def can_compute_number(self, node: fx.Node) -> bool:
        """Return whether a node that is not a tensor, such as a size or a quotient of two, follows from the inputs."""
        value = node.meta.get("val")
        if not isinstance(value, Symbolic) or (isinstance(value, torch.SymInt) and self.can_compute(as_size(value))):
            return node.op != "get_attr"
        sources = node.all_input_nodes
        return bool(sources) and all(tensor_of(n) is None and self.can_compute_number(n) for n in sources)

    def can_compute(self, size: Size) -> bool:
        """Return whether `size` is arithmetic on the inputs, as opposed to a size that depends on data."""
        if isinstance(size, int) or size.is_Integer or size in self.inputs:
            return True
        if size.is_Pow:
            return bool(size.exp.is_Integer and size.exp > 0) and self.can_compute(size.base)
        return isinstance(size, (sympy.Add, sympy.Mul, FloorDiv)) and all(map(self.can_compute, size.args))

    def planned(self, size: Size) -> int:
        """Return the number that the planner assumes for a size that `can_compute` accepts."""
        if isinstance(size, int):
            return size
        known = {symbol: self.inputs[symbol].meta["val"] for symbol in size.free_symbols}
        return int(size.xreplace({symbol: sympy.Integer(self._size_of(value)) for symbol, value in known.items()}))

    def elements(self, node: fx.Node) -> int:
        if node not in self._elements:
            tensor = tensor_of(node)
            self._elements[node] = 0 if tensor is None else math.prod(map(self._size_of, tensor.shape))
        return self._elements[node]

    def bytes(self, node: fx.Node) -> int:
        tensor = tensor_of(node)
        return 0 if tensor is None else self.elements(node) * tensor.element_size()
