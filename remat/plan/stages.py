"""A step as a sequence of stages, and the memory that it takes at each moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from remat.plan.graph import Plan


class CallCost(NamedTuple):
    """The memory and time that one call of a graph takes under a plan."""

    forward_peak_bytes: float
    held_bytes: float  # These are live between the forward and the backward.
    backward_peak_bytes: float
    seconds: float = 0.0

    @staticmethod
    def of(plan: Plan) -> "CallCost":
        return CallCost(plan.forward_peak_bytes, plan.held_bytes, plan.backward_peak_bytes, plan.seconds)


NOTHING = CallCost(0, 0, 0)


@dataclass(frozen=True)
class Stage:
    """A call of a graph, or the uncompiled code between two calls."""

    graph: int | None  # A step's graphs are numbered in the order of their first calls.
    fixed: CallCost = NOTHING  # The stage was measured to take this beyond its graph's plan.
    output_bytes: float = 0  # The caller may hold the stage's outputs until `backward()` returns.
    gradient_bytes: float = 0  # The parameters keep these bytes from the end of the stage's backward on.
    retained: bool = False  # If true, what the stage holds stays live after its backward.
    shares_plan: bool = False  # If true, the call runs the same plan as the graph's other calls that set this.

    def grown(self, factor: float) -> "Stage":
        """Return the stage for inputs that are larger by `factor`. Uncompiled code is not trusted to shrink."""
        fixed = CallCost(*(size * max(factor, 1) for size in self.fixed[:3]))
        return replace(self, fixed=fixed, output_bytes=self.output_bytes * factor)


def stage_of(call: int) -> int:
    """Return the index of a call's stage. The uncompiled code around it has the even stages on either side."""
    return 2 * call + 1


class Phase(StrEnum):
    """The things that a stage can do at a moment. Step files store the strings."""

    FORWARD = "forward"
    BACKWARD = "backward"
    FREED = "freed"  # What the stage holds is dropped, and no backward comes.


class Moment(NamedTuple):
    stage: int
    phase: Phase


def completed(order: Sequence[Moment], stages: int) -> list[Moment]:
    """Add the forwards that are missing, and then a backward for each stage that is left waiting, the latest first."""
    started = {stage for stage, phase in order if phase is Phase.FORWARD}
    ended = {stage for stage, phase in order if phase is not Phase.FORWARD}
    forwards = (Moment(stage, Phase.FORWARD) for stage in range(stages) if stage not in started)
    return [*order, *forwards, *(Moment(s, Phase.BACKWARD) for s in reversed(range(stages)) if s not in ended)]


class Moments:
    """The memory at each moment of a step, from the one numbered `start` on."""

    def __init__(self, stages: Sequence[Stage], order: Sequence[Moment] = (), start: int = 0) -> None:
        order = completed(order, len(stages))
        self._start, self._count = start, len(order)
        self._stage = np.array([stage for stage, _ in order])
        self._is_forward, self._is_backward = (
            np.array([moment.phase is phase for moment in order]) for phase in (Phase.FORWARD, Phase.BACKWARD)
        )
        times, never = np.arange(len(order)), np.full(len(stages), len(order))
        self._first, ended, backward = never.copy(), never.copy(), never.copy()
        for found, where in (
            (self._first, self._is_forward),
            (ended, ~self._is_forward),
            (backward, self._is_backward),
        ):
            np.minimum.at(found, self._stage[where], times[where])
        self._last = np.maximum(np.where([stage.retained for stage in stages], len(order), ended), self._first)
        forward, held, at_backward, _ = np.array([stage.fixed for stage in stages], dtype=float).T
        outputs, gradients = np.array([(stage.output_bytes, stage.gradient_bytes) for stage in stages]).T
        # The next forward shows that `backward()` has returned.
        forwards = np.append(times[self._is_forward], len(order))
        returned = forwards[np.searchsorted(forwards, backward)]
        fixed = forward[self._stage] * self._is_forward + at_backward[self._stage] * self._is_backward
        fixed += self._holding(held) + self._between(backward, returned, outputs)
        self.fixed = (fixed + self._between(backward, never, gradients))[start:]

    def _between(self, after: np.ndarray, before: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Return the total at each moment, where each amount counts strictly between its `after` and its `before`."""
        first, length = np.minimum(after + 1, before), self._count + 1
        return np.cumsum(np.bincount(first, amounts, length) - np.bincount(before, amounts, length))[:-1]

    def _holding(self, amounts: np.ndarray) -> np.ndarray:
        """Return what the other stages hold at each moment. A stage's own peaks already include what it holds."""
        times = np.arange(self._count)
        is_own = (self._first[self._stage] < times) & (times < self._last[self._stage])
        return self._between(self._first, self._last, amounts) - amounts[self._stage] * is_own

    def memory(self, calls: Sequence[int], costs: np.ndarray) -> np.ndarray:
        """Return what these calls add at each moment if they share a plan. There is a row for each plan's cost."""
        is_member = np.bincount(calls, minlength=len(self._first)).astype(float)
        own = is_member[self._stage]
        counts = np.array([own * self._is_forward, self._holding(is_member), own * self._is_backward])
        return costs[:, :3] @ counts[:, self._start :]

    def peak(self, costs: Mapping[int, CallCost]) -> int:
        """Return the highest memory, given the cost of each call by the index of its stage."""
        calls: dict[CallCost, list[int]] = {}
        for stage, cost in costs.items():
            calls.setdefault(cost, []).append(stage)
        total = self.fixed + sum(self.memory(found, np.array([cost], dtype=float))[0] for cost, found in calls.items())
        return int(np.ceil(total.max(initial=0).round(3)))


def uncompiled_bytes(stages: Sequence[Stage]) -> float:
    """Return the most that is live at once beside what the graphs hold and the parameters' gradients."""
    return max(max(s.fixed.forward_peak_bytes, s.fixed.backward_peak_bytes - s.gradient_bytes) for s in stages)
