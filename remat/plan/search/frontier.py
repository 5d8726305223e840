"""The search finds a *frontier* of plans, from the fastest down to the lowest peak.

A *descent* starts from the fastest schedule and lowers a limit on the peak a little at a time, editing the schedule
to fit each limit. Minimum cuts give it *seeds*: other schedules, to go on from where they are faster than its own.
Where its plans are far from the lower bound, a second descent starts from the cuts that give the bound.

The frontier does not depend on the budget, which only picks from it. So a larger budget never gets a slower plan, and
a budget above a feasible one is never refused.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np

from remat.plan.graph import Graph, Plan
from remat.plan.search.bound import Bound, least_peak
from remat.plan.search.evict import evict, forced_evictions
from remat.plan.search.order import run_earlier
from remat.plan.search.overlap import overlapped
from remat.plan.search.segments import seeds_from_cuts
from remat.plan.search.spend import needless_repeats, spend
from remat.plan.search.stored import stored
from remat.plan.search.tasks import Tasks
from remat.plan.search.timeline import Timeline

# A plan recomputes for at most this many times the forward's seconds; offloading does not count. Without a cap, the
# lowest peak of a chain takes time that is quadratic in its depth.
MOST_RECOMPUTATION = 2.0
# One limit gets at most this many rounds of evictions. Rounds can undo each other, so they need not end by themselves.
MOST_ROUNDS = 12
# After it misses a limit, a descent tries one this many times closer, and it ends if it misses that too.
RETRY_DIVISOR = 8
SEARCHES_CACHED = 16  # A graph that is costed again after its workspaces were measured is often unchanged.
FEWEST_OPS_STORED = 200  # A smaller graph is searched too fast to be worth a file.
NEAR_THE_BOUND = 1.1  # A plan is near the bound if it adds at most this many times the seconds that it must.
MARGIN_FROM_THE_BOUND = 0.4  # A cut relieves one op alone, so the descent from it looks at many others.
LEAST_GAIN = 1e-9  # A smaller share of a schedule's seconds is rounding, on which exchanges could go round for ever.


@dataclass(frozen=True)
class Effort:
    """The settings for how hard the search tries. Each field trades planning time for faster or lower plans."""

    stride: float  # Each limit is lower than the peak by this share of it.
    # There is one descent for each margin; see `evict`. At 0 evictions serve only this limit, and a wide margin favours
    # later limits.
    margins: tuple[float, ...] = (0.15,)
    # A descent that is stuck tries this many forced evictions, each with a whole fit of its own.
    forced_evictions: int = 3
    # Exchanging one saved value for others takes a fit for every recomputed value, at every limit.
    exchanges: bool = False
    seeds: bool = True
    # The plans are compared with the lower bound at this many limits, which about doubles the search's time.
    bounds: int = 0


LARGE_GRAPH_EFFORT = Effort(stride=0.03)
MEDIUM_GRAPH_EFFORT = Effort(stride=0.015, margins=(0.15, 0.0, 0.4), bounds=8)
SMALL_GRAPH_EFFORT = Effort(stride=0.015, margins=(0.15, 0.0, 0.4), forced_evictions=12, exchanges=True)
# Every edit simulates the whole schedule again, so only a smaller graph can afford more of them.
SMALL_GRAPH_OPS, MEDIUM_GRAPH_OPS = 60, 800


def default_effort(graph: Graph) -> Effort:
    if len(graph.ops) <= SMALL_GRAPH_OPS:
        return SMALL_GRAPH_EFFORT
    return MEDIUM_GRAPH_EFFORT if len(graph.ops) <= MEDIUM_GRAPH_OPS else LARGE_GRAPH_EFFORT


class Frontier:
    """The plans of one graph, from the fastest down to the lowest peak.

    `gap_bytes` is what the rest of the training step allocates between this graph's forward and its backward.

    The schedules are those of `like`, if that is given. Its graph differs only in its sizes, times and workspaces.
    """

    def __init__(
        self, graph: Graph, gap_bytes: int = 0, *, effort: Effort | None = None, like: "Frontier | None" = None
    ) -> None:
        self.graph, self._gap_bytes, self._effort = graph, gap_bytes, effort or default_effort(graph)
        self._like = like

    @cached_property
    def _tasks(self) -> Tasks:
        return Tasks(self.graph, self._gap_bytes)

    @cached_property
    def _fastest(self) -> Timeline:
        return _saving_everything(self._tasks)

    @cached_property
    def baseline(self) -> Plan:
        """Return the plan that recomputes and offloads nothing, not even what the user asked for."""
        tasks = self._tasks
        return Timeline(tasks, tasks.schedule_without_repeats()).plan()

    @cached_property
    def least_peak(self) -> int:
        return least_peak(self.graph)

    @cached_property
    def fastest(self) -> Plan:
        return overlapped(self._fastest).plan()

    @cached_property
    def lowest(self) -> Plan:
        return overlapped(self._timelines[-1]).plan()

    def within(self, budget: int) -> Plan | None:
        """Return the fastest plan that fits, if any does."""
        if self._fastest.peak <= budget:
            return self.fastest
        if budget < self.least_peak:
            return None
        return next((overlapped(timeline).plan() for timeline in self._timelines if timeline.peak <= budget), None)

    def plans(self) -> list[Plan]:
        """Return the plans in order. Each has a lower peak than the one before, and is no faster."""
        return self._plans

    @cached_property
    def _plans(self) -> list[Plan]:
        return [overlapped(timeline).plan() for timeline in self._timelines]

    @cached_property
    def bound(self) -> Bound:
        """Return the lower bound on this graph's plans, which takes no account of `gap_bytes`."""
        return Bound(Tasks(self.graph) if self._gap_bytes else self._tasks)

    @cached_property
    def _searched(self) -> list[Timeline]:
        if self._like and (self._like.graph.values, self._like.graph.retained) == (
            self.graph.values,
            self.graph.retained,
        ):
            return [timeline.with_costs_of(self._tasks) for timeline in self._like._searched]
        if self._like:
            return [Timeline(self._tasks, timeline.schedule) for timeline in self._like._timelines]
        # Evictions assume that a value dies at its last read. So the search frees saved values even for a retained
        # graph, whose frontier is what the same schedules take when nothing is freed.
        schedules = search(replace(self.graph, retained=False), self._gap_bytes, self._effort)
        return [Timeline(self._tasks, schedule) for schedule in schedules]

    @cached_property
    def _timelines(self) -> list[Timeline]:
        kept = [self._fastest]
        for timeline in sorted(self._searched, key=lambda timeline: (timeline.seconds, timeline.peak)):
            if timeline.peak < kept[-1].peak and not timeline.breaks_an_override:
                kept.append(timeline)
        return kept


