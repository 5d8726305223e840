"""Chooses plans for the graphs of a step whose calls are known."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from remat.plan.allot import Allotment, Offer, Stage
from remat.plan.graph import Kind, Plan
from remat.program import Choice
from remat.step.compiled import CompiledGraph
from remat.step.stages import outside_bytes, scaled

SAME_SIZES = 1.02


def offer_of(plan: Plan, excess: int = 0) -> Offer:
    return Offer(plan.forward_peak_bytes + excess, plan.held_bytes, plan.backward_peak_bytes + excess, plan.seconds)


@dataclass
class KnownStep:
    stages: list[Stage]
    observed: dict[Hashable, CompiledGraph]  # as they were when the stages were sized
    latest: dict[Hashable, CompiledGraph]

    @property
    def calls(self) -> Counter[Hashable]:
        return Counter(stage.graph for stage in self.stages if stage.graph is not None)

    def _growth(self, graph: CompiledGraph) -> float:
        """How much more its activations weigh than when the step was observed."""
        return max(graph.baseline.held_bytes, 1) / max(self.observed[graph.place].baseline.held_bytes, 1)

    def _peak(self, offers: dict[Hashable, Offer], growth: float = 1) -> int:
        allotment = Allotment(scaled(self.stages, growth), {place: [offer] for place, offer in offers.items()})
        return allotment.peak(dict.fromkeys(offers, 0))

    def peak(self) -> int:
        return self._peak({place: graph.offer for place, graph in self.observed.items()})

    def baseline_peak(self, newcomer: CompiledGraph | None = None) -> int:
        growth = self._growth(newcomer) if newcomer else 1
        offers = {place: _grown(offer_of(g.baseline), g, growth) for place, g in self.observed.items()}
        return self._peak(offers | ({newcomer.place: offer_of(newcomer.baseline)} if newcomer else {}), growth)

    def share(self, budget: int, newcomer: CompiledGraph | None = None) -> tuple[dict[Hashable, Choice], int]:
        """A plan for each graph that is open to one, and the step's peak with them.

        With a `newcomer`, graphs that are already compiled for its sizes keep their plans, and those that have yet to
        meet such sizes are taken to grow as it did.
        """
        growth = self._growth(newcomer) if newcomer else 1
        graphs = self.latest | {newcomer.place: newcomer} if newcomer else self.observed
        for tiled in (False, True):
            choices, offers = {}, {}
            for place, graph in graphs.items():
                behind = growth / self._growth(graph)
                if newcomer and graph is not newcomer and not graph.stale and behind <= SAME_SIZES:
                    offers[place] = [graph.offer]
                    continue
                choices[place] = graph.program.choices(graph.choice.sizes, tiled)
                offers[place] = [_grown(offer_of(c.plan, graph.excess), graph, max(behind, 1)) for c in choices[place]]
            allotment = Allotment(scaled(self.stages, growth), offers)
            picks = allotment.pick(budget)
            if allotment.peak(picks) <= budget:
                break
        return {place: found[picks[place]] for place, found in choices.items()}, allotment.peak(picks)

    def live(self) -> Counter[str]:
        """Roughly what fills the step, for a refusal."""
        live: Counter[str] = Counter({"uncompiled code": int(outside_bytes(self.stages))})
        for place, calls in self.calls.items():
            graph = self.observed[place]
            plans = [choice.plan for choice in graph.program.choices(graph.choice.sizes, tiled=False)]
            least = min(plan.held_bytes for plan in plans)
            live[f"what {calls} call(s) of {graph.name} hold"] += calls * least
            working = min(plan.peak_bytes for plan in plans) - least
            live["one backward at work"] = max(live["one backward at work"], working)
        return +live


def _grown(offer: Offer, graph: CompiledGraph, factor: float) -> Offer:
    gradients = min(graph.trained_bytes, graph.bytes_of(Kind.GRADIENT)) if factor != 1 else 0
    backward = max((offer.backward_peak_bytes - gradients) * factor + gradients, 0)
    return Offer(offer.forward_peak_bytes * factor, offer.held_bytes * factor, backward, offer.seconds * factor)
