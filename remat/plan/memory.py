"""The memory simulator that the search runs on: one pass of array operations over a schedule."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from remat.plan.graph import Action, Graph, Instruction, Plan
from remat.plan.tasks import Tasks


class Timeline:
    """A schedule with the life of every instance. Instances are numbered by value, then by birth."""

    def __init__(self, tasks: Tasks, schedule: np.ndarray) -> None:
        self.tasks, self.schedule = tasks, schedule
        self.length = length = len(schedule)
        self.backward_start = int(np.argmax(schedule == tasks.backward_start))
        times, places = tasks.outputs.gather(schedule)
        keys = tasks.outputs.values[places] * length + times
        order = np.argsort(keys)
        keys, places, self.birth = keys[order], places[order], times[order]
        self.value = tasks.outputs.values[places]
        self.held = tasks.output_held[places]
        self.full_bytes = tasks.output_bytes[places]

        times, places = tasks.inputs.gather(schedule)
        instances = np.searchsorted(keys, tasks.inputs.values[places] * length + times) - 1
        self.active = self._active_steps(times, instances)
        live = self.active[times]
        self.read_time, self.read_instance = times[live], instances[live]
        self.death = self.birth.copy()
        np.maximum.at(self.death, self.read_instance, self.read_time)
        self.death[self.held] = length - 1
        self.bytes = self.full_bytes * self.active[self.birth]

        born = np.bincount(self.birth, self.bytes, length)
        self.after = np.cumsum(born - np.bincount(self.death, self.bytes, length))  # live once a step has ended
        self.credit = self._overwritten(tasks.input_overwritten[places][live])
        self.memory = born + tasks.workspace[schedule] * self.active - self.credit
        self.memory[1:] += self.after[:-1]
        self.peak = int(self.memory.max())
        step_seconds = tasks.seconds[schedule] * self.active
        self.seconds = float(step_seconds.sum())
        self.extra_seconds = float(step_seconds[tasks.repeats[schedule]].sum())
        self.rerun_seconds = float(step_seconds[tasks.reruns[schedule]].sum())

    def _active_steps(self, times: np.ndarray, instances: np.ndarray) -> np.ndarray:
        required = ~self.tasks.optional[self.schedule]
        makers = self.birth[instances]
        active = np.ones(self.length, dtype=bool)
        while True:
            wanted = required.copy()
            wanted[makers[active[times]]] = True
            if np.array_equal(wanted, active):
                return active
            active = wanted

    def _overwritten(self, may_overwrite: np.ndarray) -> np.ndarray:
        times, instances = self.read_time[may_overwrite], self.read_instance[may_overwrite]
        dying = (self.death[instances] == times) & ~self.held[instances]
        credit = np.zeros(self.length)
        np.maximum.at(credit, times[dying], self.bytes[instances[dying]].astype(float))
        return credit

    @cached_property
    def gaps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For every read: the instance, the time of its previous read or its birth, and the time of this read."""
        order = np.argsort(self.read_instance, kind="stable")
        instances, ends = self.read_instance[order], self.read_time[order]
        starts = self.birth[instances]
        again = np.flatnonzero(instances[1:] == instances[:-1]) + 1
        starts[again] = ends[again - 1]
        return instances, starts, ends

    @property
    def breaks_an_override(self) -> bool:
        """Whether the backward reads a saved value that the user wants made again, as it may once a repeat is gone."""
        saved = self.read_instance[
            (self.read_time > self.backward_start) & (self.birth[self.read_instance] < self.backward_start)
        ]
        return not self.tasks.overridden.isdisjoint(self.value[saved].tolist())

    def edited(self, before: Mapping[int, Collection[int]], removed: Collection[int] = ()) -> "Timeline":
        """The timeline with tasks inserted before given times, and the steps at `removed` and dead repeats left out."""
        keep = self.active | ~self.tasks.repeats[self.schedule]
        keep[list(removed)] = False
        # Task numbers follow the graph's order, so sorting them puts producers first.
        inserts = [(time, task) for time in sorted(before) for task in sorted(before[time])]
        times, tasks = np.array(inserts, dtype=np.int64).reshape(-1, 2).T
        schedule = np.insert(self.schedule, times, tasks)[np.insert(keep, times, True)]
        return Timeline(self.tasks, schedule)

    def plan(self) -> Plan:
        tasks, turn = self.tasks, self.backward_start
        steps = tuple(tasks.steps(self.schedule[self.active][1:].tolist()))
        held = int(self.after[turn - 1])
        return Plan(
            schedule=steps,
            forward_peak_bytes=int(self.memory[:turn].max()),
            held_bytes=held,
            backward_peak_bytes=int(self.memory[turn + 1 :].max(initial=held)),
            seconds=self.seconds,
            extra_seconds=self.extra_seconds,
            extra_flops=sum(tasks.graph.ops[index].flops for action, index in steps if action is Action.RERUN),
        )


def replanned_for(graph: Graph, plan: Plan) -> Plan:
    """The same steps, with the figures that they have on the same graph at other sizes."""
    tasks = Tasks(graph)
    number = {task.step: index for index, task in enumerate(tasks.all)}
    stores = {Instruction(action, value) for value in tasks.parked for action in (Action.STORE, Action.WAIT_STORE)}
    return Timeline(tasks, np.array([tasks.start, *(number[s] for s in plan.schedule if s not in stores)])).plan()