def _saving_everything(tasks: Tasks) -> Timeline:
    return Timeline(tasks, tasks.just_in_time(set(range(len(tasks.graph.values)))))


@lru_cache(maxsize=SEARCHES_CACHED)
def search(graph: Graph, gap_bytes: int, effort: Effort) -> list[np.ndarray]:
    """Return the schedules that a frontier is picked from."""

    def run() -> list[np.ndarray]:
        found = _FrontierSearch(graph, gap_bytes, effort).run()
        return list({timeline.schedule.tobytes(): timeline.schedule for timeline in found}.values())

    return stored((graph, gap_bytes, effort), run) if len(graph.ops) >= FEWEST_OPS_STORED else run()


class _FrontierSearch:
    def __init__(self, graph: Graph, gap_bytes: int, effort: Effort) -> None:
        self._start, self._gap_bytes, self._effort = _saving_everything(Tasks(graph, gap_bytes)), gap_bytes, effort
        forward_seconds = sum(op.seconds for op in graph.ops[: graph.boundary])
        self._most_rerun_seconds = max(MOST_RECOMPUTATION * forward_seconds, self._start.rerun_seconds)

    def run(self) -> list[Timeline]:
        offered = seeds_from_cuts(self._start.tasks) if self._effort.seeds else ()
        seeds = [seed for seed in offered if seed.rerun_seconds <= self._most_rerun_seconds]
        found = list(seeds)
        for margin in self._effort.margins:
            found += self._descend(self._start, seeds, margin)
        # The bound takes no account of `gap_bytes`.
        if not self._gap_bytes and (cuts := list(self._seeds_from_the_bound(found))):
            found += [*cuts, *self._descend(max(cuts, key=lambda seed: seed.peak), cuts, MARGIN_FROM_THE_BOUND)]
        self._start.tasks.simulated.clear()
        return found

    def _seeds_from_the_bound(self, found: list[Timeline]) -> Iterator[Timeline]:
        """Yield schedules from the bound's own cuts, at the limits where all that has been found is far from it."""
        start, lowest = self._start, min((timeline.peak for timeline in found), default=0)
        if not self._effort.bounds or not 0 < lowest < start.peak:
            return
        bound = Bound(start.tasks)
        for step in range(self._effort.bounds - 1, -1, -1):
            limit = lowest + int(lowest * ((start.peak / lowest) ** (step / self._effort.bounds) - 1))
            added = min(timeline.seconds for timeline in found if timeline.peak <= limit) - start.seconds
            if added > NEAR_THE_BOUND * (bound.seconds(limit) - start.seconds) and (cut := bound.hardest_cut(limit)):
                index, saved = cut
                schedule = start.tasks.just_in_time(saved, from_op=index)
                seed = self._fit(Timeline(start.tasks, schedule), limit, MARGIN_FROM_THE_BOUND)
                if seed.rerun_seconds <= self._most_rerun_seconds:
                    yield seed

    def _descend(self, current: Timeline, seeds: list[Timeline], margin: float) -> Iterator[Timeline]:
        """Yield ever lower schedules. Each is an edit of the one before, or of a seed if that does better."""
        missed = False
        while True:
            drop = (current.peak - self._gap_bytes) * self._effort.stride / (RETRY_DIVISOR if missed else 1)
            limit = current.peak - max(1, int(drop))
            reached = [self._fit(current, limit, margin)]
            if fitting := [seed for seed in seeds if seed.peak <= limit]:
                reached.append(spend(min(fitting, key=lambda seed: seed.seconds), limit))
            if missed and all(timeline.peak > limit for timeline in reached):
                reached += self._fit_by_force(reached[0], limit, margin)
            best = min(reached, key=lambda timeline: (max(timeline.peak, limit), timeline.seconds))
            if best.peak < current.peak:
                current = self._exchange(best, limit, margin) if self._effort.exchanges else best
                yield from dict.fromkeys((best, current))
            if missed and best.peak > limit:
                return
            missed = best.peak > limit

    def _fit_by_force(self, stuck: Timeline, limit: int, margin: float) -> Iterator[Timeline]:
        """Yield schedules that begin with a harmful eviction, which may open a way down where no single one helps."""
        for forced in islice(forced_evictions(stuck), self._effort.forced_evictions):
            repaired = self._fit(forced, limit, margin)
            if repaired.rerun_seconds <= self._most_rerun_seconds:
                yield repaired

    def _fit(self, timeline: Timeline, limit: int, margin: float, protected: Container[int] = ()) -> Timeline:
        """Return a timeline within the limit, or else the lowest that was met on the way."""
        best = timeline
        for _ in range(MOST_ROUNDS):
            if timeline.peak <= limit:
                break
            reordered = run_earlier(timeline, limit)
            if reordered and reordered.peak <= timeline.peak:
                timeline = reordered
            if timeline.peak > limit:
                lowered = evict(timeline, limit, margin, protected)
                if lowered is None and timeline is not reordered:
                    break
                timeline = lowered or timeline
            if timeline.peak < best.peak and timeline.rerun_seconds <= self._most_rerun_seconds:
                best = timeline
        return spend(best, max(limit, best.peak))

    def _exchange(self, timeline: Timeline, limit: int, margin: float) -> Timeline:
        """Try to save each recomputed value after all, and to evict others in exchange."""
        limit = max(limit, timeline.peak)
        for time, instances in needless_repeats(timeline).items():
            protected = timeline.value[instances].tolist()
            other = self._fit(timeline.edited({}, [time]), limit, margin, protected)
            if other.peak <= limit and other.seconds < timeline.seconds * (1 - LEAST_GAIN):
                return self._exchange(other, limit, margin)
        return timeline
