"""Decides what happens when a step does not fit: a refusal, a warning, or a model that is compiled whole.

A step is refused only if its compiled graphs exceed the limit by themselves. What only measuring finds is warned of.

| what is over the limit       | when that shows                    | what happens                                    |
| its graphs, surely           | as it starts                       | it is refused                                   |
| its graphs, as predicted     | at a call, or at a backward        | a warning; a refusal at its end, if it is known |
| with a lazy output, if read  | as the output is read              | a warning                                       |
| with its uncompiled code     | as a recording of it ends          | a warning                                       |
| the same, at larger sizes    | as it starts                       | it is recorded, or else warned of               |
"""

import re
import warnings
from collections.abc import Callable

import torch.distributed

from remat.plan.budget import Limit
from remat.reporting import messages
from remat.step import reports
from remat.step.graph import CompiledGraph
from remat.step.history import SAME_SIZE, History, KnownStep
from remat.step.observe.frame import Scope
from remat.step.planning import planning
from remat.step.running import Forecast, Step

SIZE = re.compile(r"[\d.,]+ (.i)?B\b")
FEW_SCALARS = 4096  # Arithmetic on a loss takes this many bytes on a GPU, and no plan could make room for less.


def _is_over(peak: float, limit: Limit) -> bool:
    return limit.bytes is not None and peak > limit.bytes + FEW_SCALARS


class Misses:
    """Refuses a step that misses the budget or warns of it, and gives each warning only once."""

    def __init__(self) -> None:
        self.warned: set[str] = set()

    def warn_once(self, found: list[str]) -> None:
        for message in found:
            if (gist := SIZE.sub("", message)) not in self.warned:  # Messages that differ only in sizes count as one.
                self.warned.add(gist)
                warnings.warn(message, stacklevel=2)

    def _warn_of(self, peak: int, limit: Limit) -> None:
        if _is_over(peak, limit):
            self.warn_once([messages.step_over_the_budget(limit.bytes or 0, peak)])

    def before_call(self, step: Step, graph: CompiledGraph, before: Forecast, history: History) -> None:
        """Refuse a step whose forecast does not fit, if the miss is certain. Otherwise it runs on its lowest plans."""
        forecast = step.forecast
        # Uncompiled code is taken to grow with the inputs, which is too rough a reason to give up the blocks.
        if graph.strategy and (not forecast.graphs_fit or forecast.growth <= SAME_SIZE):
            graph.strategy.give_up_blocks()
        if not (graph.has_backward or step.calls):
            with planning():
                self.warn_once(reports.evaluation_over_the_budget(forecast))
        elif not (forecast.graphs_fit or step.calls) and _is_sure(step, graph, history):
            if step.known:
                step.known.was_refused = True
            with planning():
                raise reports.refusal(forecast)
        elif not forecast.graphs_fit or step.piled_bytes or (step.known and step.calls and before.fits):
            self._warn_of(forecast.peak_bytes, forecast.limit)

    def after_revision(self, step: Step, forward_peak: int, before: Forecast) -> None:
        """Warn if a step no longer fits after a call was revised. That call's forward took `forward_peak` bytes."""
        forecast = step.forecast
        if before.fits and not forecast.fits and (step.known or not forecast.graphs_fit):
            self._warn_of(forecast.peak_bytes, forecast.limit)
        elif forecast.is_binding and before.fits:
            self._warn_of(forward_peak, Limit((forecast.limit.bytes or 0) + forecast.taken_bytes))

    def after_a_read(self, step: Step, before: Forecast, size: int) -> None:
        """Warn if a step may no longer fit now that the caller reads a lazy output of `size` bytes."""
        if before.fits and not step.forecast.fits:
            self.warn_once([messages.output_over_the_budget(step.forecast.limit.bytes or 0, size)])

    def may_be_over(self, forecast: Forecast) -> None:
        if _is_over(forecast.peak_bytes, forecast.limit):
            self.warn_once([messages.expected_over_the_budget(forecast.limit.bytes or 0, forecast.peak_bytes)])

    def gradients_stayed(self, peak: int, ran: Forecast) -> None:
        if ran.is_binding and _is_over(peak, ran.limit):
            self.warn_once([messages.gradients_stayed(ran.limit.bytes or 0, peak)])

    def after_step(self, step: Step, known: KnownStep, measured: int | None, settled: Callable[[], Forecast]) -> None:
        """Refuse, warn or have the model compiled whole, if a step that has ended missed the budget.

        `measured` is its peak if it was recorded, and `settled` returns the plans that it will have from now on.
        """
        ran = step.forecast
        by_blocks = {graph.strategy for graph in known.graphs if graph.strategy and graph.strategy.started_by_blocks}
        if not (ran.graphs_fit or by_blocks) and step.known is known and not settled().graphs_fit:
            raise reports.refusal(settled())
        # A budget that is a share refers to the whole step, so a first step's limit is known only now.
        limit = ran.limit if ran.is_binding or not by_blocks else settled().limit
        if measured is None or not _is_over(measured, limit) or not (ran.is_binding or by_blocks):
            # A backward that goes on into an earlier step's calls is recorded as if those were uncompiled code.
            return self.warn_once([] if step.carried else reports.mostly_uncompiled(known))
        for strategy in () if settled().fits else by_blocks:
            strategy.give_up_blocks()
        if any(strategy.is_whole for strategy in by_blocks):
            self.warn_once([messages.blocks_over_the_budget(limit.bytes or 0, measured)])
        elif settled().fits and ran.is_binding and ran.fits and not known.is_first_run:
            self.warn_once([messages.measured_over_the_budget(limit.bytes or 0, measured)])
        elif not settled().fits and settled().graphs_fit and known.measurements > 1:
            # A first run also allocates what later ones reuse, so an excess counts only when it is seen again.
            self.warn_once([reports.out_of_reach(settled(), measured)])


def _is_sure(step: Step, graph: CompiledGraph, history: History) -> bool:
    """Return whether the step that is about to begin is sure to be the one that was planned for."""
    if graph.strategy and graph.strategy.started_by_blocks:
        return False
    if not (known := step.known):
        return graph.frame.scope is not Scope.PART
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False  # The other ranks would be left waiting in this step's collectives.
    is_one_call = len(known.latest) == 1 and not known.retained
    return is_one_call or (all(step.forecast.calls) and not known.was_refused and history.is_reliable(known))
