"""This module puts numbers on a graph's symbols for one call, so that no tensor is larger than it is planned to be.

A symbol that depends on data is planned at its bound. Some sizes shrink as it grows, such as the rows of `x[n:]`. Such
a symbol gets a lower bound too, which is kept as an upper bound on `-n`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from remat.adapter.symbols import Symbol, expression
from remat.passes.fx.sizes import Sizes, evaluated, points

REACH = 128  # A symbol with no bound is examined up to this many times its traced or guessed value.
SEARCH_POINTS = 2**12  # Sizes are compared at up to this many points, to find whether they shrink.


class Ranges:
    def __init__(self, symbols: list[Symbol], tensors: list[torch.Tensor], limits: Mapping[Any, Any]) -> None:
        """`limits` bound symbols that depend on data by expressions of earlier ones."""
        self.symbols = symbols
        unbounded = {symbol.expr for symbol in symbols if symbol.hint is None and symbol.upper is None}
        self.limits = {symbol: limit for symbol, limit in limits.items() if symbol in unbounded}
        self._sizes = {expression(size) for tensor in tensors for size in tensor.shape}
        known = {symbol.expr: symbol.hint for symbol in symbols if symbol.hint is not None}
        self._point = self._at_limits(self._with_guesses(known, {}))
        self._extents = {symbol.expr: self._extent(symbol) for symbol in symbols}
        sizes = {size for size in self._sizes if not isinstance(size, int) and size.args}
        self._shrinking = [s for s in symbols if s.hint is None and any(self._shrinks(size, s.expr) for size in sizes)]
        self.hints = self.at({})

    def _at_limits(self, values: dict[Any, int]) -> dict[Any, int]:
        for symbol, limit in self.limits.items():
            values = values | {symbol: Sizes(values)(limit)}
        return values

    def _extent(self, symbol: Symbol) -> tuple[int, int]:
        """Return the lowest and the highest value at which a symbol is examined."""
        reach = REACH * max(abs(self._point[symbol.expr]), 1)
        lower = (0 if symbol.hint is None else -reach) if symbol.lower is None else symbol.lower
        return lower, reach if symbol.upper is None else symbol.upper

    def _shrinks(self, size: Any, symbol: Any) -> bool:
        if symbol not in size.free_symbols:
            return False
        others = list(size.free_symbols - {symbol})
        # The other symbols are tried at both ends too, since one of them may hide this one in a minimum or a maximum.
        ends = (np.array([*self._extents[other], self._point[other]]) for other in others)
        axes = np.ix_(points(*self._extents[symbol], SEARCH_POINTS), *ends)
        return bool((np.diff(np.maximum(evaluated(size, dict(zip([symbol, *others], axes))), 0), axis=0) < 0).any())

    def at(self, values: Mapping[Any, int], seen: Mapping[Any, int] | None = None) -> Sizes:
        """Return the sizes to plan a call for, given the values of the symbols that it knows before it runs.

        `seen` has the largest value that each of the other symbols has had.
        """
        known = {
            symbol.expr: values.get(symbol.expr, symbol.hint) for symbol in self.symbols if symbol.hint is not None
        }
        point = self._at_limits(self._with_guesses(known, seen or {}))
        return Sizes(point | {-symbol.expr: -self._extents[symbol.expr][0] for symbol in self._shrinking})

    def is_within(self, sizes: Sizes, larger: Sizes) -> bool:
        """Return whether no dimension of any tensor is longer at `sizes` than at `larger`."""
        return all(sizes(size) <= larger(size) for size in self._sizes)

    def _with_guesses(self, known: Mapping[Any, Any], seen: Mapping[Any, int]) -> dict[Any, int]:
        """Return `known` with a value for each symbol that depends on data.

        That is its bound, if it has one. Otherwise it is the largest dimension that is known without it, or the largest
        value that it has been `seen` to have, if that is more.
        """
        if not (unknown := [symbol for symbol in self.symbols if symbol.hint is None]):
            return dict(known)
        least = Sizes({**known} | {symbol.expr: max(symbol.lower or 0, 1) for symbol in unknown})
        largest = max(map(least, self._sizes), default=1)
        return {**known} | {s.expr: max(largest, seen.get(s.expr, 0)) if s.upper is None else s.upper for s in unknown}
