"""Finds how much more than a step's peak the CUDA allocator needs, by replaying the step's requests."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from remat.plan.check import check
from remat.plan.graph import Action, Graph, Plan
from remat.plan.memory.allocator import LARGE_SEGMENT, Allocator, Cache

Key = tuple[int, int]  # A key has the number of a call and the number of one of its storages.
Request = tuple[Key, int]  # A request has a storage's key and its bytes, or 0 to free it.
STEPS = 3  # The optimizer makes its state in the first step, and the layout has settled by the third.
# Blocks that remat does not know of, such as the user's batches, shift the layout.
MARGIN = 0.02  # The margin is this share of the peak.
TRIALS = 4  # If sizes change, this many random orders of them are replayed. Each makes planning take longer.


class Requests(NamedTuple):
    """What a graph asks of the allocator, in order: a storage's number and its bytes, or 0 to free it."""

    forward: list[tuple[int, int]]
    backward: list[tuple[int, int]]
    released: frozenset[int] = frozenset()  # These are the gradients among the storages that the backward frees.


def requests_of(graph: Graph, plan: Plan) -> Requests:
    playback = check(graph, plan)
    births, deaths = defaultdict(list), defaultdict(list)
    for number, instance in enumerate(playback.instances):
        if instance.bytes:
            births[instance.birth].append((number, instance.bytes))
            deaths[None if instance.held else instance.death].append(number)
    values = {number: instance.value for number, instance in enumerate(playback.instances) if instance.bytes}
    requests = Requests(
        [], [], frozenset(n for n, value in values.items() if value is not None and graph.values[value].released)
    )
    for time, (action, subject) in enumerate(plan.schedule):
        overwritable = graph.ops[subject].overwrites if action in (Action.RUN, Action.RERUN) else ()
        overwritten = [n for n in deaths[time] if playback.instances[n].value in overwritable][:1]
        workspace = [(-1, playback.workspace[time]), (-1, 0)] if playback.workspace[time] else []
        freed = [(number, 0) for number in deaths[time] if number not in overwritten]
        (requests.backward if time > playback.backward_start else requests.forward).extend(
            [*((n, 0) for n in overwritten), *births[time], *workspace, *freed]
        )
    return requests


def slack(
    allocator: Allocator, calls: Sequence[Requests], sizes_change: bool, counted_by: Allocator, accumulates: bool
) -> int:
    """Return the memory that the allocator needs beyond the peak, in a job that runs these calls under Adam.

    Each size in `calls` is the largest block that the allocator `counted_by` may hand out for that request.
    """
    forward = [((call, key), size) for call, graph in enumerate(calls) for key, size in graph.forward]
    backward = [((call, key), size) for call in reversed(range(len(calls))) for key, size in calls[call].backward]
    released = {(call, key) for call, graph in enumerate(calls) for key in graph.released}
    forward, backward = ([(key, counted_by.request(size)) for key, size in part] for part in (forward, backward))
    job = _SimulatedJob(allocator, forward, backward, released, accumulates)
    if not job.requests:
        return 0
    peak = _peak([(key, size and allocator.largest_block(size)) for key, size in job.requests])
    capacity = job.reserved(math.inf, [1.0] * 2 * STEPS)
    margin = max(int(MARGIN * peak), LARGE_SEGMENT)
    # With no limit, jobs whose sizes change would keep segments that they no longer use, and that a full card takes
    # back. So they are replayed with a limit, which is raised until they fit.
    others = _changing_sizes() if sizes_change else []
    while others:
        if job.reserved(capacity, others[-1]) > capacity:
            capacity += margin
        else:
            others.pop()
    if sizes_change:  # In an order that was not tried, the sizes can leave no segment for the largest request.
        margin += max(size for _, size in job.requests)
    return max(capacity - peak - (2 + accumulates) * sum(job.gradients.values()), 0) + margin


def _changing_sizes() -> list[list[float]]:
    """Return the scales of the batches in each trial, which are from 0.5 to 1 and are the same in every run."""
    draws = random.Random(0)
    return [[min(draws.uniform(0.5, 1.2), 1) for _ in range(4 * STEPS)] for _ in range(TRIALS)]


def _peak(requests: list[Request]) -> int:
    sizes: dict[Key, int] = {}
    changes = [sizes.setdefault(key, size) if size else -sizes.pop(key) for key, size in requests]
    return max(accumulate(changes, initial=0))


class _SimulatedJob:
    """A training job's requests, replayed against a model of the allocator.

    If it accumulates, its released gradients are added to those of a first micro-batch. Otherwise an optimizer uses
    them in hooks.
    """

    def __init__(
        self,
        allocator: Allocator,
        forward: list[Request],
        backward: list[Request],
        released: set[Key],
        accumulates: bool,
    ) -> None:
        self.allocator, self.requests, self.accumulates = allocator, forward + backward, accumulates
        self.released = {key: size for key, size in backward if size and key in released}
        self.gradients = {key: size for key, size in dict(backward).items() if size} | self.released

    def reserved(self, capacity: float, scales: Sequence[float]) -> int:
        """Return the most that the allocator holds, or would have needed to go on. Each batch has one of `scales`."""
        cache, batches, stateless = Cache(self.allocator, capacity), iter(scales), set(self.gradients)

        def step(key: Key) -> None:
            for _moment in range(2 * (key in stateless)):
                cache.allocate(self.gradients[key])
            stateless.discard(key)

        try:
            for scale in batches:
                gradients = self._micro_batch(cache, scale, None if self.accumulates else step)
                if self.accumulates:
                    cache.free(*self._micro_batch(cache, next(batches), lambda key: None))
                for key in self.gradients:
                    step(key)
                cache.free(*gradients)
        except MemoryError:
            pass
        return cache.peak

    def _micro_batch(self, cache: Cache, scale: float, on_release: Callable[[Key], None] | None) -> list[int]:
        """Replay one micro-batch, and return the blocks of the gradients that it keeps.

        Without `on_release`, it keeps all of them.
        """
        live = {}
        for key, size in self.requests:
            if size:
                live[key] = cache.allocate(size if key in self.gradients else math.ceil(size * scale))
            elif key not in self.released:
                cache.free(live.pop(key))
            elif on_release:
                on_release(key)
                cache.free(live.pop(key))
        gradients = [live.pop(key) for key in self.gradients if key in live]
        cache.free(*live.values())
        return gradients
