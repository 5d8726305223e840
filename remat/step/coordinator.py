"""Remembers the graphs and steps that share a budget, asks the policy what to do, and does it."""

import logging
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from remat.adapter import autograd
from remat.errors import BudgetError
from remat.hardware import capacity_for
from remat.options import Options
from remat.plan.audit import Footprint, Requests
from remat.plan.budget import Capacity
from remat.plan.fragmentation import requests_of
from remat.plan.select import footprint_of
from remat.program import Program, unmet_overrides
from remat.reporting import latest
from remat.reporting.messages import plan_line, too_large_alone
from remat.reporting.report import Report
from remat.step import policy, reports, shapes
from remat.step.graph import CompiledGraph
from remat.step.observe import ObservedStep, observe_step
from remat.step.records import Frame, Goal, Phase, Scope, StepRecord, Verdict

log = logging.getLogger("remat")

FINE_RANGES = 5  # compilations of a frame, after which its ranges double, to stay within Dynamo's limit of 8
MOST_CALLS = 4096  # far more than a step has; the limit is for forwards that go on with no backward at all
MOST_STEPS = 64  # reviewed ones to remember, enough for a few models at a few sizes; others are reviewed again


class Trigger(Enum):
    KEPT = auto()  # a review left the graph's plan as it is
    REJECTED = auto()  # the policy wants another plan
    NEW_MODEL = auto()  # the model that it was planned for has been freed, and one with other calls runs it


# A graph starts in the phase that `policy.decide` gives it. In a phase that is not listed, a trigger changes nothing.
TRANSITIONS = {
    Trigger.KEPT: {Phase.INITIAL: Phase.SETTLED, Phase.PROVISIONAL: Phase.SETTLED},
    Trigger.REJECTED: dict.fromkeys(Phase, Phase.STALE),
    Trigger.NEW_MODEL: dict.fromkeys([Phase.INITIAL, Phase.SETTLED, Phase.LOWEST], Phase.PROVISIONAL),
}


def _advance(graph: CompiledGraph, trigger: Trigger) -> None:
    """The one place where a graph's phase changes."""
    old = graph.record
    if (phase := TRANSITIONS[trigger].get(old.phase, old.phase)) is not old.phase:
        replans = 0 if trigger is Trigger.NEW_MODEL else old.replans
        graph.record = replace(old, phase=phase, previous_phase=old.phase, replans=replans)
        if phase is Phase.STALE:
            graph.on_stale()


@dataclass
class FrameHistory:
    """What a frame's next compilation needs to know of its earlier ones."""

    capacity: Capacity | None = None  # as first seen: later, the optimizer's state would be counted twice
    step: ObservedStep | None = None  # to plan for
    goal: Goal = Goal.OWN_PEAK
    bounds: dict[str, int] = field(default_factory=dict)  # of its latest graph, by the source of each symbol
    compilations: int = 0
    all_outputs_used: bool = False

    def step_record(self) -> StepRecord | None:
        return self.step.record() if self.step else None


