"""Remembers the graphs and steps that share a budget, asks the policy what to do, and does it."""

import logging
import re
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.adapter.aot import Boxed
from remat.adapter.measurement import Measurement
from remat.adapter.recorder import Recorder
from remat.compiler.program import Program, unmet_overrides
from remat.compiler.progress import Progress
from remat.options import Options
from remat.plan.budget import Budget
from remat.plan.select import footprint_of
from remat.reporting import latest
from remat.reporting.messages import gradients_stayed, not_measurable, plan_line, too_large_alone
from remat.reporting.report import Report
from remat.runtime import gates
from remat.step import policy, reports, shapes
from remat.step.graph import CompiledGraph
from remat.step.history import FrameHistory
from remat.step.job import Job, capacity_for_step, has_own_slack, requests_by_call
from remat.step.model_call import Strategy, current_call
from remat.step.observe import ObservedStep, observe_step
from remat.step.phases import Trigger, advance
from remat.step.records import Compilation, Decision, Frame, Goal, Phase, Scope, Verdict

log = logging.getLogger("remat")

SIZE = re.compile(r"[\d.,]+ (.i)?B\b")
FINE_RANGES = 5  # compilations of a frame, after which its ranges double, to stay within Dynamo's limit of 8
MOST_CALLS = 4096  # far more than a step has; the limit is for forwards that go on with no backward at all
MOST_STEPS = 64  # reviewed ones to remember, enough for a few models at a few sizes; others are reviewed again
TRIES_TO_MEASURE = 4  # a recorded forward may have no backward, or belong to another kind of step
WORTH_MEASURING = 1.25  # times a size that has been measured: uncompiled code may grow faster than its inputs


