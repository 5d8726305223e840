"""The training job around the steps: what becomes of their gradients, and what else the device holds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from remat.adapter.live_objects import live_optimizers
from remat.adapter.optimizer_step import OptimizerRecording, OptimizerStep
from remat.plan.budget import Budget, Capacity
from remat.plan.memory.audit import Requests
from remat.plan.memory.fragmentation import requests_of
from remat.reporting.messages import tensors_not_found
from remat.step import reports
from remat.step.device_usage import DeviceUsage
from remat.step.graph import CompiledGraph
from remat.step.observe import GradientHistory, ObservedStep
from remat.step.records import Scope

MOST_OPTIMIZER_BYTES = 3  # times the parameters: their gradients, and two temporaries of their size


class Job:
    def __init__(self, budget: Budget, warn: Callable[[list[str]], None]) -> None:
        self.budget, self.warn = budget, warn
        self.gradients = GradientHistory(budget.is_for_the_job)
        self.usages: dict[torch.device, DeviceUsage] = {}
        self.optimizers: list[OptimizerRecording] | None = None  # None until they have been looked for
        self.current: ObservedStep | None = None  # whose graphs were last brought up to date
        self.peak: int | None = None  # of that step, once it has been asked for

    def first_capacity(self, graph: CompiledGraph, in_a_step: bool) -> Capacity | None:
        """Reads the device afresh for a new model. A step that is under way has put its own values there, so it keeps
        the reading of its start.
        """
        device, gradient_bytes = graph.program.torch_device, graph.frame.gradient_bytes
        if self.budget.kind not in ("auto", "total"):
            return None
        if device not in self.usages or not in_a_step:
            self.usages[device] = DeviceUsage(self.budget, device, gradient_bytes)
            if self.usages[device].capacity.in_use < graph.frame.parameter_bytes and device.type == "cpu":
                self.warn([tensors_not_found()])
        return replace(self.usages[device].capacity, accumulated_bytes=gradient_bytes)

    def capacity_now(self, capacity: Capacity | None, step: ObservedStep) -> Capacity | None:
        usage = self.usages.get(step.graphs[0].program.torch_device)
        return capacity.updated(usage.capacity, step.accumulated_bytes) if capacity and usage else capacity

    def step_starts(self, step: ObservedStep, is_compiling: bool) -> None:
        if self.optimizers and any(recording.has_stepped for recording in self.optimizers):
            self.close()
        gradient_bytes = self.gradients.step_starts(step.all_parameters)
        if self.usages and (usage := self.usages.get(step.graphs[0].program.torch_device)):
            if step is not self.current or self.gradients.changed:
                self.current = self.peak = None
            if self.peak is None:
                self.peak = step.peak
            if usage.step_starts(gradient_bytes, self.peak, is_compiling):
                self.current = None

    def is_current(self, step: ObservedStep) -> bool:
        """Whether nothing that its graphs' figures come from has changed. That is so in nearly every step."""
        return step is self.current and not self.gradients.changed

    def make_current(self, step: ObservedStep) -> None:
        self.current, self.peak = step, None
        self.gradients.changed.clear()

    def backward_ends(self, step: ObservedStep) -> None:
        """Has the optimizer's next step measured, once, if that could come near the budget."""
        self.gradients.forget_freed()
        gradients = sum(parameter.bytes for parameter in step.all_parameters if parameter.has_gradient)
        limit, device = step.graphs[0].record.budget.bytes, step.graphs[0].program.torch_device
        if self.optimizers is None and MOST_OPTIMIZER_BYTES * gradients > max(
            (limit or 0) / 2, reports.WORTH_A_WARNING
        ):
            own = (found for found in live_optimizers() if any(map(self.gradients.of, _parameters(found))))
            on_step = partial(self._optimizer_stepped, step, gradients)
            self.optimizers = [OptimizerRecording(optimizer, device.type, on_step) for optimizer in own]

    def _optimizer_stepped(self, step: ObservedStep, gradient_bytes: int, found: OptimizerStep) -> None:
        self.warn(reports.optimizer_is_the_peak(step, gradient_bytes, found))

    def close(self) -> None:
        while self.optimizers:
            self.optimizers.pop().close()


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_own_slack(graph: CompiledGraph) -> bool:
    """The slack of a part of a step comes from all of the step's requests, once it has run."""
    capacity = graph.record.budget.capacity
    return bool(capacity and capacity.allocator) and graph.record.frame.scope is not Scope.PART


def requests_by_call(calls: list[CompiledGraph]) -> tuple[list[Requests], bool]:
    """What each call asks of the allocator, by its code or else by its plan, and whether the sizes change."""
    found = {
        graph: graph.requests or requests_of(graph.choice.variant.graph, graph.choice.plan) for graph in set(calls)
    }
    return [found[graph] for graph in calls], any(graph.program.sizes_change for graph in found)


def capacity_for_step(step: ObservedStep) -> Capacity | None:
    """From the first graph's, which saw the device before the step had put anything on it."""
    capacity = step.graphs[0].record.budget.capacity
    if capacity and capacity.allocator:
        whole = capacity.with_slack_for(*requests_by_call(step.calls))
        # The slack never shrinks, or plans that need more of it and plans that need less would take turns.
        capacity = replace(whole, gpu_slack=max(whole.slack, capacity.slack if len(step.calls) > 1 else 0))
    return capacity
