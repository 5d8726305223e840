"""A compiled graph, as its step sees it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from remat.passes.sizes import Sizes
from remat.plan.allot import Offer
from remat.plan.audit import Footprint
from remat.plan.graph import Kind, Plan
from remat.plan.memory import replanned_for
from remat.program import Choice, Program
from remat.report.model import GraphReport
from remat.report.sizes import size_text


class Standing(Enum):
    """What can be told of a graph's step before one has run."""

    WHOLE = auto()
    UNSURE = auto()  # it could be one block of several
    PART = auto()


@dataclass(eq=False)
class CompiledGraph:
    place: Hashable  # the same for every compilation of one piece of one model
    name: str
    standing: Standing
    input_bytes: int = 0  # all its arguments, parameters included
    trained_bytes: int = 0  # the parameters that need gradients, in the whole model if that is known
    program: Program = field(init=False)
    choice: Choice = field(init=False)
    bounds: dict[Any, int] = field(default_factory=dict)  # symbol -> the size up to which the plan is guarded
    budget: int | None = None  # of its step
    limit: int | None = None  # for its own peak, where it has the budget to itself
    excess: int = 0  # by which compiled code has overshot the prediction
    attempts: int = 0
    last_resort: bool = False
    footprint: Footprint = field(init=False)
    provisional: bool = False  # planned before its step was known
    stale: bool = False  # to be compiled again at its next call
    latest_sizes: dict[Any, int] = field(default_factory=dict)

    @property
    def offer(self) -> Offer:
        return Offer(*self.footprint, self.choice.plan.seconds)

    @property
    def baseline(self) -> Plan:
        return self.program.baseline(self.choice.sizes)

    @property
    def headroom(self) -> float:
        """How many times larger its inputs may be than in the latest call, under the same plan."""
        planned, headroom = self.choice.sizes.values, 1.0
        for symbol, bound in self.bounds.items():
            headroom *= bound / max(self.latest_sizes.get(symbol, planned[symbol]), 1)
        return headroom

    def bytes_of(self, kind: Kind) -> int:
        return sum(value.bytes for value in self.choice.variant.graph(self.choice.sizes).values if value.kind is kind)

    def report(self, calls: int = 1, at_latest_sizes: bool = True) -> GraphReport:
        variant, planned = self.choice.variant, self.choice.sizes
        sizes = Sizes(self.program.hints.values | self.latest_sizes) if at_latest_sizes else planned
        plan = self.choice.plan if sizes.key == planned.key else replanned_for(variant.graph(sizes), self.choice.plan)
        return GraphReport(
            self.name,
            variant.graph(sizes),
            plan,
            self.program.baseline(sizes),
            self.program.untiled.graph(sizes),
            lambda: variant.frontier(sizes).plans(),
            round(self.footprint.peak_bytes * plan.peak_bytes / max(self.choice.plan.peak_bytes, 1)),
            self.budget,
            self.program.device.name,
            calls,
            tuple(self._notes()),
        )

    def _notes(self) -> list[str]:
        program = self.program
        notes = [f"Tiled {tiles}." for tiles in self.choice.variant.tiles]
        if self.bounds:
            limits = ", ".join(f"{s.source} <= {self.bounds[s.expr]}" for s in program.symbols if s.expr in self.bounds)
            notes.append(f"The plan holds for {limits}, where its peak is {size_text(self.footprint.peak_bytes)}.")
        if spare := self.unused_output_bytes():
            notes.append(f"Returning only the loss would save up to {size_text(spare)} of outputs.")
        if self.provisional:
            notes.append("This is a first plan, made before the rest of the step was known.")
        return notes + program.notes()

    def unused_output_bytes(self) -> int:
        lowering = self.choice.variant.lowering
        absent = [node.meta["val"] for node in lowering.tangents if node.name in self.program.absent_tangents]
        return sum(map(self.choice.sizes.span_bytes, absent))
