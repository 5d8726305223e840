"""Turns graph files into the planner's graphs, for the captured loop or for another. This needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from remat.errors import RematError
from remat.offline.device import device_named
from remat.offline.loop import Parameter, TrainingLoop
from remat.offline.step import GradientPolicy, PlainGraph, PlainStep, TracedTiling
from remat.plan.candidates import Choice, Variant
from remat.plan.check import InvalidPlanError, check
from remat.plan.cost.devices import Device
from remat.plan.cost.seconds import priced
from remat.plan.graph import Action, Graph, Instruction, Plan
from remat.plan.memory.gradients import GradientUse
from remat.plan.stages import Moment, Phase, Stage
from remat.serialize.graph_file import STEP_FILE, graph_of, graph_path, graphs_in, uses_named
from remat.serialize.migration import migrated, stage_of
from remat.serialize.reading import read, read_tiling
from remat.serialize.schema import GradientsRecord, GraphOutline, StepFile


class Captured(PlainGraph):
    """A graph that is read from its graph file, one tiling at a time."""

    def __init__(self, path: Path, device: Device | None) -> None:
        self.path, self.file = path, read(path, GraphOutline)
        super().__init__(self.file.name, device or device_named(self.file.device), self._read)
        self.live_choice = cache(self._live_choice)
        self.moved = self.device.name != self.file.device
        self.live_policy = GradientPolicy(None, self.file.for_the_job or self.file.budget_bytes is None)

    def _read(self, number: int) -> TracedTiling | None:
        if number >= len(self.file.tilings):
            return None
        record = read_tiling(self.path, self.file, number)
        graph = graph_of(record)
        if self.moved:
            values = graph.values
            if self.file.device == "cpu":  # Sizes that were captured on a GPU are rounded already.
                values = tuple(replace(value, bytes=self.device.allocation(value.bytes)) for value in values)
            graph = priced(Graph(values, graph.ops), self.device, self.file.offload_to_host)
        return TracedTiling(Variant(replace(graph, retained=self.file.retained), record.tiles, number), record.trained)

    @property
    def live_tiling(self) -> TracedTiling:
        tiling = self.tiling(self.file.plan.tiling)
        assert tiling
        return tiling

    def released(self, tiling: TracedTiling, policy: GradientPolicy) -> frozenset[int]:
        """Return the inputs whose gradients are freed during the backward.

        For the captured loop the file's own list is used, since a first plan guesses it before any backward has run.
        """
        if policy == self.live_policy:
            return frozenset(record.value for record in tiling.trained if record.released)
        return super().released(tiling, policy)

    def notes(self, choice: Choice, policy: GradientPolicy, wants_tiles: bool) -> tuple[list[str], list[str]]:
        moved = f"Captured on {self.file.device}: its ops, dtypes and workspaces are kept, and only priced anew."
        return [*self.file.notes, *[moved] * self.moved], []

    def _live_choice(self, number: int) -> Choice:
        self.live_tiling  # noqa: B018 (a damaged tiling is not to be reported as a damaged plan)
        try:
            record = self.file.plans[number]
            schedule = tuple(Instruction(Action(action), subject) for action, subject in record.steps)
            choice = self.replanned(record.tiling, Plan(schedule, 0, 0, 0, 0, 0, 0), self.live_policy)
            check(choice.variant.graph, replace(choice.plan, schedule=schedule))
        except (InvalidPlanError, LookupError, ValueError):
            raise RematError(f"{self.path} is damaged: its plan is not a plan for its graph.") from None
        return choice


class CapturedStep(PlainStep):
    def __init__(
        self,
        files: dict[int, Captured],
        stages: list[Stage],
        gradients: Sequence[GradientsRecord],
        file: StepFile | None,
    ) -> None:
        """Make a step of these graph files. `file` is None if the order of the calls was not captured."""
        self.files, self.file, self.first = files, file, next(iter(files.values()))
        calls = sum(stage.graph is not None for stage in stages)
        # This file has the step's budget and the sizes of the whole model.
        self.whole = file if file and calls > 1 else self.first.file
        graphs = (graph.live_tiling.kept.graph for graph in files.values())
        self.migrated = migrated(self.whole, graphs, gradients, len(stages))
        trained = [Parameter(*sizes) for sizes in self.migrated.trained_sizes]
        order = [Moment(stage, Phase(phase)) for stage, phase in file.order] if file else []
        super().__init__({**files}, stages, self.migrated.gradients, self.whole.resident_bytes, trained, (), order)
        # For the index of each call's stage, `live_plans` has its graph and the number of the plan that it ran.
        calls_made = ((index, stage.graph) for index, stage in enumerate(stages) if stage.graph is not None)
        self.live_plans = {index: (files[n], file.stages[index].plan if file else 0) for index, n in calls_made}

    @property
    def live_loop(self) -> TrainingLoop:
        seen = uses_named(name for record in self.gradients for name in record.fates)
        if GradientUse.ADDED in seen:
            return TrainingLoop.ACCUMULATE
        return (
            TrainingLoop.IN_BACKWARD
            if GradientUse.CONSUMED in seen and GradientUse.KEPT not in seen
            else TrainingLoop.PLAIN
        )


def load(path: Path, device: Device | None) -> CapturedStep:
    if path.name == STEP_FILE or (path / STEP_FILE).exists():
        directory = path if path.is_dir() else path.parent
        file = read(directory / STEP_FILE, StepFile)
        stages = list(map(stage_of, file.stages))
        numbers = dict.fromkeys(stage.graph for stage in file.stages if stage.graph is not None)
        graphs = {number: Captured(graph_path(directory, number), device) for number in numbers}
        return CapturedStep(graphs, stages, file.gradients, file)
    paths = graphs_in(path) if path.is_dir() else [path]
    if not paths:
        raise RematError(f"{path} holds no graph-*.json. The `capture` option writes them at a model's first step.")
    graphs = {number: Captured(file, device) for number, file in enumerate(paths)}
    stages = [Stage(n, gradient_bytes=_left_bytes(g), retained=g.file.retained) for n, g in graphs.items()]
    gradients = [
        GradientsRecord(stage=number, bytes=record.bytes, fates=record.fates)
        for number, graph in graphs.items()
        for record in graph.live_tiling.trained
    ]
    return CapturedStep(graphs, stages, gradients, None)


def _left_bytes(graph: Captured) -> int:
    kept = graph.live_tiling.kept
    return kept.kept_gradient_bytes + (0 if graph.file.retained else kept.output_bytes)
