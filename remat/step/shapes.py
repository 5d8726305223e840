"""The ranges of symbolic sizes that a plan can be made for. Guards send other inputs to a new compilation."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from remat.compiler.program import Program
from remat.passes.fx.ranges import Bounds, Ranges
from remat.passes.fx.sizes import Sizes
from remat.plan.select import Choice
from remat.step.records import Compilation, Frame, LastRun, SizeRange

WIDE_FACTORS = (64, 16, 4, 2, 1.5)  # times the call's sizes; few and far apart, since each is a new lowering


def round_size(size: float, coarse: bool) -> int:
    """The next power of two or, unless `coarse`, one and a half times one."""
    power = 2 ** math.ceil(math.log2(max(size, 2)))
    return power * 3 // 4 if not coarse and power * 3 // 4 >= size else power


def rounded_up(bounds: Mapping[str, int], coarse: bool) -> dict[str, int]:
    """A lower bound is negative, and stays as it is."""
    return {source: round_size(bound, coarse) if bound > 0 else bound for source, bound in bounds.items()}


def compilation_of(frame: Frame, program: Program, earlier: Mapping[str, int], coarse: bool) -> Compilation:
    """`earlier` has the bounds of the frame's previous graph by the symbols' sources, to cover them if possible."""
    rounded = rounded_bounds(program.ranges, 1, coarse)
    own = program.ranges.bounds(lambda size: size, growth=1)
    closer = [{key: own[key] + (rounded[key] - own[key]) // part for key in own} for part in (2, 4)]
    tight = [program.ranges.covering(rounded, earlier), rounded, *closer, own]
    wide, doubled = (
        [rounded_bounds(program.ranges, factor) for factor in WIDE_FACTORS],
        rounded_bounds(program.ranges, 1, coarse=True),
    )
    return Compilation(
        frame, _range(program, {}), _ranges(program, wide), _ranges(program, tight), _range(program, doubled)
    )


def as_in(last_run: LastRun, program: Program) -> tuple[SizeRange, Choice] | None:
    """Its range and its plan, with the figures that the plan has now. None if the plan is of another graph."""
    candidates = program.candidates(sizes := Sizes(dict(last_run.sizes)))
    variant = candidates.variant(last_run.variant)
    if not variant or tuple(op.name for op in variant.graph.ops) != last_run.ops:
        return None
    return SizeRange(candidates, sizes.values, last_run.bounds), program.replanned(
        Choice(variant, last_run.plan), sizes
    )


def headroom(program: Program, planned: Mapping[Any, int], called: Mapping[Any, int]) -> float:
    """How many times larger the inputs that a plan is made for are than those of a call."""
    return program.ranges.headroom(planned, called)


def rounded_bounds(ranges: Ranges, factor: float, coarse: bool = False) -> Bounds:
    growth = max(factor, 2 if coarse else 1.5)  # the most that rounding adds
    return ranges.bounds(lambda size: round_size(size * factor, coarse), growth)


def _ranges(program: Program, found: Iterable[Bounds]) -> list[SizeRange]:
    distinct = {tuple(bounds.items()): bounds for bounds in found}
    return [_range(program, bounds) for bounds in distinct.values()]


def _range(program: Program, bounds: Bounds) -> SizeRange:
    sizes = program.ranges.planned_for(bounds)
    return SizeRange(program.candidates(sizes), sizes.values, bounds)
