"""The model of a step, and the one function that picks its plans, for a live run and for an analysis alike."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from remat.plan.budget import Limit
from remat.plan.candidates import Candidates, Choice, Search
from remat.plan.graph import Action, Plan
from remat.plan.memory.fragmentation import requests_of
from remat.plan.search.allotment import CallGroup, allot
from remat.plan.stages import NOTHING, CallCost, Moment, Moments, Stage

# Uncompiled code that takes at most this share of the limit is not worth a search for plans that hold little.
NEGLIGIBLE = 1 / 128
MOST_GROUPS = 64  # Beyond this many calls, neighbours share a plan, which bounds the time of choosing.

Choices = dict[int, Choice]  # Each call has one choice, under the index of its stage.


@dataclass(frozen=True)
class SizedGraph:
    """One graph of a step at one set of sizes."""

    candidates: Candidates
    growth: float = 1  # Its real inputs are expected to be larger by this factor, and to need another trace.

    def cost(self, plan: Plan) -> CallCost:
        if self.growth == 1:
            return CallCost.of(plan)
        forward, held, backward, seconds = (size * self.growth for size in CallCost.of(plan))
        gradients = self.candidates.untiled.parameter_gradient_bytes  # These do not grow with the inputs.
        return CallCost(forward, held, max(backward - gradients * (self.growth - 1), held), seconds)

    def cost_with_host(self, choice: Choice) -> CallCost:
        """Return a plan's cost, with no less than the host's time, which larger inputs do not lengthen."""
        cost = self.cost(choice.plan)
        return cost._replace(seconds=max(cost.seconds, self.candidates.seconds(choice)))


@dataclass(frozen=True)
class StepModel:
    """All that decides the plans of a step, as plain data."""

    parts: Mapping[int, SizedGraph]  # Stages name these by their numbers.
    stages: Sequence[Stage]
    # Stages that this leaves out are taken to run forward in order, and then backward in reverse.
    order: Sequence[Moment] = ()
    start: int = 0  # The moments before this one are past, so no plan can change their memory.
    chosen: Mapping[int, Plan] = field(default_factory=dict)  # The calls that have been made keep these plans.
    held_bytes: int = 0  # The calls of earlier steps that are still in flight hold these bytes.
    sizes_change: bool = False
    # This is set if more may follow than the stages show. Each call then takes the plan that holds least, unless the
    # fastest plans take no more than this share of the limit.
    share_for_a_guess: float | None = None
    may_stand_alone: bool = True  # If the step has one call, that call may be planned by its own peak alone.

    @cached_property
    def calls(self) -> dict[int, SizedGraph]:
        return {index: self.parts[stage.graph] for index, stage in enumerate(self.stages) if stage.graph is not None}

    @cached_property
    def moments(self) -> Moments:
        return Moments(self.stages, self.order, self.start)

    def peak(self, plans: Mapping[int, Plan]) -> int:
        """Return the step's peak, given the plan of each call that has none yet."""
        costs = {index: self.calls[index].cost(plan) for index, plan in {**self.chosen, **plans}.items()}
        return self.held_bytes + self.moments.peak(costs)

    @cached_property
    def baseline_peak(self) -> int:
        """Return the peak of the whole step with nothing recomputed."""
        costs = {index: part.cost(part.candidates.baseline) for index, part in self.calls.items()}
        return (Moments(self.stages, self.order) if self.start else self.moments).peak(costs)

    def compiled_only(self) -> "StepModel":
        """Return the model without the memory that no plan decides."""
        return replace(self, stages=[replace(stage, fixed=NOTHING) for stage in self.stages], held_bytes=0)


class StepPlan(NamedTuple):
    choices: Choices  # The calls that had a plan already are left out.
    peak_bytes: int
    limit: Limit  # On a GPU, the limit allows for the allocator's slack under these plans.

    @property
    def fits(self) -> bool:
        return self.limit.bytes is None or self.peak_bytes <= self.limit.bytes


def plans_of(choices: Choices) -> dict[int, Plan]:
    return {index: choice.plan for index, choice in choices.items()}


def plan_step(model: StepModel, limit: Limit, finds_slack: bool = True) -> StepPlan:
    """Return the fastest plans that keep a step within a limit, or else the plans with the lowest peak.

    On a GPU the allocator's slack depends on the plans, and the plans depend on what the slack leaves. Finding it is
    slow, so a caller that has found it for a larger step can keep that by passing `finds_slack=False`.
    """
    while True:
        choices = _PlanChooser(model, limit.bytes).choose()
        peak, capacity = model.peak(plans_of(choices)), limit.capacity
        if not (finds_slack and capacity and capacity.allocator):
            return StepPlan(choices, peak, limit)
        requests = {choice: requests_of(choice.variant.graph, choice.plan) for choice in set(choices.values())}
        beside = capacity.with_slack_for([requests[choices[index]] for index in sorted(choices)], model.sizes_change)
        if not (lower := capacity.lowered_for(peak, beside)):
            return StepPlan(choices, peak, replace(limit, capacity=beside))
        limit = replace(limit, capacity=lower)


