"""Graph files as the planner's graphs, with the fates that their gradients had or with others. This needs no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from remat.errors import RematError
from remat.offline.device import device_named
from remat.offline.loop import Loop, Parameter
from remat.offline.step import Fates, PlainGraph, PlainStep, Tiling
from remat.plan.allot import Cost, Stage
from remat.plan.check import InvalidPlanError, check
from remat.plan.cost.devices import Device
from remat.plan.cost.seconds import priced
from remat.plan.graph import Action, Graph, Instruction, Kind, Plan
from remat.plan.memory.gradients import Fate
from remat.plan.select import Choice, Variant
from remat.serialize.graph_file import STEP_FILE, fates_named, graph_of, graph_path, graphs_in
from remat.serialize.reading import read, read_tiling
from remat.serialize.schema import GradientsRecord, GraphOutline, StepFile

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float64": 8}  # any other is taken to have 4 bytes
MOST_GUESSED_PARAMETERS = 1000


class Captured(PlainGraph):
    """One graph file."""

    def __init__(self, path: Path, device: Device | None) -> None:
        self.path, self.file = path, read(path, GraphOutline)
        super().__init__(self.file.name, device or device_named(self.file.device), self._read)
        self.moved = self.device.name != self.file.device
        self.live_fates = Fates(None, self.file.for_the_job or self.file.budget_bytes is None)

    def _read(self, number: int) -> Tiling | None:
        if number >= len(self.file.tilings):
            return None
        record = read_tiling(self.path, self.file, number)
        graph = graph_of(record)
        if self.moved:
            values = graph.values
            if self.file.device == "cpu":  # a GPU's sizes are rounded already
                values = tuple(replace(value, bytes=self.device.allocation(value.bytes)) for value in values)
            graph = priced(Graph(values, graph.ops), self.device, self.file.offload_to_host)
        return Tiling(Variant(replace(graph, retained=self.file.retained), record.tiles, number), record.trained)

    @property
    def live_tiling(self) -> Tiling:
        tiling = self.tiling(self.file.plan.tiling)
        assert tiling
        return tiling

    def released(self, tiling: Tiling, fates: Fates) -> frozenset[int]:
        """A first plan may have guessed at that, with no fates to go by."""
        if fates == self.live_fates:
            return frozenset(record.value for record in tiling.trained if record.released)
        return super().released(tiling, fates)

    def notes(self, choice: Choice, fates: Fates, wants_tiles: bool) -> tuple[list[str], list[str]]:
        moved = f"Captured on {self.file.device}: its ops, dtypes and workspaces are kept, and only priced anew."
        return [*self.file.notes, *[moved] * self.moved], []

    @cached_property
    def live_choice(self) -> Choice:
        schedule = tuple(Instruction(Action(action), subject) for action, subject in self.file.plan.steps)
        self.live_tiling  # noqa: B018 (its own faults are not the plan's)
        try:
            choice = self.replanned(self.file.plan.tiling, Plan(schedule, 0, 0, 0, 0, 0, 0), self.live_fates)
            check(choice.variant.graph, replace(choice.plan, schedule=schedule))
        except (InvalidPlanError, LookupError, ValueError):
            raise RematError(f"{self.path} is damaged: its plan is not a plan for its graph.") from None
        return choice


class CapturedStep(PlainStep):
    """A file does not tell a stage's outputs from its gradients, so its stages have both as gradients."""

    def __init__(
        self,
        files: dict[int, Captured],
        stages: list[Stage],
        gradients: Sequence[GradientsRecord],
        file: StepFile | None,
    ) -> None:
        """`file` is None where the order of the calls was not captured."""
        self.files, self.file, self.first = files, file, next(iter(files.values()))
        calls = sum(stage.graph is not None for stage in stages)
        self.whole = file if file and calls > 1 else self.first.file  # has the step's budget and its model's sizes
        trained = [Parameter(*sizes) for sizes in self.whole.trained_sizes]
        if self.whole.version == 1:
            trained = _guessed_parameters(self.whole.trained_bytes, files.values())
        super().__init__({**files}, stages, gradients, self.whole.resident_bytes, trained)

    def bytes_with(self, fate: Fate, fates: Fates) -> int:
        if self.whole.version == 1:
            return self.whole.trained_bytes if fate in fates.of(()) else 0
        return super().bytes_with(fate, fates)

    @property
    def live_loop(self) -> Loop:
        seen = fates_named(name for record in self.gradients for name in record.fates)
        if Fate.ADDED in seen:
            return Loop.ACCUMULATE
        return Loop.IN_BACKWARD if Fate.CONSUMED in seen and Fate.KEPT not in seen else Loop.PLAIN


def _guessed_parameters(total: int, graphs: Iterable[Captured]) -> list[Parameter]:
    """Version 1 has only their total, so they are all taken to be like the largest gradient."""
    values = (value for graph in graphs for value in graph.live_tiling.kept.graph.values)
    size, dtype = max(((v.bytes, v.dtype) for v in values if v.kind is Kind.GRADIENT), default=(0, ""))
    itemsize = ITEMSIZES.get(dtype, 4)
    elements = max(size, total // MOST_GUESSED_PARAMETERS, itemsize) // itemsize
    count, rest = divmod(total // itemsize, elements)
    return [*[Parameter(elements, itemsize)] * count, Parameter(rest, itemsize)]


def load(path: Path, device: Device | None) -> CapturedStep:
    if path.name == STEP_FILE or (path / STEP_FILE).exists():
        directory = path if path.is_dir() else path.parent
        file = read(directory / STEP_FILE, StepFile)
        stages = [
            Stage(
                s.graph,
                Cost(s.forward_peak_bytes, s.held_bytes, s.backward_peak_bytes + s.waiting_bytes),
                gradient_bytes=s.left_bytes,
                retained=s.retained,
            )
            for s in file.stages
        ]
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
    return kept.bytes_of(Kind.GRADIENT) + (0 if graph.file.retained else kept.bytes_of(Kind.OUTPUT))
