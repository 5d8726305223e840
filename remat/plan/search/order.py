"""A backward op that frees more than it allocates runs as early as it can, where that relieves a peak.

The opposite move, delaying an op until its result is read, is in evict.py.
"""

from collections import defaultdict

import numpy as np

from remat.plan.search.timeline import Timeline

# An op waits for the other readers of an input only if that input is this share of what it frees. Waiting for small
# ones would hold it back for little gain.
LARGE_SHARE = 0.25


def run_earlier(timeline: Timeline, limit: int) -> Timeline | None:
    tasks, length = timeline.tasks, timeline.length
    instances, starts, ends = timeline.idle_ranges
    dying = (timeline.death[instances] == ends) & ~timeline.held[instances] & (timeline.bytes[instances] > 0)
    # An op is ready once its inputs exist, and the large ones that it is to free have no other reads left.
    ready = np.full(length, timeline.backward_start + 1)
    np.maximum.at(ready, ends, timeline.birth[instances])
    dying_bytes = np.bincount(ends, timeline.bytes[instances] * dying, length)
    large = dying & (timeline.bytes[instances] >= LARGE_SHARE * dying_bytes[ends])
    np.maximum.at(ready, ends[large], starts[large])
    freed = np.bincount(ends[large], timeline.bytes[instances[large]], length)
    made = np.bincount(timeline.birth, timeline.bytes, length)
    over_before = np.concatenate([[0], np.cumsum(timeline.memory > limit)])
    ready = np.minimum(ready, length - 1)
    helps = tasks.movable[timeline.schedule] & (freed > made) & (over_before[:-1] > over_before[ready + 1])
    helps &= timeline.after[ready] + made + tasks.workspace[timeline.schedule] < timeline.peak
    moves: dict[int, set[int]] = defaultdict(set)
    times = np.flatnonzero(helps).tolist()
    for time in times:
        moves[int(ready[time]) + 1].add(int(timeline.schedule[time]))
    return timeline.edited(moves, times) if times else None
