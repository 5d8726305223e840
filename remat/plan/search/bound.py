"""Two bounds hold for every plan of a graph: a least peak, and the least seconds within a budget.

While any one op runs, each value of the forward that later ops need is either in memory or made again afterwards, and
what is in memory has to fit. Put a price on memory, and the minimum cut finds the cheapest such choice. Its cost, less
the price of the room that there is, is a lower bound on the added seconds, whatever the price.

The bound allows any order of the backward, and charges each op at most once. So it is close where a plan recomputes
each value once, and loose at the lowest peaks.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from remat.plan.graph import Action, Graph, Kind, Op
from remat.plan.search.cut import Network
from remat.plan.search.tasks import Tasks
from remat.plan.search.timeline import Timeline

# The schedule is divided into this many stretches. The op with the most memory in each is tried, and each takes several
# cuts.
STRETCHES = 8
MOST_PRICES = 12  # At most this many prices are tried for one op and one budget.
# The highest price is this many times the mean seconds per byte. A higher one would drown the seconds in the flow's
# rounding.
HIGHEST_PRICE = 1e3
CLOSE_ENOUGH = 1e-4  # The search for a price ends within this share of the graph's seconds.


def least_peak(graph: Graph) -> int:
    """Return the most memory that any one op needs by itself. A budget below that needs no search to be refused."""
    return max((_own_bytes(graph, graph.ops[index]) for index in _required(graph)), default=0)


def _own_bytes(graph: Graph, op: Op) -> int:
    sizes = {v: graph.values[v].bytes for v in (*op.inputs, *op.outputs) if graph.values[v].kind is not Kind.INPUT}
    return op.workspace + sum(sizes.values()) - max((sizes.get(value, 0) for value in op.overwrites), default=0)


def _reached(start: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    found, pending = set(), list(start)
    while pending:
        if (index := pending.pop()) not in found:
            found.add(index)
            pending += following(index)
    return found


def _with_ancestors(graph: Graph, ops: Iterable[int]) -> set[int]:
    return _reached(ops, lambda index: (graph.producer[v] for v in graph.ops[index].inputs if v in graph.producer))


def _has_a_result(graph: Graph, op: Op) -> bool:
    return op.ordered or any(graph.values[value].kind in (Kind.OUTPUT, Kind.GRADIENT) for value in op.outputs)


def _required(graph: Graph) -> set[int]:
    """Return the ops that every plan runs."""
    return _with_ancestors(graph, (n for n, op in enumerate(graph.ops) if op.backward or _has_a_result(graph, op)))


class Bound:
    def __init__(self, tasks: Tasks) -> None:
        self._graph, self._least_peak = tasks.graph, least_peak(tasks.graph)
        self._baseline = Timeline(tasks, tasks.schedule_without_repeats())
        self._tolerance = CLOSE_ENOUGH * self._baseline.seconds

    @cached_property
    def _moments(self) -> list["_OpMoment"]:
        graph, baseline = self._graph, self._baseline
        # Any other op of the forward can be put off until the backward, where it then runs for the first time.
        forward = _with_ancestors(graph, (n for n in range(graph.boundary) if _has_a_result(graph, graph.ops[n])))
        runs = [
            (baseline.memory[time], task.instruction.subject)
            for time, task in enumerate(map(baseline.tasks.all.__getitem__, baseline.schedule))
            if task.instruction.action is Action.RUN and baseline.active[time]
            if task.instruction.subject in forward or task.instruction.subject >= graph.boundary
        ]
        length = max(math.ceil(len(runs) / STRETCHES), 1)
        highest = (max(runs[start : start + length])[1] for start in range(0, len(runs), length))
        return [_OpMoment(graph, index, forward) for index in highest]

    def seconds(self, budget: int) -> float:
        """Return the least seconds that any plan within the budget takes, or infinity if there is surely none."""
        if budget >= self._baseline.peak:
            return self._baseline.seconds
        if budget < self._least_peak:
            return math.inf
        added = (moment.added_seconds(budget, self._tolerance) for moment in self._moments)
        return self._baseline.seconds + max(added, default=0)

    def hardest_cut(self, budget: int) -> tuple[int, set[int]] | None:
        """Return the op that sets a budget's bound and the values to keep in memory while it runs, if any fit."""
        moment = max(self._moments, key=lambda moment: moment.added_seconds(budget, self._tolerance), default=None)
        if moment is None or (saved := moment.fastest_within(budget)) is None:
            return None
        return moment.index, set(np.flatnonzero(saved).tolist())


