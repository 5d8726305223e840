"""Lowers a peak by giving up values that lie idle across it, and making them again just before they are read."""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from remat.plan.memory import Timeline

LONGEST_RECIPE = 40  # tasks; longer chains are reached through several evictions
MOST_REJECTIONS = 60  # in a row; the candidates after them are dearer and no more likely to help
IDLE_WEIGHT = 1e-3  # of a step far below the limit, so that a longer absence wins a tie


@dataclass
class Recomputation:
    """How to have a value at a time: tasks to insert there, and what that does to other instances."""

    tasks: set[int] = field(default_factory=set)
    removed: set[int] = field(default_factory=set)  # steps that move to this time
    spans: list[tuple[int, int, int]] = field(default_factory=list)  # (bytes, start, end) newly live in between
    sources: list[int] = field(default_factory=list)  # instances that it reads
    seconds: float = 0.0


def evict(timeline: Timeline, limit: int, foresight: float, spared: Container[int] = ()) -> Timeline | None:
    """One round of evictions towards `limit`, or None if there is none that helps.

    Steps within `foresight` x `limit` under the limit count too: a lower limit would have to relieve them next.
    """
    return _Round(timeline, limit, foresight).run(spared)


def forced_evictions(timeline: Timeline) -> Iterator[Timeline]:
    """Single evictions across the peak, whatever they do to other steps. Later rounds may be able to repair that."""
    return _Round(timeline, timeline.peak - 1, 0).forced_evictions()


