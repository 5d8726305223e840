"""The memory that is left under a limit is spent on saving values after all, where that takes the most seconds off.

A *repeat* is a task that recomputes a value or loads it back. Removing one keeps the value's earlier instance live.
"""

import numpy as np

from remat.plan.search.timeline import Timeline

# What saving a value costs grows with its live range to this power. At 0 only its bytes would count, as if it met one
# peak; at 1, as if every time were a peak.
RANGE_EXPONENT = 0.5


def spend(timeline: Timeline, limit: int) -> Timeline:
    while removed := _affordable(timeline, limit):
        faster = timeline.edited({}, removed)
        if faster.peak > limit:
            faster = timeline.edited({}, removed[:1])
        if faster.peak > limit:
            break
        timeline = faster
    return timeline


def needless_repeats(timeline: Timeline, limit: float = np.inf) -> dict[int, list[int]]:
    """Return the time of each repeat that could be removed, with the earlier instances that would be read instead.

    It leaves out those that the user asked for, and those where keeping even one instance live would pass the limit.
    """
    tasks = timeline.tasks
    repeated = tasks.is_repeat[timeline.schedule[timeline.birth]] & (timeline.death > timeline.birth)
    again = np.flatnonzero(repeated)
    highest = _range_maxima(timeline.memory, timeline.death[again - 1] + 1, timeline.birth[again])
    repeated &= ~np.isin(timeline.birth, timeline.birth[again[highest + timeline.full_bytes[again] > limit]])
    births, values = timeline.birth.tolist(), timeline.value.tolist()
    earlier: dict[int, list[int]] = {}
    overridden = set()
    for instance in np.flatnonzero(repeated).tolist():
        earlier.setdefault(births[instance], []).append(instance - 1)
        if values[instance] in tasks.overridden and births[instance - 1] < timeline.backward_start:
            overridden.add(births[instance])
    return {time: instances for time, instances in earlier.items() if time not in overridden}


def _range_maxima(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the largest of `values[start:end]` for each pair, or minus infinity if that is empty."""
    maxima, width = np.full(len(starts), -np.inf), 1
    while (wide := ends - starts >= width).any():
        maxima[wide] = np.maximum(values[starts[wide]], values[ends[wide] - width])
        values = np.maximum(values[:-width], values[width:])  # Each entry now stands for twice as many.
        width *= 2
    return maxima


def _affordable(timeline: Timeline, limit: int) -> list[int]:
    """Return the times of repeats that can all be removed within the limit, best first."""
    if not (earlier := needless_repeats(timeline, limit)):
        return []
    gained = _seconds_gained(timeline)
    deaths, sizes = timeline.death.tolist(), timeline.full_bytes.tolist()

    def worth(time: int) -> float:
        # An output's first instance outlives its repeat, so reading it instead adds no live range.
        return gained[time] / (1 + sum(sizes[i] * max(time - deaths[i], 0) ** RANGE_EXPONENT for i in earlier[time]))

    memory, removed = timeline.memory.copy(), []
    full = 0  # This time last had too little room. Most repeats are refused for the same one.
    for time in sorted(earlier, key=worth, reverse=True):
        ranges = [(sizes[instance], deaths[instance]) for instance in earlier[time] if deaths[instance] < time]
        size, start = 0, time
        for each, death in ranges:
            size, start = size + each, min(start, death)
        if start < full < time and memory[full] + size > limit:
            continue
        highest = start + 1 + int(memory[start + 1 : time].argmax()) if start + 1 < time else None
        if (memory[highest] if highest else 0) + size > limit:
            full = highest or full
        # A value that stays live cannot be overwritten by what was its last reader.
        elif memory[start] + timeline.overwritten_bytes[start] <= limit:
            removed.append(time)
            for size, start in ranges:
                memory[start] += timeline.overwritten_bytes[start]
                memory[start + 1 : time] += size
    return removed


def _seconds_gained(timeline: Timeline) -> list[float]:
    """Return the seconds that removing each repeat gains: its own, and those of the repeats that only it reads."""
    repeats = timeline.tasks.is_repeat[timeline.schedule]
    gained = (timeline.tasks.seconds[timeline.schedule] * repeats).tolist()
    producers = timeline.birth[timeline.read_instance]
    only_read = (np.bincount(producers, minlength=timeline.length) == 1)[producers] & repeats[producers]
    for producer, reader in zip(producers[only_read].tolist(), timeline.read_time[only_read].tolist()):
        gained[reader] += gained[producer]
    return gained
