"""Plans captured graphs again, for another budget or device. This needs no torch."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from remat.errors import RematError
from remat.offline.device import Occupancy, device_named
from remat.offline.job import Loop, Optimizer, Parameter
from remat.plan.allot import Cost, Stage, step_peak
from remat.plan.budget import Budget, Capacity
from remat.plan.check import InvalidPlanError, check
from remat.plan.cost import priced
from remat.plan.devices import Device
from remat.plan.fragmentation import requests_of
from remat.plan.graph import Action, Graph, Instruction, Kind, Plan
from remat.plan.memory import replanned_for
from remat.plan.select import Candidates, Choice, Part, StepCandidates, Variant
from remat.reporting.model import GraphReport
from remat.reporting.report import Report
from remat.serialize.graph_file import STEP_FILE, graph_of, graph_path, graphs_in
from remat.serialize.reading import read, read_tiling
from remat.serialize.schema import GraphOutline, StepFile


class Captured:
    """One graph file, priced for a device."""

    def __init__(self, path: Path, device: Device | None) -> None:
        self.path, self.file = path, read(path, GraphOutline)
        self.device = device or device_named(self.file.device)
        self.moved = self.device.name != self.file.device
        self.variant = cache(self._variant)
        self.candidates = Candidates(lambda number: self.variant(number) if number < len(self.file.tilings) else None)

    def _variant(self, number: int) -> Variant:
        record = read_tiling(self.path, self.file, number)
        graph = graph_of(record)
        if self.moved:
            values = graph.values
            if self.file.device == "cpu":  # a GPU's sizes are rounded already
                values = tuple(replace(value, bytes=self.device.allocation(value.bytes)) for value in values)
            graph = priced(Graph(values, graph.ops), self.device, self.file.offload_to_host)
        return Variant(graph, record.tiles, number)

    @cached_property
    def live_choice(self) -> Choice:
        variant = self.variant(self.file.plan.tiling)
        schedule = tuple(Instruction(Action(action), subject) for action, subject in self.file.plan.steps)
        try:
            plan = replanned_for(variant.graph, Plan(schedule, 0, 0, 0, 0, 0, 0))
            check(variant.graph, replace(plan, schedule=schedule))
        except (InvalidPlanError, LookupError, ValueError):
            raise RematError(f"{self.path} is damaged: its plan is not a plan for its graph.") from None
        return Choice(variant, plan)

    def report(self, choice: Choice | None, budget: int | None, calls: int) -> GraphReport:
        """Of the live run's plan, if no other is given."""
        variant, plan = choice or self.live_choice
        notes = [f"Tiled {tiles}." for tiles in variant.tiles] + list(self.file.notes)
        if self.moved:
            notes.append(
                f"Captured on {self.file.device}: its ops, dtypes and workspaces are kept, and only priced anew."
            )
        report = GraphReport(
            self.file.name,
            variant.graph,
            plan,
            self.candidates.baseline,
            self.candidates.untiled.graph,
            self.candidates.variants,
            plan.peak_bytes if choice else self.file.plan.peak_bytes,
            budget,
            self.device.name,
            calls,
            tuple(notes),
            variant.tiles,
        )
        try:
            report.playback, report.baseline_playback  # noqa: B018 (both run the checker)
        except InvalidPlanError as error:
            fault = str(error).partition(": ")[2]
            raise RematError(f"{self.path} is damaged: its graph cannot be run safely, since {fault}.") from None
        return report


@dataclass
class CapturedStep:
    graphs: dict[int, Captured]
    stages: list[Stage]
    file: StepFile | None  # None where the order of the calls was not captured

    @cached_property
    def calls(self) -> Counter[object]:
        return Counter(stage.graph for stage in self.stages if stage.graph is not None)

    def peak(self, plans: dict[int, Plan]) -> int:
        if self.calls.total() == 1:
            return max(plan.peak_bytes for plan in plans.values())
        return step_peak(self.stages, {number: Cost.of(plan) for number, plan in plans.items()})

    def choices(self, budget: int | None) -> dict[int, Choice]:
        """The fastest plans that fit, or else the lowest."""
        if self.calls.total() == 1:
            ((number, graph),) = self.graphs.items()
            return {number: (budget is not None and graph.candidates.within(budget)) or graph.candidates.lowest()}
        step = StepCandidates(self.stages, {number: Part(graph.candidates) for number, graph in self.graphs.items()})
        return ((budget is not None and step.within(budget)) or step.lowest()).choices

    def choices_beside_slack(self, capacity: Capacity) -> tuple[dict[int, Choice], int]:
        """The same on a GPU, whose slack depends on the plans. Also returns the budget that their slack leaves."""
        while True:
            choices = self.choices(capacity.left)
            requests = {number: requests_of(variant.graph, plan) for number, (variant, plan) in choices.items()}
            calls = [requests[stage.graph] for stage in self.stages if stage.graph is not None]
            peak = self.peak({number: choice.plan for number, choice in choices.items()})
            if not (lower := capacity.lowered_for(peak, calls)):
                return choices, capacity.with_slack_for(calls).left
            capacity = lower


