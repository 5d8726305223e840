"""The budget that all graphs compiled with equal options share, and what is remembered between compilations."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from remat.hardware import room_for
from remat.options import Options
from remat.plan.audit import Footprint, Requests
from remat.program import Program
from remat.reporting import latest
from remat.reporting.messages import plan_line
from remat.reporting.model import Report
from remat.step import alone, notices, ranges, revision, together
from remat.step.compiled import MOST_ATTEMPTS, CompiledGraph, Standing, predicted
from remat.step.room import Room, in_bytes, is_relative
from remat.step.sharing import KnownStep

log = logging.getLogger("remat")

FINE_RANGES = 5  # compilations of one place, after which its ranges double, to stay within Dynamo's limit


@dataclass
class Place:
    """One piece of one model, over all its compilations."""

    room: Room | None = None  # as first seen: later, the optimizer's state would be counted twice
    step: KnownStep | None = None  # that its next compilation is planned for
    is_whole_step: bool = False
    bounds: dict[str, int] = field(default_factory=dict)  # of its latest plan, by the source of each symbol
    compilations: int = 0
    all_outputs_used: bool = False


class Ledger:
    def __init__(self, options: Options, room: Room | None = None) -> None:
        """`room` stands for a device other than the one that the tensors are on."""
        self.options, self.room = options, room
        self.places: defaultdict[Hashable, Place] = defaultdict(Place)

    def place_of(self, graph: CompiledGraph) -> Place:
        """Forgets what was learned from a model that is gone."""
        if (step := self.places[graph.place].step) and step.is_gone():
            del self.places[graph.place]
        return self.places[graph.place]

    def decide(self, graph: CompiledGraph, program: Program) -> None:
        """Gives the graph a plan, and the range of sizes for which it holds."""
        graph.program, graph.attempts = program, graph.attempts + 1
        place = self.place_of(graph)
        if graph.attempts == 1 and place.room and not (place.step and len(place.step.calls) > 1):
            self._use_room(graph, replace(place.room, gpu_slack=0))  # that was for another plan
        self._choose(graph)
        while program.measure_within(graph.choice.plan.peak_bytes) or self._sets_slack_aside(graph):
            self._choose(graph)

    def _sets_slack_aside(self, graph: CompiledGraph) -> bool:
        """Whether the plan would not fit the device with the allocator's slack, and a lower one is to be tried."""
        peak = graph.choice.plan.peak_bytes
        if not graph.room or not graph.room.allocator or graph.standing is Standing.PART or graph.last_resort:
            return False
        room = graph.room.with_slack_for([graph.requests(audited=False)], graph.sizes_change)
        if peak <= room.left or peak > graph.room.left:
            return False
        self._use_room(graph, room.below(peak))
        return True

    def _use_room(self, graph: CompiledGraph, room: Room) -> None:
        place = self.places[graph.place]
        graph.room = place.room = room
        if place.step:
            place.step.room = room

    def _choose(self, graph: CompiledGraph) -> None:
        program, place, budget = graph.program, self.place_of(graph), self.options.budget
        place.room = (
            place.room or self.room or room_for(budget, program.torch_device, graph.resident_bytes, graph.trained_bytes)
        )
        graph.room = place.room
        step = place.step
        if step:
            graph.standing = Standing.WHOLE if len(step.calls) == 1 else Standing.PART
        if graph.standing is Standing.WHOLE and not is_relative(budget):
            program.measure_within(in_bytes(budget, place.room, 0) or 0)  # now, to spare a second search
        coarse = graph.standing is Standing.PART or place.compilations >= FINE_RANGES
        tight_ranges = [{}] if is_relative(budget) else ranges.tight_ranges(program, place.bounds, coarse)
        if step and not place.is_whole_step:
            together.decide(graph, step, budget, tight_ranges)
        if not step or place.is_whole_step or _is_too_large_itself(graph):
            alone.decide(graph, budget, tight_ranges)
            if budget.kind == "share" and graph.standing is not Standing.PART:
                graph.bounds = ranges.range_within_share(program, graph.choice, budget.amount)

    def review(self, graph: CompiledGraph, audited: tuple[Footprint, Requests] | None) -> bool:
        """Whether the compiled code, with this audit if it has one, may run. If not, it is to be planned again."""
        plan, step = graph.choice.plan, self.places[graph.place].step
        expected = Footprint(*map(int, graph.offer()[:3]))
        graph.audits[plan], graph.audited_requests = audited or (predicted(plan), None)
        if graph.room and graph.room.allocator and graph.standing is not Standing.PART:
            self._use_room(graph, graph.room.with_slack_for([graph.requests()], graph.sizes_change))
            graph.budget, graph.limit = graph.room.left, None if graph.limit is None else graph.room.left
        accepted = together.review(graph, step, expected) if step and graph.settled else alone.review(graph)
        if not accepted:
            log.debug("%s was planned at %d bytes and compiled to %s", graph.name, plan.peak_bytes, graph.footprint)
        return accepted

    def admit(self, graph: CompiledGraph) -> None:
        place = self.places[graph.place]
        place.bounds = {s.source: graph.bounds[s.expr] for s in graph.program.symbols if s.expr in graph.bounds}
        place.compilations += 1
        if place.step:
            place.step.successors.update(dict.fromkeys(place.step.replaced_by(graph), graph))
        if log.isEnabledFor(logging.INFO):
            log.info("%s", plan_line(graph.report(at_latest_sizes=False)))
        latest.publish(lambda: self.report([graph], None))

    def learn(self, step: KnownStep) -> None:
        """Takes in a step that has run. Marks the graphs that should have other plans, or refuses the budget."""
        if any(graph.stale for graph in step.graphs):
            step.unresolved = True  # it ran before they could be compiled again
            return
        budget = in_bytes(self.options.budget, step.room, step.baseline_peak())
        for graph in step.graphs:
            graph.budget = budget
            graph.last_resort &= graph.settled  # the lowest plan of a graph need not be the lowest for its step
            earlier = self.places[graph.place].step
            if earlier and earlier.is_gone() and len(earlier.calls) != len(step.calls):
                graph.provisional, graph.settled, graph.last_resort, graph.replans = True, False, False, 0
            elif len(step.calls) > 1 and is_relative(self.options.budget) and not graph.settled:
                graph.provisional = True
        stale = revision.stale_graphs(step, budget)
        for graph in step.graphs:
            place = self.place_of(graph)
            if graph in stale or not _has_first_claim(place.step, step, graph):
                place.step, place.room, place.is_whole_step = step, step.room, revision.is_one_graph(step, budget)
            if graph in stale:
                graph.mark_stale()
            else:
                graph.provisional, graph.settled = False, True

    def note_used_outputs(self, graph: CompiledGraph) -> None:
        """The loss uses an output whose gradient the plan has no room set aside for."""
        place = self.places[graph.place]
        if not place.all_outputs_used:
            place.all_outputs_used = True
            peak = place.step.peak() if place.step else graph.footprint.peak_bytes
            if graph.budget is None or peak + graph.unused_output_bytes() > graph.budget:
                graph.mark_stale()

    def unmet_overrides(self, graphs: list[CompiledGraph]) -> list[str]:
        return notices.unmet_overrides(self.options, graphs)

    def report(self, calls: list[CompiledGraph], step: KnownStep | None) -> Report:
        return notices.report(calls, step, self.unmet_overrides(calls))


def _is_too_large_itself(graph: CompiledGraph) -> bool:
    """A step's only graph goes by its own peak if it cannot make room for the code around it."""
    if graph.standing is not Standing.WHOLE or graph.budget is None:
        return False
    offer = graph.offer()
    return graph.attempts > MOST_ATTEMPTS or max(offer.forward_peak_bytes, offer.backward_peak_bytes) > graph.budget


def _has_first_claim(earlier: KnownStep | None, step: KnownStep, graph: CompiledGraph) -> bool:
    """Of two steps that share a place: the one that waits for it to be compiled again, or else that calls it more."""
    if earlier is None:
        return False
    calls = [call for call in earlier.calls if call.place == graph.place]
    waits = any(call.stale and call not in earlier.successors for call in calls)
    return waits or len(calls) > sum(call.place == graph.place for call in step.calls)
