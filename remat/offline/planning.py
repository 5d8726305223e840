"""Plans a step's plain graphs for one budget, optimizer and loop. This needs no torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from remat.offline.checkpointing import checkpointed
from remat.offline.device import Occupancy
from remat.offline.loop import Optimizer, TrainingLoop
from remat.offline.step import GradientPolicy, PlainStep
from remat.plan.budget import Budget, Limit, limit_of
from remat.plan.candidates import Choice
from remat.plan.graph import Plan
from remat.plan.step import Choices, StepModel, StepPlan, plan_step, plans_of
from remat.reporting.messages import capacity_note
from remat.reporting.model import Outcome, flops_run, merged
from remat.reporting.report import Report, with_accumulated
from remat.reporting.summary import fits, share
from remat.util.stack import with_stack_space

FRONTIER_LIMITS = 10  # A step of several calls is planned at this many limits, to show its frontier.


def reported_peak(model: StepModel, plans: Mapping[int, Plan]) -> int:
    """Return the step's peak as a report gives it. For a step of one call, that is its graph's own peak."""
    return max(plan.peak_bytes for plan in plans.values()) if len(model.calls) == 1 else model.peak(plans)


class Planning:
    """The plans of a step for one budget, optimizer and loop. No search runs until its result is asked for."""

    def __init__(self, step: PlainStep, budget: Budget, optimizer: Optimizer, loop: TrainingLoop, subject: str) -> None:
        self.step, self.subject = step, subject
        self.occupancy = Occupancy(step.device, budget, optimizer, loop, step.resident_bytes, step.trained)
        self.budget = self.occupancy.step_budget()
        self.policy = GradientPolicy(loop, self.budget.is_for_the_job)

    @cached_property
    def model(self) -> StepModel:
        return self.step.model(self.policy)

    @cached_property
    def limit(self) -> Limit:
        """Return what the budget comes to, before any slack for a plan is set aside."""
        return limit_of(self.budget, self.model.baseline_peak, self.occupancy.planned_capacity)

    @cached_property
    def selected(self) -> StepPlan:
        return self.select()

    def select(self) -> StepPlan:
        return with_stack_space(self._planned, self.limit)

    def _planned(self, limit: Limit) -> StepPlan:
        """Return the step's plans within a limit.

        What an optimizer takes in hooks depends on the plans. As in a live run, they are chosen again to make room for
        it.
        """
        model, found = self.model, plan_step(self.model, limit)
        while (hooked := self._with_hooks(model, found.choices)).stages != model.stages:
            if limit.bytes is not None and (
                not found.fits or hooked.peak(plans_of(found.choices)) <= (found.limit.bytes or 0)
            ):
                break
            model, found = hooked, plan_step(hooked, limit)
            if limit.bytes is None:
                break
        return found

    def _with_hooks(self, model: StepModel, choices: Choices) -> StepModel:
        return replace(model, stages=self.occupancy.with_hooks(model.stages, choices))

    def peak(self, choices: Choices) -> int:
        return reported_peak(self._with_hooks(self.model, choices), plans_of(choices))

    def _last_peak(self, choices: Choices) -> int:
        """Return the peak of the last micro-batch, without the accumulated gradients.

        That micro-batch frees each gradient that it adds, even if its plans were made to keep them.
        """
        if self.occupancy.loop is not TrainingLoop.ACCUMULATE or self.policy.for_the_job:
            return max(self.peak(choices), self.model.peak(plans_of(choices)))
        later = self.policy._replace(for_the_job=True)
        replanned = cache(
            lambda number, choice: self.step.graphs[number].replanned(choice.variant.number, choice.plan, later)
        )
        plans = {index: replanned(self.model.stages[index].graph, choice).plan for index, choice in choices.items()}
        return self.step.model(later).peak(plans)

    def peaks(self) -> tuple[int, dict[int, int]]:
        """Return the step's peak, and each call's peak by the index of its stage."""
        choices = self.selected.choices
        return self.peak(choices), {index: choice.plan.peak_bytes for index, choice in choices.items()}

    def notes(self) -> Sequence[str]:
        return self.step.notes

    @cached_property
    def report(self) -> Report:
        """Return the report of the selected plans. If no plans fit, those are the ones with the lowest peak."""
        (choices, _, limit), (peak, own), step, model = self.selected, self.peaks(), self.step, self.model
        counts = Counter((model.stages[index].graph, choice, own[index]) for index, choice in sorted(choices.items()))
        graphs = [
            merged(
                [
                    graph.report(c, self.policy, size, limit.bytes, calls)
                    for (n, c, size), calls in counts.items()
                    if n == number
                ]
            )
            for number, graph in step.graphs.items()
        ]
        baseline = reported_peak(model, {index: part.candidates.baseline for index, part in model.calls.items()})
        notes = (*([capacity_note(limit.capacity)] if limit.capacity else []), *self.notes())
        report = Report(tuple(graphs), peak, baseline, limit.bytes, notes)
        report = with_accumulated(report, step.accumulated_bytes(self.policy))
        # A captured peak is that of the compiled code, which may differ from the plans'.
        last = max(self._last_peak(choices) + peak - self.peak(choices), 0)
        capacity = limit.capacity if limit.capacity and limit.capacity.basis[0] else None
        report = self.occupancy.added_to(report, self.subject, last, _in_order(choices), capacity)
        frontier = None if report.is_one_call else cache(self._frontier)
        return replace(report, analysis=replace(report.analysis, checkpointing=self._checkpointing, frontier=frontier))

    def _outcome(self, choices: Choices) -> Outcome:
        untiled = [part.candidates for part in self.model.calls.values()]
        seconds = sum(candidates.baseline.seconds for candidates in untiled)
        flops = sum(op.flops for candidates in untiled for op in candidates.untiled.graph.ops)
        return Outcome(
            self.peak(choices) + self.step.accumulated_bytes(self.policy),
            share(sum(plan.seconds for _, plan in choices.values()) - seconds, seconds),
            share(sum(flops_run(variant.graph, plan) for variant, plan in choices.values()) - flops, flops),
        )

    @cached_property
    def _checkpointing(self) -> Outcome | None:
        return self._outcome(choices) if (choices := checkpointed(self.model)) else None

    def _frontier(self) -> list[tuple[Outcome, bool]]:
        """Return the step's figures at a range of limits, each with whether its plans have tiles."""
        lowest = with_stack_space(plan_step, self.model, Limit())
        limits = np.geomspace(max(lowest.peak_bytes, 1), max(self.model.baseline_peak, 1), FRONTIER_LIMITS)[1:]
        found = [lowest, *(plan_step(self.model, Limit(round(limit))) for limit in limits)]
        return [(self._outcome(each.choices), any(c.variant.tiles for c in each.choices.values())) for each in found]

    @cached_property
    def lowest(self) -> Choices:
        """Return the plans with the lowest peaks that the budget can lead to.

        A budget that is a share grows with the step, so it never calls for lower plans than the selected ones.
        """
        return (self.selected if self.budget.kind == "share" else with_stack_space(self._planned, Limit())).choices

    def spare_bytes(self) -> int:
        """Return the bytes that the lowest plans leave of the budget or of the device, whichever is less.

        The result is negative if the job does not fit.
        """
        occupancy, choices, spare = self.occupancy, self.lowest, []
        capacity = occupancy.capacity and occupancy.with_slack(occupancy.capacity, _in_order(choices))
        if not self.budget.is_relative:
            spare.append(
                (replace(self.limit, capacity=self.limit.capacity and capacity).bytes or 0) - self.peak(choices)
            )
        if capacity:
            memory = occupancy.memory(self._last_peak(choices), _in_order(choices), capacity)
            spare.append(capacity.total - memory.total_bytes)
        least = min(spare, default=0)
        return max(least, 0) if fits(self.report) else min(least, -1)

    def could_fit(self) -> bool:
        """Return whether the job would fit if the step took nothing but its gradients. This searches for no plan."""
        occupancy = self.occupancy
        gradients = 0 if occupancy.loop is TrainingLoop.IN_BACKWARD else occupancy.trained_bytes
        if occupancy.budget.kind == "bytes" and gradients > occupancy.budget.amount:
            return False
        return occupancy.memory(gradients - occupancy.accumulated_bytes, [], occupancy.capacity).fits


def _in_order(choices: Choices) -> list[Choice]:
    return [choices[index] for index in sorted(choices)]
