"""Every instruction that a schedule of one graph could hold, as arrays for the search.

A *task* is an instruction with what it reads, makes and costs, and the search's schedules are arrays of task numbers.
A *repeat* is a task that restores a value that was not saved: a rerun of its op, or a load of its offloaded copy.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from remat.plan.graph import Action, Graph, Instruction, Kind, Op, Override


@dataclass(frozen=True, slots=True)
class Task:
    instruction: Instruction
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float = 0.0
    workspace: int = 0
    overwrites: tuple[int, ...] = ()
    optional: bool = True  # An optional task is left out if nothing reads its outputs.
    movable: bool = False  # A movable task is a backward op that the search may reorder.


class Ragged:
    """A list of value numbers for each task, flattened."""

    def __init__(self, rows: list[tuple[int, ...]]) -> None:
        self.counts = np.array([len(row) for row in rows], dtype=np.int64)
        self.starts = np.cumsum(self.counts) - self.counts
        self.values = np.fromiter(chain.from_iterable(rows), dtype=np.int64)

    def gather(self, schedule: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays over the entries of the scheduled tasks: the task's time, and the index into `values`."""
        counts = self.counts[schedule]
        times = np.repeat(np.arange(len(schedule)), counts)
        return times, np.arange(len(times)) + (self.starts[schedule] - np.cumsum(counts) + counts)[times]