class Coordinator:
    """There is one for each set of options. The backend calls `plan` and `accept`, and compiled code the rest."""

    def __init__(self, options: Options) -> None:
        self.options, self.job = options, Job(options.budget, self.warn_once)
        self.progress = Progress(options.progress)
        self.on_graph: Callable[[CompiledGraph], None] = lambda graph: None
        self.on_step: Callable[[ObservedStep], None] = lambda step: None
        self.frames: defaultdict[Hashable, FrameHistory] = defaultdict(FrameHistory)
        self.first_call: weakref.ref[Node] | None = None  # its autograd node, in a forward that awaits its backward
        # Since the last backward: a graph, the id of a parameter that tells models of one class apart, and its sizes.
        self.calls: deque[tuple[CompiledGraph, int, dict[Any, int]]] = deque(maxlen=MOST_CALLS)
        self.has_checked = False  # the device, since the last call; the guards of a frame's other graphs ask as well
        self.backward_id = -1  # of the latest backward
        self.recorder_type = Recorder
        self.measurement: Measurement | None = None
        self.reviewed: dict[Hashable, ObservedStep] = {}
        self.latest_step: ObservedStep | None = None
        self.highest_peak = 0  # of the steps that have been measured
        self.warned: set[str] = set()

    def history(self, frame: Frame) -> FrameHistory:
        """Forgets what was learned from a model that has been freed."""
        if (step := self.frames[frame.key].step) and step.is_freed():
            del self.frames[frame.key]
        return self.frames[frame.key]

    def plan(self, graph: CompiledGraph, program: Program) -> None:
        """Gives a graph that is being compiled a plan, and the range of sizes for which that holds."""
        history, frame, budget = self.history(graph.frame), graph.frame, self.options.budget
        audits = graph.record.audits if graph.attempts else {}
        graph.program, graph.attempts, self.job.current = program, graph.attempts + 1, None
        if graph.attempts == 1 and history.step:
            self._step_starts(history.step, is_compiling=True)
        released = self.job.gradients.released_in(frame.key)
        program.released = graph.positions(released)
        if released is None and budget.is_for_the_job:
            program.released = frame.with_gradients
        step, frame = history.step_record(), replace(frame, scope=history.scope(frame.scope))
        capacity = history.capacity or self.job.first_capacity(graph, self._is_in_a_step())
        if capacity and graph.attempts == 1 and not (step and frame.scope is Scope.PART):
            capacity = replace(capacity, gpu_slack=0)  # the slack belongs to a plan, and this graph's is new
        if frame.scope is Scope.WHOLE and not budget.is_relative:
            program.measure_within(budget.on(capacity).bytes or 0)  # now, to spare a second search
        coarse = frame.scope is Scope.PART or history.compilations >= FINE_RANGES
        # `remat.compile` gives a length a symbol before it has changed. Until it does, a range would waste room.
        is_steady = graph.strategy and (not history.compilations or history.sizes == {*program.hints.values.values()})
        earlier = shapes.rounded_up(history.bounds, coarse) if graph.strategy else history.bounds

        def compilation() -> Compilation:
            new = shapes.compilation_of(frame, program, earlier, coarse)
            return replace(new, tight=new.tight[-1:] if is_steady else new.tight, attempt=graph.attempts, audits=audits)

        decide: Callable[[Compilation, Budget], Decision] = partial(policy.decide, step=step, goal=history.goal)
        new, hoped = compilation(), frame.with_hooks if released is None else None
        if hoped and (budget.kind == "min" or policy.needs_a_guess(decide(new, budget.on(capacity)))):
            program.released |= hoped
            new, decide = compilation(), policy.guess
        last_run = None if step or hoped or graph.attempts > 1 or history.compilations else history.last_run
        # A plan can invalidate what it was made from: it may leave room to measure workspaces, or need more slack.
        while True:
            found = last_run and shapes.as_in(last_run, program)
            resumed = policy.resume(new, budget.on(capacity), last_run, *found) if last_run and found else None
            graph.decision = resumed or decide(new, budget.on(capacity))
            graph.record, history.capacity, graph.requests = graph.decision.record, capacity, None
            peak = graph.choice.plan.peak_bytes
            if program.measure_within(peak):
                continue
            # A share is of the whole step, so only a step that has run can show that it is out of reach.
            if graph.strategy and not graph.decision.fits and (step or not budget.is_relative):
                graph.strategy.give_up_blocks()
            if not (
                capacity and has_own_slack(graph) and (lower := capacity.lowered_for(peak, *requests_by_call([graph])))
            ):
                return
            capacity = lower

    def accept(self, graph: CompiledGraph) -> bool:
        """Whether the graph's compiled code may run. If not, it is to be planned again."""
        history, record, plan = self.frames[graph.frame.key], graph.record, graph.choice.plan
        self.job.current = None
        footprint, graph.requests = graph.audit(record.choice.variant) or (footprint_of(plan), None)
        if history.capacity and has_own_slack(graph):
            history.capacity = history.capacity.with_slack_for(*requests_by_call([graph]))
        budget, step = record.budget.on(history.capacity), history.step_record()
        graph.record = record = replace(record, audits={**record.audits, plan: footprint}, budget=budget)
        verdict = policy.check(graph.decision, record, step)
        if verdict is Verdict.RETRY:
            log.debug("%s was planned at %d bytes and compiled to %s", graph.frame.name, plan.peak_bytes, footprint)
            return False
        if verdict is Verdict.REFUSE:
            raise reports.graph_refusal(graph)
        if verdict is Verdict.WARN:
            self.warn_once([too_large_alone(graph.frame.name, footprint.peak_bytes, budget.bytes or 0)])
        history.bounds = graph.program.ranges.by_source(record.range.bounds)
        history.compilations, graph.tries_to_measure = history.compilations + 1, TRIES_TO_MEASURE
        if history.step and step:
            for old in map(history.step.graphs.__getitem__, policy.replaced_by(record, step)):
                old.record = replace(old.record, successor=record)
        self.progress.result = lambda: plan_line(reports.graph_report(graph))
        if log.isEnabledFor(logging.INFO):
            log.info("%s", self.progress.result())
        latest.publish(lambda: self.report([graph], None))
        self.on_graph(graph)
        return True

    def forward_call(
        self, graph: CompiledGraph, sizes: dict[Any, int], compiled: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        if graph.errors:
            raise graph.errors.pop()
        graph.latest_sizes = sizes
        if call := current_call.get():
            call.compiled_calls += 1
            # Checkpointed blocks, such as a vision tower's, can grow while no graph's sizes do.
            if call.compiled_calls == 1 and call.checkpointed_bytes > graph.most_checkpointed:
                graph.most_checkpointed = call.checkpointed_bytes
                self._measure_again(graph)
        self.calls.append((graph, id(args[graph.frame.trained[0]]) if graph.frame.trained else 0, sizes))
        self.has_checked = False
        if autograd.in_backward():  # a checkpoint runs it again
            return compiled(*args)
        graph.served_from = min(graph.served_from, autograd.next_sequence_number())
        may_measure = sizes or graph.tries_to_measure or self.measurement
        outputs = self._measured_if_new(graph, sizes, compiled, args) if may_measure else compiled(*args)
        if not (self.first_call and self.first_call()) and (node := autograd.node_of_call(outputs, graph)):
            self.first_call = weakref.ref(node)
        return outputs

    def _measured_if_new(
        self, graph: CompiledGraph, sizes: dict[Any, int], compiled: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        if self.options.budget.is_relative and any(size > graph.record.range.sizes[s] for s, size in sizes.items()):
            return compiled(*args)  # a share of these sizes' peak is not the budget in bytes that it was planned for
        self.frames[graph.frame.key].sizes.update(sizes.values())
        graph.largest_sizes = {s: max(size, graph.largest_sizes.get(s, 0)) for s, size in sizes.items()}
        if any(size > WORTH_MEASURING * graph.measured_sizes.get(symbol, 0) for symbol, size in sizes.items()):
            graph.measured_sizes = {s: max(size, graph.measured_sizes.get(s, 0)) for s, size in sizes.items()}
            self._measure_again(graph)
        if (running := self._measuring()) and (running.recorder.backwards or len(running.calls) > MOST_CALLS):
            running.recorder.close()  # the next step has begun
        if graph.tries_to_measure and not self._measuring() and self.recorder_type.can_start():
            graph.tries_to_measure -= 1
            self.measurement = Measurement(self.recorder_type(graph.program.torch_device.type))
            for storage in call.hidden_storages() if (call := current_call.get()) else ():
                self.measurement.earlier[weakref.ref(storage)] = storage.nbytes(), True
        if (running := self._measuring()) and running.recorder.thread == threading.get_ident():
            return running.forward(graph, graph.call(running.recorder), compiled, args)
        return compiled(*args)

    def _measure_again(self, graph: CompiledGraph) -> None:
        graph.tries_to_measure = TRIES_TO_MEASURE
        self.reviewed = {key: step for key, step in self.reviewed.items() if graph not in step.graphs}

    def _measuring(self) -> Measurement | None:
        if self.measurement and not self.measurement.recorder.is_open:
            self.measurement = None
        return self.measurement

    def backward_call(self, graph: CompiledGraph, compiled: Boxed, inputs: list[Any], count: int) -> list[Any]:
        """Runs in the graph's autograd node, and returns that node's `count` results."""
        if self.backward_id != (running := autograd.backward_id()):
            self.backward_id = running
            self._backward_starts(graph)
        graph.has_run, (sources, call) = True, gates.look_through(autograd.running_node())
        handed = self.job.gradients.call_starts(graph.frame.key, sources)
        measurement = self.measurement and self._measuring()

        def run() -> gates.Backward:
            with measurement.backward() if measurement else nullcontext():
                yield {}  # the call has begun
                result = compiled(inputs)
                result = (yield from result) if isinstance(result, GeneratorType) else result
            self.job.gradients.call_ends(handed)
            return result

        return gates.through_gates(run(), call, count)

    def _backward_starts(self, graph: CompiledGraph) -> None:
        """Has the step reviewed as its backward ends, unless the same calls have led here before.

        By then every rank has done its part in the step's collectives, so a refusal leaves none of them waiting.
        """
        calls, measurement, self.first_call = list(self.calls), self.measurement and self._measuring(), None
        self.calls.clear()
        self.job.gradients.backward_starts()
        if measurement and not measurement.recorder.engine:
            self.warn_once([not_measurable()])
        if measurement and (not measurement.recorder.engine or measurement.recorder.after_backward):
            measurement = None  # this backward is another thread's, or runs inside the recorded one
        if measurement:
            measurement.recorder.after_backward = lambda: None
        key = (graph, autograd.graph_is_retained(), *[call[:2] for call in calls])
        known = self.reviewed.get(key)
        if known and not (known.is_freed() or known.review_again or (measurement and known.wants_measuring)):
            autograd.after_backward(partial(self._review_if_changed, known))
            return self._publish(known)
        nodes = autograd.running_backward()
        if not (step := observe_step(nodes, [(called, sizes) for called, _, sizes in calls], self, self.job.gradients)):
            return None
        starts = measurement.starts_of(nodes, owner=self) if measurement else None

        def conclude() -> None:
            step.note_buffered()
            step.inherit(known or self.frames[step.graphs[0].frame.key].step)
            step.measured_peak = known.measured_peak if known else None
            before = [graph.program.released for graph in step.graphs]
            self._update(step)
            # Against a plan that frees more gradients than the step did, the others would count as uncompiled code.
            is_comparable = all(old <= graph.program.released for old, graph in zip(before, step.graphs))
            if recording := measurement.recording(starts) if measurement and starts and is_comparable else None:
                step.add(recording)
            self._conclude(key, step, is_measured=bool(recording))

        if measurement:
            measurement.recorder.after_backward = conclude
        else:
            autograd.after_backward(conclude)

    def _conclude(self, key: Hashable, step: ObservedStep, is_measured: bool) -> None:
        is_new, step.review_again = key not in self.reviewed, True
        self.reviewed[key] = step
        if len(self.reviewed) > MOST_STEPS:
            del self.reviewed[next(iter(self.reviewed))]
        self._publish(step)
        step.review_again = not self._review(step)
        record, peak = step.record(), step.measured_peak and max(step.measured_peak - step.accumulated_bytes, 0)
        # A first run also allocates what later ones reuse, so an excess counts only when it is seen again.
        is_confirmed = peak is None or step.measurements > 1
        limit = min(record.peak, record.graphs[0].budget.bytes or record.peak)
        for graph in step.graphs if is_measured else ():
            graph.tries_to_measure = 0
        step.wants_measuring = not is_measured or (is_new and ((peak or 0) > limit or not step.is_typical))
        if is_new and step.wants_measuring:
            step.graphs[0].tries_to_measure = TRIES_TO_MEASURE
        if is_new and any(graph.decision.last_run for graph in step.graphs):
            self.warn_once(reports.step_has_changed(record, peak))
        if step.measured_peak and step.measured_peak > self.highest_peak:
            self.highest_peak = step.measured_peak
        self.job.backward_ends(step)
        self.on_step(step)
        if any(g.strategy and g.strategy.started_by_blocks and g.strategy.is_whole for g in step.graphs):
            return self.warn_once(reports.blocks_missed(record, peak))
        self.warn_once(self.unmet_overrides(step.graphs) + reports.out_of_reach(step, peak, is_confirmed))

    def model_call_starts(self, strategy: Strategy) -> None:
        """Read the device before a model has run any code, while it can still be compiled whole for this step."""
        step = self.latest_step
        if step and not strategy.is_whole and step.graphs[0].strategy is strategy and torch.is_grad_enabled():
            self._step_starts(step)

    def _step_starts(self, step: ObservedStep, is_compiling: bool = False) -> None:
        """Has a step planned again before its forward, if what the device holds by now calls for that."""
        if (is_compiling or not self.has_checked) and not (self._is_in_a_step() or step.is_freed()):
            self.has_checked = True
            self.job.step_starts(step, is_compiling)
            if not self.job.is_current(step) and self._update(step, has_run=False):
                self._review(step)

    def _is_in_a_step(self) -> bool:
        return bool(self.first_call and self.first_call()) or autograd.in_backward()

    def _review_if_changed(self, step: ObservedStep) -> None:
        if not self.job.is_current(step) and self._update(step):
            self._review(step)
        self.on_step(step)

    def _update(self, step: ObservedStep, has_run: bool = True) -> bool:
        """Brings its graphs up to date with their gradients' fates and the device. Returns whether any has changed."""
        changed = keeps_more = False
        for graph in step.graphs:
            history, budget = self.frames[graph.frame.key], graph.record.budget
            history.capacity = self.job.capacity_now(history.capacity, step)
            graph.record = replace(graph.record, budget=budget.on(self.job.capacity_now(budget.capacity, step)))
            if (released := graph.positions(self.job.gradients.released_in(graph.frame.key))) != graph.program.released:
                keeps_more |= not graph.program.released <= released
                graph.release(released)
                graph.tries_to_measure, step.wants_measuring, changed = TRIES_TO_MEASURE, True, True
            changed |= graph.record.budget != budget
        self.job.make_current(step)
        for graph in step.graphs if changed else ():
            advance(graph, Trigger.NEW_JOB)
        for other in self.reviewed.values() if changed else ():
            other.review_again = True
        limit = step.graphs[0].record.budget.bytes
        if keeps_more and has_run and limit is not None and step.peak > limit:
            self.warn_once([gradients_stayed(limit, step.peak)])
        return changed

    def _publish(self, step: ObservedStep) -> None:
        if step is not self.latest_step:
            self.latest_step = step
            for graph in step.graphs:
                graph.on_call = partial(self._step_starts, step)
        step.note_buffered()
        latest.publish(lambda: self.report(step.graphs, step))

    def _review(self, step: ObservedStep) -> bool:
        """Returns whether the same calls need no review when they come again."""
        histories, self.job.current = [self.frames[graph.frame.key] for graph in step.graphs], None
        if any(graph.record.phase is Phase.STALE for graph in step.graphs):
            # The forward ran on plans that are being replaced. Their successors still make room for what it took.
            for history in histories:
                if history.step and history.step.calls == step.calls and step.measurements:
                    history.step = step
            return False
        baseline_peak = policy.candidates_of(step.record()).baseline_peak()
        budget = self.options.budget.on(capacity_for_step(step)).of(baseline_peak)
        for graph in step.graphs:
            graph.record = replace(graph.record, budget=budget, successor=None)
            earlier = self.frames[graph.frame.key].step
            if earlier and earlier.is_freed() and len(earlier.calls) != len(step.calls):
                advance(graph, Trigger.NEW_JOB)
        revision = policy.review(record := step.record(), budget)
        if revision.goal is Goal.LOWEST_PEAK and (strategies := step.strategies_by_blocks):
            for strategy in strategies:
                strategy.give_up_blocks()
            return False
        if revision.refuse:
            raise reports.step_refusal(record, step.graphs)
        # The last run came to these plans only later, as when its optimizer had made its state. Until then, they stay.
        backwards = max(graph.decision.last_run.backwards if graph.decision.last_run else 0 for graph in step.graphs)
        if revision.is_only_faster and self.job.gradients.backwards < backwards:
            return False
        for number, graph in enumerate(step.graphs):
            history, stale = self.history(graph.frame), number in revision.stale
            if stale or not (history.step and policy.keeps_frame(history.step.record(), record, graph.frame.key)):
                history.step, history.goal, history.capacity = step, revision.goal, budget.capacity
            history.retained |= step.retains
            advance(graph, Trigger.REJECTED if stale else Trigger.KEPT)
        return not revision.review_again

    def outputs_used(self, graph: CompiledGraph) -> None:
        """A backward has been given a gradient for an output that its plan expected to get none."""
        self.frames[graph.frame.key].all_outputs_used = True
        advance(graph, Trigger.REJECTED)  # the backward that takes it has been neither planned nor audited

    def unmet_overrides(self, graphs: list[CompiledGraph]) -> list[str]:
        return unmet_overrides([graph.program for graph in graphs])

    def report(self, graphs: list[CompiledGraph], step: ObservedStep | None) -> Report:
        return reports.step_report(graphs, step, self.unmet_overrides(graphs))

    def warn_once(self, messages: list[str]) -> None:
        for message in messages:
            if (gist := SIZE.sub("", message)) not in self.warned:  # it is the same message at other sizes
                self.warned.add(gist)
                warnings.warn(message, stacklevel=2)
