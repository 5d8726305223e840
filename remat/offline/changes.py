"""Finds the changes that would make a job fit, and traces again only for one that could help. This needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

from remat.errors import RematError
from remat.offline.loop import Optimizer, TrainingLoop
from remat.offline.planning import Planning
from remat.offline.request import Request
from remat.plan.budget import Budget
from remat.plan.graph import Action
from remat.reporting.model import Change
from remat.reporting.report import Report
from remat.reporting.summary import extra_time, fits
from remat.util.units import size_text

MOST_GPUS = 64
# Lazy outputs save at most this many times the outputs' bytes: the outputs, their tiles before those are joined, and a
# gradient.
MOST_LAZY_GAIN = 3
SOME_DIRECTORY = Path("DIRECTORY")  # This stands for any folder, since an analysis offloads nothing.


class Retraceable(NamedTuple):
    """What is known of a target that can be traced again."""

    batch: int  # This is 0 if the inputs have no batch dimension.
    lazy_bytes: int  # The outputs that could be lazy take this much.
    gpus: int


class Edit(NamedTuple):
    flags: str
    cost: str  # This says what the edit costs other than time.
    apply: Callable[[Request], Request]


AUTO = Edit("--budget auto", "", lambda r: r.with_options(budget=Budget("auto")))
FUSED = Edit("--optimizer adamw-fused", "", lambda r: replace(r, optimizer=Optimizer.ADAMW_FUSED))
EIGHT_BIT = Edit("--optimizer adamw-8bit", "moments in 8 bits", lambda r: replace(r, optimizer=Optimizer.ADAMW_8BIT))
IN_BACKWARD = Edit(
    "--optimizer-in-backward", "no clipping by norm", lambda r: replace(r, loop=TrainingLoop.IN_BACKWARD)
)
LAZY = Edit("--lazy-outputs", "read outputs before the backward", lambda r: r.with_options(lazy_outputs=True))
TO_HOST = Edit("--offload host", "", lambda r: r.with_options(offload="host"))
TO_DISK = Edit(f"--offload {SOME_DIRECTORY}", "", lambda r: r.with_options(offload=SOME_DIRECTORY))


def with_changes(
    first: Planning, request: Request, plan: Callable[[Request], Planning], target: Retraceable | None
) -> Report:
    """Return the report of `first`, which is the planning for `request`, with any changes that would make it fit."""
    if fits(report := first.report):
        return report
    search = _ChangeSearch(first, request, plan, target)
    changes = tuple(search.changes())
    notes = search.notes + ["No change that was tried makes it fit."] * (not changes)
    return replace(report, notes=(*report.notes, *notes), analysis=replace(report.analysis, changes=changes))


@dataclass
class _ChangeSearch:
    first: Planning
    request: Request
    plan: Callable[[Request], Planning]
    target: Retraceable | None
    notes: list[str] = field(default_factory=list)

    def changes(self) -> Iterator[Change]:
        """Yield each change that is enough by itself, or else the cheapest few that are enough together.

        A change to more cards comes last.
        """
        edits = self._edits()
        alone = list(filter(None, [*(self._tried([edit]) for edit in edits), self._with_smaller_batch([])]))
        yield from alone or filter(None, [self._together(edits)])
        if cards := self._with_more_cards([]) or (LAZY in edits and self._with_more_cards([LAZY])):
            yield cards

    def _edits(self) -> list[Edit]:
        """Return the edits that apply to this job, with the cheapest first."""
        request, target, has_size = self.request, self.target, self.first.occupancy.total is not None
        applies = {
            AUTO: has_size and not request.options.budget.is_for_the_job,
            FUSED: has_size and request.optimizer is Optimizer.ADAMW,
            LAZY: target and target.lazy_bytes and not request.options.lazy_outputs,
            IN_BACKWARD: request.loop is TrainingLoop.PLAIN and request.optimizer is not Optimizer.NONE,
            EIGHT_BIT: has_size and request.optimizer in (Optimizer.ADAMW, Optimizer.ADAMW_FUSED),
            TO_HOST if request.device.type == "cuda" else TO_DISK: target and not request.options.offload,
        }
        return [edit for edit, does in applies.items() if does]

    def _together(self, edits: list[Edit]) -> Change | None:
        chosen: list[Edit] = []
        for edit in edits:
            chosen = [*(other for other in chosen if (other, edit) != (FUSED, EIGHT_BIT)), edit]
            if len(chosen) > 1 and (found := self._tried(chosen)):
                # Leaving out any edit but LAZY needs no other trace.
                for spare in [other for other in chosen[:-1] if other is not LAZY]:
                    if len(fewer := [other for other in chosen if other is not spare]) > 1 and (
                        enough := self._tried(fewer)
                    ):
                        chosen, found = fewer, enough
                return found
        beside = [edit for edit in chosen if edit not in (IN_BACKWARD, TO_HOST, TO_DISK)]
        return self._with_smaller_batch(beside) if beside else None

    def _edited(self, edits: Sequence[Edit]) -> Request:
        request = self.request
        for edit in edits:
            request = edit.apply(request)
        return request

    def _on_the_same_graphs(self, request: Request) -> Planning:
        same = self.request.with_options(budget=request.options.budget)
        return self.plan(replace(same, optimizer=request.optimizer, loop=request.loop))

    def _planned(self, edits: Sequence[Edit]) -> Planning | None:
        try:
            return self.plan(self._edited(edits))
        except RematError as error:
            self.notes.append(f"{_flags(edits)} could not be tried: {error}")
            return None

    def _tried(self, edits: Sequence[Edit]) -> Change | None:
        """Return the change that these edits make, or None if the job still does not fit."""
        untraced = self._on_the_same_graphs(self._edited(edits))
        if not untraced.could_fit():
            return None
        is_all_that_is_traced = LAZY in edits and not {TO_HOST, TO_DISK} & {*edits}
        if self.target and is_all_that_is_traced and untraced.spare_bytes() < -MOST_LAZY_GAIN * self.target.lazy_bytes:
            return None
        return _change(edits, self._planned(edits))

    def _with_smaller_batch(self, edits: list[Edit]) -> Change | None:
        """Shrink the batch by as much as the step is too large, until the job fits, and return that change.

        This is of no use for a budget that is a share, which would shrink with the batch.
        """
        accumulating = replace(self._edited(edits), loop=TrainingLoop.ACCUMULATE)
        whole = batch = self.target.batch if self.target else 0
        if whole < 2 or accumulating.options.budget.kind == "share":
            return None
        planning: Planning | None = self._on_the_same_graphs(accumulating)
        while planning and planning.could_fit() and batch > 1:
            peak = planning.peak(planning.lowest)
            fitting = min(max(batch * (peak + planning.spare_bytes()) // max(peak, 1), 1), batch - 1)
            batch = ceil(whole / ceil(whole / fitting))  # This makes the micro-batches as even as they can be.
            tried = [*edits, _micro_batches(self.request, whole, batch)]
            if found := _change(tried, planning := self._planned(tried)):
                return found
        return None

    def _with_more_cards(self, edits: list[Edit]) -> Change | None:
        """Return the change to the fewest cards that are enough, among the powers of two. One trace serves for all."""
        if not self.target or self.first.occupancy.total is None or self.request.options.budget.kind == "share":
            return None
        counts = [2**bits for bits in range(self.target.gpus.bit_length(), MOST_GPUS.bit_length())]

        def tried(gpus: int) -> Change | None:
            planning = self._planned(both := [*edits, _cards(gpus)])
            return _change(both, planning) if planning and planning.could_fit() else None

        most = tried(counts.pop()) if counts else None
        return most and next(filter(None, map(tried, counts)), most)


def _micro_batches(request: Request, whole: int, batch: int) -> Edit:
    instead = ", in place of --optimizer-in-backward" * (request.loop is TrainingLoop.IN_BACKWARD)
    return Edit(
        f"--batch {batch} --accumulate",
        f"{ceil(whole / batch)} micro-batches{instead}",
        lambda request: replace(request, batch=batch, loop=TrainingLoop.ACCUMULATE),
    )


def _cards(gpus: int) -> Edit:
    return Edit(f"--gpus {gpus}", f"{gpus} cards, and their collectives", lambda request: replace(request, gpus=gpus))


def _flags(edits: Sequence[Edit]) -> str:
    return " ".join(edit.flags for edit in edits)


def _change(edits: Sequence[Edit], planning: Planning | None) -> Change | None:
    if not planning or not fits(report := planning.report):
        return None
    memory, costs = report.analysis.device_memory, [edit.cost for edit in edits if edit.cost]
    assert memory
    if offloaded := _offloaded_bytes(report):
        costs.append(f"{size_text(offloaded)} offloaded")
    sizes = (report.peak_bytes, memory.job_bytes, memory.total_bytes)
    return Change(_flags(edits), *sizes, extra_time(report), report.extra_flops, "; ".join(costs))


def _offloaded_bytes(report: Report) -> int:
    stores = ((g, value) for g in report.plans for action, value in g.plan.schedule if action is Action.STORE)
    return sum(graph.graph.values[value].bytes * graph.calls for graph, value in stores)
