"""Picks plans for a budget: for one graph, or for all the graphs of a step. Live runs and graph files both use this."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import count
from typing import NamedTuple

from remat.plan.allot import Allotment, Cost, Stage, most_frugal, step_peak
from remat.plan.audit import Footprint
from remat.plan.graph import Graph, Kind, Plan
from remat.plan.search import Frontier

WORTH_TILING = 0.97  # smaller tiles are slower, so they must bring the lowest peak down to this share of what it was
WORTH_MORE_TILES = 0.99  # of a plan's seconds: more tiles take longer to compile, and reorder sums
MOST_USELESS_TILINGS = 2  # in a row: one halving can gain nothing while another region holds the peak

Audits = Mapping[Plan, Footprint]  # what the compiled code of a graph's plans really takes


@dataclass(frozen=True, eq=False)
class Variant:
    """A graph at fixed sizes, in one tiling."""

    graph: Graph
    tiles: tuple[str, ...] = ()  # what is tiled, in words
    number: int = 0  # 0 is untiled, and each later one has smaller tiles

    @cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.graph)

    @cached_property
    def frontier_in_step(self) -> Frontier:
        """Plans that hold little between the forward and the backward, which is when a step's other graphs run."""
        return Frontier(self.graph, self.frontier.baseline.peak_bytes)

    def bytes_of(self, kind: Kind) -> int:
        return sum(value.bytes for value in self.graph.values if value.kind is kind)


class Choice(NamedTuple):
    variant: Variant
    plan: Plan


class Search(Enum):
    """Which of a graph's plans to consider. Each takes longer to find than the one before."""

    FASTEST = auto()
    UNTILED = auto()
    TILED = auto()


@dataclass(frozen=True)
class Candidates:
    """The plans that one graph can have at fixed sizes. They are searched for only when they are asked for."""

    variant: Callable[[int], Variant | None]  # by its number; None past the last

    @property
    def untiled(self) -> Variant:
        return next(self.variants())

    @property
    def baseline(self) -> Plan:
        return self.untiled.frontier.baseline

    def variants(self) -> Iterator[Variant]:
        """Untiled, and then in ever smaller tiles for as long as that makes the lowest plan lower, or faster."""
        best = None
        for number in count():
            if (best and number - best.number > MOST_USELESS_TILINGS) or not (variant := self.variant(number)):
                return
            if not best or _improves(variant.frontier.lowest, best.frontier.lowest):
                yield (best := variant)

    def fastest(self) -> Choice:
        return Choice(self.untiled, self.untiled.frontier.fastest)

    def within(self, budget: int) -> Choice | None:
        """The fastest plan that fits, in ever smaller tiles for as long as that is faster."""
        best = None
        for variant in self.variants():
            plan = variant.frontier.within(budget)
            if best and not (plan and plan.seconds < best.plan.seconds * WORTH_MORE_TILES):
                break
            best = Choice(variant, plan) if plan else None
            if plan and plan.extra_seconds <= plan.seconds * (1 - WORTH_MORE_TILES):
                break
        return best

    def lowest(self) -> Choice:
        *_, variant = self.variants()
        return Choice(variant, variant.frontier.lowest)

    def in_step(self, search: Search) -> list[Choice]:
        """For a graph among others, where what it holds for its backward matters as much as its peak."""
        if search is Search.FASTEST:
            return [self.fastest()]
        variants = self.variants() if search is Search.TILED else [self.untiled]
        return [Choice(v, plan) for v in variants for plan in (*v.frontier.plans(), *v.frontier_in_step.plans())]


def _improves(tiled: Plan, other: Plan) -> bool:
    is_faster = tiled.peak_bytes <= other.peak_bytes and tiled.seconds < other.seconds * WORTH_MORE_TILES
    return is_faster or tiled.peak_bytes <= other.peak_bytes * WORTH_TILING


def footprint_of(plan: Plan) -> Footprint:
    return Footprint(plan.forward_peak_bytes, plan.held_bytes, plan.backward_peak_bytes)


