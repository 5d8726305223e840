"""Follows the steps that share a budget, and gives each call its plan. docs/design.md walks through one."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from remat.adapter import autograd
from remat.compiler.lowered import Conditions
from remat.compiler.program import unmet_overrides
from remat.compiler.progress import Progress
from remat.options import Options
from remat.reporting import latest
from remat.reporting.report import Report
from remat.step import reports
from remat.step.events import Backward, Forward
from remat.step.graph import CompiledGraph, FrameHistory, Values
from remat.step.history import History, KnownStep
from remat.step.job import Job
from remat.step.measuring import Measurer
from remat.step.misses import Misses
from remat.step.model_call import Strategy
from remat.step.planning import Planner, planning
from remat.step.running import Call, Forecast, Step

log = logging.getLogger("remat")

MOST_CALLS = 4096  # A step with more calls than this is cut in two, so that one ends even if no backward ever comes.
# Each new call has its step planned again. So after this many calls with no backward, as in sampling, each further one
# is planned alone.
MOST_EVALUATIONS = 128


class Coordinator:
    """Follows the steps of every graph that is compiled with one set of options, and gives each call its plan."""

    def __init__(self, options: Options) -> None:
        self.options, self.history, self.misses = options, History(), Misses()
        self.job = Job(options.budget, self.misses.warn_once)
        self.planner, self.measurer = Planner(self.job, self.history), Measurer(self.job, self.misses)
        self.progress, self.lock = Progress(options.progress), threading.RLock()
        self.frames: defaultdict[Hashable, FrameHistory] = defaultdict(FrameHistory)
        self.on_plans: Callable[[Forecast, KnownStep | None], None] | None = None
        self.step: Step | None = None
        self.carried: list[weakref.ref[Call]] = []  # These calls of earlier steps are still in flight.
        self._is_job_read = False  # This is true if the job has already been read for the step that is about to begin.
        self._backward_id = -1  # Autograd gave this id to the latest backward.

    def call_starts(self, graph: CompiledGraph, values: Values, args: Sequence[Any]) -> Call:
        """Return a call with its plan. If the step is going as it did before, that plan is ready."""
        has_hooks = autograd.has_saved_tensor_hooks()
        shared = graph.plan_under_hooks(values) if has_hooks else None
        # A checkpoint runs its whole region again, with any calls whose own backward is over.
        if has_hooks and autograd.in_backward() and (again := shared or graph.latest_under_hooks.get(values)):
            return Call(again)
        trained = graph.frame.trained
        event = Forward(graph.history, id(args[trained[0]]) if trained else 0, has_hooks)
        with self.lock:
            if (step := self.open_step()) is None:
                step = self._step_starts(graph, event, args, self.carried)
            elif not graph.has_backward and step.evaluations >= MOST_EVALUATIONS:
                step = self._step_starts(graph, event, args, [*step.carried, *step.in_flight.values()])
            planned = step.forecast.plan_of(step, graph, values, has_hooks)
            if not planned or (step.calls and self._has_lost_room(step)):
                self._plan_from(step, graph, values, event, args)
                planned = step.forecast.planned[len(step.calls)]
            if not step.calls:
                if not graph.has_backward:
                    return Call(planned)  # It is a step by itself.
                self.job.prepare_device(graph, step.forecast)
                self.step, step.measurement = step, self.measurer.step_starts(step, planned, args)
            self.measurer.call_starts(step, args)
            call = step.add(shared or planned, event)
        if has_hooks:
            graph.add_under_hooks(call)
        return call

    def open_step(self) -> Step | None:
        """Return the step that is under way, if one still is."""
        if step := self.step:
            step.note_freed()
            if step.latest_reached >= 0 and not step.in_backward and step.is_over:
                self._step_ends(step)  # The calls that kept it open have been dropped.
            elif step.is_abandoned or len(step.calls) >= MOST_CALLS:
                self._close(step)
        return self.step

    def _close(self, step: Step) -> None:
        if step.in_flight or step.carried:
            self.carried = [weakref.ref(call) for call in (*step.still_carried(), *step.alive())]
            step.in_flight.clear()
        if step.measurement:
            step.measurement.recorder.close()
        self.step = None

    def _step_starts(
        self, graph: CompiledGraph, event: Forward, args: Sequence[Any], carried: list[weakref.ref[Call]]
    ) -> Step:
        step = Step(carried, known=self.history.expected_after(event))
        if not step.known:
            self.job.new_step_starts(graph, args)
        elif not self._is_job_read:
            self._read_job(step.known)
        self._is_job_read = False
        step.piled_bytes = self.job.left_by_micro_batches(graph.program.torch_device)
        return step

    def _read_job(self, known: KnownStep) -> None:
        if self.job.step_starts(known.latest[0].graph, known.parameters, known.peak_bytes):
            self.history.forget_plans()

    def _has_lost_room(self, step: Step) -> bool:
        """Return whether other processes have taken more of the device than the step's plans leave."""
        if not self.job.usages:
            return False
        forecast = step.forecast
        taken = self.job.taken_since_the_start(step.calls[0].graph) - forecast.taken_bytes
        return taken > 0 and taken > (forecast.limit.bytes or 0) - forecast.peak_bytes

    def _plan_from(self, step: Step, graph: CompiledGraph, values: Values, event: Forward, args: Sequence[Any]) -> None:
        """Find the plans for the rest of the step, from the call that is about to be made."""
        before = step.forecast
        if not (forecast := self.planner.remembered(step, graph, values, event)):
            with self.progress.compiling(graph.frame.name, "planning"), planning():
                forecast = self.planner.from_call(step, graph, values, event, args)
                self._announce(forecast, len(step.calls))
        # Waiting to see whether new room lasts may cost a step speed, but must not get it refused.
        if not (forecast.fits or step.calls) and self.job.take_spare_room(graph):
            self.history.forget_plans()
            return self._plan_from(step, graph, values, event, args)
        step.forecast = forecast
        if not forecast.fits:
            self.misses.before_call(step, graph, before, self.history)

    def _announce(self, forecast: Forecast, number: int) -> None:
        call = forecast.planned[number]
        line = partial(reports.plan_line, call, forecast.limit.bytes)
        if log.isEnabledFor(logging.INFO) and line() != call.graph.latest_line:
            call.graph.latest_line = line()
            log.info("%s", call.graph.latest_line)
        if not call.graph.has_been_planned:
            call.graph.has_been_planned, self.progress.result = True, line
            if call.graph.has_backward and forecast.graphs_fit:
                latest.publish(partial(self.report, forecast, None))
                if self.on_plans:
                    self.on_plans(forecast, None)

    def model_call_starts(self, strategy: Strategy) -> None:
        """Read the device before a model has run any code, while it can still be compiled whole for this step."""
        known = self.history.latest
        if known and not strategy.is_whole and known.latest[0].graph.strategy is strategy and not known.is_freed():
            with self.lock:
                if self.open_step() is None:
                    self._read_job(known)
                    self._is_job_read = True
                    if not self.planner.settled(known).fits:
                        strategy.give_up_blocks()

    def sizes_found(self, call: Call, sizes: dict[Any, int]) -> None:
        """Revise a call's plan after its forward has found data-dependent sizes to be larger than was assumed."""
        graph = call.planned.graph
        with self.lock:
            graph.largest_found |= {key: max(size, graph.largest_found.get(key, 0)) for key, size in sizes.items()}
            self.history.forget_plans()
            self._revise(call, call.planned.conditions._replace(sizes=graph.sizes(call.planned.values)), None)

    def output_is_read(self, size: int) -> None:
        """Make room for a lazy output of `size` bytes, if the caller's code is about to read it unforeseen."""
        with self.lock:
            if (step := self.step) and not step.in_backward and self.measurer.expect_a_read(step, size):
                before = step.forecast
                with planning():
                    step.forecast = self.planner.revised(step, None)
                self.misses.after_a_read(step, before, size)

    def backward_starts(self, call: Call, conditions: Conditions) -> None:
        """Note that autograd has reached a call, and revise the plans if its real `conditions` were not foreseen."""
        with self.lock:
            if self._backward_id != (running := autograd.backward_id()):
                self._backward_id = running
                self.job.gradients.backward_starts()
            step, planned = call.step, call.planned
            planned.graph.history.retains = conditions.retained
            if planned.conditions.absent_tangents and not conditions.absent_tangents:
                planned.graph.history.uses_all_outputs = True
                self.history.forget_plans()
            if step is None or step is not self.step:
                planned.graph.history.may_go_unreached = False
                if conditions is not planned.conditions:
                    self._revise(call, conditions, None)
                call.has_ended = True
                return
            step.note_freed()
            event = Backward(call.number, is_first := not step.in_backward, conditions.retained)
            is_new = is_first and not step.forecast.expects(step, event)
            if is_first:
                step.in_backward = True
                self.measurer.backward_starts(step, is_new, partial(self._backward_ends, step))
            if is_new or conditions is not planned.conditions or self._has_lost_room(step):
                self._revise(call, conditions, event)
            step.reach(call, event)

    def _revise(self, call: Call, conditions: Conditions, event: Backward | None) -> None:
        """Cost the step again with what is known by now. Its calls give memory back if it no longer fits."""
        with planning():
            call.planned = self.planner.under(call.planned, conditions)
            if (step := call.step) is not None and step is self.step:
                before, step.calls[call.number] = step.forecast, call.planned
                forward_peak = call.planned.plan.forward_peak_bytes  # The revision may change the call's plan.
                step.forecast = self.planner.revised(step, event)
                self.misses.after_revision(step, forward_peak, before)

    def _backward_ends(self, step: Step) -> None:
        """End the step if it is over.

        By now every rank has done its part in the step's collectives, so a refusal leaves none of them waiting.
        """
        with self.lock:
            step.backward_ends()
            if step is self.step and step.is_over:
                self._step_ends(step)

    def _step_ends(self, step: Step) -> None:
        self._close(step)
        known = self.history.add(step)
        for parameter in known.observed.buffered if known.observed else ():
            self.job.gradients.note_buffered(parameter)
        latest.publish(partial(self._settled_report, known))
        if have_uses_changed := self.job.have_uses_changed():
            self.history.forget_plans()
        self.measurer.step_ends(step, known)
        if have_uses_changed or step.observed or not step.forecast.graphs_fit:
            with planning():
                self._review(step, known)
        if self.on_plans:
            self.on_plans(self.planner.settled(known, at_largest=True), known)

    def _review(self, step: Step, known: KnownStep) -> None:
        """Learn from a step that was new or was measured, and say so if it missed the budget."""
        model, kept_more = self.planner.as_it_ran(step, known)
        # Against a plan that frees more gradients than the step did, the others would count as uncompiled code.
        measured = None if kept_more else self.measurer.learn(step, known, model.stages)
        self.job.backward_ends(known.parameters, step.forecast)
        self.misses.warn_once(self.unmet_overrides(known.graphs))
        if kept_more:
            self.misses.gradients_stayed(model.peak({}), step.forecast)
        self.misses.after_step(step, known, measured, partial(self.planner.settled, known))

    def summary(self) -> str | None:
        """Return a line with the job's highest peak so far, and with the cost of the latest step's plans."""
        if not (known := self.history.latest):
            return None
        with self.lock, planning():
            accumulated = self.job.gradients.accumulated_bytes(known.parameters)
            return reports.step_line(self.planner.reported(known), accumulated, self.measurer.highest_peak)

    def _settled_report(self, known: KnownStep) -> Report:
        with self.lock:
            return self.report(self.planner.reported(known), known)

    def report(self, forecast: Forecast, known: KnownStep | None) -> Report:
        graphs = list(dict.fromkeys(call.graph for call in forecast.planned))
        with planning():
            return reports.step_report(forecast, known, self.job.gradients, self.unmet_overrides(graphs))

    def unmet_overrides(self, graphs: list[CompiledGraph]) -> list[str]:
        return unmet_overrides([graph.program for graph in graphs])
