"""The plans that one graph can have, in all its tilings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple

from remat.plan.cost.devices import DEVICES, Device
from remat.plan.cost.launches import host_seconds
from remat.plan.graph import Graph, Kind, Op, Plan
from remat.plan.memory.gradients import releasing
from remat.plan.search.frontier import Frontier

# Smaller tiles that are slower must lower the peak by at least the share `LEAST_GAIN`, and by `GAIN_PER_SLOWDOWN` times
# the share of time that they add.
LEAST_GAIN, GAIN_PER_SLOWDOWN = 0.03, 0.1
AS_FAST = 0.01  # Tiles that add at most this share of time do not count as slower.


@dataclass(frozen=True, eq=False)
class Variant:
    """A graph at fixed sizes, in one tiling."""

    graph: Graph
    tiles: tuple[str, ...] = ()  # These say in words what is tiled.
    number: int = 0  # Variant 0 is untiled, and each later one has smaller tiles or more tiled regions.
    # This is the same graph in its smallest tiles, or None if it is that graph itself. One search of that graph serves
    # every number of tiles.
    finest: "Variant | None" = None
    # This is the same graph at nearby sizes, if that was there first. Its schedules spare this one a search.
    nearby: "Variant | None" = None

    @cached_property
    def frontier(self) -> Frontier:
        searched = self.finest or self.nearby
        return Frontier(self.graph, like=searched.frontier if searched else None)

    @cached_property
    def frontier_in_step(self) -> Frontier:
        """Return the plans that hold little between the forward and the backward, when a step's other graphs run."""
        gap, searched = (self.finest or self).frontier.baseline.peak_bytes, self.finest or self.nearby
        return Frontier(self.graph, gap, like=searched.frontier_in_step if searched else None)

    def releasing(self, parameters: frozenset[int], plan: Plan | None = None) -> "Variant":
        """Return the variant with the gradients of these inputs released, as far as `plan` allows."""
        if not plan and parameters in self._releasing:
            return self._releasing[parameters]
        if (graph := releasing(self.graph, parameters, plan)) is self.graph:
            return self
        finest, nearby = (other and other.releasing(parameters, plan) for other in (self.finest, self.nearby))
        variant = replace(self, graph=graph, finest=finest, nearby=nearby)
        return variant if plan else self._releasing.setdefault(parameters, variant)

    @cached_property
    def _releasing(self) -> dict[frozenset[int], "Variant"]:
        """Return the cache of `releasing`, which saves each of its variants from being searched twice."""
        return {}

    @cached_property
    def output_bytes(self) -> int:
        return sum(value.bytes for value in self.graph.values if value.kind is Kind.OUTPUT)

    @cached_property
    def kept_gradient_bytes(self) -> int:
        return sum(value.bytes for value in self.graph.values if value.kind is Kind.GRADIENT and not value.released)

    @cached_property
    def parameter_gradient_bytes(self) -> int:
        """Return the bytes of the parameters' gradients that are kept, without those that go on to earlier code."""
        return sum(value.bytes for value in self.graph.values if value.parameters and not value.released)


def are_alike(first: Graph, second: Graph) -> bool:
    """Return whether two graphs differ only in their numbers of tiles, so that they can share schedules."""

    def bare(op: Op) -> Op:
        return replace(op, seconds=0, workspace=0, flops=0, target="", body=()) if op.body else op

    return first.values == second.values and list(map(bare, first.ops)) == list(map(bare, second.ops))


class Choice(NamedTuple):
    variant: Variant
    plan: Plan


class Search(Enum):
    """Which of a graph's plans to consider. Each takes longer to find than the one before."""

    OWN_PEAK = auto()  # These are untiled, and lower the graph's own peak.
    UNTILED = auto()  # These also include the plans that hold little.
    TILED = auto()


