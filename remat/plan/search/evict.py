"""*Evicting* a value lowers a peak, by freeing it while nothing reads it and restoring it just before its next read.

Times are positions in the schedule, and each has a weight that grows with its memory. An eviction's *relief* is the
bytes that it frees, summed over the weights of the times at which they are free. Its *price* is the seconds that it
adds for each unit of relief. The cheapest go first.
"""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from remat.plan.search.timeline import Timeline

# One recomputation looks at about this many values, to bound its search. Several evictions add up to longer chains.
MOST_VALUES_VISITED = 40
# A round ends after this many candidates in a row are rejected. The later ones are dearer and no more likely to help.
MOST_REJECTIONS = 60
LEAST_WEIGHT = 1e-3  # A time far below the limit has this weight. It is not 0, so that a longer eviction wins a tie.
# Choosing a recomputation takes a price of memory, and yields a better one. More passes would refine it further, but
# this is the search's inner loop.
PRICE_PASSES = 2
# The first price of memory is this many times that of the op alone, so that the first pass finds some relief if it can.
FIRST_PRICE_FACTOR = 100
# If a pass finds no relief, the price rises this much, which all but forbids keeping inputs live for longer.
NO_RELIEF_FACTOR = 1e4
LEAST_SECONDS = 1e-9  # With this floor, an op that takes no time still puts a price on memory.
PROHIBITIVE_PRICE = 1e12  # This is in effect infinite, but gives 0 when multiplied by 0.


@dataclass
class Recomputation:
    """A way to restore a value at some time: the tasks to insert there, and what that does to other live ranges."""

    tasks: set[int] = field(default_factory=set)
    removed: set[int] = field(default_factory=set)  # The tasks at these times move here.
    # It adds these live ranges, each as (bytes, start, end).
    ranges: list[tuple[int, int, int]] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # It reads these instances.
    seconds: float = 0.0


def evict(timeline: Timeline, limit: int, margin: float, protected: Container[int] = ()) -> Timeline | None:
    """Return the timeline after one round of evictions towards `limit`, or None if no eviction helps.

    Times whose memory is less than `margin` x `limit` under the limit have weight too, since a lower limit would have
    to relieve them next. Values in `protected` are not evicted.
    """
    return _Round(timeline, limit, margin).run(protected)


def forced_evictions(timeline: Timeline) -> Iterator[Timeline]:
    """Yield single evictions across the peak, even if they raise memory elsewhere. Later rounds may repair that."""
    return _Round(timeline, timeline.peak - 1, 0).forced_evictions()


