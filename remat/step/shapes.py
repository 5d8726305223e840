"""The ranges of symbolic sizes that a plan can be made for. Guards send larger inputs to a new compilation."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from remat.adapter.symbols import Symbol
from remat.passes.sizes import Sizes
from remat.program import Program
from remat.step.records import Compilation, Frame, SizeRange

Bounds = dict[Any, int]
WIDE_FACTORS = (64, 16, 4, 2, 1.5)  # times the call's sizes; few and far apart, since each is a new lowering
SMALLEST_BOUND = 3  # Dynamo's symbols start at 2, so a bound of 2 would make one a constant


def round_size(size: float, coarse: bool) -> int:
    """The next power of two or, unless `coarse`, one and a half times one."""
    power = 2 ** math.ceil(math.log2(max(size, 2)))
    return power * 3 // 4 if not coarse and power * 3 // 4 >= size else power


def compilation_of(frame: Frame, program: Program, earlier: Mapping[str, int], coarse: bool) -> Compilation:
    """`earlier` has the bounds of the frame's previous graph by the symbols' sources, to cover them if possible."""
    rounded = _rounded(program, 1, coarse)
    tight = [
        _bounded(program, lambda symbol, _: max(rounded[symbol.expr], earlier.get(symbol.source, 0))),
        rounded,
        _bounded(program, lambda symbol, size: (rounded[symbol.expr] + size) // 2),
        _bounded(program, lambda symbol, size: (rounded[symbol.expr] + 3 * size) // 4),
        _bounded(program, lambda _, size: size),
    ]
    wide, doubled = [_rounded(program, factor) for factor in WIDE_FACTORS], _rounded(program, 1, coarse=True)
    return Compilation(
        frame, _range(program, {}), _ranges(program, wide), _ranges(program, tight), _range(program, doubled)
    )


def headroom(program: Program, planned: Mapping[Any, int], called: Mapping[Any, int]) -> float:
    """How many times larger the inputs that a plan is made for are than those of a call."""
    symbols = [symbol.expr for symbol in program.symbols if symbol.is_size and symbol.expr in called]
    return math.prod(planned[symbol] / max(called[symbol], 1) for symbol in symbols)


def _rounded(program: Program, factor: float, coarse: bool = False) -> Bounds:
    return _bounded(program, lambda _, size: round_size(size * factor, coarse))


def _bounded(program: Program, bound_for: Callable[[Symbol, int], int]) -> Bounds:
    """A bound for each size of the inputs that has no declared maximum, from the symbol and its size in this call."""
    bounds = {}
    for symbol in program.symbols:
        if symbol.is_size and symbol.hint is not None and not (symbol.declared and symbol.upper):
            size = max(bound_for(symbol, symbol.hint), SMALLEST_BOUND)
            bounds[symbol.expr] = min(size, symbol.upper or size)
    return bounds


def _ranges(program: Program, found: Iterable[Bounds]) -> list[SizeRange]:
    distinct = {tuple(bounds.items()): bounds for bounds in found}
    return [_range(program, bounds) for bounds in distinct.values()]


def _range(program: Program, bounds: Bounds) -> SizeRange:
    """A size that depends on data, and has no bound of its own, is taken to grow with the others."""
    hints = program.hints.values
    known = {symbol.expr: symbol.upper for symbol in program.symbols if symbol.declared and symbol.upper} | bounds
    growth = math.prod(size / max(hints[expr], 1) for expr, size in known.items())
    unknown = [symbol.expr for symbol in program.symbols if symbol.hint is None and symbol.upper is None]
    sizes = hints | known | {expr: math.ceil(hints[expr] * growth) for expr in unknown}
    return SizeRange(program.candidates(Sizes(sizes)), sizes, bounds)
