"""A step whose calls are known, and how its graphs would share a budget."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from remat.plan.allot import Allotment, Offer, Stage, step_peak
from remat.plan.graph import Kind, Plan
from remat.program import Choice
from remat.step.compiled import CompiledGraph
from remat.step.room import Room
from remat.step.stages import outside_bytes, scaled

SAME_SIZES = 1.02


@dataclass(eq=False)
class KnownStep:
    calls: list[CompiledGraph]
    stages: list[Stage]
    room: Room | None
    is_gone: Callable[[], bool]  # whether its model has been freed
    loose: dict[CompiledGraph, float]  # those guarded to larger sizes than they were called with, and by what factor
    successors: dict[CompiledGraph, CompiledGraph] = field(default_factory=dict)
    last_resort: bool = False  # its graphs are to take their lowest plans
    unresolved: bool = False  # over its budget, and to be refused if it comes again

    @property
    def graphs(self) -> list[CompiledGraph]:
        return list(dict.fromkeys(self.calls))

    def peak(self) -> int:
        return step_peak(self.stages, {graph: graph.offer() for graph in self.graphs})

    def baseline_peak(self) -> int:
        return Sharing(self).baseline_peak()

    def seconds(self) -> float:
        return sum(graph.choice.plan.seconds for graph in self.calls)

    def replaced_by(self, newcomer: CompiledGraph) -> list[CompiledGraph]:
        """The graphs whose calls will go to a new compilation. One with symbolic sizes takes all in its place."""
        peers = [graph for graph in self.graphs if graph.place == newcomer.place]
        same = [graph for graph in peers if graph.is_same_graph(newcomer)]
        return same if same and not newcomer.program.symbols else peers

    def live(self) -> Counter[str]:
        """Roughly what fills the step, for a refusal."""
        live = Counter({"uncompiled code": int(outside_bytes(self.stages))})
        for graph, calls in Counter(self.calls).items():
            footprint, name = graph.footprint, graph.name if calls == 1 else f"{calls} calls of {graph.name}"
            live[name] += calls * footprint.held_bytes
            live["one graph at work"] = max(live["one graph at work"], footprint.peak_bytes - footprint.held_bytes)
        return +live


class Search(Enum):
    """Which plans a graph offers. Each kind takes longer to find than the one before."""

    FASTEST = auto()
    UNTILED = auto()
    TILED = auto()


@dataclass(frozen=True)
class Share:
    choices: dict[CompiledGraph, Choice]  # for each graph that was open to another plan
    peak: int
    seconds: float


@dataclass(frozen=True)
class _Party:
    """What will run in the place of one of the step's graphs."""

    graph: CompiledGraph
    growth: float = 1  # that its sizes have yet to go through
    is_open: bool = True  # to another plan
    most_held: float = float("inf")

    def choices(self, search: Search) -> list[Choice]:
        program, sizes = self.graph.program, self.graph.choice.sizes
        if not self.is_open:
            return [self.graph.choice]
        found = [program.fastest(sizes)] if search is Search.FASTEST else program.choices(sizes, search is Search.TILED)
        return [choice for choice in found if choice.plan.held_bytes <= self.most_held]

    def offer(self, plan: Plan, audited: bool = True) -> Offer:
        offer = self.graph.offer(plan) if audited else Offer.of(plan)
        if self.growth == 1:
            return offer
        unchanged = min(self.graph.trained_bytes, self.graph.bytes_of(Kind.GRADIENT))
        forward, held, backward, seconds = (figure * self.growth for figure in offer)
        return Offer(forward, held, max(backward - unchanged * (self.growth - 1), held), seconds)


class Sharing:
    """A step as it was seen or, with a `newcomer` that is being compiled for it, as it is about to be.

    Graphs that run before the newcomer have their plans by then. Those after it are taken to grow as it did.
    """

    def __init__(self, step: KnownStep, newcomer: CompiledGraph | None = None) -> None:
        self.step, self.growth = step, 1.0
        self.parties = {graph: _Party(graph, most_held=_most_held(graph)) for graph in step.graphs}
        if newcomer:
            self._take_in(newcomer, step.replaced_by(newcomer))

    def _take_in(self, newcomer: CompiledGraph, replaced: list[CompiledGraph]) -> None:
        largest = max(replaced, key=_weight)
        growth = _weight(newcomer) / _weight(largest)
        # Smaller inputs leave the other graphs as they are, unless the step has asked for narrower ranges.
        self.growth = growth if growth > 1 or (largest.stale and largest.bounds) else 1
        first = self.step.graphs.index(replaced[0])
        for position, graph in enumerate(self.step.graphs):
            if graph in replaced:
                same = graph.stale and graph.is_same_graph(newcomer)
                party = _Party(newcomer, most_held=_most_held(graph) if same else float("inf"))
            elif position < first:
                party = _Party(self.step.successors.get(graph, graph), is_open=False)
            elif self.growth > SAME_SIZES or (graph.stale and graph.bounds and self.growth != 1):
                party = _Party(graph, self.growth)
            else:
                party = _Party(graph, max(self.growth, 1), graph.stale, _most_held(graph))
            self.parties[graph] = party

    def baseline_peak(self) -> int:
        offers = {graph: party.offer(party.graph.baseline, audited=False) for graph, party in self.parties.items()}
        return step_peak(scaled(self.step.stages, self.growth), offers)

    def within(
        self, budget: int, searches: Sequence[Search] = tuple(Search), fixed: CompiledGraph | None = None
    ) -> Share | None:
        """The fastest plans that fit together, if any do. The `fixed` graph keeps its plan."""
        parties = {g: _Party(fixed, is_open=False) if p.graph is fixed else p for g, p in self.parties.items()}
        shares = (self._allot(parties, search, budget, audited=True) for search in searches)
        return next((share for share in shares if share and share.peak <= budget), None)

    def lowest(self) -> Share:
        """Depends on the step alone, not on its budget or its history, so that any run can get back to it."""
        parties = {graph: _Party(party.graph, party.growth) for graph, party in self.parties.items()}
        share = self._allot(parties, Search.TILED, 0, audited=False)
        assert share
        return share

    def _allot(self, parties: dict[CompiledGraph, _Party], search: Search, budget: int, audited: bool) -> Share | None:
        distinct = {party.graph: party for party in parties.values()}
        choices = {graph: party.choices(search) for graph, party in distinct.items()}
        if not all(choices.values()):
            return None
        offers = {graph: [distinct[graph].offer(c.plan, audited) for c in found] for graph, found in choices.items()}
        renamed: dict[Hashable, Hashable] = {graph: party.graph for graph, party in parties.items()}
        allotment = Allotment(scaled(self.step.stages, self.growth, renamed), offers)
        picks = allotment.pick(budget)
        chosen = {graph: found[picks[graph]] for graph, found in choices.items()}
        seconds = sum(chosen[parties[graph].graph].plan.seconds for graph in self.step.calls)
        return Share(chosen, allotment.peak(picks), seconds)


def _most_held(graph: CompiledGraph) -> float:
    """A graph that one step has accepted may only shrink for another, or two steps could undo each other for ever."""
    return graph.choice.plan.held_bytes if graph.settled else float("inf")


def _weight(graph: CompiledGraph) -> int:
    return max(graph.baseline.forward_peak_bytes, 1)