class Coordinator:
    """There is one for each set of options. The backend calls `plan` and `accept`, and compiled code `*_called`."""

    def __init__(self, options: Options, capacity: Capacity | None = None) -> None:
        """`capacity` stands for a device other than the one that the tensors are on."""
        self.options, self.capacity = options, capacity
        self.on_graph: Callable[[CompiledGraph], None] = lambda graph: None
        self.on_step: Callable[[ObservedStep], None] = lambda step: None
        self.frames: defaultdict[Hashable, FrameHistory] = defaultdict(FrameHistory)
        self.calls: deque[tuple[CompiledGraph, dict[Any, int]]] = deque(maxlen=MOST_CALLS)  # since the last backward
        self.thread, self.backward_id = threading.get_ident(), -1  # of the latest forward, and the latest backward
        self.reviewed: dict[tuple[CompiledGraph, ...], ObservedStep] = {}
        self.latest_step: ObservedStep | None = None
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
        graph.program, graph.attempts = program, graph.attempts + 1
        if step := history.step_record():
            frame = replace(frame, scope=Scope.WHOLE if len(step.calls) == 1 else Scope.PART)
        capacity = history.capacity or self.capacity
        capacity = capacity or capacity_for(budget, program.torch_device, frame.resident_bytes, frame.trained_bytes)
        if capacity and graph.attempts == 1 and not (step and frame.scope is Scope.PART):
            capacity = replace(capacity, gpu_slack=0)  # the slack belongs to a plan, and this graph's is new
        if frame.scope is Scope.WHOLE and not budget.is_relative:
            program.measure_within(budget.on(capacity).bytes or 0)  # now, to spare a second search
        coarse = frame.scope is Scope.PART or history.compilations >= FINE_RANGES
        new = shapes.compilation_of(frame, program, history.bounds, coarse)
        new = replace(new, attempt=graph.attempts, audits=audits)
        # A plan can invalidate what it was made from: it may leave room to measure workspaces, or need more slack.
        while True:
            graph.decision = policy.decide(new, budget.on(capacity), step, history.goal)
            graph.record, history.capacity, graph.requests = graph.decision.record, capacity, None
            peak = graph.choice.plan.peak_bytes
            if program.measure_within(peak):
                continue
            if not (capacity and _has_own_slack(graph) and (lower := capacity.lowered_for(peak, *_requests([graph])))):
                return
            capacity = lower

    def accept(self, graph: CompiledGraph, audit: tuple[Footprint, Requests] | None) -> bool:
        """Whether the graph's compiled code may run. If not, it is to be planned again."""
        history, record, plan = self.frames[graph.frame.key], graph.record, graph.choice.plan
        footprint, graph.requests = audit or (footprint_of(plan), None)
        if history.capacity and _has_own_slack(graph):
            history.capacity = history.capacity.with_slack_for(*_requests([graph]))
        budget, step = record.budget.on(history.capacity), history.step_record()
        graph.record = record = replace(record, audits={**record.audits, plan: footprint}, budget=budget)
        verdict = policy.check(graph.decision, record, step)
        if verdict is Verdict.RETRY:
            log.debug("%s was planned at %d bytes and compiled to %s", graph.frame.name, plan.peak_bytes, footprint)
            return False
        if verdict is Verdict.REFUSE:
            self.refuse(reports.graph_refusal(graph))
        elif verdict is Verdict.WARN:
            warnings.warn(too_large_alone(graph.frame.name, footprint.peak_bytes, budget.bytes or 0), stacklevel=2)
        history.bounds = graph.program.ranges.by_source(record.range.bounds)
        history.compilations += 1
        if history.step and step:
            for old in map(history.step.graphs.__getitem__, policy.replaced_by(record, step)):
                old.record = replace(old.record, successor=record)
        if log.isEnabledFor(logging.INFO):
            log.info("%s", plan_line(reports.graph_report(graph)))
        latest.publish(lambda: self.report([graph], None))
        self.on_graph(graph)
        return True

    def forward_called(self, graph: CompiledGraph, sizes: dict[Any, int]) -> None:
        graph.latest_sizes, self.thread = sizes, threading.get_ident()
        self.calls.append((graph, sizes))

    def backward_called(self, graph: CompiledGraph) -> None:
        """At a step's first compiled backward, reviews the step, unless the same calls have led here before."""
        if self.backward_id == (running := autograd.backward_id()):
            return
        self.backward_id, calls = running, list(self.calls)
        self.calls.clear()
        key = (graph, *(called for called, _ in calls))
        step = self.reviewed.get(key)
        if step is None or step.is_freed():
            if not (step := observe_step(self.thread, calls, owner=self)):
                return
            if self._review(step):
                self.reviewed[key] = step
                if len(self.reviewed) > MOST_STEPS:
                    del self.reviewed[next(iter(self.reviewed))]
            self.on_step(step)
            self._warn_once(self.unmet_overrides(step.graphs) + reports.out_of_reach(step.record()))
        self.latest_step = step
        latest.publish(lambda: self.report(step.graphs, step.record()))

    def _review(self, step: ObservedStep) -> bool:
        """Returns whether the same calls need no review when they come again."""
        if any(graph.record.phase is Phase.STALE for graph in step.graphs):
            return False  # the forward ran on plans that are already being replaced
        baseline_peak = policy.candidates_of(step.record()).baseline_peak()
        budget = self.options.budget.on(_capacity_for_step(step)).of(baseline_peak)
        for graph in step.graphs:
            graph.record = replace(graph.record, budget=budget, successor=None)
            earlier = self.frames[graph.frame.key].step
            if earlier and earlier.is_freed() and len(earlier.calls) != len(step.calls):
                _advance(graph, Trigger.NEW_MODEL)
        revision = policy.review(record := step.record(), budget)
        if revision.refuse:
            self.refuse(reports.step_refusal(record))
        for number, graph in enumerate(step.graphs):
            history, stale = self.history(graph.frame), number in revision.stale
            if stale or not (history.step and policy.keeps_frame(history.step.record(), record, graph.frame.key)):
                history.step, history.goal, history.capacity = step, revision.goal, budget.capacity
            _advance(graph, Trigger.REJECTED if stale else Trigger.KEPT)
        return not revision.review_again

    def outputs_used(self, graph: CompiledGraph) -> None:
        """A backward has been given a gradient for an output that its plan expected to get none."""
        history = self.frames[graph.frame.key]
        if not history.all_outputs_used:
            history.all_outputs_used, absent = True, graph.program.tangent_bytes(graph.sizes, absent_only=True)
            if policy.review_used_outputs(graph.record, history.step_record(), absent):
                _advance(graph, Trigger.REJECTED)

    def refuse(self, error: BudgetError) -> None:
        raise error

    def unmet_overrides(self, graphs: list[CompiledGraph]) -> list[str]:
        return unmet_overrides([graph.program for graph in graphs])

    def report(self, graphs: list[CompiledGraph], step: StepRecord | None) -> Report:
        return reports.step_report(graphs, step, self.unmet_overrides(graphs))

    def _warn_once(self, messages: list[str]) -> None:
        for message in messages:
            # A message with sizes in it (KiB, MiB, GiB) is the same message at other sizes.
            if (gist := "".join(filter(str.isalpha, message)) if "iB" in message else message) not in self.warned:
                self.warned.add(gist)
                warnings.warn(message, stacklevel=2)


