"""The ranges of a graph's symbols, within which no tensor is larger than it is planned to be.

Most sizes grow with their symbols, so an upper bound on each symbol is enough. Some do not, such as the rows of `x[n:]`
or a remainder. Their symbols get a lower bound too, which is kept as an upper bound on `-n`.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from remat.adapter.symbols import Symbol, expression
from remat.passes.fx.sizes import Sizes, evaluated, points

Bounds = dict[Any, int]  # the most that a symbol, or its negative, may be
SMALLEST_BOUND = 3  # Dynamo's symbols start at 2, so a bound of 2 would make one a constant
REACH = 128  # times a symbol's value in this call: past the end of any range
SEARCH_POINTS = 2**12  # at which sizes are compared, to find whether they shrink and where to put a bound


class Ranges:
    def __init__(self, symbols: list[Symbol], tensors: list[torch.Tensor], limits: Mapping[Any, Any]) -> None:
        """`limits` bound symbols that depend on data by expressions of earlier ones."""
        self.symbols = symbols
        unbounded = {symbol.expr for symbol in symbols if symbol.hint is None and symbol.upper is None}
        self.limits = {symbol: limit for symbol, limit in limits.items() if symbol in unbounded}
        self._point = self._at_limits(_of_this_call(symbols, tensors))
        shapes = (tuple(map(expression, tensor.shape)) for tensor in tensors)
        self._shapes = Counter(shape for shape in shapes if not all(isinstance(size, int) for size in shape))
        self._extents = {symbol.expr: self._extent(symbol) for symbol in symbols}
        sizes = {size for shape in self._shapes for size in shape if not isinstance(size, int) and size.args}
        self._shrinking = [s for s in symbols if any(self._shrinks(size, s.expr) for size in sizes)]
        self.hints = Sizes(self._point | self._lowest(lambda symbol: symbol.hint is None))

    def _at_limits(self, values: dict[Any, int]) -> dict[Any, int]:
        for symbol, limit in self.limits.items():
            values = values | {symbol: Sizes(values)(limit)}
        return values

    def _extent(self, symbol: Symbol) -> tuple[int, int]:
        """All the values that a range may come to include."""
        reach = REACH * max(abs(self._point[symbol.expr]), 1)
        lower = (-reach if symbol.backed else 0) if symbol.lower is None else symbol.lower
        return lower, reach if symbol.upper is None else symbol.upper

    def _shrinks(self, size: Any, symbol: Any) -> bool:
        if symbol not in size.free_symbols:
            return False
        others = list(size.free_symbols - {symbol})
        # The other symbols are tried at both ends too, since one of them may hide this one in a minimum or a maximum.
        ends = (np.array([*self._extents[other], self._point[other]]) for other in others)
        axes = np.ix_(points(*self._extents[symbol], SEARCH_POINTS), *ends)
        return bool((np.diff(np.maximum(evaluated(size, dict(zip([symbol, *others], axes))), 0), axis=0) < 0).any())

    def _lowest(self, where: Callable[[Symbol], bool]) -> Bounds:
        return {-symbol.expr: -self._extents[symbol.expr][0] for symbol in self._shrinking if where(symbol)}

    def bounds(self, rounded: Callable[[int], int], growth: float) -> Bounds:
        """To guard a plan with: `rounded` gives an upper bound from a symbol's value in this call.

        A shrinking symbol may fall until the tensors are `growth` times as large, and rise for as long as none grows.
        """
        bounds = {}
        for symbol in self.symbols:
            if symbol.is_size and symbol.hint is not None and not (symbol.declared and symbol.upper):
                lower, upper = self._extents[symbol.expr]
                free = self._furthest(symbol, upper, 1) if symbol in self._shrinking else symbol.hint
                bounds[symbol.expr] = bound = min(max(rounded(symbol.hint), free, SMALLEST_BOUND), upper)
                if symbol in self._shrinking and _takes_lower_bound(symbol):
                    # Equal bounds would make it a constant, which `mark_dynamic` forbids.
                    bounds[-symbol.expr] = -max(min(self._furthest(symbol, lower, growth), bound - 1), lower)
        return bounds

    def _furthest(self, symbol: Symbol, end: int, growth: float) -> int:
        """How far towards `end` it can go before the tensors, each at its largest, have grown by more than that."""
        start = self._point[symbol.expr]
        path = points(start, end, SEARCH_POINTS) if end > start else points(end, start, SEARCH_POINTS)[::-1]
        total, possible = np.zeros(len(path)), np.ones(len(path), dtype=bool)
        for shape, count in self._shapes.items():
            sizes = [evaluated(size, self._point | {symbol.expr: path}) + np.zeros(len(path)) for size in shape]
            total += count * np.maximum.accumulate(np.prod(sizes, axis=0))
            possible &= np.min(sizes, axis=0) >= 0
        within = np.logical_and.accumulate(possible & (total <= growth * total[0]))
        return int(path[max(within.sum() - 1, 0)])

    def by_source(self, bounds: Mapping[Any, int]) -> dict[str, int]:
        """In a form that holds from one compilation of a frame to the next, whose symbols are new."""
        return {source: bounds[key] for key, source, _ in self._keys() if key in bounds}

    def covering(self, bounds: Bounds, earlier: Mapping[str, int]) -> Bounds:
        """Widened to include an earlier compilation's range, as `by_source` gave it."""
        keys = [(key, source, most) for key, source, most in self._keys() if key in bounds]
        return {key: int(min(max(bounds[key], earlier.get(source, bounds[key])), most)) for key, source, most in keys}

    def _keys(self) -> list[tuple[Any, str, float]]:
        """Each key that bounds may have, its source, and the most that its bound can be."""
        keys: list[tuple[Any, str, float]] = []
        for symbol in self.symbols:
            keys.append((symbol.expr, symbol.source, math.inf if symbol.upper is None else symbol.upper))
            keys.append((-symbol.expr, f"-{symbol.source}", math.inf if symbol.lower is None else -symbol.lower))
        return keys

    def describe(self, bounds: Mapping[Any, int]) -> str:
        most = {s.expr: s.upper for s in self.symbols if s.declared and s.upper} | dict(bounds)
        return ", ".join(
            (f"{-most[-s.expr]} <= " if -s.expr in most else "") + f"{s.source} <= {most[s.expr]}"
            for s in self.symbols
            if s.expr in most
        )

    def planned_for(self, bounds: Bounds) -> Sizes:
        """A size that depends on data, and has no bound of its own, is taken to grow with the others."""
        declared = {symbol.expr: symbol.upper for symbol in self.symbols if symbol.declared and symbol.upper}
        known = declared | self._lowest(lambda symbol: not _takes_lower_bound(symbol)) | bounds
        growth = self.headroom(self._point | known, {key: self._point[key] for key in known if key.is_Symbol})
        unbounded = [symbol.expr for symbol in self.symbols if symbol.hint is None and symbol.upper is None]
        grown = {expr: math.ceil(self._point[expr] * growth) for expr in unbounded}
        return Sizes(self._at_limits(self._point | known | grown))

    def headroom(self, planned: Mapping[Any, int], called: Mapping[Any, int]) -> float:
        """How many times larger the tensors that a plan is made for are than those of a call."""
        if any(symbol.hint is not None for symbol in self._shrinking):
            return max(self._elements(planned) / max(self._elements(self.hints.values | dict(called)), 1), 1)
        symbols = [symbol.expr for symbol in self.symbols if symbol.is_size and symbol.expr in called]
        return math.prod(planned[symbol] / max(called[symbol], 1) for symbol in symbols)

    def _elements(self, values: Mapping[Any, int]) -> int:
        sizes = Sizes(dict(values))
        return sum(count * sizes(math.prod(shape)) for shape, count in self._shapes.items())


def _takes_lower_bound(symbol: Symbol) -> bool:
    """Any other symbol is planned for down to the least that it can be."""
    return symbol.backed and not symbol.declared


def _of_this_call(symbols: list[Symbol], tensors: list[torch.Tensor]) -> dict[Any, int]:
    """A symbol that depends on data has its bound, or else the largest dimension that is known without it."""
    known = {symbol.expr: symbol.hint for symbol in symbols if symbol.hint is not None}
    if not (unknown := [symbol for symbol in symbols if symbol.hint is None]):
        return known
    least = Sizes(known | {symbol.expr: max(symbol.lower or 0, 1) for symbol in unknown})
    largest = max((size for tensor in tensors for size in least.shape(tensor)), default=1)
    return known | {symbol.expr: largest if symbol.upper is None else symbol.upper for symbol in unknown}
