"""The ranges of symbolic sizes for which a plan is made."""

import math
from collections.abc import Iterator
from typing import Any

from remat.passes.sizes import Sizes
from remat.program import Program

Bounds = dict[Any, int]
ROOMY_FACTORS = (64, 16, 4, 2, 1.5)


def next_step(size: float, coarse: bool) -> int:
    """The next power of two or, unless `coarse`, one and a half times one."""
    power = 2 ** math.ceil(math.log2(max(size, 2)))
    return power * 3 // 4 if not coarse and power * 3 // 4 >= size else power


def sizes_at(program: Program, bounds: Bounds) -> Sizes:
    declared = {symbol.expr: symbol.upper for symbol in program.symbols if symbol.declared and symbol.upper}
    return Sizes(program.hints.values | declared | bounds)


def _scaled(program: Program, size_for: Any) -> Bounds:
    return {
        symbol.expr: min(size_for(symbol), symbol.upper or math.inf)
        for symbol in program.symbols
        if symbol.is_size and symbol.hint is not None and not (symbol.declared and symbol.upper)
    }


def roomy_ranges(program: Program) -> Iterator[Bounds]:
    """Wide ranges, the widest first. One is taken if it costs nothing: the fastest plan fits all of it."""
    for factor in ROOMY_FACTORS:
        if bounds := _scaled(program, lambda s, factor=factor: next_step(s.hint * factor, coarse=False)):
            yield bounds


def tight_ranges(program: Program, earlier: dict[str, int], coarse: bool) -> Iterator[Bounds]:
    """The next geometric step, covering the sizes of an `earlier` plan if it can, and then ever less."""
    stepped = _scaled(program, lambda s: next_step(s.hint, coarse))
    candidates = [
        _scaled(program, lambda s: max(stepped[s.expr], earlier.get(s.source, 0))),
        stepped,
        _scaled(program, lambda s: (stepped[s.expr] + s.hint) // 2),
        _scaled(program, lambda s: (stepped[s.expr] + 3 * s.hint) // 4),
        _scaled(program, lambda s: s.hint),
    ]
    yield from (bounds for place, bounds in enumerate(candidates) if bounds not in candidates[:place])
