"""Plans captured graphs again, for another budget, device or loop. This needs no torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from remat.errors import RematError
from remat.offline.captured import CapturedStep, Fates, load
from remat.offline.device import Occupancy, peak_of
from remat.offline.loop import Loop, Optimizer
from remat.plan.allot import Stage
from remat.plan.budget import Budget, Capacity
from remat.plan.check import InvalidPlanError
from remat.plan.devices import Device
from remat.plan.fragmentation import requests_of
from remat.plan.gradients import Fate
from remat.plan.graph import Plan
from remat.plan.select import Choice, Part, StepCandidates
from remat.reporting.report import Report, with_accumulated
from remat.serialize.graph_file import STEP_FILE
from remat.serialize.schema import StepFile
from remat.units import size_text

Choices = dict[int, Choice]
NO_SIZES = (
    "A file of version 1 has only the total of the trained parameters. For the optimizer's temporaries and 8-bit "
    "state, each is taken to be like the largest gradient."
)
NO_FATES = (
    "A file of version 1 does not say which gradients can leave the backward early, so all are counted until it ends. "
    "The real peak may be lower by as much as they take. Capture the step again to plan for that."
)


@dataclass
class _Replay:
    step: CapturedStep
    occupancy: Occupancy
    fates: Fates

    @cached_property
    def stages(self) -> list[Stage]:
        return self.step.stages(self.fates)

    @cached_property
    def parts(self) -> dict[int, Part]:
        return {number: Part(graph.candidates(self.fates)) for number, graph in self.step.graphs.items()}

    def peak(self, choices: Choices) -> int:
        return peak_of(self.occupancy.with_hooks(self.stages, choices), _plans(choices))

    def choices(self, budget: int | None) -> Choices:
        """The fastest plans that fit, or else the lowest. As in a live run, they then make room for their hooks."""
        choices = self._within(budget)
        if self.occupancy.loop is not Loop.IN_BACKWARD or budget is None:
            return choices
        stages = self.stages
        while (hooked := self.occupancy.with_hooks(stages, choices)) != stages:
            if StepCandidates(hooked, self._frozen(choices)).within(budget):
                break
            stages, candidates = hooked, StepCandidates(hooked, self.parts)
            choices = (candidates.within(budget) or candidates.lowest()).choices
        return choices

    def _frozen(self, choices: Choices) -> dict[int, Part]:
        return {number: Part(self.parts[number].candidates, frozen=choice) for number, choice in choices.items()}

    def _within(self, budget: int | None) -> Choices:
        if self.step.calls.total() == 1:
            ((number, part),) = self.parts.items()
            return {number: (budget is not None and part.within(budget)) or part.candidates.lowest()}
        step = StepCandidates(self.stages, self.parts)
        return ((budget is not None and step.within(budget)) or step.lowest()).choices

    def choices_beside_slack(self, capacity: Capacity) -> tuple[Choices, int]:
        """The same on a GPU, whose slack depends on the plans. Also returns the budget that their slack leaves."""
        while True:
            choices = self.choices(capacity.left)
            requests = {number: requests_of(variant.graph, plan) for number, (variant, plan) in choices.items()}
            calls = [requests[stage.graph] for stage in self.stages if stage.graph is not None]
            if not (lower := capacity.lowered_for(self.peak(choices), calls)):
                return choices, capacity.with_slack_for(calls).left
            capacity = lower

    def gain_from_adding(self, choices: Choices) -> int:
        """By how much later micro-batches peak lower than a first one, whose plans keep the gradients."""
        if self.occupancy.loop is not Loop.ACCUMULATE or self.fates.for_the_job:
            return 0
        later, graphs = self.fates._replace(for_the_job=True), self.step.graphs
        plans = {n: graphs[n].replanned(variant.number, plan, later).plan for n, (variant, plan) in choices.items()}
        return self.peak(choices) - peak_of(self.step.stages(later), plans)

    def is_live(self, limit: int | None) -> bool:
        """Whether this is the job that was captured. Hooks that are asked for may run another optimizer."""
        return (
            limit == self.step.whole.budget_bytes
            and self.occupancy.loop is self.step.live_loop
            and self.fates.loop is not Loop.IN_BACKWARD
            and all(
                not graph.moved
                and graph.released(graph.live_tiling, self.fates) == graph.released(graph.live_tiling, graph.live_fates)
                for graph in self.step.graphs.values()
            )
        )

    def report(self, budget: Budget) -> tuple[Report, int]:
        """Also the peak of its last micro-batch."""
        step, whole, capacity = self.step, self.step.whole, self.occupancy.planned_capacity
        baseline = peak_of(self.stages, {number: part.candidates.baseline for number, part in self.parts.items()})
        limit = budget.on(capacity).of(baseline).bytes
        if is_live := self.is_live(limit):
            choices = {number: graph.live_choice for number, graph in step.graphs.items()}
        elif capacity and capacity.allocator:
            choices, limit = self.choices_beside_slack(capacity)
        else:
            choices = self.choices(limit)
        graphs = []
        for number, graph in step.graphs.items():
            own = graph.file.plan.peak_bytes if is_live else choices[number].plan.peak_bytes
            graphs.append(graph.report(choices[number], self.fates, own, limit, step.calls[number]))
        peak = self.peak(choices)
        if is_live and (step.file or len(graphs) == 1):
            peak = whole.peak_bytes if isinstance(whole, StepFile) else whole.plan.peak_bytes
        report = Report(tuple(graphs), peak, baseline, limit, self._notes())
        return with_accumulated(report, _accumulated(step, self.fates)), max(peak - self.gain_from_adding(choices), 0)

    def _notes(self) -> tuple[str, ...]:
        step, notes = self.step, []
        if len(step.graphs) > 1 and not step.file:
            notes.append(f"There is no {STEP_FILE}, so the graphs are taken to run once each, in order.")
        if step.whole.version == 1:
            notes += [NO_SIZES, NO_FATES] if self.fates.loop else [NO_SIZES]
        elif self.fates.loop and not any(record.fates for record in step.gradients):
            notes.append("No backward had run when this was captured, so no parameter is taken to be shared.")
        if self.fates.loop and (buffered := step.bytes_with(Fate.BUFFERED, self.fates)):
            notes.append(
                f"{size_text(buffered)} of gradients are not freed as they leave: in the captured step, several calls "
                "shared them or `autograd.grad` returned them."
            )
        return tuple(notes)


def _plans(choices: Choices) -> dict[int, Plan]:
    return {number: choice.plan for number, choice in choices.items()}


def _accumulated(step: CapturedStep, fates: Fates) -> int:
    return step.bytes_with(Fate.ADDED, fates) if fates.for_the_job else 0


def _live_budget(step: CapturedStep, fates: Fates) -> Budget:
    """What was set aside for accumulated gradients is given back, and what these fates accumulate is set aside."""
    if (size := step.whole.budget_bytes) is None:
        return Budget("min")
    return Budget("bytes", max(size + _accumulated(step, step.first.live_fates) - _accumulated(step, fates), 0))


def analyze_files(
    path: Path,
    budget: Budget | None,
    device: Device | None,
    optimizer: Optimizer = Optimizer.ADAMW,
    loop: Loop | None = None,
) -> Report:
    """With the live run's budget, device and loop, which are the defaults, this gives the live run's plans."""
    step = load(path, device)
    for graph in step.graphs.values():
        if budget is None and not graph.moved:
            graph.live_choice  # noqa: B018 (refuses a damaged plan before other tilings take up memory)
    if budget is None and device and device.memory_bytes:
        budget = Budget("auto")
    fates = Fates(loop, budget.is_for_the_job if budget else step.first.live_fates.for_the_job)
    budget, device, loop = budget or _live_budget(step, fates), step.first.device, loop or step.live_loop
    occupancy = Occupancy(device, budget, optimizer, loop, step.whole.resident_bytes, step.trained())
    fates = fates if occupancy.step_budget() == budget else fates._replace(for_the_job=False)
    try:
        report, peak = _Replay(step, occupancy, fates).report(occupancy.step_budget())
        return occupancy.added_to(report, f"{path} on {device.name}", peak)
    except InvalidPlanError as error:
        fault = str(error).partition(": ")[2]
        raise RematError(f"{path} is damaged: its graph cannot be run safely, since {fault}.") from None
