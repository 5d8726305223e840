"""Plans a step's plain graphs for one budget, optimizer and loop. This needs no torch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from remat.offline.device import Occupancy
from remat.offline.loop import Loop, Optimizer
from remat.offline.step import Fates, PlainStep
from remat.plan.allot import Cost, Stage, step_peak
from remat.plan.budget import Budget, Capacity
from remat.plan.graph import Plan
from remat.plan.select import Choice, Part, StepCandidates
from remat.reporting.messages import capacity_note
from remat.reporting.report import Report, with_accumulated
from remat.reporting.summary import fits
from remat.step.records import NEGLIGIBLE
from remat.util.stack import with_stack_space

Choices = dict[int, Choice]  # by the graph's number


class Selected(NamedTuple):
    choices: Choices
    budget: Budget  # with what its bytes come from


def peak_of(stages: Sequence[Stage], plans: Mapping[int, Plan]) -> int:
    """As a report counts it: a step of one call goes by its graph's own peak."""
    if sum(stage.graph is not None for stage in stages) == 1:
        return max(plan.peak_bytes for plan in plans.values())
    return _peak_with_uncompiled_code(stages, plans)


def _peak_with_uncompiled_code(stages: Sequence[Stage], plans: Mapping[int, Plan]) -> int:
    return step_peak(stages, {number: Cost.of(plan) for number, plan in plans.items()})


def _plans(choices: Choices) -> dict[int, Plan]:
    return {number: choice.plan for number, choice in choices.items()}


