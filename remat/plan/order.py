"""Runs backward ops that free more than they allocate as early as they can, where that relieves a peak.

The opposite move, making a value later, is an eviction that costs nothing.
"""

from collections import defaultdict

import numpy as np

from remat.plan.memory import Timeline


def hoist(timeline: Timeline, limit: int) -> Timeline | None:
    tasks, length = timeline.tasks, timeline.length
    instances, starts, ends = timeline.gaps
    dying = (timeline.death[instances] == ends) & ~timeline.held[instances] & (timeline.bytes[instances] > 0)
    # A step can follow the birth of all its inputs, and frees those of them that nothing in between reads.
    ready = np.full(length, timeline.backward_start + 1)
    np.maximum.at(ready, ends, timeline.birth[instances])
    large = dying & (
        timeline.bytes[instances] * 4 >= np.bincount(ends, timeline.bytes[instances] * dying, length)[ends]
    )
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
