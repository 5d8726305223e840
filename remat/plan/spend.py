"""Spends the memory that is left under a limit on the saves that spare the most time."""

import numpy as np

from remat.plan.memory import Timeline


def spend(timeline: Timeline, limit: int) -> Timeline:
    while removed := _affordable(timeline, limit):
        richer = timeline.edited({}, removed)
        if richer.peak > limit:
            richer = timeline.edited({}, removed[:1])
        if richer.peak > limit:
            break
        timeline = richer
    return timeline


def needless_repeats(timeline: Timeline, limit: float = np.inf) -> dict[int, list[int]]:
    """For each repeated step that the user's wishes allow to go, by time: the earlier instances that would serve.

    A step is left out if holding just one of those would pass the limit.
    """
    tasks = timeline.tasks
    repeated = tasks.repeats[timeline.schedule[timeline.birth]] & (timeline.death > timeline.birth)
    again = np.flatnonzero(repeated)
    highest = _range_maxima(timeline.memory, timeline.death[again - 1] + 1, timeline.birth[again])
    repeated &= ~np.isin(timeline.birth, timeline.birth[again[highest + timeline.full_bytes[again] > limit]])
    births, values = timeline.birth.tolist(), timeline.value.tolist()
    earlier: dict[int, list[int]] = {}
    wished = set()
    for instance in np.flatnonzero(repeated).tolist():
        earlier.setdefault(births[instance], []).append(instance - 1)
        if values[instance] in tasks.overridden and births[instance - 1] < timeline.backward_start:
            wished.add(births[instance])
    return {time: instances for time, instances in earlier.items() if time not in wished}


def _range_maxima(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The largest of `values[start:end]` for each pair, or minus infinity if that is empty."""
    maxima, width = np.full(len(starts), -np.inf), 1
    while (wide := ends - starts >= width).any():
        maxima[wide] = np.maximum(values[starts[wide]], values[ends[wide] - width])
        values = np.maximum(values[:-width], values[width:])  # each now stands for twice as many
        width *= 2
    return maxima


def _affordable(timeline: Timeline, limit: int) -> list[int]:
    """Times of repeated steps whose results can be held from earlier on instead, best first."""
    if not (earlier := needless_repeats(timeline, limit)):
        return []
    spared = _seconds_spared(timeline)
    deaths, sizes = timeline.death.tolist(), timeline.full_bytes.tolist()

    def worth(time: int) -> float:
        # An output is held anyway, until after its repeat.
        return spared[time] / (1 + sum(sizes[i] * max(time - deaths[i], 0) ** 0.5 for i in earlier[time]))

    memory, removed = timeline.memory.copy(), []
    for time in sorted(earlier, key=worth, reverse=True):
        spans = [(sizes[instance], deaths[instance]) for instance in earlier[time] if deaths[instance] < time]
        size, start = sum(size for size, _ in spans), min((start for _, start in spans), default=time)
        # A value that is held on cannot be overwritten by what was its last reader.
        if max(memory[start] + timeline.credit[start] - size, memory[start + 1 : time].max(initial=0)) + size <= limit:
            removed.append(time)
            for size, start in spans:
                memory[start] += timeline.credit[start]
                memory[start + 1 : time] += size
    return removed


def _seconds_spared(timeline: Timeline) -> list[float]:
    """For each step, its seconds and those of the repeated steps that feed it alone."""
    repeats = timeline.tasks.repeats[timeline.schedule]
    spared = (timeline.tasks.seconds[timeline.schedule] * repeats).tolist()
    makers = timeline.birth[timeline.read_instance]
    only_read = (np.bincount(makers, minlength=timeline.length) == 1)[makers] & repeats[makers]
    for maker, reader in zip(makers[only_read].tolist(), timeline.read_time[only_read].tolist()):
        spared[reader] += spared[maker]
    return spared
