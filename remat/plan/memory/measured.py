"""Reads the allocations of a real step: its peak, and what each stage took beyond the plan of its graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from remat.plan.allot import Cost, Stage
from remat.plan.memory.audit import Footprint


class Span(Enum):
    FORWARD = auto()  # of a compiled graph
    BACKWARD = auto()  # of a compiled graph
    COMPILATION = auto()
    ENGINE = auto()  # one call of `backward()` or `grad()`, which frees saved values
    RETAINING_ENGINE = auto()  # one that keeps them


class Mark(NamedTuple):
    """Where a span starts or ends among the allocations."""

    span: Span
    starts: bool
    call: int | None = None  # its index in the step; None for a call that is no part of the step
    new_gradient_share: float = 1  # for an engine, of the gradients' bytes; the rest are added to gradients that exist


Event = int | Mark  # a number is the bytes of an allocation, negative for a free


@dataclass(frozen=True)
class Call:
    footprint: Footprint | None  # None if what it allocates inside itself tells nothing, as while kernels are tuned
    tangent_bytes: int  # of the gradients that its backward takes, which its plan counts
    takes_the_batch: bool = False  # its inputs without a history are the batch, which no budget counts


@dataclass(frozen=True)
class Recording:
    events: Sequence[Event]
    calls: Sequence[Call]
    earlier_bytes: int  # that the step allocated before the first event, and holds
    is_real: bool = True  # or else of fake tensors

    @property
    def adds_to_gradients(self) -> bool:
        return any(isinstance(event, Mark) and event.new_gradient_share < 1 for event in self.events)


def measured(recording: Recording, stages: Sequence[Stage], growth: float = 1) -> tuple[int, list[Stage]]:
    """The peak, and `stages` with their fixed costs filled in, for inputs that are larger by `growth`.

    Calls are at the odd indices of `stages`, and the uncompiled code around them at the even ones.
    """
    replay = _Replay(recording, stages, growth)
    for event, outlives in _without_compilations(recording.events):
        if isinstance(event, Mark):
            replay.cross(event)
        else:
            replay.allocate(event, outlives)
    fixed = zip(stages, replay.forward, replay.backward)
    return int(replay.peak), [replace(stage, fixed=Cost(forward, 0, backward)) for stage, forward, backward in fixed]


def _without_compilations(events: Sequence[Event]) -> Iterator[tuple[Event, bool]]:
    """Also says which allocations are never freed. A free has no address, so it goes to the latest block of its size.

    One that finds no block is of memory from before the step, and is left out.
    """
    live: defaultdict[int, list[int | None]] = defaultdict(list)
    kept: list[Event] = []
    compilations = 0
    for event in events:
        if isinstance(event, Mark):
            if event.span is Span.COMPILATION:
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


class _Replay:
    """Follows the live bytes from stage to stage, and takes off what the plans and the stages count already."""

    def __init__(self, recording: Recording, stages: Sequence[Stage], growth: float) -> None:
        self.calls, self.stages, self.growth = recording.calls, stages, growth
        self.share = 1.0
        self.forward = [0.0] * len(stages)
        self.backward = [0.0 if stage.graph is not None else stage.gradient_bytes for stage in stages]
        # What the stages after each have left by the time of its backward.
        self.gradients_after, self.outputs_after = [0.0], [0.0]
        for stage in stages[:0:-1]:
            self.gradients_after.insert(0, self.gradients_after[0] + stage.gradient_bytes)
            self.outputs_after.insert(0, self.outputs_after[0] + stage.output_bytes)
        self.live = self.peak = self.live_at_entry = float(recording.earlier_bytes)
        self.held: dict[int, float] = {}  # by the calls that have run, for their backward
        self.all_held, self.stage = 0.0, 0
        self.engine: Span | None = None
        self.gradients_to_come = 0.0

    def allocate(self, size: float, outlives: bool) -> None:
        if outlives and self.engine:
            # Past the gradients, what a backward leaves behind is state, such as that of an optimizer in a hook.
            size = min(size, self.gradients_to_come)
            self.gradients_to_come -= size
        self.live += size
        if size < 0:  # no peak is reached here, and what a graph held may be freed just after its backward
            return
        self.peak = max(self.peak, self.live)
        if self.stage % 2 == 0:
            self._note(self.live - self.all_held, self.growth)
        elif footprint := self.calls[self.stage // 2].footprint:
            own = footprint.backward_peak_bytes if self.engine else footprint.forward_peak_bytes
            self._note(self.live - (self.all_held - self.held.get(self.stage // 2, 0)) - own, growth=1)

    def cross(self, mark: Mark) -> None:
        if mark.span in (Span.ENGINE, Span.RETAINING_ENGINE):
            self.engine, self.stage, self.share = mark.span, len(self.stages) - 1, mark.new_gradient_share
            self.gradients_to_come = self.share * sum(stage.gradient_bytes for stage in self.stages)
        elif mark.call is None:
            return
        elif mark.starts:
            self.stage, self.live_at_entry = 2 * mark.call + 1, self.live
            tangents = self.calls[mark.call].tangent_bytes if self.engine else 0
            self._note(self.live - self.all_held - tangents, self.growth)
        elif mark.span is Span.FORWARD:
            held, footprint = self.live - self.live_at_entry, self.calls[mark.call].footprint
            self.held[mark.call] = held = min(held, footprint.held_bytes) if footprint else held
            self.all_held, self.stage = self.all_held + held, 2 * mark.call + 2
        else:
            self.all_held -= self.held.pop(mark.call, 0) if self.engine is Span.ENGINE else 0
            self.stage = 2 * mark.call

    def _note(self, size: float, growth: float) -> None:
        stage = self.stage
        if self.engine:
            size = (size - self.share * self.gradients_after[stage]) * growth - self.outputs_after[stage]
            self.backward[stage] = max(self.backward[stage], size)
        else:
            self.forward[stage] = max(self.forward[stage], size * growth)
