"""Shares one budget among the graphs of a step, at one price of memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from remat.plan.graph import Plan

PRICES = 40
LIKELY_CALLS = 8  # of a graph whose step is unknown


class Offer(NamedTuple):
    """One way to run a graph."""

    forward_peak_bytes: float
    held_bytes: float
    backward_peak_bytes: float
    seconds: float = 0.0

    @staticmethod
    def of(plan: Plan) -> "Offer":
        return Offer(plan.forward_peak_bytes, plan.held_bytes, plan.backward_peak_bytes, plan.seconds)


NOTHING = Offer(0, 0, 0)


@dataclass(frozen=True)
class Stage:
    """A call of a graph, or an uncompiled op, in the forward's order."""

    graph: Hashable | None
    fixed: Offer = NOTHING  # what it takes beyond its graph's plan
    output_bytes: float = 0  # that the caller may still hold once its backward has ended
    gradient_bytes: float = 0  # of parameters, live from the end of its backward on
    waiting_bytes: float = 0  # gradients for earlier stages that are live during its backward
    grows: bool = True  # with the sizes of the step's inputs


class Allotment:
    """A step's memory is one figure for each stage of its forward and of its backward, and its peak is the highest."""

    def __init__(self, stages: Sequence[Stage], offers: Mapping[Any, Sequence[Offer]]) -> None:
        self.offers = {graph: np.array(found, dtype=float) for graph, found in offers.items()}
        self.calls = {graph: np.array([stage.graph == graph for stage in stages], dtype=float) for graph in offers}
        forward, held, backward, _ = np.array([stage.fixed for stage in stages], dtype=float).T
        left = np.array([stage.output_bytes + stage.gradient_bytes for stage in stages], dtype=float)
        later = left[::-1].cumsum()[::-1] - left + [stage.waiting_bytes for stage in stages]
        before = held.cumsum() - held
        self.fixed = np.concatenate([before + forward, before + later + backward])

    def _memory(self, graph: Hashable) -> np.ndarray:
        """What each of a graph's offers adds at each stage of the forward and of the backward."""
        calls, (forward, held, backward, _) = self.calls[graph], self.offers[graph].T
        before = np.outer(held, calls.cumsum() - calls)
        return np.hstack([before + np.outer(forward, calls), before + np.outer(backward, calls)])

    def peak(self, picks: Mapping[Any, int]) -> int:
        return int(np.ceil((self.fixed + sum(self._memory(graph)[pick] for graph, pick in picks.items())).max()))

    def pick(self, budget: int) -> dict[Hashable, int]:
        """The fastest offers that fit together, or those with the lowest peak if none do."""
        memory = {graph: self._memory(graph) for graph in self.offers}
        picks = {graph: most_frugal(offers) for graph, offers in self.offers.items()}
        total = self.fixed + sum(memory[graph][pick] for graph, pick in picks.items())

        def sweep(limit: float | None, price: float) -> None:
            nonlocal total
            for graph in reversed(picks):
                total = total - memory[graph][picks[graph]]
                peaks = (total + memory[graph]).max(axis=1)
                _, held, _, seconds = self.offers[graph].T
                fits = peaks <= max(peaks.min(), limit or 0) + 0.5
                picks[graph] = int(np.where(fits, seconds + price * held, np.inf).argmin())
                total = total + memory[graph][picks[graph]]

        rates = [np.ptp(offers[:, 3]) / max(np.ptp(offers[:, 1]), 1) for offers in self.offers.values()]
        dearest = 1e3 * max(max(rates), 1e-18)
        for _ in range(2):
            sweep(None, dearest)
        for price in [*np.geomspace(dearest, dearest * 1e-6, PRICES), 0]:
            sweep(budget, price)
        return picks


def step_peak(stages: Sequence[Stage], offers: Mapping[Any, Offer]) -> int:
    return Allotment(stages, {graph: [offer] for graph, offer in offers.items()}).peak(dict.fromkeys(offers, 0))


def most_frugal(offers: np.ndarray | Sequence[Offer]) -> int:
    """For a graph whose step is unknown: what it holds may be held many times over, and its peak is reached once."""
    forward, held, backward, _ = np.array(offers, dtype=float).T
    return int((LIKELY_CALLS * held + np.maximum(forward, backward)).argmin())
