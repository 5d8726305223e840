"""This module reads a real step's allocations, to find its peak and what each stage took beyond its graph's plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from remat.plan.stages import CallCost, Stage


class RecordedSpan(Enum):
    FORWARD = auto()  # A compiled graph runs its forward.
    BACKWARD = auto()  # A compiled graph runs its backward.
    FREED = auto()  # A call is dropped with no backward. This span has only a start.
    COMPILATION = auto()
    ENGINE = auto()  # This is one call of `backward()` or `grad()` that frees saved values.
    RETAINING_ENGINE = auto()  # This is one such call that keeps them.


class Mark(NamedTuple):
    """The start or the end of a span among the allocations."""

    span: RecordedSpan
    starts: bool
    call: int | None = None  # This is the call's index in the step, or None for a call that is no part of the step.
    # In an engine's span, this share of the gradients' bytes is new. The rest are added to gradients that exist.
    new_gradient_share: float = 1


Event = int | Mark  # A number is the bytes of an allocation, and is negative for a free.


@dataclass(frozen=True)
class RecordedCall:
    # This is None if what the call allocates inside itself tells nothing, as while kernels are tuned.
    cost: CallCost | None
    tangent_bytes: int  # The call's backward takes gradients of this many bytes, which its plan counts.


@dataclass(frozen=True)
class Recording:
    events: Sequence[Event]
    calls: Sequence[RecordedCall]
    earlier_bytes: int  # The step allocated these bytes before the first event, and holds them.
    is_real: bool = True  # This is false for a recording of fake tensors.

    @property
    def adds_to_gradients(self) -> bool:
        return any(isinstance(event, Mark) and event.new_gradient_share < 1 for event in self.events)


def measured(recording: Recording, stages: Sequence[Stage]) -> tuple[int, list[Stage]]:
    """Return the peak, and `stages` with their fixed costs filled in.

    Calls are at the odd indices of `stages`, and the uncompiled code around them at the even ones.
    """
    replay = _LiveBytes(recording, stages)
    for event, outlives in _without_compilations(recording.events):
        if isinstance(event, Mark):
            replay.cross(event)
        else:
            replay.allocate(event, outlives)
    fixed = zip(stages, replay.forward, replay.backward)
    return int(replay.peak), [
        replace(stage, fixed=CallCost(forward, 0, backward)) for stage, forward, backward in fixed
    ]


def _without_compilations(events: Sequence[Event]) -> Iterator[tuple[Event, bool]]:
    """Return the events outside compilations, each with whether it is an allocation that is never freed.

    A free has no address, so it goes to the latest block of its size. One that finds no block is of memory from before
    the step, and is left out.
    """
    live: defaultdict[int, list[int | None]] = defaultdict(list)
    kept: list[Event] = []
    compilations = 0
    for event in events:
        if isinstance(event, Mark):
            if event.span is RecordedSpan.COMPILATION:
                compilations += 1 if event.starts else -1
            else:
                kept.append(event)
        elif event > 0:
            live[event].append(None if compilations else len(kept))
            kept += [] if compilations else [event]
        elif live[-event] and live[-event].pop() is not None:
            kept.append(event)
    never_freed = {index for indices in live.values() for index in indices}
    return ((event, index in never_freed) for index, event in enumerate(kept))


class _LiveBytes:
    """A replay of the live bytes, stage by stage, which takes off what the plans and the stages count already."""

    def __init__(self, recording: Recording, stages: Sequence[Stage]) -> None:
        self.calls, self.stages = recording.calls, stages
        self.forward = [0.0] * len(stages)
        self.backward = [0.0 if stage.graph is not None else stage.gradient_bytes for stage in stages]
        self.live = self.peak = self.live_at_entry = float(recording.earlier_bytes)
        self.held: dict[int, float] = {}  # Each call that is in flight holds this many bytes.
        self.all_held, self.stage, self.calls_made = 0.0, 0, 0
        self.engine: Mark | None = None  # This is the mark of the `backward()` that is running.
        self.is_backward = False  # A checkpoint can run a forward inside a backward.
        self.ended: set[int] = set()  # These stages have run their backward, and have left gradients and outputs.
        self.gradients = self.outputs = self.gradients_to_come = 0.0

    def allocate(self, size: float, outlives: bool) -> None:
        if outlives and self.engine:
            # Past the gradients, what a backward leaves behind is state, such as that of an optimizer in a hook.
            size = min(size, self.gradients_to_come)
            self.gradients_to_come -= size
        self.live += size
        if size < 0:  # No peak is reached here, and what a graph held may be freed just after its backward.
            return
        self.peak = max(self.peak, self.live)
        if self.stage % 2 == 0:
            self._note(self.live - self.all_held)
        elif cost := self.calls[self.stage // 2].cost:
            own = cost.backward_peak_bytes if self.is_backward else cost.forward_peak_bytes
            self._note(self.live - (self.all_held - self.held.get(self.stage // 2, 0)) - own)

    def cross(self, mark: Mark) -> None:
        if mark.span in (RecordedSpan.ENGINE, RecordedSpan.RETAINING_ENGINE):
            self._cross_engine(mark)
        elif mark.call is None or mark.call >= len(self.calls):
            return
        elif mark.span is RecordedSpan.FREED:
            self.all_held -= self.held.pop(mark.call, 0)
        elif mark.starts:
            self._enter(2 * mark.call + 1, mark.span is RecordedSpan.BACKWARD)
            self.live_at_entry, self.calls_made = self.live, max(self.calls_made, mark.call + 1)
            self._note(self.live - self.all_held - self.calls[mark.call].tangent_bytes * self.is_backward)
        elif mark.span is RecordedSpan.FORWARD:
            held, cost = self.live - self.live_at_entry, self.calls[mark.call].cost
            self.held[mark.call] = held = min(held, cost.held_bytes) if cost else held
            self.all_held += held
            self._enter(2 * mark.call + 2, False)
        else:
            retains = self.engine and self.engine.span is RecordedSpan.RETAINING_ENGINE
            self.all_held -= 0 if retains else self.held.pop(mark.call, 0)
            self._enter(2 * mark.call, True)

    def _cross_engine(self, mark: Mark) -> None:
        self._enter(2 * self.calls_made, mark.starts)
        self.engine, self.outputs = mark if mark.starts else None, 0
        left = sum(stage.gradient_bytes for index, stage in enumerate(self.stages) if index not in self.ended)
        self.gradients_to_come = mark.new_gradient_share * left

    def _enter(self, stage: int, is_backward: bool) -> None:
        if self.is_backward and self.stage not in self.ended:
            self.ended.add(self.stage)
            share = self.engine.new_gradient_share if self.engine else 1
            self.gradients += share * self.stages[self.stage].gradient_bytes
            self.outputs += self.stages[self.stage].output_bytes
        self.stage, self.is_backward = stage, is_backward

    def _note(self, size: float) -> None:
        fixed = self.backward if self.is_backward else self.forward
        fixed[self.stage] = max(fixed[self.stage], size - self.gradients - self.outputs)