@dataclass(frozen=True)
class Candidates:
    """The plans that one graph can have at fixed sizes. They are searched for only when they are asked for."""

    variant: Callable[[int], Variant | None]  # This returns the variant with a number, or None if there is none.
    # This returns the least time that a variant's tiles add to the baseline's, so that one which cannot be the fastest
    # need not be made.
    added_seconds: Callable[[int], float] = lambda number: 0.0
    device: Device = DEVICES["cpu"]

    def seconds(self, choice: Choice) -> float:
        """Return a call's time, the longer of the device's and the host's. The search knows only the device's."""
        return max(choice.plan.seconds, host_seconds(choice.variant.graph, choice.plan, self.device))

    @property
    def untiled(self) -> Variant:
        variant = self.variant(0)
        assert variant
        return variant

    @property
    def baseline(self) -> Plan:
        return self.untiled.frontier.baseline

    def _alike(self) -> Iterator[list[Variant]]:
        """Yield each group of variants that share a search, ordered from the largest tiles to the smallest."""
        alike: list[Variant] = []
        for variant in takewhile(bool, map(self.variant, count())):
            assert variant
            alike.append(variant)
            if variant.finest is None:
                yield alike
                alike = []

    def variants(self) -> Iterator[Variant]:
        """Yield the untiled variant, and then those whose tiles are worth their time."""
        return (variant for alike in self._alike() for variant in self._worth_it(alike))

    def fastest(self) -> Choice:
        return Choice(self.untiled, self.untiled.frontier.fastest)

    def within(self, budget: int) -> Choice | None:
        """Return the fastest plan that fits, if any does. Tiles are not considered if nothing has to be recomputed."""
        if self.fastest().plan.peak_bytes <= budget:
            return self.fastest()
        best = None
        for alike in self._alike():
            if best and alike[0].frontier.fastest.seconds >= best.plan.seconds:
                break  # Tiling more regions would be slower still.
            for variant in self._worth_it(alike) if budget >= alike[-1].frontier.least_peak else ():
                found = self._fastest_of(variant, budget)
                if found and not (best and self.seconds(best) <= self.seconds(found)):
                    best = found
            if best and self.baseline.seconds + self.added_seconds(alike[-1].number + 1) > best.plan.seconds:
                break
        return best

    def _fastest_of(self, variant: Variant, budget: int) -> Choice | None:
        if not (plan := variant.frontier.within(budget)):
            return None
        if self.seconds(choice := Choice(variant, plan)) == plan.seconds:
            return choice
        # The device waits for the host, so a plan with fewer launches may be faster.
        fitting = (Choice(variant, other) for other in variant.frontier.plans() if other.peak_bytes <= budget)
        return min([choice, *fitting], key=self.seconds)

    def lowest(self) -> Choice:
        found: list[Choice] = []
        for alike in reversed(list(self._alike())):
            if all(alike[-1].frontier.least_peak <= plan.peak_bytes for _, plan in found):
                found += [Choice(variant, variant.frontier.lowest) for variant in self._worth_it(alike)]
        return min(found, key=lambda choice: (choice.plan.peak_bytes, choice.plan.seconds, choice.variant.number))

    def in_step(self, search: Search) -> list[Choice]:
        """Return the plans for a graph among others, where what it holds matters as much as its peak."""
        if search is Search.OWN_PEAK:
            return [Choice(self.untiled, plan) for plan in self.untiled.frontier.plans()]
        variants = self.variants() if search is Search.TILED else [self.untiled]
        return [Choice(v, plan) for v in variants for plan in (*v.frontier.plans(), *v.frontier_in_step.plans())]

    def _worth_it(self, alike: list[Variant]) -> Iterator[Variant]:
        yield (last := alike[0])
        for variant in alike[1:]:
            finer, other = (Choice(each, each.frontier.lowest) for each in (variant, last))
            gain = 1 - finer.plan.peak_bytes / max(other.plan.peak_bytes, 1)
            slowdown = self.seconds(finer) / (self.seconds(other) or 1) - 1
            if gain > (0 if slowdown <= AS_FAST else max(LEAST_GAIN, GAIN_PER_SLOWDOWN * slowdown)):
                yield (last := variant)
