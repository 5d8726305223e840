"""The step that is under way, and its calls that are in flight."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from remat.adapter import autograd
from remat.adapter.measurement import StepRecording
from remat.plan.budget import Limit
from remat.plan.stages import Stage
from remat.runtime.schedule import SavedValues
from remat.step.events import Event, Forward, Freed
from remat.step.graph import CompiledGraph, PlannedCall, Values


@dataclass
class Forecast:
    """The plans of a step from its first call to its last, as far as those can be predicted."""

    calls: list[PlannedCall | None]  # A call that is expected to be traced again has None.
    events: Sequence[Event]  # The step is expected to consist of these events.
    stages: Sequence[Stage]
    peak_bytes: int
    baseline_peak_bytes: int
    limit: Limit
    fits: bool = True
    graphs_fit: bool = True  # The step fits if the memory that no plan decides is left out.
    is_guess: bool = False
    growth: float = 1  # The step is this many times as large as when its uncompiled code was measured.
    # If this is true, a step over the limit has missed its budget. Under "min" a limit is only an aim.
    is_binding: bool = True
    taken_bytes: int = 0  # The limit allows for these bytes, which other processes have taken since the step began.
    repeats: int = 0  # In a guess, this many more calls like the last have room for the same plan.
    is_priced: bool = True  # If this is false, the figures are those of a larger step that has the same plans.

    @property
    def is_fastest(self) -> bool:
        return not any(call.chosen.extra_seconds or call.lowered.tiles for call in self.planned)

    def expects(self, step: "Step", event: Event) -> bool:
        return len(step.events) < len(self.events) and self.events[len(step.events)] == event

    def plan_of(self, step: "Step", graph: CompiledGraph, values: Values, shares_plan: bool) -> PlannedCall | None:
        """Return the plan of the step's next call, if that is the one that is expected."""
        position, number = len(step.events), len(step.calls)
        is_next = position < len(self.events) and type(self.events[position]) is Forward
        is_repeat = self.repeats and position == len(self.events) and number == len(self.calls)
        planned = self.calls[number] if is_next else self.calls[-1] if is_repeat else None
        if not (planned and planned.graph is graph and planned.values == values and planned.shares_plan == shares_plan):
            return None
        if not is_next:
            self.calls, self.events, self.repeats = (
                [*self.calls, planned],
                [*self.events, self.events[-1]],
                self.repeats - 1,
            )
        return planned

    @property
    def planned(self) -> list[PlannedCall]:
        return [call for call in self.calls if call]


NO_FORECAST = Forecast([], (), (), 0, 0, Limit())


class Ticket(int):
    """A number that leads to a call. AOTAutograd takes it for a size, and so keeps it for the call's backward."""

    call: "Call"


class Call:
    """One call of a compiled graph. Only its autograd node keeps it alive, so its saved values go with that node."""

    __slots__ = ("__weakref__", "has_ended", "number", "planned", "runner", "saved", "step", "values")

    def __init__(self, planned: PlannedCall, step: "Step | None" = None, number: int = 0) -> None:
        self.planned, self.step, self.number = planned, step, number
        self.values: list[Any] = []  # The forward leaves its saved values here.
        self.saved: SavedValues | None = None
        self.runner: Any = None
        self.has_ended = False  # A backward has reached it.

    def is_its_node(self, node: object) -> bool:
        return call_of(node) is self

    @property
    def may_give_back(self) -> bool:
        """Return whether the call can drop saved values.

        Values that hooks have packed are not remat's to drop, and a CUDA graph's memory stays in its pool.
        """
        return not (self.saved is None or self.has_ended or self.planned.shares_plan or self.planned.graph.is_captured)


def call_of(node: object) -> Call | None:
    """Return the call whose backward an autograd node runs, if there is one."""
    sizes = autograd.saved_sizes(node)
    return sizes[0].call if sizes and type(sizes[0]) is Ticket else None


