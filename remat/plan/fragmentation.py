"""How much more than a step's peak the CUDA allocator needs, found by replaying the step's requests."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from remat.plan.allocator import LARGE_SEGMENT, Allocator, Cache
from remat.plan.audit import Requests
from remat.plan.check import check
from remat.plan.graph import Action, Graph, Plan

Request = tuple[tuple[int, int], int]  # the numbers of a call and of its storage, and bytes, or 0 to free it
STEPS = 3  # the optimizer makes its state in the first, and the layout has settled by the third
# Blocks that remat does not know of, such as the user's batches, shift the layout.
MARGIN = 0.02  # of the peak
TRIALS = 4  # random orders of sizes to replay, when sizes change; each adds to the time of every compilation


def requests_of(graph: Graph, plan: Plan) -> Requests:
    playback = check(graph, plan)
    births, deaths = defaultdict(list), defaultdict(list)
    for number, instance in enumerate(playback.instances):
        if instance.bytes:
            births[instance.birth].append((number, instance.bytes))
            deaths[None if instance.held else instance.death].append(number)
    requests = Requests([], [])
    for time, (action, subject) in enumerate(plan.schedule):
        overwritable = graph.ops[subject].overwrites if action in (Action.RUN, Action.RERUN) else ()
        overwritten = [n for n in deaths[time] if playback.instances[n].value in overwritable][:1]
        workspace = [(-1, playback.workspace[time]), (-1, 0)] if playback.workspace[time] else []
        freed = [(number, 0) for number in deaths[time] if number not in overwritten]
        requests[time > playback.backward_start].extend(
            [*((n, 0) for n in overwritten), *births[time], *workspace, *freed]
        )
    return requests


def slack(allocator: Allocator, calls: Sequence[Requests], sizes_change: bool, counted_by: Allocator) -> int:
    """For a job that runs these graphs under Adam. Their sizes are the largest blocks of `counted_by`.

    The job either accumulates gradients, or has an optimizer whose temporaries are as large as they are.
    """
    forward = [((call, key), size) for call, graph in enumerate(calls) for key, size in graph.forward]
    backward = [((call, key), size) for call in reversed(range(len(calls))) for key, size in calls[call].backward]
    job = _Job(allocator, *([(key, counted_by.request(size)) for key, size in part] for part in (forward, backward)))
    if not job.requests:
        return 0
    peak = _peak([(key, size and allocator.largest_block(size)) for key, size in job.requests])
    capacity = job.reserved(math.inf, [1.0] * 2 * STEPS, accumulates=True)
    margin = max(int(MARGIN * peak), LARGE_SEGMENT)
    # With no limit these would hold segments that they no longer use, and that a full card takes back.
    others = [([1.0] * STEPS, False), *(_changing_sizes() if sizes_change else ())]
    while others:
        if job.reserved(capacity, *others[-1]) > capacity:
            capacity += margin
        else:
            others.pop()
    if sizes_change:  # in an order that was not tried, they can leave no segment for the largest request
        margin += max(size for _, size in job.requests)
    return max(capacity - peak - 3 * sum(job.gradients.values()), 0) + margin


def _changing_sizes() -> list[tuple[list[float], bool]]:
    """Jobs whose batches have the planned sizes or down to half of them. They are the same in every run."""
    draws = random.Random(0)
    scales = [[min(draws.uniform(0.5, 1.2), 1) for _ in range(4 * STEPS)] for _ in range(TRIALS)]
    return [job for found in scales for job in ((found[: 2 * STEPS], False), (found, True))]


def _peak(requests: list[Request]) -> int:
    sizes: dict[tuple[int, int], int] = {}
    changes = [sizes.setdefault(key, size) if size else -sizes.pop(key) for key, size in requests]
    return max(accumulate(changes, initial=0))


class _Job:
    def __init__(self, allocator: Allocator, forward: list[Request], backward: list[Request]) -> None:
        self.allocator, self.requests = allocator, forward + backward
        self.gradients = {key: size for key, size in dict(backward).items() if size}  # what it never frees

    def reserved(self, capacity: float, scales: Sequence[float], accumulates: bool) -> int:
        """The most that the allocator holds, or would have needed to go on. There is a scale for each batch."""
        cache, batches = Cache(self.allocator, capacity), iter(scales)
        try:
            for step, scale in enumerate(batches):
                gradients = self._micro_batch(cache, scale)
                if accumulates:
                    cache.free(*self._micro_batch(cache, next(batches)))
                for size in self.gradients.values() if step == 0 else ():
                    for _moment in range(2):
                        cache.allocate(size)
                if not accumulates:
                    cache.free(*map(cache.allocate, self.gradients.values()))
                cache.free(*gradients)
        except MemoryError:
            pass
        return cache.peak

    def _micro_batch(self, cache: Cache, scale: float) -> list[int]:
        """Returns the blocks of its gradients."""
        live = {}
        for key, size in self.requests:
            if size:
                live[key] = cache.allocate(size if key in self.gradients else math.ceil(size * scale))
            else:
                cache.free(live.pop(key))
        gradients = [live.pop(key) for key in self.gradients]
        cache.free(*live.values())
        return gradients
