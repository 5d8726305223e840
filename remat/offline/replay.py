"""Plans captured graphs again, for another budget or device. This needs no torch."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from remat.errors import RematError
from remat.offline.device import Occupancy, device_named
from remat.options import Budget
from remat.plan.allot import Allotment, Offer, Stage, step_peak
from remat.plan.audit import Requests
from remat.plan.check import InvalidPlanError, check
from remat.plan.cost import priced
from remat.plan.devices import Device
from remat.plan.fragmentation import requests_of
from remat.plan.graph import Action, Graph, Instruction, Kind, Plan
from remat.plan.memory import replanned_for
from remat.plan.search import Frontier
from remat.reporting.model import GraphReport, Report, Tiling
from remat.serialize.graph_file import STEP_FILE, graph_of, graph_path, read
from remat.serialize.schema import GraphFile, StepFile
from remat.step.room import Room, in_bytes

Choice = tuple[Tiling, Plan]


class Captured:
    """One graph file, priced for a device."""

    def __init__(self, path: Path, device: Device | None) -> None:
        self.path, self.file = path, read(path, GraphFile)
        self.device = device or device_named(self.file.device)
        self.moved = self.device.name != self.file.device
        self.tiling = cache(self._tiling)

    def _tiling(self, place: int) -> Tiling:
        record = self.file.tilings[place]
        graph = graph_of(record)
        if self.moved:
            values = graph.values
            if self.file.device == "cpu":  # a GPU's sizes are rounded already
                values = tuple(replace(value, bytes=self.device.allocation(value.bytes)) for value in values)
            graph = priced(Graph(values, graph.ops), self.device, self.file.offload_to_host)
        return Tiling(record.tiles, Frontier(graph))

    def tilings(self) -> "map[Tiling]":
        return map(self.tiling, range(len(self.file.tilings)))

    @property
    def baseline(self) -> Plan:
        return self.tiling(0).frontier.baseline

    @cached_property
    def live_choice(self) -> Choice:
        tiling = self.tiling(self.file.plan.tiling)
        steps = tuple(Instruction(Action(action), subject) for action, subject in self.file.plan.steps)
        try:
            plan = replanned_for(tiling.frontier.graph, Plan(steps, 0, 0, 0, 0, 0, 0))
            check(tiling.frontier.graph, replace(plan, schedule=steps))
        except (InvalidPlanError, LookupError, ValueError):
            raise RematError(f"{self.path} is damaged: its plan is not a plan for its graph.") from None
        return tiling, plan

    def within(self, budget: int | None) -> Choice:
        """The fastest plan that fits, in the fewest tiles; or else the lowest."""
        for tiling in self.tilings():
            if budget is not None and (plan := tiling.frontier.within(budget)):
                return tiling, plan
        return min(((tiling, tiling.frontier.lowest) for tiling in self.tilings()), key=lambda c: c[1].peak_bytes)

    def choices(self, tiled: bool) -> list[Choice]:
        """For a part of a step, where what a graph holds for its backward matters as much as its peak."""
        choices = []
        for tiling in self.tilings() if tiled else [self.tiling(0)]:
            in_step = Frontier(tiling.frontier.graph, tiling.frontier.baseline.peak_bytes)
            choices += [(tiling, plan) for plan in (*tiling.frontier.plans(), *in_step.plans())]
        return choices

    def report(self, choice: Choice | None, budget: int | None, calls: int) -> GraphReport:
        """Of the live run's plan, if no other is given."""
        tiling, plan = choice or self.live_choice
        notes = [f"Tiled {tiles}." for tiles in tiling.tiles] + list(self.file.notes)
        if self.moved:
            notes.append(
                f"Captured on {self.file.device}: its ops, dtypes and workspaces are kept, and only priced anew."
            )
        report = GraphReport(
            self.file.name,
            tiling.frontier.graph,
            plan,
            self.baseline,
            self.tiling(0).frontier.graph,
            self.tilings,
            plan.peak_bytes if choice else self.file.plan.peak_bytes,
            budget,
            self.device.name,
            calls,
            tuple(notes),
            tiling.tiles,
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
        return step_peak(self.stages, {number: Offer.of(plan) for number, plan in plans.items()})

    def share(self, budget: int | None) -> dict[int, Choice]:
        if self.calls.total() == 1:
            return {number: graph.within(budget) for number, graph in self.graphs.items()}
        for tiled in (False, True):
            choices = {number: graph.choices(tiled) for number, graph in self.graphs.items()}
            allotment = Allotment(
                self.stages, {n: [Offer.of(plan) for _, plan in found] for n, found in choices.items()}
            )
            picks = allotment.pick(budget or 0)
            if allotment.peak(picks) <= (budget or 0):
                break
        return {number: found[picks[number]] for number, found in choices.items()}


def _load(path: Path, device: Device | None) -> CapturedStep:
    if path.name == STEP_FILE or (path / STEP_FILE).exists():
        directory = path if path.is_dir() else path.parent
        file = read(directory / STEP_FILE, StepFile)
        stages = [
            Stage(
                s.graph,
                Offer(s.forward_peak_bytes, s.held_bytes, s.backward_peak_bytes),
                output_bytes=s.left_bytes,
                waiting_bytes=s.waiting_bytes,
            )
            for s in file.stages
        ]
        numbers = dict.fromkeys(stage.graph for stage in file.stages if stage.graph is not None)
        return CapturedStep({n: Captured(graph_path(directory, n), device) for n in numbers}, stages, file)
    paths = sorted(path.glob("graph-*.json"), key=lambda p: (len(p.name), p.name)) if path.is_dir() else [path]
    if not paths:
        raise RematError(f"{path} holds no graph-*.json. The `capture` option writes them at a model's first step.")
    graphs = {number: Captured(file, device) for number, file in enumerate(paths)}
    return CapturedStep(graphs, [Stage(n, output_bytes=_left_bytes(graph)) for n, graph in graphs.items()], None)


def _left_bytes(graph: Captured) -> int:
    return sum(value.bytes for value in graph.file.tilings[0].values if value.kind in (Kind.OUTPUT, Kind.GRADIENT))


def analyze_files(path: Path, budget: Budget | None, device: Device | None) -> Report:
    """With the live run's budget and device, which are the defaults, this gives the live run's plans."""
    step = _load(path, device)
    first = next(iter(step.graphs.values()))
    whole = step.file if step.file and step.calls.total() > 1 else first.file
    if budget is None and device and device.memory_bytes:
        budget = Budget("auto")
    elif budget is None:
        budget = Budget("min") if whole.budget_bytes is None else Budget("bytes", whole.budget_bytes)
    occupancy = Occupancy(first.device, budget, whole.resident_bytes, whole.trained_bytes)
    baseline = step.peak({number: graph.baseline for number, graph in step.graphs.items()})
    room = occupancy.planned_room
    limit = in_bytes(occupancy.step_budget(), room, baseline)
    as_live = limit == whole.budget_bytes and not any(graph.moved for graph in step.graphs.values())
    choices = {} if as_live else step.share(limit)
    if room and room.allocator and not as_live:
        choices, limit = _share_with_slack(step, room)
    graphs = {n: graph.report(choices.get(n), limit, step.calls[n]) for n, graph in step.graphs.items()}
    peak = step.peak({number: graph.plan for number, graph in graphs.items()})
    if as_live and (step.file or len(graphs) == 1):
        peak = whole.peak_bytes if isinstance(whole, StepFile) else whole.plan.peak_bytes
    unordered = len(graphs) > 1 and not step.file
    notes = (f"There is no {STEP_FILE}, so the graphs are taken to run once each, in order.",) * unordered
    report = Report(tuple(graphs.values()), peak, baseline, limit, notes)
    return occupancy.added_to(report, f"{path} on {first.device.name}")


def _share_with_slack(step: CapturedStep, room: Room) -> tuple[dict[int, Choice], int]:
    """The plans that fit beside their own slack, or else the lowest, and the budget that this slack leaves."""
    while True:
        choices = step.share(room.left)
        peak = step.peak({number: plan for number, (_, plan) in choices.items()})
        requests: dict[object, Requests] = {n: requests_of(t.frontier.graph, plan) for n, (t, plan) in choices.items()}
        own = room.with_slack_for([requests[stage.graph] for stage in step.stages if stage.graph is not None])
        if peak <= own.left or peak > room.left:
            return choices, own.left
        room = own.below(peak)