class _Round:
    def __init__(self, timeline: Timeline, limit: int, foresight: float) -> None:
        self.timeline, self.tasks, self.limit = timeline, timeline.tasks, limit
        floor = limit * (1 - foresight)
        weights = np.clip((timeline.memory - floor) / (timeline.peak - floor), IDLE_WEIGHT, None)
        self.weight_before = np.concatenate([[0], np.cumsum(weights)])
        self.weights = self.weight_before.tolist()
        self.most_useful_bytes = timeline.peak - floor
        self.memory = timeline.memory.copy()
        self.values, self.births = timeline.value.tolist(), timeline.birth.tolist()
        self.deaths, self.sizes = timeline.death.tolist(), timeline.full_bytes.tolist()
        self.first = np.searchsorted(timeline.value, np.arange(len(self.tasks.bytes) + 1)).tolist()
        self.inserted: dict[int, set[int]] = defaultdict(set)
        self.removed: set[int] = set()
        self.absent: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.leaned_on: dict[int, list[int]] = defaultdict(list)

    def run(self, spared: Container[int]) -> Timeline | None:
        # A candidate enters with a bound on its price, and again with its true price once that is known.
        heap = self._candidates()
        recipes: dict[tuple[int, int], Recomputation] = {}
        rejections = 0
        while heap and rejections < MOST_REJECTIONS:
            _, instance, start, end = heapq.heappop(heap)
            if self.values[instance] in spared or self.memory[start + 1 : end].max() <= self.limit:
                continue
            if (instance, end) not in recipes:
                if best := self._best_recipe(instance, start, end):
                    price, recipes[instance, end] = best
                    heapq.heappush(heap, (price, instance, start, end))
            elif self._apply(recipes[instance, end], instance, start, end):
                rejections = 0
                if self.memory.max() <= self.limit:
                    break
            else:
                rejections += 1
        return self.timeline.edited(self.inserted, self.removed) if self.inserted else None

    def forced_evictions(self) -> Iterator[Timeline]:
        for _, instance, _, end in self._candidates():
            for task in self.tasks.remakers(self.values[instance]):
                thrifty, lavish = (_RecomputationBuilder(self, end, price).recipe(task) for price in (1e12, 0))
                for recipe in [thrifty] if thrifty.tasks == lavish.tasks else [thrifty, lavish]:
                    yield self.timeline.edited({end: recipe.tasks}, recipe.removed)

    def _candidates(self) -> list[tuple[float, int, int, int]]:
        timeline = self.timeline
        instances, starts, ends = timeline.gaps
        over_before = np.concatenate([[0], np.cumsum(timeline.memory > self.limit)])
        seconds = self.tasks.least_seconds[timeline.value[instances]]
        chosen = (ends > timeline.backward_start) & (over_before[ends] > over_before[starts + 1]) & np.isfinite(seconds)
        chosen &= (timeline.bytes[instances] > 0) & ~timeline.held[instances]
        instances, starts, ends, seconds = instances[chosen], starts[chosen], ends[chosen], seconds[chosen]
        useful = np.minimum(timeline.bytes[instances], self.most_useful_bytes)
        bounds = seconds / (useful * (self.weight_before[ends] - self.weight_before[starts + 1]))
        return sorted(zip(bounds.tolist(), instances.tolist(), starts.tolist(), ends.tolist()))

    def _weight(self, start: int, end: int) -> float:
        """Of the steps strictly between two times."""
        return self.weights[end] - self.weights[start + 1] if end > start else 0.0

    def _best_recipe(self, instance: int, start: int, end: int) -> tuple[float, Recomputation] | None:
        """The recipe with the fewest seconds for each unit of relief, and that price."""
        value, maker = self.values[instance], int(self.timeline.schedule[self.births[instance]])
        # If nothing has read the instance yet, the step that makes it can move.
        moves = (
            start == self.births[instance] > self.timeline.backward_start and len(self.tasks.all[maker].outputs) == 1
        )
        options = [maker] * moves + self.tasks.remakers(value) * (self.tasks.all[maker].movable or not moves)
        size, weight = self.sizes[instance], self._weight(start, end)
        best = None
        for task in options:
            # Dinkelbach's iteration: the price that one recipe reaches is the price of memory for the next.
            price = 100 * max(self.tasks.all[task].seconds, 1e-9) / (size * weight)
            for _ in range(2):
                recipe = _RecomputationBuilder(self, end, price).recipe(task)
                if moves and task == maker:
                    recipe.removed.add(start)
                    recipe.seconds -= self.tasks.all[task].seconds
                relief = size * weight - sum(extra * self._weight(a, b) for extra, a, b in recipe.spans)
                if relief <= 0:
                    price *= 1e4
                    continue
                price = max(recipe.seconds, 0) / min(relief, self.most_useful_bytes * weight)
                if best is None or price < best[0]:
                    best = (price, recipe)
                if len(recipe.tasks) == 1:
                    break
        return best

    def _apply(self, recipe: Recomputation, instance: int, start: int, end: int) -> bool:
        if self._conflicts(recipe, instance, start, end):
            return False
        spans = [(-self.sizes[instance], start, end), *recipe.spans]
        low, high = min(a for _, a, _ in spans), max(b for _, _, b in spans)
        memory = self.memory[low:high].copy()
        for size, a, b in spans:
            memory[a + 1 - low : b - low] += size
        burst = self._burst(recipe, instance, end)
        before = np.maximum(self.memory[low:high] - self.limit, 0).sum()
        if np.maximum(memory - self.limit, 0).sum() + max(burst - self.limit, 0) >= before:
            return False
        self.memory[low:high] = memory
        self.inserted[end] |= recipe.tasks
        self.removed |= recipe.removed
        self.absent[instance].append((start, end))
        for source in recipe.sources:
            self.leaned_on[source].append(end)
        return True

    def _conflicts(self, recipe: Recomputation, instance: int, start: int, end: int) -> bool:
        """Whether an eviction of this round has changed what the recipe took for granted."""
        return (
            any(start < time < end for time in self.leaned_on.get(instance, ()))
            or any(a < end < b for source in recipe.sources for a, b in self.absent.get(source, ()))
            or end in self.removed
            or not self.removed.isdisjoint(recipe.removed)
            or not self.removed.isdisjoint(self.births[source] for source in recipe.sources)
            or any(time in self.inserted for time in recipe.removed)
        )

    def _burst(self, recipe: Recomputation, instance: int, end: int) -> float:
        """The most memory while the recipe's own tasks run."""
        timeline, tasks, sizes = self.timeline, self.tasks.all, self.tasks.bytes
        order = sorted(recipe.tasks)
        last_reader = {value: task for task in order for value in tasks[task].inputs}
        extended = {self.values[source] for source in recipe.sources if self.deaths[source] < end}
        transient = extended | {value for task in order for value in tasks[task].outputs}
        live = timeline.after[end - 1] + self.memory[end] - timeline.memory[end] - self.sizes[instance]
        live += sum(sizes[value] for value in extended)
        most = live
        for task in order:
            live += sum(sizes[value] for value in tasks[task].outputs)
            dying = [value for value in tasks[task].inputs if value in transient and last_reader[value] == task]
            credit = max((sizes[value] for value in dying if value in tasks[task].overwrites), default=0)
            most = max(most, live + tasks[task].workspace - credit)
            live -= sum(sizes[value] for value in dying)
        return most