@dataclass(eq=False, slots=True)
class Step:
    """A step that is under way.

    It starts with a call when none is in flight, and ends when none is in flight again. A call that a backward has
    passed by does not keep it open.
    """

    carried: list[weakref.ref[Call]]  # These calls of earlier steps are still in flight.
    forecast: Forecast = field(default_factory=lambda: NO_FORECAST)
    known: Any = None  # This is the remembered step that predicts it.
    events: list[Event] = field(default_factory=list)
    calls: list[PlannedCall] = field(default_factory=list)
    in_flight: dict[int, weakref.ref[Call]] = field(default_factory=dict)
    freed: list[int] = field(default_factory=list)  # Garbage collection may add to this at any time.
    awaited: Collection[int] = ()  # These calls kept the step open when its latest backward ended.
    calls_at_the_end: int = 0  # The step had made this many calls by then.
    evaluations: int = 0  # This many of its calls have no backward.
    latest_reached: int = -1
    in_backward: bool = False
    piled_bytes: int = 0  # A pipeline's earlier micro-batches have left these bytes on the device.
    measurement: StepRecording | None = None
    observed: Any = None  # This has what its autograd graphs have shown, if they have been read.
    # Each stage of uncompiled code has given the next call storages of these sizes, by their ids.
    made_outside: dict[int, dict[int, int]] = field(default_factory=dict)
    # These are the bytes that CUDA's allocator had handed out as the step began, and its peak until then.
    counters: tuple[int, int] | None = None

    def add(self, planned: PlannedCall, event: Event) -> Call:
        number, freed, measurement = len(self.calls), self.freed, self.measurement
        call, in_flight = Call(planned, self, number), self.in_flight

        def on_freed(_: object) -> None:
            freed.append(number)
            if measurement:
                measurement.freed(number, is_the_last=len(freed) >= len(in_flight))

        self.events.append(event)
        self.calls.append(planned)
        self.evaluations += not planned.graph.has_backward
        in_flight[number] = weakref.ref(call, on_freed)
        return call

    def reach(self, call: Call, event: Event) -> None:
        self.events.append(event)
        self.in_flight.pop(call.number, None)
        self.latest_reached, call.has_ended = max(self.latest_reached, call.number), True

    def number_of(self, node: object) -> int | None:
        return call.number if (call := call_of(node)) and call.step is self else None

    def note_freed(self) -> None:
        while self.freed:
            if self.in_flight.pop(number := self.freed.pop(0), None):
                self.events.append(Freed(number))
                self.calls[number].graph.history.may_go_unreached |= number in self.awaited

    def alive(self) -> list[Call]:
        """Return its own calls that are in flight."""
        return [call for reference in list(self.in_flight.values()) if (call := reference())]

    def still_carried(self) -> list[Call]:
        return [call for reference in self.carried if (call := reference()) and not call.has_ended]

    def held_from_before(self) -> int:
        """Return the bytes that earlier steps have left, in calls that are in flight or in a pipeline's results."""
        carried = sum(call.planned.plan.held_bytes for call in self.still_carried()) if self.carried else 0
        return max(carried, self.piled_bytes)

    def backward_ends(self) -> None:
        self.in_backward, self.calls_at_the_end = False, len(self.calls)
        self.note_freed()
        if self.in_flight:
            for number in self.in_flight.keys() & self.awaited:
                self.calls[number].graph.history.may_go_unreached |= number < self.latest_reached
            later = (number for number in self.in_flight if number > self.latest_reached)
            self.awaited = {number for number in later if not self.calls[number].graph.history.may_go_unreached}

    @property
    def is_over(self) -> bool:
        """Return whether a step that has had a backward waits for none of the calls that are in flight."""
        return not self.in_flight or not (
            self.in_flight.keys() & self.awaited or max(self.in_flight) >= self.calls_at_the_end
        )

    @property
    def is_abandoned(self) -> bool:
        """Return whether the step's backward has failed, or its first call was dropped before any backward."""
        return not autograd.in_backward() if self.in_backward else self.latest_reached < 0 and 0 not in self.in_flight
