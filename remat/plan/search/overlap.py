"""Offload transfers get time to run beside compute, as far as the memory under the peak allows."""

from collections import defaultdict

import numpy as np

from remat.plan.graph import Action
from remat.plan.search.timeline import Timeline

# A transfer gets to run beside compute for this many times its cost. That cost counts only what is not hidden, so the
# transfer itself takes longer; but more lead keeps its value in memory for longer.
LEAD = 3


def overlapped(timeline: Timeline) -> Timeline:
    """Return the timeline with each store waited for later, and each load started earlier."""
    tasks = timeline.tasks
    memory = (timeline.memory + timeline.overwritten_bytes).tolist()
    clock = np.cumsum(tasks.seconds[timeline.schedule] * timeline.active).tolist()
    moves: dict[int, set[int]] = defaultdict(set)
    removed = []
    for time in np.flatnonzero(timeline.active & tasks.is_transfer[timeline.schedule]).tolist():
        task = int(timeline.schedule[time])
        action, value = tasks.all[task].instruction
        size, lead = tasks.bytes[value], LEAD * tasks.all[tasks.load[value]].seconds
        if action is Action.WAIT_STORE:
            direction, stop = 1, timeline.backward_start
        else:
            instances = slice(*np.searchsorted(timeline.value, [value, value + 1]))
            earlier = timeline.death[instances][timeline.birth[instances] < time]
            direction, stop = -1, max(timeline.backward_start, int(earlier.max()))
        position = time
        while position + direction != stop and abs(clock[position] - clock[time]) < lead:
            if memory[position + direction] + size > timeline.peak:
                break
            position += direction
            memory[position] += size
        if position != time:
            moves[position + (direction > 0)].add(task)
            removed.append(time)
    moved = timeline.edited(moves, removed) if removed else timeline
    return moved if moved.peak <= timeline.peak else timeline
