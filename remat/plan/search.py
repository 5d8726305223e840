"""The search: a frontier of plans, from the fastest down to the lowest peak.

The frontier does not depend on the budget, which only picks from it. So a larger budget never gets a slower plan, and
a budget above a feasible one is never refused.
"""

from collections.abc import Container, Iterator
from functools import cached_property
from itertools import islice

from remat.plan.evict import evict, forced_evictions
from remat.plan.graph import Graph, Plan
from remat.plan.memory import Timeline
from remat.plan.order import hoist
from remat.plan.overlap import overlapped
from remat.plan.regions import cut_plans
from remat.plan.spend import needless_repeats, spend
from remat.plan.tasks import Tasks

MOST_RECOMPUTATION = 2.0  # times the forward's seconds; offloading does not count
MOST_ROUNDS = 12  # of evictions for one limit
SMALL_GRAPH_OPS = 60  # up to here, the search can afford to try exchanges


class Frontier:
    def __init__(self, graph: Graph, gap_bytes: int = 0) -> None:
        self.graph = graph
        self._tasks = tasks = Tasks(graph, gap_bytes)
        self._fastest = Timeline(tasks, tasks.just_in_time(set(range(len(graph.values)))))
        forward_seconds = sum(op.seconds for op in graph.ops[: graph.boundary])
        self._most_rerun_seconds = max(MOST_RECOMPUTATION * forward_seconds, self._fastest.rerun_seconds)
        self._gap_bytes = gap_bytes
        self._small = len(graph.ops) <= SMALL_GRAPH_OPS

    @cached_property
    def baseline(self) -> Plan:
        """Nothing recomputed, whatever the user wished."""
        tasks = self._tasks
        return Timeline(tasks, tasks.schedule_without_repeats()).plan()

    @cached_property
    def fastest(self) -> Plan:
        return overlapped(self._fastest).plan()

    @property
    def lowest(self) -> Plan:
        return overlapped(self._timelines[-1]).plan()

    def within(self, budget: int) -> Plan | None:
        """The fastest plan that fits, if any does."""
        if self._fastest.peak <= budget:
            return self.fastest
        return next((overlapped(timeline).plan() for timeline in self._timelines if timeline.peak <= budget), None)

    def plans(self) -> list[Plan]:
        """Each lower and no faster than the one before."""
        return [overlapped(timeline).plan() for timeline in self._timelines]

    @cached_property
    def _timelines(self) -> list[Timeline]:
        seeds = [seed for seed in cut_plans(self._tasks) if seed.rerun_seconds <= self._most_rerun_seconds]
        ops = len(self.graph.ops)
        found = list(seeds)
        for foresight in (0.15, 0.0, 0.4) if self._small else (0.15,):
            found += self._descend(seeds, foresight, stride=0.015 if ops <= 600 else 0.03)
        kept = [self._fastest]
        for timeline in sorted(found, key=lambda timeline: (timeline.seconds, timeline.peak)):
            if timeline.peak < kept[-1].peak and not timeline.breaks_an_override:
                kept.append(timeline)
        return kept

    def _descend(self, seeds: list[Timeline], foresight: float, stride: float) -> Iterator[Timeline]:
        """Lowers the limit rung by rung. Each rung starts from the last one, or from a cut if that does better."""
        current, misses = self._fastest, 0
        while misses < 2:
            step = (current.peak - self._gap_bytes) * stride / (1 + 7 * misses)
            limit = current.peak - max(1, int(step))
            reached = [self._fit(current, limit, foresight)]
            if fitting := [seed for seed in seeds if seed.peak <= limit]:
                reached.append(spend(min(fitting, key=lambda seed: seed.seconds), limit))
            if misses and all(timeline.peak > limit for timeline in reached):
                reached += self._escapes(reached[0], limit, foresight)
            best = min(reached, key=lambda timeline: (max(timeline.peak, limit), timeline.seconds))
            misses = 0 if best.peak <= limit else misses + 1
            if best.peak < current.peak:
                current = self._exchange(best, limit, foresight) if self._small else best
                yield from (best, current)

    def _escapes(self, stuck: Timeline, limit: int, foresight: float) -> Iterator[Timeline]:
        """Where no single eviction helps, one that does harm may still open a way down."""
        for gamble in islice(forced_evictions(stuck), 12 if self._small else 3):
            repaired = self._fit(gamble, limit, foresight)
            if repaired.rerun_seconds <= self._most_rerun_seconds:
                yield repaired

    def _fit(self, timeline: Timeline, limit: int, foresight: float, spared: Container[int] = ()) -> Timeline:
        """A timeline within the limit, or else the lowest that was met on the way."""
        best = timeline
        for _ in range(MOST_ROUNDS):
            if timeline.peak <= limit:
                break
            reordered = hoist(timeline, limit)
            if reordered and reordered.peak <= timeline.peak:
                timeline = reordered
            if timeline.peak > limit:
                lowered = evict(timeline, limit, foresight, spared)
                if lowered is None and timeline is not reordered:
                    break
                timeline = lowered or timeline
            if timeline.peak < best.peak and timeline.rerun_seconds <= self._most_rerun_seconds:
                best = timeline
        return spend(best, max(limit, best.peak))

    def _exchange(self, timeline: Timeline, limit: int, foresight: float) -> Timeline:
        """Tries to hold each recomputed value after all, and to make room for it some other way."""
        limit = max(limit, timeline.peak)
        for time, instances in needless_repeats(timeline).items():
            spared = timeline.value[instances].tolist()
            other = self._fit(timeline.edited({}, [time]), limit, foresight, spared)
            if other.peak <= limit and other.seconds < timeline.seconds * (1 - 1e-9):
                return self._exchange(other, limit, foresight)
        return timeline
