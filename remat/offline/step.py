"""A step as the planner's plain graphs, whether it was traced or read from files. This needs no torch."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import count, takewhile
from typing import NamedTuple

from remat.offline.loop import Parameter, TrainingLoop
from remat.plan.candidates import Candidates, Choice, Variant, are_alike
from remat.plan.cost.devices import Device
from remat.plan.graph import Plan
from remat.plan.memory.gradients import GradientUse, is_released
from remat.plan.search.timeline import replanned_for
from remat.plan.stages import Moment, Stage
from remat.plan.step import SizedGraph, StepModel
from remat.reporting.model import GraphReport, variant_notes
from remat.serialize.graph_file import uses_named
from remat.serialize.schema import GradientsRecord, TrainedRecord


class GradientPolicy(NamedTuple):
    """Says which uses of a gradient to plan for, given the uses that were seen, and whether it is then freed early."""

    loop: TrainingLoop | None  # None means the loop that was captured.
    for_the_job: bool  # If this is true, accumulated gradients count against the budget.

    def uses(self, names: Iterable[str]) -> frozenset[GradientUse]:
        captured = uses_named(names)
        return captured if self.loop is None else self.loop.value | (captured & {GradientUse.BUFFERED})

    def releases(self, names: Iterable[str]) -> bool:
        return is_released(self.uses(names), self.for_the_job)


class TracedTiling(NamedTuple):
    kept: Variant  # This variant keeps every gradient until the backward ends, and its `finest` is not set.
    trained: Sequence[TrainedRecord]


class PlainGraph:
    """One graph of a step in each of its tilings, priced for a device."""

    def __init__(self, name: str, device: Device, tiling: Callable[[int], TracedTiling | None]) -> None:
        """Make a graph whose tilings come from `tiling`, which returns None for a number past the last."""
        self.name, self.device, self.tiling = name, device, cache(tiling)
        self._kept = cache(self._with_its_finest)

    def released(self, tiling: TracedTiling, policy: GradientPolicy) -> frozenset[int]:
        """Return the inputs whose gradients are freed during the backward."""
        return frozenset(record.value for record in tiling.trained if policy.releases(record.fates))

    def notes(self, choice: Choice, policy: GradientPolicy, wants_tiles: bool) -> tuple[list[str], list[str]]:
        """Return all the graph's notes, and then those that say what keeps its peak from going lower."""
        raise NotImplementedError

    def _with_its_finest(self, number: int) -> Variant:
        tiling, finer = self.tiling(number), self.tiling(number + 1) if number else None
        assert tiling
        if finer and are_alike(tiling.kept.graph, finer.kept.graph):
            return replace(tiling.kept, finest=self._kept(number + 1).finest or self._kept(number + 1))
        return tiling.kept

    def tilings(self) -> list[TracedTiling]:
        return list(filter(None, takewhile(bool, map(self.tiling, count()))))

    def _variant(self, policy: GradientPolicy, number: int) -> Variant | None:
        return self._kept(number).releasing(self.released(tiling, policy)) if (tiling := self.tiling(number)) else None

    def candidates(self, policy: GradientPolicy) -> Candidates:
        return Candidates(partial(self._variant, policy), device=self.device)

    def replanned(self, number: int, plan: Plan, policy: GradientPolicy) -> Choice:
        """Return the same schedule of the same tiling, with the figures that it has under this policy."""
        tiling = self.tiling(number)
        assert tiling
        variant = self._kept(number).releasing(self.released(tiling, policy), plan)
        return Choice(variant, replanned_for(variant.graph, plan))

    def report(self, choice: Choice, policy: GradientPolicy, peak: int, budget: int | None, calls: int) -> GraphReport:
        (variant, plan), candidates = choice, self.candidates(policy)
        notes, advice = self.notes(choice, policy, budget is None or candidates.fastest().plan.peak_bytes > budget)
        report = GraphReport(
            self.name,
            variant.graph,
            plan,
            candidates.baseline,
            candidates.untiled.graph,
            candidates.variants,
            peak,
            budget,
            self.device.name,
            calls,
            (*variant_notes(variant), *notes),
            variant.tiles,
            tuple(advice),
        )
        report.playback, report.baseline_playback  # noqa: B018 (reading these checks both plans)
        return report


@dataclass
class PlainStep:
    graphs: dict[int, PlainGraph]
    kept_stages: Sequence[Stage]  # These stages keep every gradient until the backward ends.
    gradients: Sequence[GradientsRecord]
    resident_bytes: int  # The parameters, buffers and inputs take this much.
    trained: Sequence[Parameter]
    notes: Sequence[str] = ()
    order: Sequence[Moment] = ()

    @cached_property
    def calls(self) -> Counter[object]:
        return Counter(stage.graph for stage in self.kept_stages if stage.graph is not None)

    @property
    def device(self) -> Device:
        return next(iter(self.graphs.values())).device

    def model(self, policy: GradientPolicy) -> StepModel:
        freed: Counter[int] = Counter()
        for record in self.gradients:
            freed[record.stage] += record.bytes if policy.releases(record.fates) else 0
        stages = [
            replace(s, gradient_bytes=max(s.gradient_bytes - freed[n], 0)) for n, s in enumerate(self.kept_stages)
        ]
        parts = {number: SizedGraph(graph.candidates(policy)) for number, graph in self.graphs.items()}
        return StepModel(parts, stages, self.order)

    def bytes_with(self, use: GradientUse, policy: GradientPolicy) -> int:
        return sum(record.bytes for record in self.gradients if use in policy.uses(record.fates))

    def accumulated_bytes(self, policy: GradientPolicy) -> int:
        return self.bytes_with(GradientUse.ADDED, policy) if policy.for_the_job else 0