def expected_footprint(plan: Plan, audits: Audits) -> Footprint:
    """What a plan takes once compiled. One that never was may overshoot by as much as any other has."""
    if plan in audits:
        return audits[plan]
    overshoots = [[real - planned for real, planned in zip(found, footprint_of(p))] for p, found in audits.items()]
    return Footprint(*(size + max([0, *over]) for size, *over in zip(footprint_of(plan), *overshoots)))


@dataclass(frozen=True)
class Part:
    """One graph, with what narrows the choice of its plan."""

    candidates: Candidates
    audits: Audits = field(default_factory=dict)
    frozen: Choice | None = None  # the plan that it has to keep
    most_held: float = float("inf")  # between its forward and its backward
    growth: float = 1  # the factor by which its inputs are about to grow
    gradient_bytes: int = 0  # of its parameters, which do not grow with the inputs

    def choices(self, search: Search) -> list[Choice]:
        if self.frozen:
            return [self.frozen]
        return [choice for choice in self.candidates.in_step(search) if choice.plan.held_bytes <= self.most_held]

    def cost(self, plan: Plan) -> Cost:
        forward, held, backward = (size * self.growth for size in expected_footprint(plan, self.audits))
        backward = max(backward - self.gradient_bytes * (self.growth - 1), held)
        return Cost(forward, held, backward, plan.seconds * self.growth)

    def unconstrained(self) -> "Part":
        return Part(self.candidates, growth=self.growth, gradient_bytes=self.gradient_bytes)

    @property
    def overshoot(self) -> int:
        return max([0, *(found.peak_bytes - plan.peak_bytes for plan, found in self.audits.items())])

    def within(self, budget: int) -> Choice | None:
        """By its own peak alone."""
        return self.candidates.within(budget - self.overshoot)

    def most_frugal(self, budget: int | None, search: Search = Search.UNTILED) -> Choice | None:
        """Of the plans whose own peak fits, the one that leaves most for the rest of a step."""
        limit = float("inf") if budget is None else budget - self.overshoot
        fitting = [choice for choice in self.choices(search) if choice.plan.peak_bytes <= limit]
        return fitting[most_frugal([self.cost(choice.plan) for choice in fitting])] if fitting else None


class Selection(NamedTuple):
    choices: dict[int, Choice]  # by the graph's number
    peak: int
    seconds: float


@dataclass(frozen=True)
class StepCandidates:
    """The plans that the graphs of a step can have together. Stages name their graphs by the keys of `parts`."""

    stages: Sequence[Stage]
    parts: Mapping[int, Part]

    def baseline_peak(self) -> int:
        costs = {number: part.unconstrained().cost(part.candidates.baseline) for number, part in self.parts.items()}
        return step_peak(self.stages, costs)

    def within(self, budget: int, searches: Iterable[Search] = Search) -> Selection | None:
        """The fastest plans that fit together, if any do."""
        selections = (self._allot(search, budget) for search in searches)
        return next((selection for selection in selections if selection and selection.peak <= budget), None)

    def lowest(self) -> Selection:
        """Ignores what earlier compilations froze or found, so that a new run given this peak reaches it too."""
        parts = {number: part.unconstrained() for number, part in self.parts.items()}
        selection = StepCandidates(self.stages, parts)._allot(Search.TILED, 0)
        assert selection
        return selection

    def _allot(self, search: Search, budget: int) -> Selection | None:
        choices = {number: part.choices(search) for number, part in self.parts.items()}
        if not all(choices.values()):
            return None
        costs = {number: [self.parts[number].cost(c.plan) for c in found] for number, found in choices.items()}
        allotment = Allotment(self.stages, costs)
        picks = allotment.pick(budget)
        chosen = {number: found[picks[number]] for number, found in choices.items()}
        seconds = sum(chosen[stage.graph].plan.seconds for stage in self.stages if stage.graph is not None)
        return Selection(chosen, allotment.peak(picks), seconds)
