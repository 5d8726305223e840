"""The memory simulator that the search runs on: one pass of array operations over a schedule."""

import copy
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from remat.plan.graph import Action, Graph, Instruction, Plan
from remat.plan.search.tasks import Tasks

MOST_TASKS_REMEMBERED = 2**16  # The remembered timelines have about this many tasks in all, which bounds their memory.


class Timeline:
    """A schedule of task numbers, with the live range of every instance and the memory at every time.

    A *time* is a position in the schedule. An *instance* is a value as one task made it, and is live from its `birth`
    to its `death`. Instances are numbered by value, then by birth, so those of one value are neighbours. A task is
    *active* unless it is optional and no active task reads its results; an inactive one takes no memory and no seconds.
    """

    def __init__(self, tasks: Tasks, schedule: np.ndarray) -> None:
        self.tasks, self.schedule = tasks, schedule
        self.length = length = len(schedule)
        self.backward_start = int(np.argmax(schedule == tasks.backward_start))
        times, entries = tasks.outputs.gather(schedule)
        keys = tasks.outputs.values[entries] * length + times
        order = np.argsort(keys)
        keys, entries, self.birth = keys[order], entries[order], times[order]
        self.value = tasks.outputs.values[entries]
        self.held = tasks.output_held[entries]
        # This has each instance's size, whether or not its task is active.
        self.full_bytes = tasks.output_bytes[entries]

        times, entries = tasks.inputs.gather(schedule)
        # Each read finds the latest instance of its value that was born before it.
        instances = np.searchsorted(keys, tasks.inputs.values[entries] * length + times) - 1
        self.active = self._active_tasks(times, instances)
        live = self.active[times]
        self.read_time, self.read_instance = times[live], instances[live]
        self.death = self.birth.copy()
        np.maximum.at(self.death, self.read_instance, self.read_time)
        gradients, parameters = np.searchsorted(self.value, tasks.released)
        np.maximum.at(self.death, gradients, self.death[parameters])
        if tasks.graph.retained:
            self.held |= (self.birth < self.backward_start) & (self.death > self.backward_start)
        self.death[self.held] = length - 1
        self.bytes = self.full_bytes * self.active[self.birth]

        born = np.bincount(self.birth, self.bytes, length)
        # These bytes are live once each task has ended.
        self.after = np.cumsum(born - np.bincount(self.death, self.bytes, length))
        self.overwritten_bytes = self._overwritten(tasks.input_overwritten[entries][live])
        self._values_bytes = born - self.overwritten_bytes
        self._values_bytes[1:] += self.after[:-1]
        self._add_costs()

    def _add_costs(self) -> None:
        tasks, schedule = self.tasks, self.schedule
        self.memory = self._values_bytes + tasks.workspace[schedule] * self.active
        self.peak = int(self.memory.max())
        task_seconds = tasks.seconds[schedule] * self.active
        self.seconds = float(task_seconds.sum())
        self.extra_seconds = float(task_seconds[tasks.is_repeat[schedule]].sum())
        self.rerun_seconds = float(task_seconds[tasks.is_rerun[schedule]].sum())

    def with_costs_of(self, tasks: Tasks) -> "Timeline":
        """Return this schedule's timeline on a graph that differs only in its ops' times and workspaces."""
        other = copy.copy(self)
        other.tasks = tasks
        other._add_costs()
        return other

    def _active_tasks(self, times: np.ndarray, instances: np.ndarray) -> np.ndarray:
        required = ~self.tasks.optional[self.schedule]
        producers = self.birth[instances]
        active = np.ones(self.length, dtype=bool)
        while True:
            wanted = required.copy()
            wanted[producers[active[times]]] = True
            if np.array_equal(wanted, active):
                return active
            active = wanted

    def _overwritten(self, may_overwrite: np.ndarray) -> np.ndarray:
        """Return for each time the bytes of the largest dying input that the task can write its result over."""
        times, instances = self.read_time[may_overwrite], self.read_instance[may_overwrite]
        dying = (self.death[instances] == times) & ~self.held[instances]
        overwritten = np.zeros(self.length)
        np.maximum.at(overwritten, times[dying], self.bytes[instances[dying]].astype(float))
        return overwritten

    @cached_property
    def idle_ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for every read the instance, the time of its previous read or its birth, and the time of this read."""
        order = np.argsort(self.read_instance, kind="stable")
        instances, ends = self.read_instance[order], self.read_time[order]
        starts = self.birth[instances]
        again = np.flatnonzero(instances[1:] == instances[:-1]) + 1
        starts[again] = ends[again - 1]
        return instances, starts, ends

    @property
    def breaks_an_override(self) -> bool:
        """Return whether a value is saved that the user wants recomputed or offloaded.

        Removing a repeat can cause that.
        """
        saved = self.read_instance[
            (self.read_time > self.backward_start) & (self.birth[self.read_instance] < self.backward_start)
        ]
        return not self.tasks.overridden.isdisjoint(self.value[saved].tolist())

    def edited(self, before: Mapping[int, Collection[int]], removed: Collection[int] = ()) -> "Timeline":
        """Return a timeline with tasks inserted `before` these times, and without `removed` or the inactive repeats."""
        keep = self.active | ~self.tasks.is_repeat[self.schedule]
        keep[list(removed)] = False
        # Task numbers follow the graph's order, so sorting them puts producers first.
        inserts = [(time, task) for time in sorted(before) for task in sorted(before[time])]
        times, tasks = np.array(inserts, dtype=np.int64).reshape(-1, 2).T
        schedule = np.insert(self.schedule, times, tasks)[np.insert(keep, times, True)]
        simulated, key = self.tasks.simulated, schedule.tobytes()
        if key not in simulated:
            if len(simulated) * self.length > MOST_TASKS_REMEMBERED:
                simulated.clear()
            simulated[key] = Timeline(self.tasks, schedule)
        return simulated[key]

    def plan(self) -> Plan:
        tasks, backward_start = self.tasks, self.backward_start
        run = self.schedule[self.active][1:]
        reruns = map(tasks.all.__getitem__, run[tasks.is_rerun[run]].tolist())
        held = int(self.after[backward_start - 1])
        return Plan(
            schedule=tuple(tasks.instructions(run.tolist())),
            forward_peak_bytes=int(self.memory[:backward_start].max()),
            held_bytes=held,
            backward_peak_bytes=int(self.memory[backward_start + 1 :].max(initial=held)),
            seconds=self.seconds,
            extra_seconds=self.extra_seconds,
            extra_flops=sum(tasks.graph.ops[task.instruction.subject].flops for task in reruns),
        )


def replanned_for(graph: Graph, plan: Plan) -> Plan:
    """Return the same schedule, with the figures that it has on `graph`, which may be its own at other sizes."""
    tasks = Tasks(graph)
    number = {task.instruction: index for index, task in enumerate(tasks.all)}
    stores = {
        Instruction(action, value) for value in tasks.backward_offloads for action in (Action.STORE, Action.WAIT_STORE)
    }
    return Timeline(tasks, np.array([tasks.start, *(number[s] for s in plan.schedule if s not in stores)])).plan()
