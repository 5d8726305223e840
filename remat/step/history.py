"""Remembers the steps that have run, which predict the next ones.

A need for more memory counts at once, and a need for less only after a wait.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from remat.plan.budget import Capacity, Limit
from remat.plan.stages import NOTHING, CallCost, Stage
from remat.step.events import Backward, Event, Forward, Freed
from remat.step.graph import CompiledGraph, PlannedCall
from remat.step.observe.backward import ObservedBackwards
from remat.step.observe.gradients import ParameterHistory
from remat.step.running import Forecast, Step

WAIT = 8  # A step is no longer planned for once this many others have begun with its first call.
MOST_STEPS = 64  # This many are remembered, which is enough for a few models with a few kinds of step each.
SAME_SIZE = 1.02  # Two steps whose sizes differ by less than this factor count as equally large.
WORTH_MEASURING = 1.25  # A step that has grown by this factor may have uncompiled code that has grown by more.
NOISE_BYTES = 4096  # Two measurements that differ by no more than this count as equal.


def size_of(calls: Sequence[PlannedCall]) -> int:
    return max(sum(call.size for call in calls), 1)


@dataclass(eq=False)
class KnownStep:
    """A kind of step that has run, with what was measured of it and the plans that were made for it."""

    events: tuple[Event, ...]
    latest: list[PlannedCall]  # These are its calls as it last ran.
    largest: list[PlannedCall]  # These are its calls at the largest sizes that it has had.
    sized: list[PlannedCall]  # These are its calls at the sizes that `fixed` is for.
    fixed: list[CallCost]  # This has the memory that each stage takes beyond what any plan accounts for.
    observed: ObservedBackwards | None = None
    measured_peak: int | None = None  # This peak includes the accumulated gradients.
    measurements: int = 0
    is_provisional: bool = True  # The next measurement replaces `fixed`, even if it finds less.
    is_first_run: bool = False  # Its latest measurement had the tuning of a GPU's kernels in it.
    wants_measuring: bool = True
    steps_unmeasured: int = 0
    most_checkpointed: int = 0  # Checkpoints have held this much before its first call.
    last_seen: int = 0
    times_in_a_row: int = 0
    was_refused: bool = False
    # The rest is worked out from the fields above, and is dropped when they or the job change.
    forecasts: dict[tuple[object, ...], Forecast] = field(default_factory=dict)
    limit_at_largest: Limit | None = None
    # This has the allocator's slack, and the size of the step for which it was found.
    slack: tuple[Capacity, int] | None = None
    slack_is_current: bool = False
    peak_bytes: int = 0  # This is from its latest forecast.

    @property
    def graphs(self) -> list[CompiledGraph]:
        return list(dict.fromkeys(call.graph for call in self.latest))

    @cached_property
    def retained(self) -> set[int]:
        """Return the numbers of the calls whose backward keeps their saved values."""
        return {event.call for event in self.events if isinstance(event, Backward) and event.retains}

    @property
    def parameters(self) -> Sequence[ParameterHistory]:
        return self.observed.all_parameters if self.observed else ()

    @property
    def whole_forecasts(self) -> list[Forecast]:
        """Return those of its forecasts that were made before its first call, with nothing held from earlier steps."""
        return [forecast for key, forecast in self.forecasts.items() if key[2:] == (0,)]

    def begins_with(self, events: Sequence[Event]) -> bool:
        return self.events[: len(events)] == tuple(events)

    def is_freed(self) -> bool:
        """Return whether the step's model has been freed."""
        return bool(self.observed and self.observed.model and self.observed.model() is None)

    def forget_plans(self) -> None:
        self.forecasts.clear()
        self.limit_at_largest, self.slack_is_current = None, False

    def estimate(self, fixed: list[CallCost]) -> None:
        self.fixed, self.sized = fixed, self.latest
        self.forget_plans()

    def add_measurement(self, stages: Sequence[Stage], is_typical: bool) -> None:
        found, growth = [stage.fixed for stage in stages], size_of(self.latest) / size_of(self.sized)
        changes = [new - old for pair in zip(found, self.fixed) for new, old in zip(*pair)]
        is_more, is_less = max(changes) > NOISE_BYTES, min(changes) < -NOISE_BYTES
        before = self.fixed, size_of(self.sized)
        if growth > SAME_SIZE or (self.is_provisional and (growth * SAME_SIZE > 1 or not self.measurements)):
            self.fixed, self.sized, self.is_provisional = found, self.latest, not is_typical
        elif is_more:
            self.fixed, self.sized = [CallCost(*map(max, new, old)) for new, old in zip(found, self.fixed)], self.latest
        else:
            self.is_provisional |= is_less and growth * SAME_SIZE > 1
        self.measurements, self.steps_unmeasured = self.measurements + 1, 0
        if before != (self.fixed, size_of(self.sized)):
            self.forget_plans()


