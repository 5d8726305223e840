"""The search starts from *seeds*: minimum cuts at several prices of memory, with the forward split into segments.

A cut minimises what is saved, not the peak: where it saves little, the backward recomputes nearly everything at once.
So values that cross from one segment to the next cost nothing to save, and the backward then recomputes one segment
at a time, as in Chen et al. (2016).
"""

import math
from collections.abc import Iterator

import numpy as np

from remat.plan.graph import Kind
from remat.plan.search.cut import Network
from remat.plan.search.tasks import Tasks
from remat.plan.search.timeline import Timeline

# There is one cut for each price and each number of segments, so more of either costs planning time.
PRICE_QUANTILES = (0.3, 0.6, 0.85)  # Each price makes one of these shares of the forward's bytes worth recomputing.
SEGMENT_COUNTS = 6
ABOVE_QUANTILE = 1.1  # At a quantile itself, saving and recomputing would tie.
HIGHEST_PRICE = 30  # At this many times the mean seconds per byte, the cut saves about as little as it can.
FEWEST_SEGMENT_OPS = 6  # Shorter segments save so much that they are close to recomputing nothing.
# An early value is saved for longer, so a byte's price falls along the graph from the first of these factors to the
# second. That also breaks the ties between identical layers.
FIRST_OP_WEIGHT, LAST_OP_WEIGHT = 1.25, 0.75
UNEVENNESS_PENALTY = 0.1  # This is small, so that evenness only decides between boundaries that are about as narrow.


def seeds_from_cuts(tasks: Tasks) -> Iterator[Timeline]:
    graph = tasks.graph
    forward = graph.ops[: graph.boundary]
    needed = {v for op in graph.ops[graph.boundary :] for v in op.inputs if graph.producer.get(v, -1) < graph.boundary}
    if not needed or not forward:
        return
    network = Network(graph, range(graph.boundary), needed)
    free = (Kind.INPUT, Kind.OUTPUT)
    sizes = np.array([v.bytes * (v.volatile or v.kind not in free) for v in graph.values], dtype=float)
    producers = np.array([graph.producer.get(v, 0) for v in range(len(sizes))])
    weights = FIRST_OP_WEIGHT - (FIRST_OP_WEIGHT - LAST_OP_WEIGHT) * producers / len(graph.ops)
    rerun_cost = np.array([math.inf if op.ban else op.seconds for op in graph.ops])
    made = np.array([sizes[list(op.outputs)].sum() for op in forward])
    prices = _prices(rerun_cost[: graph.boundary], made)
    births, deaths = _forward_live_ranges(tasks)
    live = np.cumsum(np.bincount(births, sizes, graph.boundary) - np.bincount(deaths, sizes, graph.boundary))
    for count in _segment_counts(graph.boundary):
        ends = _segment_ends(live, made, count)
        crossing = np.searchsorted(ends, deaths) > np.searchsorted(ends, births)
        for price in prices:
            saved = network.saved(np.where(crossing, 0, price * sizes * weights), rerun_cost)
            yield Timeline(tasks, tasks.just_in_time(saved))


def _prices(seconds: np.ndarray, made: np.ndarray) -> list[float]:
    """Return prices of memory in seconds per byte, given each op's seconds and the bytes that it makes."""
    known = np.isfinite(seconds) & (made > 0)
    if not known.any():
        return []
    ratios = seconds[known] / made[known]
    order = np.argsort(ratios)
    share = np.cumsum(made[known][order]) / made[known].sum()
    quantiles = ratios[order][np.searchsorted(share, PRICE_QUANTILES)] * ABOVE_QUANTILE
    return sorted({*quantiles.tolist(), HIGHEST_PRICE * seconds[known].sum() / made[known].sum()})


def _forward_live_ranges(tasks: Tasks) -> tuple[np.ndarray, np.ndarray]:
    """Return for each value the op that makes it, and the last op of the forward that reads it."""
    graph = tasks.graph
    last = graph.boundary - 1
    births = [min(graph.producer.get(value, last), last) for value in range(len(graph.values))]
    deaths = [max([birth, *(u for u in users if u <= last)]) for birth, users in zip(births, graph.users)]
    return np.array(births), np.array(deaths)


def _segment_counts(ops: int) -> list[int]:
    return sorted({round(count) for count in np.geomspace(1, max(1, ops / FEWEST_SEGMENT_OPS), SEGMENT_COUNTS)})


def _segment_ends(live: np.ndarray, made: np.ndarray, segments: int) -> np.ndarray:
    """Return the ops after which least is live, one near each of the points that split the activations evenly."""
    progress = np.cumsum(made) * segments / max(made.sum(), 1)
    ends = set()
    for segment in range(1, segments):
        low, high = np.searchsorted(progress, [segment - 0.5, segment + 0.5])
        if low < high:
            penalty = 1 + UNEVENNESS_PENALTY * np.abs(progress[low:high] - segment)
            ends.add(low + int(np.argmin(live[low:high] * penalty)))
    return np.array(sorted(ends), dtype=np.int64)
