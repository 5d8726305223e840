"""This module evaluates symbolic sizes, given numbers for their symbols."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch

from remat.adapter.symbols import expression
from remat.errors import RematError

# A size's maximum over a range is found by evaluating it at every point, up to this many. In a longer range, they are
# both ends, which cover remainders, and even steps in between.
MOST_POINTS = 2**16
# This maps the name of each function that torch's sizes may hold to one that works on arrays.
ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *sizes: reduce(np.maximum, sizes),
    "Min": lambda *sizes: reduce(np.minimum, sizes),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.divide),
    **dict.fromkeys(("ToFloat", "Identity"), np.positive),
    "CeilToInt": np.ceil,
    "FloorToInt": np.floor,
    "TruncToInt": np.trunc,
    "RoundToInt": np.rint,
    "OpaqueUnaryFn_sqrt": np.sqrt,
}


def points(low: int, high: int, most: int = MOST_POINTS) -> np.ndarray:
    if high - low < most:
        return np.arange(low, high + 1, dtype=float)
    end = np.arange(most // 3 + 1)
    return np.unique(np.concatenate([low + end, np.linspace(low, high, len(end)).round(), high - end]))


def evaluated(size: Any, values: Mapping[sympy.Symbol, Any]) -> np.ndarray:
    """Evaluate a size at many points at once, given arrays that broadcast. The result is 0 where it divides by zero."""

    def value_of(term: Any) -> Any:
        if not term.free_symbols:
            return np.float64(term)
        if term.is_Symbol:
            return np.asarray(values[term], dtype=float)
        if function := ON_ARRAYS.get(type(term).__name__):
            return function(*map(value_of, term.args))
        symbols = list(term.free_symbols)
        at_point = lambda *point: float(term.xreplace(dict(zip(symbols, map(sympy.Integer, point)))))  # noqa: E731
        return np.vectorize(at_point)(*(values[symbol] for symbol in symbols))

    with np.errstate(all="ignore"):
        return np.nan_to_num(value_of(sympy.sympify(size)), posinf=0, neginf=0)


class Sizes:
    """A number for each symbol. Calling it evaluates a size, and adds no guard.

    The key `-n` gives the symbol `n` a range, from minus that number up to its own. A size then has its maximum over
    the range: `4096 - n` at one end, and `n` at the other.
    """

    def __init__(self, values: dict[Any, int]) -> None:
        self.values = values
        self.key = tuple(sorted((str(symbol), value) for symbol, value in values.items()))
        self._lowest = {-key: -value for key, value in values.items() if not key.is_Symbol}
        self._numbers = {key: sympy.Integer(value) for key, value in values.items() if key.is_Symbol}
        self._known: dict[Any, int] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sizes) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __call__(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        expr = expression(size)
        if expr not in self._known:
            self._known[expr] = self._maximum(sympy.sympify(expr))
        return self._known[expr]

    def _maximum(self, expr: Any) -> int:
        if unknown := expr.free_symbols - self._numbers.keys():
            raise RematError(f"remat cannot plan for the size {expr}: nothing bounds {min(map(str, unknown))}.")
        ranged = list(expr.free_symbols & self._lowest.keys())
        if not ranged:
            return int(expr.xreplace(self._numbers))
        most = round(MOST_POINTS ** (1 / len(ranged)))
        axes = np.ix_(*(points(self._lowest[symbol], self.values[symbol], most) for symbol in ranged))
        return int(evaluated(expr, self.values | dict(zip(ranged, axes))).max())

    def is_one_call(self, values: Iterable[Any]) -> bool:
        """Return whether these tensors and integers surely have their planned sizes all at once, as an op needs."""
        if not self._lowest:
            return True
        sizes = (size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value]))
        exprs = {expression(size) for size in sizes if isinstance(size, torch.SymInt)}
        ends = (self.values, self.values | self._lowest)
        return any(all(evaluated(expr, end) == self(expr) for expr in exprs) for end in ends)

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple([size if type(size) is int else max(self(size), 0) for size in tensor.shape])

    def elements(self, tensor: torch.Tensor) -> int:
        most = math.prod(self.shape(tensor))
        # Over a range, one dimension may be longest where another is shortest.
        return min(most, self(math.prod(map(expression, tensor.shape)))) if most and self._lowest else most

    def span_bytes(self, tensor: torch.Tensor) -> int:
        """Return the bytes from a tensor's first element to its last."""
        if not (elements := self.elements(tensor)) or tensor.layout is not torch.strided:
            return elements * tensor.itemsize
        number = expression if self._lowest else self
        last = sum((number(size) - 1) * number(stride) for size, stride in zip(tensor.shape, tensor.stride()))
        return (self(last) + 1) * tensor.itemsize

    def may_reach(self, tensor: torch.Tensor, size: int) -> bool:
        """Return whether a tensor has at least `size` bytes, or a symbolic length that can grow in a later call."""
        return self.span_bytes(tensor) >= size or not all(isinstance(length, int) for length in tensor.shape)

    def storage_bytes(self, tensor: torch.Tensor) -> int:
        if tensor.layout is not torch.strided:
            return self.span_bytes(tensor)
        return max(self(tensor.untyped_storage().nbytes()), 0)
