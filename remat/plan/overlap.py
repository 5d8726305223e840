"""Gives offload transfers time to run beside compute, as far as the memory under the peak allows."""

from collections import defaultdict

import numpy as np

from remat.plan.graph import Action
from remat.plan.memory import Timeline

LEAD = 3  # how many times a transfer's own price in compute it gets to hide behind


def overlapped(timeline: Timeline) -> Timeline:
    """Waits for each store later, and starts each load earlier."""
    tasks = timeline.tasks
    memory = timeline.memory + timeline.credit
    clock = np.cumsum(tasks.seconds[timeline.schedule] * timeline.active)
    moves: dict[int, set[int]] = defaultdict(set)
    removed = []
    for time in np.flatnonzero(timeline.active).tolist():
        task = int(timeline.schedule[time])
        action, value = tasks.all[task].step
        if action not in (Action.WAIT_STORE, Action.LOAD):
            continue
        size, lead = tasks.bytes[value], LEAD * tasks.all[tasks.load[value]].seconds
        if action is Action.WAIT_STORE:
            direction, stop = 1, timeline.backward_start
        else:
            earlier = (timeline.value == value) & (timeline.birth < time)
            direction, stop = -1, max(timeline.backward_start, int(timeline.death[earlier].max()))
        place = time
        while place + direction != stop and abs(clock[place] - clock[time]) < lead:
            if memory[place + direction] + size > timeline.peak:
                break
            place += direction
            memory[place] += size
        if place != time:
            moves[place + (direction > 0)].add(task)
            removed.append(time)
    moved = timeline.edited(moves, removed) if removed else timeline
    return moved if moved.peak <= timeline.peak else timeline