def _load(path: Path, device: Device | None) -> CapturedStep:
    if path.name == STEP_FILE or (path / STEP_FILE).exists():
        directory = path if path.is_dir() else path.parent
        file = read(directory / STEP_FILE, StepFile)
        stages = [
            Stage(
                s.graph,
                Cost(s.forward_peak_bytes, s.held_bytes, s.backward_peak_bytes + s.waiting_bytes),
                output_bytes=s.left_bytes,
            )
            for s in file.stages
        ]
        numbers = dict.fromkeys(stage.graph for stage in file.stages if stage.graph is not None)
        return CapturedStep({n: Captured(graph_path(directory, n), device) for n in numbers}, stages, file)
    paths = graphs_in(path) if path.is_dir() else [path]
    if not paths:
        raise RematError(f"{path} holds no graph-*.json. The `capture` option writes them at a model's first step.")
    graphs = {number: Captured(file, device) for number, file in enumerate(paths)}
    return CapturedStep(graphs, [Stage(n, output_bytes=_left_bytes(graph)) for n, graph in graphs.items()], None)


def _left_bytes(graph: Captured) -> int:
    values = read_tiling(graph.path, graph.file, 0).values
    return sum(value.bytes for value in values if value.kind in (Kind.OUTPUT, Kind.GRADIENT))


def analyze_files(
    path: Path,
    budget: Budget | None,
    device: Device | None,
    optimizer: Optimizer = Optimizer.ADAMW,
    loop: Loop | None = None,
) -> Report:
    """With the live run's budget and device, which are the defaults, this gives the live run's plans."""
    step = _load(path, device)
    first = next(iter(step.graphs.values()))
    whole = step.file if step.file and step.calls.total() > 1 else first.file
    for graph in step.graphs.values():
        if budget is None and not graph.moved:
            graph.live_choice  # noqa: B018 (refuses a damaged plan before other tilings take up memory)
    if budget is None and device and device.memory_bytes:
        budget = Budget("auto")
    elif budget is None:
        budget = Budget("min") if whole.budget_bytes is None else Budget("bytes", whole.budget_bytes)
    trained = [Parameter(whole.trained_bytes // 4, 4)]
    occupancy = Occupancy(first.device, budget, optimizer, loop or Loop.PLAIN, whole.resident_bytes, trained)
    baseline = step.peak({number: graph.candidates.baseline for number, graph in step.graphs.items()})
    capacity = occupancy.planned_capacity
    limit = occupancy.step_budget().on(capacity).of(baseline).bytes
    as_live = limit == whole.budget_bytes and not any(graph.moved for graph in step.graphs.values())
    if as_live:
        choices: dict[int, Choice] = {}
    elif capacity and capacity.allocator:
        choices, limit = step.choices_beside_slack(capacity)
    else:
        choices = step.choices(limit)
    graphs = {n: graph.report(choices.get(n), limit, step.calls[n]) for n, graph in step.graphs.items()}
    peak = step.peak({number: graph.plan for number, graph in graphs.items()})
    if as_live and (step.file or len(graphs) == 1):
        peak = whole.peak_bytes if isinstance(whole, StepFile) else whole.plan.peak_bytes
    unordered = len(graphs) > 1 and not step.file
    notes = (f"There is no {STEP_FILE}, so the graphs are taken to run once each, in order.",) * unordered
    report = Report(tuple(graphs.values()), peak, baseline, limit, notes)
    return occupancy.added_to(report, f"{path} on {first.device.name}", peak)