class _RecomputationBuilder:
    """Chooses, for each input that is gone by `time`, between holding it for longer and making it again."""

    def __init__(self, round_: _Round, time: int, price: float) -> None:
        self.round, self.time, self.price = round_, time, price
        self.choices: dict[int, tuple[float, int | None, int, bool]] = {}  # cost, task, instance, advance

    def recipe(self, task: int) -> Recomputation:
        tasks = self.round.tasks.all
        for value in tasks[task].inputs:
            self._cost(value)
        recipe = Recomputation({task}, seconds=tasks[task].seconds)
        wanted, seen = list(tasks[task].inputs), set()
        while wanted:
            value = wanted.pop()
            if value not in seen:
                seen.add(value)
                wanted += self._include(recipe, value)
        return recipe

    def _include(self, recipe: Recomputation, value: int) -> tuple[int, ...]:
        round_, (_, task, instance, advance) = self.round, self.choices[value]
        if task is None:
            recipe.sources.append(instance)
            if round_.deaths[instance] < self.time and round_.sizes[instance]:
                recipe.spans.append((round_.sizes[instance], round_.deaths[instance], self.time))
            return ()
        if task in recipe.tasks:
            return ()
        recipe.tasks.add(task)
        if advance:
            recipe.removed.add(round_.births[instance + 1])
            recipe.spans.append((round_.tasks.bytes[value], self.time - 1, round_.births[instance + 1]))
        else:
            recipe.seconds += round_.tasks.all[task].seconds
        return round_.tasks.all[task].inputs

    def _cost(self, value: int) -> float:
        if value in self.choices:
            return self.choices[value][0]
        round_, time, tasks = self.round, self.time, self.round.tasks
        instance = bisect_left(round_.births, time, round_.first[value], round_.first[value + 1]) - 1
        cost = self.price * round_.sizes[instance] * round_._weight(round_.deaths[instance], time)
        forbidden = value in tasks.overridden and round_.births[instance] < round_.timeline.backward_start
        self.choices[value] = (math.inf if forbidden else cost, None, instance, False)
        choice = self.choices[value]
        if not forbidden and (not cost or len(self.choices) > LONGEST_RECIPE):
            return cost
        for task in tasks.remakers(value):
            total, advance = tasks.all[task].seconds, False
            if instance + 1 < round_.first[value + 1] and len(tasks.all[task].outputs) == 1:
                later = round_.births[instance + 1]
                waiting = self.price * tasks.bytes[value] * round_._weight(time - 1, later)
                if waiting < total and later > time and round_.timeline.schedule[later] == task:
                    total, advance = waiting, True
            if total < choice[0]:
                total += sum(map(self._cost, tasks.all[task].inputs))
            if total < choice[0]:
                self.choices[value] = choice = (total, task, instance, advance)
        return choice[0]