class _Round:
    """Evictions that are chosen on one timeline and applied together, since simulating after each would be slow."""

    def __init__(self, timeline: Timeline, limit: int, margin: float) -> None:
        self.timeline, self.tasks, self.limit = timeline, timeline.tasks, limit
        floor = limit * (1 - margin)
        weights = np.clip((timeline.memory - floor) / (timeline.peak - floor), LEAST_WEIGHT, None)
        self.weight_before = np.concatenate([[0], np.cumsum(weights)])
        self.weight_before_list = self.weight_before.tolist()  # A list is faster than an array to index one by one.
        self.most_useful_bytes = timeline.peak - floor
        self.memory = timeline.memory.copy()
        self.values, self.births = timeline.value.tolist(), timeline.birth.tolist()
        self.deaths, self.sizes = timeline.death.tolist(), timeline.full_bytes.tolist()
        self.first_instance = np.searchsorted(timeline.value, np.arange(len(self.tasks.bytes) + 1)).tolist()
        self.inserted: dict[int, set[int]] = defaultdict(set)
        self.removed: set[int] = set()
        # This maps each instance to the ranges of time in which it is not in memory.
        self.evicted: dict[int, list[tuple[int, int]]] = defaultdict(list)
        # This maps each instance to the times at which inserted tasks read it.
        self.new_reads: dict[int, list[int]] = defaultdict(list)

    def run(self, protected: Container[int]) -> Timeline | None:
        # A candidate enters with a lower bound on its price, and again with its true price once that is known.
        heap = self._candidates()
        recomputations: dict[tuple[int, int], Recomputation] = {}
        rejections = 0
        while heap and rejections < MOST_REJECTIONS:
            _, instance, start, end = heapq.heappop(heap)
            if self.values[instance] in protected or self.memory[start + 1 : end].max() <= self.limit:
                continue
            if (instance, end) not in recomputations:
                if best := self._cheapest_recomputation(instance, start, end):
                    price, recomputations[instance, end] = best
                    heapq.heappush(heap, (price, instance, start, end))
            elif self._apply(recomputations[instance, end], instance, start, end):
                rejections = 0
                if self.memory.max() <= self.limit:
                    break
            else:
                rejections += 1
        return self.timeline.edited(self.inserted, self.removed) if self.inserted else None

    def forced_evictions(self) -> Iterator[Timeline]:
        for _, instance, _, end in self._candidates():
            for task in self.tasks.repeats_for(self.values[instance]):
                smallest = _RecomputationBuilder(self, end, PROHIBITIVE_PRICE).build(task)
                fastest = _RecomputationBuilder(self, end, 0).build(task)
                for recomputation in [smallest] if smallest.tasks == fastest.tasks else [smallest, fastest]:
                    yield self.timeline.edited({end: recomputation.tasks}, recomputation.removed)

    def _candidates(self) -> list[tuple[float, int, int, int]]:
        """Return the instances that are idle while memory is over the limit.

        Each comes as (least price, instance, start, end), and the list is sorted.
        """
        timeline = self.timeline
        instances, starts, ends = timeline.idle_ranges
        over_before = np.concatenate([[0], np.cumsum(timeline.memory > self.limit)])
        seconds = self.tasks.least_seconds[timeline.value[instances]]
        chosen = (ends > timeline.backward_start) & (over_before[ends] > over_before[starts + 1]) & np.isfinite(seconds)
        chosen &= (timeline.bytes[instances] > 0) & ~timeline.held[instances]
        instances, starts, ends, seconds = instances[chosen], starts[chosen], ends[chosen], seconds[chosen]
        useful = np.minimum(timeline.bytes[instances], self.most_useful_bytes)
        bounds = seconds / (useful * (self.weight_before[ends] - self.weight_before[starts + 1]))
        return sorted(zip(bounds.tolist(), instances.tolist(), starts.tolist(), ends.tolist()))

    def _weight(self, start: int, end: int) -> float:
        """Return the total weight of the times strictly between these two."""
        return self.weight_before_list[end] - self.weight_before_list[start + 1] if end > start else 0.0

    def _cheapest_recomputation(self, instance: int, start: int, end: int) -> tuple[float, Recomputation] | None:
        """Return the lowest price for evicting an instance from `start` to `end`, and the recomputation that has it."""
        value, producer = self.values[instance], int(self.timeline.schedule[self.births[instance]])
        # If nothing has read the instance yet, the task that makes it can be delayed instead of repeated.
        can_delay = (
            start == self.births[instance] > self.timeline.backward_start and len(self.tasks.all[producer].outputs) == 1
        )
        options = [producer] if can_delay else []
        if not can_delay or self.tasks.all[producer].movable:
            options += self.tasks.repeats_for(value)
        size, weight = self.sizes[instance], self._weight(start, end)
        best = None
        for task in options:
            # As in Dinkelbach's iteration, the price that one pass reaches is the price of memory for the next.
            price = FIRST_PRICE_FACTOR * max(self.tasks.all[task].seconds, LEAST_SECONDS) / (size * weight)
            for _ in range(PRICE_PASSES):
                recomputation = _RecomputationBuilder(self, end, price).build(task)
                if can_delay and task == producer:
                    recomputation.removed.add(start)
                    recomputation.seconds -= self.tasks.all[task].seconds
                relief = size * weight - sum(extra * self._weight(a, b) for extra, a, b in recomputation.ranges)
                if relief <= 0:
                    price *= NO_RELIEF_FACTOR
                    continue
                price = max(recomputation.seconds, 0) / min(relief, self.most_useful_bytes * weight)
                if best is None or price < best[0]:
                    best = (price, recomputation)
                if len(recomputation.tasks) == 1:
                    break
        return best

    def _apply(self, recomputation: Recomputation, instance: int, start: int, end: int) -> bool:
        """Make the eviction if it lowers the sum of the bytes over the limit, and return whether it was made."""
        if self._conflicts(recomputation, instance, start, end):
            return False
        ranges = [(-self.sizes[instance], start, end), *recomputation.ranges]
        low, high = min(a for _, a, _ in ranges), max(b for _, _, b in ranges)
        memory = self.memory[low:high].copy()
        for size, a, b in ranges:
            memory[a + 1 - low : b - low] += size
        own_peak = self._peak_during(recomputation, instance, end)
        before = np.maximum(self.memory[low:high] - self.limit, 0).sum()
        if np.maximum(memory - self.limit, 0).sum() + max(own_peak - self.limit, 0) >= before:
            return False
        self.memory[low:high] = memory
        self.inserted[end] |= recomputation.tasks
        self.removed |= recomputation.removed
        self.evicted[instance].append((start, end))
        for source in recomputation.sources:
            self.new_reads[source].append(end)
        return True

    def _conflicts(self, recomputation: Recomputation, instance: int, start: int, end: int) -> bool:
        """Return whether an eviction of this round has changed what the recomputation took for granted."""
        return (
            any(start < time < end for time in self.new_reads.get(instance, ()))
            or any(a < end < b for source in recomputation.sources for a, b in self.evicted.get(source, ()))
            or end in self.removed
            or not self.removed.isdisjoint(recomputation.removed)
            or not self.removed.isdisjoint(self.births[source] for source in recomputation.sources)
            or any(time in self.inserted for time in recomputation.removed)
        )

    def _peak_during(self, recomputation: Recomputation, instance: int, end: int) -> float:
        """Return the most memory in use while the recomputation's own tasks run."""
        timeline, tasks, sizes = self.timeline, self.tasks.all, self.tasks.bytes
        order = sorted(recomputation.tasks)
        last_reader = {value: task for task in order for value in tasks[task].inputs}
        extended = {self.values[source] for source in recomputation.sources if self.deaths[source] < end}
        transient = extended | {value for task in order for value in tasks[task].outputs}
        live = timeline.after[end - 1] + self.memory[end] - timeline.memory[end] - self.sizes[instance]
        live += sum(sizes[value] for value in extended)
        most = live
        for task in order:
            live += sum(sizes[value] for value in tasks[task].outputs)
            dying = [value for value in tasks[task].inputs if value in transient and last_reader[value] == task]
            overwritten = max((sizes[value] for value in dying if value in tasks[task].overwrites), default=0)
            most = max(most, live + tasks[task].workspace - overwritten)
            live -= sum(sizes[value] for value in dying)
        return most


