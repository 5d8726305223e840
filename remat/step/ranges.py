"""The ranges of symbolic sizes for which a plan is made."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from remat.adapter.symbols import Symbol
from remat.passes.sizes import Sizes
from remat.plan.memory import replanned_for
from remat.program import Choice, Program

Bounds = dict[Any, int]
ROOMY_FACTORS = (64, 16, 4, 2, 1.5)
SMALLEST_BOUND = 3  # Dynamo's symbols start at 2, so a bound of 2 would make one a constant


def next_step(size: float, coarse: bool) -> int:
    """The next power of two or, unless `coarse`, one and a half times one."""
    power = 2 ** math.ceil(math.log2(max(size, 2)))
    return power * 3 // 4 if not coarse and power * 3 // 4 >= size else power


def sizes_at(program: Program, bounds: Bounds) -> Sizes:
    """A size that depends on data, and has no bound of its own, is taken to grow with the others."""
    hints = program.hints.values
    known = {symbol.expr: symbol.upper for symbol in program.symbols if symbol.declared and symbol.upper} | bounds
    growth = math.prod(size / max(hints[expr], 1) for expr, size in known.items())
    unknown = [symbol.expr for symbol in program.symbols if symbol.hint is None and symbol.upper is None]
    return Sizes(hints | known | {expr: math.ceil(hints[expr] * growth) for expr in unknown})


def _bounded(program: Program, size_for: Callable[[Symbol, int], int]) -> Bounds:
    bounds = {}
    for symbol in program.symbols:
        if symbol.is_size and symbol.hint is not None and not (symbol.declared and symbol.upper):
            size = max(size_for(symbol, symbol.hint), SMALLEST_BOUND)
            bounds[symbol.expr] = min(size, symbol.upper or size)
    return bounds


def _stepped(program: Program, factor: float, coarse: bool = False) -> Bounds:
    return _bounded(program, lambda _, hint: next_step(hint * factor, coarse))


def _distinct(candidates: Iterable[Bounds]) -> list[Bounds]:
    return list({tuple(bounds.items()): bounds for bounds in candidates}.values())


def roomy_ranges(program: Program) -> list[Bounds]:
    """Wide ranges, the widest first. One is taken if it costs nothing: the fastest plan fits all of it."""
    return _distinct(_stepped(program, factor) for factor in ROOMY_FACTORS)


def tight_ranges(program: Program, earlier: dict[str, int], coarse: bool) -> list[Bounds]:
    """The next geometric step, covering the sizes of an `earlier` plan if it can, and then ever less."""
    stepped = _stepped(program, 1, coarse)
    return _distinct(
        [
            _bounded(program, lambda symbol, _: max(stepped[symbol.expr], earlier.get(symbol.source, 0))),
            stepped,
            _bounded(program, lambda symbol, hint: (stepped[symbol.expr] + hint) // 2),
            _bounded(program, lambda symbol, hint: (stepped[symbol.expr] + 3 * hint) // 4),
            exact_range(program),
        ]
    )


def exact_range(program: Program) -> Bounds:
    return _bounded(program, lambda _, hint: hint)


def range_within_share(program: Program, choice: Choice, share: float) -> Bounds:
    """The widest range at whose end a plan for this call's sizes still takes no more than its share."""
    for bounds in filter(None, roomy_ranges(program)):
        sizes = sizes_at(program, bounds)
        peak = replanned_for(choice.variant.graph(sizes), choice.plan).peak_bytes
        if peak <= share * program.baseline(sizes).peak_bytes:
            return bounds
    return _stepped(program, 1, coarse=True)