class History:
    """The remembered steps. Each is found by its first call, since several kinds alternate in DPO, GRPO and GANs."""

    def __init__(self) -> None:
        self.steps: dict[tuple[Event, ...], KnownStep] = {}
        # For each first call, this has the step that needs most among the recent ones that began with it.
        self.expected: dict[Event, KnownStep] = {}
        self.latest: KnownStep | None = None
        # These are the plans of graphs that have no backward and run outside any step.
        self.evaluations: dict[object, Forecast] = {}
        self._counts: dict[Event, int] = {}

    def predict(self, events: Sequence[Event], so_far: KnownStep | None = None) -> KnownStep | None:
        """Return the step that needs most among those that begin with these events, or `so_far` if it still matches."""
        if so_far and so_far.begins_with(events):
            return so_far
        start = tuple(events)
        found = [step for key, step in self.steps.items() if key[: len(start)] == start and not step.is_freed()]
        recent = [step for step in found if self._counts[start[0]] - step.last_seen < WAIT]
        return max(recent or found, key=_need, default=None)

    def is_reliable(self, step: KnownStep) -> bool:
        """Return whether a step was the last to begin with its first call, and has either repeated or no rival."""
        others = (other for other in self.steps.values() if other.events[0] == step.events[0] and other is not step)
        return step.last_seen == self._counts[step.events[0]] and (step.times_in_a_row > 1 or not any(others))

    def expected_after(self, first: Event) -> KnownStep | None:
        step = self.expected.get(first)
        return self.predict([first]) if step and step.is_freed() else step

    def add(self, ran: Step) -> KnownStep:
        while isinstance(ran.events[-1], Freed) and not isinstance(ran.events[-2], Forward):
            ran.events.pop()  # The step was already over when this call was freed.
        events, calls, first = tuple(ran.events), ran.calls, ran.events[0]
        if (step := self.steps.get(events)) is None or step.is_freed():
            self._make_room()
            step = self.steps[events] = KnownStep(
                events, calls, calls, calls, inherited(ran.known, calls[0].size, len(calls))
            )
        elif calls != step.latest:
            step.latest = calls
            if not all(call.larger for call in calls) and size_of(calls) > size_of(step.largest):
                step.largest, step.limit_at_largest = calls, None
                step.forecasts.clear()
        self.steps[events] = self.steps.pop(events)  # The least recent step is the first to be forgotten.
        step.observed, step.peak_bytes, self.latest = ran.observed or step.observed, ran.forecast.peak_bytes, step
        count = self._counts[first] = self._counts.get(first, 0) + 1
        step.times_in_a_row, step.last_seen = step.times_in_a_row + 1 if step.last_seen == count - 1 else 1, count
        if self.expected.get(first) is not step:
            self.expected[first] = self.predict([first]) or step
        return step

    def _make_room(self) -> None:
        self.steps = dict([(key, step) for key, step in self.steps.items() if not step.is_freed()][1 - MOST_STEPS :])
        firsts = {key[0] for key in self.steps}
        self._counts = {first: count for first, count in self._counts.items() if first in firsts}
        self.expected = {first: step for first, step in self.expected.items() if self.steps.get(step.events) is step}

    def forget_plans(self) -> None:
        self.evaluations.clear()
        for step in self.steps.values():
            step.forget_plans()


def _need(step: KnownStep) -> tuple[int, ...]:
    return len(step.latest), bool(step.retained), step.last_seen


def inherited(like: KnownStep | None, first_size: int, calls: int) -> list[CallCost]:
    """Return the costs to assume for an unmeasured step's uncompiled code, scaled from a step that began `like` it."""
    fixed = [NOTHING] * (2 * calls + 1)
    if like:
        growth = first_size / max(like.sized[0].size, 1)
        grown = [Stage(None, cost).grown(growth).fixed for cost in like.fixed]
        common = min(len(fixed), len(grown)) - 1
        fixed[:common], fixed[-1] = grown[:common], grown[-1]
    return fixed