# A choice says how a recomputation gets one of the values that it reads. It holds the cost; the task that restores the
# value, or None to keep it live until then; its latest instance; and whether that task is scheduled for later, and
# moves up instead of repeating.
_Choice = tuple[float, int | None, int, bool]


class _RecomputationBuilder:
    """For each input that is dead by `time`, this chooses between keeping it live for longer and restoring it too.

    `price` is the seconds that one byte costs for one unit of weight.
    """

    def __init__(self, round_: _Round, time: int, price: float) -> None:
        self.round, self.time, self.price = round_, time, price
        self.choices: dict[int, _Choice] = {}

    def build(self, task: int) -> Recomputation:
        tasks = self.round.tasks.all
        for value in tasks[task].inputs:
            self._cost(value)
        recomputation = Recomputation({task}, seconds=tasks[task].seconds)
        wanted, seen = list(tasks[task].inputs), set()
        while wanted:
            value = wanted.pop()
            if value not in seen:
                seen.add(value)
                wanted += self._include(recomputation, value)
        return recomputation

    def _include(self, recomputation: Recomputation, value: int) -> tuple[int, ...]:
        """Add the choice for a value, and return the inputs of any task that this adds."""
        round_, (_, task, instance, advance) = self.round, self.choices[value]
        if task is None:
            recomputation.sources.append(instance)
            if round_.deaths[instance] < self.time and round_.sizes[instance]:
                recomputation.ranges.append((round_.sizes[instance], round_.deaths[instance], self.time))
            return ()
        if task in recomputation.tasks:
            return ()
        recomputation.tasks.add(task)
        if advance:
            recomputation.removed.add(round_.births[instance + 1])
            recomputation.ranges.append((round_.tasks.bytes[value], self.time - 1, round_.births[instance + 1]))
        else:
            recomputation.seconds += round_.tasks.all[task].seconds
        return round_.tasks.all[task].inputs

    def _cost(self, value: int) -> float:
        """Return the least cost of having a value at `time`, and record the choice that has it.

        This is the search's innermost function, so it calls as few others as it can.
        """
        choices, round_, time = self.choices, self.round, self.time
        if value in choices:
            return choices[value][0]
        births, weights, end = round_.births, round_.weight_before_list, round_.first_instance[value + 1]
        instance = bisect_left(births, time, round_.first_instance[value], end) - 1
        death, tasks = round_.deaths[instance], round_.tasks
        cost = self.price * round_.sizes[instance] * (weights[time] - weights[death + 1]) if time > death else 0.0
        if value in tasks.overridden and births[instance] < round_.timeline.backward_start:
            cost = math.inf
        choices[value] = cost, None, instance, False
        if not cost or (len(choices) > MOST_VALUES_VISITED and cost < math.inf):
            return cost
        for number in tasks.repeats_for(value):
            task = tasks.all[number]
            total, advance = task.seconds, False
            if instance + 1 < end and len(task.outputs) == 1 and (later := births[instance + 1]) > time:
                waiting = self.price * tasks.bytes[value] * (weights[later] - weights[time])
                if waiting < total and round_.timeline.schedule[later] == number:
                    total, advance = waiting, True
            for source in task.inputs:
                if total >= cost:
                    break
                total += self._cost(source)
            if total < cost:
                cost, choices[value] = total, (total, number, instance, advance)
        return cost