class Tasks:
    """All the tasks of one graph.

    `gap_bytes` is what the rest of the training step allocates between this graph's forward and its backward.
    """

    def __init__(self, graph: Graph, gap_bytes: int = 0) -> None:
        self.graph = graph
        self.all: list[Task] = []
        # Generator states and the empty values that chain an offload's tasks are appended to this.
        self.bytes = [value.bytes for value in graph.values]
        self.rerun: dict[int, int] = {}  # This maps a value to the task that computes it again.
        self.load: dict[int, int] = {}  # This maps a value to the task that loads it back.
        # Timelines are kept by their schedules, since the search often comes back to one.
        self.simulated: dict[bytes, Any] = {}
        inputs = tuple(index for index, value in enumerate(graph.values) if value.kind is Kind.INPUT)
        # This task is not a real instruction. It makes the inputs, so that every read has an instance to find.
        self.start = self._add(Task(Instruction(Action.RUN, -1), (), inputs, optional=False))
        self.forward = [self.start, *self._forward_tasks()]
        self.backward_start = self._add(
            Task(Instruction(Action.BEGIN_BACKWARD, 0), (), (), workspace=gap_bytes, optional=False)
        )
        self.backward = [self._run(index) for index in range(graph.boundary, len(graph.ops))]
        self.backward_offloads = self._prepare_backward_loads()
        self.overridden = {index for index in self.rerun.keys() | self.load.keys() if graph.values[index].override}
        self._repeats_for = {value: self._find_repeats(value) for value in self.rerun.keys() | self.load.keys()}
        self._build_arrays()

    def _add(self, task: Task) -> int:
        self.all.append(task)
        return len(self.all) - 1

    def _new_value(self, size: int) -> int:
        self.bytes.append(size)
        return len(self.bytes) - 1

    def _run(self, index: int) -> int:
        op, values = self.graph.ops[index], self.graph.values
        results = any(values[value].kind in (Kind.OUTPUT, Kind.GRADIENT) for value in op.outputs)
        task = Task(
            Instruction(Action.RUN, index),
            op.inputs,
            op.outputs,
            op.seconds,
            op.workspace,
            op.overwrites,
            optional=not (op.ordered or results or op.backward),
            movable=op.backward and not op.ordered,
        )
        return self._add(task)

    def _forward_tasks(self) -> Iterable[int]:
        graph = self.graph
        # A volatile value is copied as late as it can be: before an op writes to it, or else as the forward ends.
        uncopied = [index for index, value in enumerate(graph.values) if value.volatile]
        for index, op in enumerate(graph.ops[: graph.boundary]):
            for value in op.mutates:
                if value in uncopied:
                    uncopied.remove(value)
                    yield self._copy(value)
            if not op.ban:
                yield from self._prepare_rerun(index, op)
            yield self._run(index)
            for value in op.outputs:
                if graph.values[value].offloadable:
                    yield from self._prepare_load(value)
        yield from map(self._copy, uncopied)

    def _copy(self, value: int) -> int:
        return self._add(Task(Instruction(Action.COPY, value), (value,), (value,)))

    def _prepare_rerun(self, index: int, op: Op) -> Iterable[int]:
        values = self.graph.values
        state = (self._new_value(op.state_bytes),) if op.state_bytes else ()
        if state:
            yield self._add(Task(Instruction(Action.SAVE_STATE, index), (), state))
        outputs = tuple(value for value in op.outputs if not values[value].keep)
        discarded = sum(values[value].bytes for value in op.outputs if values[value].keep)
        # A random op's rerun also holds the generator's current state, to put it back afterwards.
        workspace = op.workspace + discarded + op.state_bytes
        task = Task(Instruction(Action.RERUN, index), op.inputs + state, outputs, op.seconds, workspace, op.overwrites)
        self.rerun.update(dict.fromkeys(outputs, self._add(task)))

    def _prepare_load(self, value: int) -> Iterable[int]:
        # Empty values chain the three tasks, so that the first two are left out unless the load runs.
        started, finished = self._new_value(0), self._new_value(0)
        yield self._add(Task(Instruction(Action.STORE, value), (value,), (started,)))
        yield self._add(Task(Instruction(Action.WAIT_STORE, value), (value, started), (finished,)))
        self._add_load(value, (finished,))

    def _prepare_backward_loads(self) -> set[int]:
        """Add a load for each of the backward's own values that can be offloaded, and return those values.

        Their ops may move, so `instructions` adds the stores later.
        """
        made = (value for task in self.backward if self.all[task].movable for value in self.all[task].outputs)
        offloadable = {value for value in made if self.graph.values[value].offloadable}
        for value in sorted(offloadable):
            self._add_load(value, ())
        return offloadable

    def _add_load(self, value: int, inputs: tuple[int, ...]) -> None:
        seconds = self.bytes[value] * self.graph.offload_seconds_per_byte
        self.load[value] = self._add(Task(Instruction(Action.LOAD, value), inputs, (value,), seconds))

    def instructions(self, schedule: list[int]) -> Iterable[Instruction]:
        """Yield the instructions of a schedule.

        A value that the backward offloads is stored straight after the op that makes it, which adds to no peak.
        """
        running = set(schedule)
        offloaded = {value for value in self.backward_offloads if self.load[value] in running}
        for task in map(self.all.__getitem__, schedule):
            yield task.instruction
            if offloaded and task.movable:
                for value in filter(offloaded.__contains__, task.outputs):
                    yield from (Instruction(Action.STORE, value), Instruction(Action.WAIT_STORE, value))

    def repeats_for(self, value: int) -> list[int]:
        """Return the tasks that can give the backward a value that was not saved."""
        return self._repeats_for.get(value, [])

    def _find_repeats(self, value: int) -> list[int]:
        override = self.graph.values[value].override
        if override is Override.OFFLOAD and value in self.load:
            return [self.load[value]]
        if override is Override.RECOMPUTE and value in self.rerun:
            return [self.rerun[value]]
        return [table[value] for table in (self.rerun, self.load) if value in table]

    def _build_arrays(self) -> None:
        tasks, values = self.all, self.graph.values
        self.inputs, self.outputs = Ragged([t.inputs for t in tasks]), Ragged([t.outputs for t in tasks])
        self.input_overwritten = np.array([v in t.overwrites for t in tasks for v in t.inputs], dtype=bool)
        self.output_bytes = np.array(self.bytes, dtype=np.int64)[self.outputs.values]
        self.output_bytes[: len(tasks[self.start].outputs)] = 0
        self.output_held = np.array(
            [t.instruction.action is Action.RUN and values[v].held for t in tasks for v in t.outputs], dtype=bool
        )
        pairs = [(index, other) for index, value in enumerate(values) if value.released for other in value.parameters]
        # The first row has the released gradients, and the second their parameters.
        self.released = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        self.seconds = np.array([task.seconds for task in tasks])
        self.workspace = np.array([task.workspace for task in tasks], dtype=np.int64)
        self.optional = np.array([task.optional for task in tasks])
        self.movable = np.array([task.movable for task in tasks])
        self.is_rerun = np.array([task.instruction.action is Action.RERUN for task in tasks])
        self.is_repeat = np.array([task.instruction.action in (Action.RERUN, Action.LOAD) for task in tasks])
        self.is_transfer = np.array([task.instruction.action in (Action.WAIT_STORE, Action.LOAD) for task in tasks])
        # Evicting each value adds at least these seconds. Delaying a backward op adds none.
        self.least_seconds = np.full(len(self.bytes), np.inf)
        for value in self.rerun.keys() | self.load.keys():
            self.least_seconds[value] = min(tasks[task].seconds for task in self.repeats_for(value))
        self.least_seconds[[t.outputs[0] for t in tasks if t.movable and len(t.outputs) == 1]] = 0

    def just_in_time(self, saved: set[int], from_op: int = 0) -> np.ndarray:
        """Return the schedule that saves `saved`, and restores all else once, just before the backward first reads it.

        If `from_op` is in the backward, what is read until then is saved until then too.
        """
        schedule = [*self.forward, self.backward_start]
        kept = (saved - self.overridden) | self.backward_offloads
        present = kept if from_op < self.graph.boundary else set(range(len(self.bytes))) - self.overridden | kept
        for index, task in enumerate(self.backward, self.graph.boundary):
            missing, wanted = set(), list(self.all[task].inputs)
            while wanted:
                value = wanted.pop()
                if value not in present and (repeats := self.repeats_for(value)):
                    missing.add(repeats[0])
                    present.update(self.all[repeats[0]].outputs)
                    wanted += self.all[repeats[0]].inputs
            schedule += [*sorted(missing), task]
            present = kept if index == from_op else present
        return np.array(schedule)

    def schedule_without_repeats(self) -> np.ndarray:
        return np.array([*self.forward, self.backward_start, *self.backward])
