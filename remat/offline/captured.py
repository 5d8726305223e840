"""Graph files as the planner's graphs, with the fates that their gradients had or with others. This needs no torch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from remat.errors import RematError
from remat.offline.device import device_named
from remat.offline.loop import Loop, Parameter
from remat.plan.allot import Cost, Stage
from remat.plan.check import InvalidPlanError, check
from remat.plan.cost import priced
from remat.plan.devices import Device
from remat.plan.gradients import Fate, is_released
from remat.plan.graph import Action, Graph, Instruction, Kind, Plan
from remat.plan.memory import replanned_for
from remat.plan.select import Candidates, Choice, Variant, are_alike
from remat.reporting.model import GraphReport, variant_notes
from remat.serialize.graph_file import STEP_FILE, fates_named, graph_of, graph_path, graphs_in
from remat.serialize.reading import read, read_tiling
from remat.serialize.schema import GradientsRecord, GraphOutline, StepFile, TrainedRecord

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float64": 8}  # any other is taken to have 4 bytes
MOST_GUESSED_PARAMETERS = 1000


class Fates(NamedTuple):
    """Turns the fates in a file into those to plan for."""

    loop: Loop | None  # None for the captured one
    for_the_job: bool

    def of(self, names: Iterable[str]) -> frozenset[Fate]:
        captured = fates_named(names)
        return captured if self.loop is None else self.loop.value | (captured & {Fate.BUFFERED})

    def release(self, names: Iterable[str]) -> bool:
        return is_released(self.of(names), self.for_the_job)


class Tiling(NamedTuple):
    kept: Variant  # with no gradient released
    trained: Sequence[TrainedRecord]


class Captured:
    """One graph file, priced for a device."""

    def __init__(self, path: Path, device: Device | None) -> None:
        self.path, self.file = path, read(path, GraphOutline)
        self.device = device or device_named(self.file.device)
        self.moved = self.device.name != self.file.device
        self.live_fates = Fates(None, self.file.for_the_job or self.file.budget_bytes is None)
        self.tiling, self.variant = cache(self._tiling), cache(self._variant)

    def _tiling(self, number: int) -> Tiling:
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
        return self.tiling(self.file.plan.tiling)

    def released(self, tiling: Tiling, fates: Fates) -> set[int]:
        """The inputs whose gradients are. A first plan may have guessed at that, with no fates to go by."""
        return {t.value for t in tiling.trained if (t.released if fates == self.live_fates else fates.release(t.fates))}

    def _variant(self, fates: Fates, number: int, plan: Plan | None = None) -> Variant | None:
        if number >= len(self.file.tilings):
            return None
        tiling = self.tiling(number)
        finest = number
        while 0 < finest < len(self.file.tilings) - 1 and are_alike(
            tiling.kept.graph, self.tiling(finest + 1).kept.graph
        ):
            finest += 1
        kept = replace(tiling.kept, finest=self.tiling(finest).kept.graph if finest > number else None)
        return kept.releasing(self.released(tiling, fates), plan)

    def candidates(self, fates: Fates) -> Candidates:
        return Candidates(partial(self.variant, fates))

    def replanned(self, number: int, plan: Plan, fates: Fates) -> Choice:
        """The same schedule of the same tiling, with the figures that it has with these fates."""
        variant = self._variant(fates, number, plan)
        assert variant
        return Choice(variant, replanned_for(variant.graph, plan))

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

    def report(self, choice: Choice, fates: Fates, peak: int, budget: int | None, calls: int) -> GraphReport:
        (variant, plan), candidates = choice, self.candidates(fates)
        notes = [*variant_notes(variant), *self.file.notes]
        if self.moved:
            notes.append(
                f"Captured on {self.file.device}: its ops, dtypes and workspaces are kept, and only priced anew."
            )
        report = GraphReport(
            self.file.name,
            variant.graph,
            plan,
            candidates.baseline,
            candidates.untiled.graph,
            candidates.variants,
            peak,
            budget,
            self.device.name,
            calls,
            tuple(notes),
            variant.tiles,
        )
        report.playback, report.baseline_playback  # noqa: B018 (both run the checker)
        return report


@dataclass
class CapturedStep:
    graphs: dict[int, Captured]
    kept_stages: list[Stage]  # with no gradient released
    gradients: Sequence[GradientsRecord]
    file: StepFile | None  # None where the order of the calls was not captured

    @cached_property
    def calls(self) -> Counter[object]:
        return Counter(stage.graph for stage in self.kept_stages if stage.graph is not None)

    @property
    def first(self) -> Captured:
        return next(iter(self.graphs.values()))

    @property
    def whole(self) -> StepFile | GraphOutline:
        """The file that has the step's budget and its model's sizes."""
        return self.file if self.file and self.calls.total() > 1 else self.first.file

    def stages(self, fates: Fates) -> list[Stage]:
        freed: Counter[int] = Counter()
        for record in self.gradients:
            freed[record.stage] += record.bytes if fates.release(record.fates) else 0
        return [replace(s, output_bytes=max(s.output_bytes - freed[n], 0)) for n, s in enumerate(self.kept_stages)]

    def bytes_with(self, fate: Fate, fates: Fates) -> int:
        if self.whole.version == 1:
            return self.whole.trained_bytes if fate in fates.of(()) else 0
        return sum(record.bytes for record in self.gradients if fate in fates.of(record.fates))

    @property
    def live_loop(self) -> Loop:
        seen = fates_named(name for record in self.gradients for name in record.fates)
        if Fate.ADDED in seen:
            return Loop.ACCUMULATE
        return Loop.IN_BACKWARD if Fate.CONSUMED in seen and Fate.KEPT not in seen else Loop.PLAIN

    def trained(self) -> list[Parameter]:
        """Version 1 has only their total, so they are all taken to be like the largest gradient."""
        if self.whole.version > 1:
            return [Parameter(*sizes) for sizes in self.whole.trained_sizes]
        total = self.whole.trained_bytes
        values = (value for graph in self.graphs.values() for value in graph.live_tiling.kept.graph.values)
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
                output_bytes=s.left_bytes,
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
    stages = [Stage(n, output_bytes=_left_bytes(graph), retained=graph.file.retained) for n, graph in graphs.items()]
    gradients = [
        GradientsRecord(stage=number, bytes=record.bytes, fates=record.fates)
        for number, graph in graphs.items()
        for record in graph.live_tiling.trained
    ]
    return CapturedStep(graphs, stages, gradients, None)


def _left_bytes(graph: Captured) -> int:
    kept = graph.live_tiling.kept
    return kept.bytes_of(Kind.GRADIENT) + (0 if graph.file.retained else kept.bytes_of(Kind.OUTPUT))
