"""A compiled graph, as its step sees it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from remat.passes.sizes import Sizes
from remat.plan.allot import Offer
from remat.plan.audit import Footprint, Requests
from remat.plan.fragmentation import requests_of
from remat.plan.graph import Kind, Plan
from remat.plan.memory import replanned_for
from remat.program import Choice, Program
from remat.reporting.model import GraphReport, Tiling
from remat.step.room import Room
from remat.units import size_text

MOST_ATTEMPTS = 3  # compilations that may overshoot before the lowest plan is the only one left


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
    parameter_bytes: int = 0
    model_bytes: int = 0  # the parameters and buffers of the whole model, if that is known
    trained_bytes: int = 0  # the parameters that need gradients, in the whole model if that is known
    on_stale: Callable[[], None] = lambda: None

    program: Program = field(init=False)
    choice: Choice = field(init=False)
    bounds: dict[Any, int] = field(default_factory=dict)  # symbol -> the size up to which the plan is guarded
    room: Room | None = None
    budget: int | None = None  # of its step
    limit: int | None = None  # for its own peak, where that is known

    attempts: int = 0  # within this compilation
    replans: int = 0  # compilations before this one that a step sent back
    audits: dict[Plan, Footprint] = field(default_factory=dict)  # what the code of each plan tried really takes
    audited_requests: Requests | None = None

    provisional: bool = False  # planned with caution, before its step was known
    settled: bool = False  # planned for a known step, or accepted by one
    last_resort: bool = False  # no plan is lower
    stale: bool = False  # to be compiled again at its next call
    latest_sizes: dict[Any, int] = field(default_factory=dict)

    @property
    def resident_bytes(self) -> int:
        return max(self.input_bytes, self.model_bytes)

    @property
    def footprint(self) -> Footprint:
        return self.audits[self.choice.plan]

    @property
    def baseline(self) -> Plan:
        return self.program.baseline(self.choice.sizes)

    @property
    def excess(self) -> int:
        """The most by which its code has overshot a plan's peak."""
        return max([0, *(found.peak_bytes - plan.peak_bytes for plan, found in self.audits.items())])

    def offer(self, plan: Plan | None = None) -> Offer:
        """What a plan, by default its own, takes once compiled. One that never was may overshoot as others did."""
        plan = plan or self.choice.plan
        if plan in self.audits:
            return Offer(*self.audits[plan], plan.seconds)
        overshoots = [[real - told for real, told in zip(found, predicted(p))] for p, found in self.audits.items()]
        sizes = (size + max([0, *(over[part] for over in overshoots)]) for part, size in enumerate(predicted(plan)))
        return Offer(*Footprint(*sizes), plan.seconds)

    def headroom(self, sizes: dict[Any, int]) -> float:
        """How many times larger than `sizes` the inputs are that it is planned for."""
        headroom = 1.0
        for symbol in self.program.symbols:
            if symbol.is_size and symbol.expr in sizes:
                headroom *= self.choice.sizes.values[symbol.expr] / max(sizes[symbol.expr], 1)
        return headroom

    @property
    def sizes_change(self) -> bool:
        return any(symbol.is_size for symbol in self.program.symbols)

    def requests(self, audited: bool = True) -> Requests:
        """Of its compiled code, where that has been read, or else of its plan."""
        found = self.audited_requests if audited else None
        return found or requests_of(self.choice.variant.graph(self.choice.sizes), self.choice.plan)

    def is_same_graph(self, other: "CompiledGraph") -> bool:
        """At the same sizes. Their baselines may still differ, if only one had the room to measure every op."""
        ours, theirs = (graph.program.untiled.graph(graph.choice.sizes).values for graph in (self, other))
        return [(value.shape, value.dtype) for value in ours] == [(value.shape, value.dtype) for value in theirs]

    def mark_stale(self) -> None:
        self.stale = True
        self.on_stale()

    def bytes_of(self, kind: Kind) -> int:
        return sum(value.bytes for value in self.choice.variant.graph(self.choice.sizes).values if value.kind is kind)

    def unused_output_bytes(self) -> int:
        lowering = self.choice.variant.lowering
        absent = [node.meta["val"] for node in lowering.tangents if node.name in self.program.absent_tangents]
        return sum(map(self.choice.sizes.span_bytes, absent))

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
            lambda: (Tiling(other.tiles, other.frontier(sizes)) for other in self.program.variants(sizes)),
            round(self.footprint.peak_bytes * plan.peak_bytes / max(self.choice.plan.peak_bytes, 1)),
            self.budget,
            self.program.device.name,
            calls,
            tuple(self._notes()),
            variant.tiles,
        )

    def _notes(self) -> list[str]:
        program, planned = self.program, self.choice.sizes.values
        notes = [f"Tiled {tiles}." for tiles in self.choice.variant.tiles]
        limits = {s.source: self.bounds.get(s.expr, planned[s.expr]) for s in program.symbols if s.expr in self.bounds}
        limits |= {s.source: s.upper for s in program.symbols if s.declared and s.upper}
        if limits:
            text = ", ".join(f"{source} <= {bound}" for source, bound in limits.items())
            notes.append(f"The plan holds for {text}. It is made for a peak of {size_text(self.footprint.peak_bytes)}.")
        if spare := self.unused_output_bytes():
            notes.append(f"Returning only the loss would save up to {size_text(spare)} of outputs.")
        if self.provisional:
            notes.append("This is a first plan, made before the rest of the step was known.")
        return notes + program.notes()


def predicted(plan: Plan) -> Footprint:
    return Footprint(plan.forward_peak_bytes, plan.held_bytes, plan.backward_peak_bytes)
