"""Starting points for the search: priced minimum cuts, with the forward split into regions at its narrow points."""

import math
from collections.abc import Iterator

import numpy as np

from remat.plan.cut import Network
from remat.plan.graph import Kind
from remat.plan.memory import Timeline
from remat.plan.tasks import Tasks

PRICE_QUANTILES = (0.3, 0.6, 0.85)  # of the ops' own seconds per byte


def cut_plans(tasks: Tasks) -> Iterator[Timeline]:
    graph = tasks.graph
    forward = graph.ops[: graph.boundary]
    needed = {v for op in graph.ops[graph.boundary :] for v in op.inputs if graph.producer.get(v, -1) < graph.boundary}
    if not needed or not forward:
        return
    network = Network(graph, range(graph.boundary), needed)
    free = (Kind.INPUT, Kind.OUTPUT)
    sizes = np.array([v.bytes * (v.volatile or v.kind not in free) for v in graph.values], dtype=float)
    # An early value is held for longer, which also breaks the ties between identical layers.
    earliness = 1.25 - 0.5 * np.array([graph.producer.get(v, 0) for v in range(len(sizes))]) / len(graph.ops)
    rerun_cost = np.array([math.inf if op.ban else op.seconds for op in graph.ops])
    made = np.array([sizes[list(op.outputs)].sum() for op in forward])
    prices = _prices(rerun_cost[: graph.boundary], made)
    births, deaths = _forward_lives(tasks)
    width = np.cumsum(np.bincount(births, sizes, graph.boundary) - np.bincount(deaths, sizes, graph.boundary))
    for count in _region_counts(graph.boundary):
        points = _narrow_points(width, made, count)
        pinned = np.searchsorted(points, deaths) > np.searchsorted(points, births)
        for price in prices:
            saved = network.saved(np.where(pinned, 0, price * sizes * earliness), rerun_cost)
            yield Timeline(tasks, tasks.just_in_time(saved))


def _prices(seconds: np.ndarray, made: np.ndarray) -> list[float]:
    """Seconds per byte at which ops come to be worth rerunning, and one at which all of them are."""
    known = np.isfinite(seconds) & (made > 0)
    if not known.any():
        return []
    ratios = seconds[known] / made[known]
    order = np.argsort(ratios)
    share = np.cumsum(made[known][order]) / made[known].sum()
    quantiles = ratios[order][np.searchsorted(share, PRICE_QUANTILES)] * 1.1
    return sorted({*quantiles.tolist(), 30 * seconds[known].sum() / made[known].sum()})


def _forward_lives(tasks: Tasks) -> tuple[np.ndarray, np.ndarray]:
    graph = tasks.graph
    last = graph.boundary - 1
    births = [min(graph.producer.get(value, last), last) for value in range(len(graph.values))]
    deaths = [max([birth, *(u for u in users if u <= last)]) for birth, users in zip(births, graph.users)]
    return np.array(births), np.array(deaths)


def _region_counts(ops: int) -> list[int]:
    """A few numbers of regions, spread evenly in the logarithm up to one for every few ops."""
    return sorted({round(count) for count in np.geomspace(1, max(1, ops / 6), 6)})


def _narrow_points(width: np.ndarray, made: np.ndarray, regions: int) -> np.ndarray:
    """The ops after which least is live, one near each of the points that split the activations evenly."""
    progress = np.cumsum(made) * regions / max(made.sum(), 1)
    points = set()
    for region in range(1, regions):
        low, high = np.searchsorted(progress, [region - 0.5, region + 0.5])
        if low < high:
            points.add(low + int(np.argmin(width[low:high] * (1 + 0.1 * np.abs(progress[low:high] - region)))))
    return np.array(sorted(points), dtype=np.int64)