class Planning:
    """Nothing is searched until it is asked for."""

    def __init__(self, step: PlainStep, budget: Budget, optimizer: Optimizer, loop: Loop, subject: str) -> None:
        self.step, self.subject = step, subject
        self.occupancy = Occupancy(step.device, budget, optimizer, loop, step.resident_bytes, step.trained)
        self.fates = Fates(loop, self.occupancy.step_budget().is_for_the_job)

    @cached_property
    def stages(self) -> list[Stage]:
        return self.step.stages(self.fates)

    @cached_property
    def parts(self) -> dict[int, Part]:
        return {number: Part(graph.candidates(self.fates)) for number, graph in self.step.graphs.items()}

    @cached_property
    def budget(self) -> Budget:
        """Before any slack for a plan."""
        baseline = StepCandidates(self.stages, self.parts).baseline_peak()
        return self.occupancy.step_budget().on(self.occupancy.planned_capacity).of(baseline)

    @cached_property
    def selected(self) -> Selected:
        return self.select()

    def select(self) -> Selected:
        """On a GPU, the slack depends on the plans, and they on what it leaves."""
        budget = self.budget
        while True:
            choices = with_stack_space(self._choices, budget.bytes)
            if not (capacity := budget.capacity) or not capacity.allocator:
                return Selected(choices, budget)
            beside = self._with_slack(capacity, choices)
            if not (lower := capacity.lowered_for(self._whole_peak(choices), *beside.basis)):
                return Selected(choices, budget.on(beside))
            budget = budget.on(lower)

    def _choices(self, budget: int | None) -> Choices:
        """The fastest plans that fit, or else the lowest. As in a live run, they then make room for other code."""
        stages, choices = self.stages, self._within(budget)
        own = peak_of(stages, _plans(choices))
        if budget is None:
            stages = self.occupancy.with_hooks(stages, choices)
            is_alone = _peak_with_uncompiled_code(stages, _plans(choices)) <= own * (1 + NEGLIGIBLE)
            return choices if is_alone else StepCandidates(stages, self.parts).lowest().choices
        if own > budget:
            return choices
        while (
            _peak_with_uncompiled_code(stages := self.occupancy.with_hooks(stages, choices), _plans(choices)) > budget
        ):
            candidates = StepCandidates(stages, self.parts)
            if not (selection := candidates.within(budget)):
                return candidates.lowest().choices
            choices = selection.choices
        return choices

    def _within(self, budget: int | None) -> Choices:
        if self.step.calls.total() == 1:
            ((number, part),) = self.parts.items()
            return {number: (budget is not None and part.within(budget)) or part.candidates.lowest()}
        step = StepCandidates(self.stages, self.parts)
        return ((budget is not None and step.within(budget)) or step.lowest()).choices

    def _calls(self, choices: Choices) -> list[Choice]:
        return [choices[stage.graph] for stage in self.stages if stage.graph is not None]

    def _with_slack(self, capacity: Capacity, choices: Choices) -> Capacity:
        return self.occupancy.with_slack(capacity, self._calls(choices))

    def peak(self, choices: Choices) -> int:
        return peak_of(self.occupancy.with_hooks(self.stages, choices), _plans(choices))

    def _whole_peak(self, choices: Choices) -> int:
        return max(self.peak(choices), _peak_with_uncompiled_code(self.stages, _plans(choices)))

    def _last_peak(self, choices: Choices) -> int:
        """Of the last micro-batch. It frees the gradients that it adds, even if its plans are made to keep them."""
        if self.occupancy.loop is not Loop.ACCUMULATE or self.fates.for_the_job:
            return self._whole_peak(choices)
        later, graphs = self.fates._replace(for_the_job=True), self.step.graphs
        plans = {n: graphs[n].replanned(variant.number, plan, later).plan for n, (variant, plan) in choices.items()}
        return _peak_with_uncompiled_code(self.step.stages(later), plans)

    def peaks(self) -> tuple[int, dict[int, int]]:
        """The step's, and each graph's."""
        choices = self.selected.choices
        return self.peak(choices), {number: choice.plan.peak_bytes for number, choice in choices.items()}

    def notes(self) -> Sequence[str]:
        return self.step.notes

    @cached_property
    def report(self) -> Report:
        """Where no plan fits, it has the lowest."""
        (choices, budget), (peak, own), step = self.selected, self.peaks(), self.step
        graphs = [g.report(choices[n], self.fates, own[n], budget.bytes, step.calls[n]) for n, g in step.graphs.items()]
        baseline = peak_of(self.stages, {number: part.candidates.baseline for number, part in self.parts.items()})
        notes = (*([capacity_note(budget.capacity)] if budget.capacity else []), *self.notes())
        report = Report(tuple(graphs), peak, baseline, budget.bytes, notes)
        report = with_accumulated(report, step.accumulated_bytes(self.fates))
        # A captured peak is that of the compiled code, which may differ from the plans'.
        last = max(self._last_peak(choices) + peak - self.peak(choices), 0)
        capacity = budget.capacity if budget.capacity and budget.capacity.basis[0] else None
        return self.occupancy.added_to(report, self.subject, last, self._calls(choices), capacity)

    @cached_property
    def lowest(self) -> Choices:
        """That the budget may lead to. A share does not bend to a limit, as the other budgets do."""
        return self.selected.choices if self.budget.kind == "share" else with_stack_space(self._choices, None)

    def spare_bytes(self) -> int:
        """Of the budget or of the device, whichever has less, with the lowest plans. Negative if it does not fit."""
        occupancy, choices, spare = self.occupancy, self.lowest, []
        capacity = occupancy.capacity and self._with_slack(occupancy.capacity, choices)
        if not self.budget.is_relative:
            spare.append((self.budget.on(self.budget.capacity and capacity).bytes or 0) - self.peak(choices))
        if capacity:
            memory = occupancy.memory(self._last_peak(choices), self._calls(choices), capacity)
            spare.append(capacity.total - memory.total_bytes)
        least = min(spare, default=0)
        return max(least, 0) if fits(self.report) else min(least, -1)

    def could_fit(self) -> bool:
        """If the step took nothing but its gradients. This searches for no plan."""
        occupancy = self.occupancy
        gradients = 0 if occupancy.loop is Loop.IN_BACKWARD else occupancy.trained_bytes
        if occupancy.budget.kind == "bytes" and gradients > occupancy.budget.amount:
            return False
        return occupancy.memory(gradients - occupancy.accumulated_bytes, [], occupancy.capacity).fits
