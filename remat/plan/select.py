"""Picks plans for a budget: for one graph, or for all the graphs of a step. Live runs and graph files both use this."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple

from remat.plan.allot import Allotment, Cost, Stage, most_frugal, step_peak
from remat.plan.graph import Graph, Kind, Op, Plan
from remat.plan.memory.audit import Footprint
from remat.plan.memory.gradients import releasing
from remat.plan.search.frontier import Frontier

# Smaller tiles that are slower must lower the peak by these shares: of itself, and of the share of time that they add.
LEAST_GAIN, GAIN_PER_SLOWDOWN = 0.03, 0.1
AS_FAST = 0.01  # more time, for tiles that do not count as slower

Audits = Mapping[Plan, Footprint]  # what the compiled code of a graph's plans really takes


@dataclass(frozen=True, eq=False)
class Variant:
    """A graph at fixed sizes, in one tiling."""

    graph: Graph
    tiles: tuple[str, ...] = ()  # what is tiled, in words
    number: int = 0  # 0 is untiled, and each later one has smaller tiles or more regions
    # The same graph in its smallest tiles, if it is not that itself. One search, of that graph, serves for all.
    finest: "Variant | None" = None

    @cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.graph, like=self.finest.frontier if self.finest else None)

    @cached_property
    def frontier_in_step(self) -> Frontier:
        """Plans that hold little between the forward and the backward, which is when a step's other graphs run."""
        gap = (self.finest or self).frontier.baseline.peak_bytes
        return Frontier(self.graph, gap, like=self.finest.frontier_in_step if self.finest else None)

    def releasing(self, parameters: frozenset[int], plan: Plan | None = None) -> "Variant":
        """With the gradients of these inputs released, as far as `plan` allows."""
        if not plan and parameters in self._releasing:
            return self._releasing[parameters]
        if (graph := releasing(self.graph, parameters, plan)) is self.graph:
            return self
        variant = replace(self, graph=graph, finest=self.finest and self.finest.releasing(parameters, plan))
        return variant if plan else self._releasing.setdefault(parameters, variant)

    @cached_property
    def _releasing(self) -> dict[frozenset[int], "Variant"]:
        """Those that are made once, so that their searches are too."""
        return {}

    def has_the_graphs_of(self, other: "Variant") -> bool:
        return self.graph == other.graph and (self.finest or self).graph == (other.finest or other).graph

    def bytes_of(self, kind: Kind) -> int:
        return sum(value.bytes for value in self.graph.values if value.kind is kind)


def are_alike(first: Graph, second: Graph) -> bool:
    """Whether they differ only in the numbers of their tiles, so that a schedule of one is a schedule of the other."""

    def bare(op: Op) -> Op:
        return replace(op, seconds=0, workspace=0, flops=0, target="", body=()) if op.body else op

    return first.values == second.values and list(map(bare, first.ops)) == list(map(bare, second.ops))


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
    # The least that a variant's tiles add to the baseline's time. It spares making one that cannot be the fastest.
    added_seconds: Callable[[int], float] = lambda number: 0.0

    @property
    def untiled(self) -> Variant:
        return next(self._alike())[0]

    @property
    def baseline(self) -> Plan:
        return self.untiled.frontier.baseline

    def _alike(self) -> Iterator[list[Variant]]:
        """The variants that share a search, from the largest tiles to the smallest."""
        alike: list[Variant] = []
        for variant in takewhile(bool, map(self.variant, count())):
            assert variant
            alike.append(variant)
            if variant.finest is None:
                yield alike
                alike = []

    def variants(self) -> Iterator[Variant]:
        """Untiled first, and then those that are worth their tiles."""
        return (variant for alike in self._alike() for variant in _worth_it(alike))

    def fastest(self) -> Choice:
        return Choice(self.untiled, self.untiled.frontier.fastest)

    def within(self, budget: int) -> Choice | None:
        """The fastest plan that fits. Tiles are not considered if nothing needs to be recomputed."""
        if self.fastest().plan.peak_bytes <= budget:
            return self.fastest()
        best = None
        for alike in self._alike():
            if best and alike[0].frontier.fastest.seconds >= best.plan.seconds:
                break  # more regions in tiles would be slower still
            for variant in _worth_it(alike) if budget >= alike[-1].frontier.least_peak else ():
                plan = variant.frontier.within(budget)
                if plan and not (best and best.plan.seconds <= plan.seconds):
                    best = Choice(variant, plan)
            if best and self.baseline.seconds + self.added_seconds(alike[-1].number + 1) > best.plan.seconds:
                break
        return best

    def lowest(self) -> Choice:
        found: list[Choice] = []
        for alike in reversed(list(self._alike())):
            if all(alike[-1].frontier.least_peak <= plan.peak_bytes for _, plan in found):
                found += [Choice(variant, variant.frontier.lowest) for variant in _worth_it(alike)]
        return min(found, key=lambda choice: (choice.plan.peak_bytes, choice.plan.seconds, choice.variant.number))

    def in_step(self, search: Search) -> list[Choice]:
        """For a graph among others, where what it holds for its backward matters as much as its peak."""
        if search is Search.FASTEST:
            return [self.fastest()]
        variants = self.variants() if search is Search.TILED else [self.untiled]
        return [Choice(v, plan) for v in variants for plan in (*v.frontier.plans(), *v.frontier_in_step.plans())]


def _worth_it(alike: list[Variant]) -> Iterator[Variant]:
    yield (last := alike[0])
    for variant in alike[1:]:
        finer, other = variant.frontier.lowest, last.frontier.lowest
        gain, slowdown = 1 - finer.peak_bytes / max(other.peak_bytes, 1), finer.seconds / (other.seconds or 1) - 1
        if gain > (0 if slowdown <= AS_FAST else max(LEAST_GAIN, GAIN_PER_SLOWDOWN * slowdown)):
            yield (last := variant)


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

    def within(self, budget: int, searches: Iterable[Search] = (Search.FASTEST, Search.TILED)) -> Selection | None:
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