class _PlanChooser:
    def __init__(self, model: StepModel, limit: int | None) -> None:
        self.model, self.limit = model, limit
        self.open = {index: part for index, part in model.calls.items() if index not in model.chosen}

    def choose(self) -> Choices:
        model, limit, share = self.model, self.limit, self.model.share_for_a_guess
        fastest = {index: part.candidates.fastest() for index, part in self.open.items()}
        if not fastest or (limit is not None and self._peak(fastest) <= limit * (1 if share is None else share)):
            return fastest
        is_alone = len(model.calls) == 1 and not model.start and model.may_stand_alone
        if share is not None and not (is_alone and limit is None):
            return self._holding_least(is_alone)
        return (is_alone and self._by_its_own_peak()) or self._together(Search.TILED)

    def _peak(self, choices: Choices) -> int:
        return self.model.peak(plans_of(choices))

    def _by_its_own_peak(self) -> Choices | None:
        """Return the plan of a step's one call, unless it has to make room for the code around it."""
        ((index, part),), limit = self.open.items(), self.limit
        within = None if limit is None else part.candidates.within(limit - self.model.held_bytes)
        choice = within or part.candidates.lowest()
        own, whole = choice.plan.peak_bytes + self.model.held_bytes, self._peak({index: choice})
        if limit is not None and (not within or whole <= limit):
            return {index: choice}
        if whole - own > NEGLIGIBLE * (limit or own):
            return None
        if limit is not None:
            choice = part.candidates.within(limit - (whole - choice.plan.peak_bytes)) or choice
        return {index: choice}

    def _holding_least(self, is_alone: bool) -> Choices:
        """Return the plans that hold least between their forward and their backward.

        Tiles and offload take long to compile or to run, so a guess has them only if nothing else fits.
        """
        if self.limit is not None:
            choices = self._together(Search.OWN_PEAK if is_alone else Search.UNTILED, holds_least=True)
            if self._peak(choices) <= self.limit:
                return choices
        return (is_alone and self._by_its_own_peak()) or self._together(Search.TILED, holds_least=True)

    def _together(self, search: Search, holds_least: bool = False) -> Choices:
        model, offers = self.model, dict[int | None, tuple[list[Choice], np.ndarray]]()
        members = self._groups()
        for index, *_ in members:
            if (number := model.stages[index].graph) not in offers:
                found = self._worth_offering(self.open[index].candidates.in_step(search), search)
                offers[number] = found, np.array(list(map(self.open[index].cost_with_host, found)), dtype=float)
        groups = [CallGroup(calls, offers[model.stages[calls[0]].graph][1]) for calls in members]
        made: dict[CallCost, list[int]] = {}
        for index, plan in model.chosen.items():
            made.setdefault(model.calls[index].cost(plan), []).append(index)
        groups += [CallGroup(calls, np.array([cost], dtype=float)) for cost, calls in made.items()]
        picks = allot(model.moments, groups, self.limit and self.limit - model.held_bytes, holds_least)
        return {i: offers[model.stages[i].graph][0][pick] for calls, pick in zip(members, picks) for i in calls}

    def _worth_offering(self, choices: list[Choice], search: Search) -> list[Choice]:
        """Return the plans that fit the limit by themselves, and without offload in an untiled search, if there are
        any.

        Even where uncompiled code takes the step over the limit, a plan should not be over it by itself.
        """
        fitting = [choice for choice in choices if choice.plan.peak_bytes <= (self.limit or math.inf)] or choices
        if search is Search.TILED:
            return fitting
        return [choice for choice in fitting if not _offloads(choice.plan)] or fitting

    def _groups(self) -> list[list[int]]:
        groups: dict[object, list[int]] = {}
        size = math.ceil(len(self.open) / MOST_GROUPS)
        for position, index in enumerate(self.open):
            stage = self.model.stages[index]
            groups.setdefault((stage.graph, None if stage.shares_plan else position // size), []).append(index)
        return list(groups.values())


def _offloads(plan: Plan) -> bool:
    actions: Iterable[Action] = (instruction.action for instruction in plan.schedule)
    return Action.STORE in actions
