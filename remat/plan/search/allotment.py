"""This module shares one limit among the calls of a step, at one price of memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from remat.plan.stages import Moments

# Memory is given out at falling prices, from far above what any call would pay for it to far below. Each price is
# 0.7 of the one before, so that calls are served in about the order of the time that they save for a byte.
PRICE_FACTORS = np.geomspace(1e3, 1e-3, 40)
# While a step is not known, a byte that a call holds is taken to cost this many of its peak, since every call adds what
# it holds and only one is at its peak.
HELD_WEIGHT = 8


class CallGroup(NamedTuple):
    """Calls that run one plan."""

    calls: Sequence[int]  # These are the indices of their stages.
    costs: np.ndarray  # Each plan on offer has a row with the fields of a `CallCost`.


def allot(moments: Moments, groups: Sequence[CallGroup], limit: float | None, holds_least: bool = False) -> list[int]:
    """Return the index of each group's plan: the fastest that fit together, or else those with the lowest peak.

    With `holds_least`, the plans that leave most room for what may follow are preferred to the fastest.
    """
    memory = [moments.memory(*group) for group in groups]
    burdens = [HELD_WEIGHT * costs[:, 1] + np.maximum(costs[:, 0], costs[:, 2]) for _, costs in groups]
    picks = [int(burden.argmin()) for burden in burdens]
    total = moments.fixed + sum(rows[pick] for rows, pick in zip(memory, picks))
    free = [number for number, (_, costs) in enumerate(groups) if len(costs) > 1]

    def sweep(most: float, penalties: Sequence[np.ndarray]) -> None:
        """Give each group in turn its best plan that stays within `most`, or else its lowest."""
        nonlocal total
        for number in reversed(free):
            total = total - memory[number][picks[number]]
            peaks = (total + memory[number]).max(axis=1)
            fits = peaks <= max(peaks.min(), most) + 0.5  # The sums are floats.
            picks[number] = int(np.where(fits, penalties[number], np.inf).argmin())
            total = total + memory[number][picks[number]]

    def at_price(price: float) -> list[np.ndarray]:
        return [costs[:, 3] + price * costs[:, 1] for _, costs in groups]

    if holds_least:
        sweep(np.inf if limit is None else limit, burdens)
        return picks
    rates = (np.ptp(costs[:, 3]) / max(np.ptp(costs[:, 1]), 1) for _, costs in groups)
    prices = max(max(rates), 1e-18) * PRICE_FACTORS
    for _ in range(2):  # A group's lowest plan can change once the others have taken theirs.
        sweep(0, at_price(prices[0]))
    for price in [*prices, 0]:
        sweep(limit or 0, at_price(price))
    return picks