def _has_own_slack(graph: CompiledGraph) -> bool:
    """The slack of a part of a step comes from all of the step's requests, once it has run."""
    capacity = graph.record.budget.capacity
    return bool(capacity and capacity.allocator) and graph.record.frame.scope is not Scope.PART


def _requests(calls: list[CompiledGraph]) -> tuple[list[Requests], bool]:
    """What each call asks of the allocator, by its code or else by its plan, and whether the sizes change."""
    found = {
        graph: graph.requests or requests_of(graph.choice.variant.graph, graph.choice.plan) for graph in set(calls)
    }
    return [found[graph] for graph in calls], any(graph.program.sizes_change for graph in found)


def _capacity_for_step(step: ObservedStep) -> Capacity | None:
    """From the first graph's, which saw the device before the step had put anything on it."""
    capacity = step.graphs[0].record.budget.capacity
    if capacity and capacity.allocator and len(step.calls) > 1:
        whole = capacity.with_slack_for(*_requests(step.calls))
        # The slack never shrinks, or plans that need more of it and plans that need less would take turns.
        capacity = replace(whole, gpu_slack=max(whole.slack, capacity.slack))
    if capacity and not step.sharded:
        trained = max(capacity.trained_bytes, step.trained_bytes)
        capacity = replace(capacity, in_use=max(capacity.in_use, trained), trained_bytes=trained)
    return capacity
