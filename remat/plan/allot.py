"""Shares one budget among the graphs of a step, at one price of memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from remat.plan.graph import Plan

# Memory is given out at falling prices, from far above what any graph would pay for it to far below. Each price is
# 0.7 of the one before, so that graphs are served in about the order of the time that they save for a byte.
PRICE_FACTORS = np.geomspace(1e3, 1e-3, 40)
LIKELY_CALLS = 8  # of a graph whose step is unknown: it may be a block, and a model has several or many of those


class Cost(NamedTuple):
    """The memory and time that one call of a graph takes under a plan."""

    forward_peak_bytes: float
    held_bytes: float
    backward_peak_bytes: float
    seconds: float = 0.0

    @staticmethod
    def of(plan: Plan) -> "Cost":
        return Cost(plan.forward_peak_bytes, plan.held_bytes, plan.backward_peak_bytes, plan.seconds)


NOTHING = Cost(0, 0, 0)


@dataclass(frozen=True)
class Stage:
    """A call of a graph, or the uncompiled code between two calls, in the forward's order."""

    graph: int | None  # a step's graphs are numbered in the order of their first calls
    fixed: Cost = NOTHING  # what it takes beyond its graph's plan
    output_bytes: float = 0  # that the caller may still hold once its backward has ended
    gradient_bytes: float = 0  # of parameters, live from the end of its backward on
    retained: bool = False  # what its graph holds stays live after its backward

    def grown(self, factor: float) -> "Stage":
        """With the step's inputs larger by `factor`."""
        fixed = Cost(*(size * factor for size in self.fixed[:3]))
        return replace(self, fixed=fixed, output_bytes=self.output_bytes * factor)


class Allotment:
    """A step's memory is one figure for each stage of its forward and of its backward, and its peak is the highest."""

    def __init__(self, stages: Sequence[Stage], costs: Mapping[int, Sequence[Cost]]) -> None:
        self.costs = {graph: np.array(found, dtype=float) for graph, found in costs.items()}
        self.calls = {graph: np.array([stage.graph == graph for stage in stages], dtype=float) for graph in costs}
        forward, held, backward, _ = np.array([stage.fixed for stage in stages], dtype=float).T
        left = np.array([stage.output_bytes + stage.gradient_bytes for stage in stages], dtype=float)
        # At a stage's backward, later stages have left their outputs and gradients, and earlier ones still hold values.
        before, later = held.cumsum() - held, left.sum() - left.cumsum()
        self.retained = np.array([stage.retained for stage in stages])
        self.fixed = np.concatenate([before + forward, before + later + backward])

    def _memory(self, graph: int) -> np.ndarray:
        """What each of a graph's plans adds at each stage of the forward and of the backward."""
        calls, (forward, held, backward, _) = self.calls[graph], self.costs[graph].T
        retained = calls * self.retained
        before, later = np.outer(held, calls.cumsum() - calls), np.outer(held, retained.sum() - retained.cumsum())
        return np.hstack([before + np.outer(forward, calls), before + later + np.outer(backward, calls)])

    def peak(self, picks: Mapping[int, int]) -> int:
        return int(np.ceil((self.fixed + sum(self._memory(graph)[pick] for graph, pick in picks.items())).max()))

    def pick(self, budget: int) -> dict[int, int]:
        """For each graph, the index of its plan: the fastest that fit together, or else the lowest."""
        memory = {graph: self._memory(graph) for graph in self.costs}
        picks = {graph: most_frugal(costs) for graph, costs in self.costs.items()}
        total = self.fixed + sum(memory[graph][pick] for graph, pick in picks.items())

        def sweep(limit: float | None, price: float) -> None:
            """Each graph in turn takes its best plan at this price that stays within the limit, or else its lowest."""
            nonlocal total
            for graph in reversed(picks):
                total = total - memory[graph][picks[graph]]
                peaks = (total + memory[graph]).max(axis=1)
                _, held, _, seconds = self.costs[graph].T
                fits = peaks <= max(peaks.min(), limit or 0) + 0.5  # the sums are floats
                picks[graph] = int(np.where(fits, seconds + price * held, np.inf).argmin())
                total = total + memory[graph][picks[graph]]

        rates = [np.ptp(costs[:, 3]) / max(np.ptp(costs[:, 1]), 1) for costs in self.costs.values()]
        prices = max(max(rates), 1e-18) * PRICE_FACTORS
        for _ in range(2):  # a graph's lowest plan can change once the others have taken theirs
            sweep(None, prices[0])
        for price in [*prices, 0]:
            sweep(budget, price)
        return picks


def step_peak(stages: Sequence[Stage], costs: Mapping[int, Cost]) -> int:
    return Allotment(stages, {graph: [cost] for graph, cost in costs.items()}).peak(dict.fromkeys(costs, 0))


def uncompiled_bytes(stages: Sequence[Stage]) -> float:
    """The most that is live at once beside what the graphs hold and the parameters' gradients."""
    return max(max(s.fixed.forward_peak_bytes, s.fixed.backward_peak_bytes - s.gradient_bytes) for s in stages)


def most_frugal(costs: np.ndarray | Sequence[Cost]) -> int:
    """The safest plan while a graph's step is unknown: every call adds what it holds, but only one is at its peak."""
    forward, held, backward, _ = np.array(costs, dtype=float).T
    return int((LIKELY_CALLS * held + np.maximum(forward, backward)).argmin())