class _CutCost(NamedTuple):
    """The bytes that a cut leaves in memory, and the seconds of what it makes again."""

    bytes: float
    seconds: float
    saved: np.ndarray | None = None  # This says for each value whether it stays in memory.


class _OpMoment:
    """The time at which one op runs, in any order that a plan may give the backward."""

    def __init__(self, graph: Graph, index: int, forward: set[int]) -> None:
        self.index, op, values = index, graph.ops[index], graph.values
        if op.backward:
            done = (forward | _with_ancestors(graph, [index])) - {index}
            later = _reached([index], lambda n: (user for v in graph.ops[n].outputs for user in graph.users[v]))
        else:
            done = {n for n in forward if n < index}
            later = {n for n in forward if n >= index} | set(range(graph.boundary, len(graph.ops)))
        made = np.array([graph.producer.get(value, len(graph.ops)) for value in range(len(values))])
        exists = made < min(index, graph.boundary)
        exists[[value for n in done for value in graph.ops[n].outputs]] = True
        needed = {value for n in later for value in graph.ops[n].inputs if exists[value]}
        # The forward makes nothing again, and the backward none of its own values.
        fixed = {v for n in later if not graph.ops[n].backward for v in graph.ops[n].inputs}
        fixed |= {v for v in needed if made[v] >= graph.boundary and not values[v].offloadable}
        fixed |= {v for n in done for v in graph.ops[n].outputs if values[v].held}
        self._sizes = np.array([value.bytes for value in values], dtype=float) * exists
        self._sizes[list(op.inputs)] = 0
        self._fixed_bytes = _own_bytes(graph, op) + self._sizes[list(fixed)].sum()
        self._sizes[list(fixed)] = 0
        self._sizes[made >= graph.boundary] = 0
        self._loads = np.where([v.offloadable for v in values], self._sizes * graph.offload_seconds_per_byte, np.inf)
        self._reruns = np.array([math.inf if o.ban else o.seconds * (n in done) for n, o in enumerate(graph.ops)])
        self._network = Network(graph, range(graph.boundary), (v for v in needed if made[v] < graph.boundary))
        self._cuts: dict[float, tuple[float, _CutCost]] = {}

    def _cut(self, price: float) -> tuple[float, _CutCost]:
        if price not in self._cuts:
            cost, saved, rerun = self._network.cut(np.minimum(price * self._sizes, self._loads), self._reruns)
            loaded = saved & (self._loads < price * self._sizes)
            seconds = self._reruns[rerun].sum() + self._loads[loaded].sum()
            self._cuts[price] = cost, _CutCost(self._sizes[saved & ~loaded].sum(), seconds, saved & ~loaded)
        return self._cuts[price]

    def fastest_within(self, budget: int) -> np.ndarray | None:
        """Return what the fastest of the cuts so far that fit saves, or None if none fits."""
        fitting = [choice for _, choice in self._cuts.values() if self._fixed_bytes + choice.bytes <= budget]
        return min(fitting, key=lambda choice: choice.seconds).saved if fitting else None

    def added_seconds(self, budget: int, tolerance: float) -> float:
        """Return the least seconds that a plan must add to fit the budget while this op runs.

        The bound is concave in the price, so each new price is where the lines of the two nearest cuts meet.
        """
        room, total = budget - self._fixed_bytes, self._sizes.sum()
        if room >= total or not total:
            return 0.0
        highest = HIGHEST_PRICE * max(self._reruns[np.isfinite(self._reruns)].sum(), tolerance) / total
        too_large, fitting = _CutCost(total, 0.0), self._cut(highest)[1]
        for _ in range(MOST_PRICES):
            if (
                fitting.bytes > room
                or not (price := (fitting.seconds - too_large.seconds) / (too_large.bytes - fitting.bytes)) > 0
            ):
                break
            cost, choice = self._cut(price)
            if cost >= too_large.seconds + price * too_large.bytes - tolerance:
                break
            too_large, fitting = (choice, fitting) if choice.bytes > room else (too_large, choice)
        return float(max(0, *(cost - price * room for price, (cost, _) in self._cuts.items())))
