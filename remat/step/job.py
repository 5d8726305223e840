"""The training job around the steps: what becomes of their gradients, and what else the device holds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from remat.adapter.autograd import local_bytes
from remat.adapter.live_objects import live_cpu_bytes, live_optimizers
from remat.adapter.optimizer_step import OptimizerRecording, OptimizerStep
from remat.adapter.pipelining import running_micro_batch
from remat.plan.budget import Budget, Capacity
from remat.reporting.messages import optimizer_peaks, tensors_not_found
from remat.step.device_usage import DeviceUsage
from remat.step.graph import CompiledGraph
from remat.step.observe.gradients import GradientHistory, ParameterHistory
from remat.step.running import Forecast

# An optimizer's step takes at most this many times the parameters' bytes: their gradients, and two temporaries.
MOST_OPTIMIZER_BYTES = 3
MOMENTS = 2  # Adam keeps this many tensors for each parameter.
WORTH_A_WARNING = 2**20  # Below this many bytes, uncompiled code is no cause of running out of memory.


class Job:
    """What outlasts a step and affects its room: the gradients, the optimizers and each device's other memory."""

    def __init__(self, budget: Budget, warn: Callable[[list[str]], None]) -> None:
        self.budget, self.warn = budget, warn
        self.gradients = GradientHistory(budget.is_for_the_job)
        # An evaluation finds other things on a device than a training step does, so each has its own readings.
        self.usages: dict[tuple[torch.device, bool], DeviceUsage] = {}
        self.gradient_bytes = 0  # The latest step that was not known found this many bytes of gradients as it began.
        self._before_the_schedule = 0  # The device held these bytes as a pipeline's first micro-batch began.
        # These optimizers are like Adam, and have yet to make their state.
        self._stateless: WeakSet[torch.optim.Optimizer] = WeakSet()
        self.optimizers: list[OptimizerRecording] | None = None  # This is None until they have been looked for.

    def _usage(self, graph: CompiledGraph) -> DeviceUsage | None:
        return self.usages.get((graph.program.torch_device, graph.has_backward))

    def new_step_starts(self, graph: CompiledGraph, args: Sequence[Any]) -> None:
        """Read the device for a step that is not known.

        A new graph may belong to a new model, so it discards the earlier readings.
        """
        if not self.budget.is_of_a_device:
            return
        parameters = (args[position] for position in graph.frame.trained if graph.has_backward)
        gradient_bytes = sum(local_bytes(parameter) for parameter in parameters if parameter.grad is not None)
        device, self.gradient_bytes = graph.program.torch_device, gradient_bytes
        if (usage := self._usage(graph)) and graph.has_been_planned:
            usage.step_starts(gradient_bytes, usage.planned_peak)
            return
        usage = self.usages[device, graph.has_backward] = DeviceUsage(self.budget, device, gradient_bytes)
        if usage.capacity.in_use < graph.frame.parameter_bytes and device.type == "cpu":
            self.warn([tensors_not_found()])
        if device.type == "cuda" and graph.has_backward:
            self._stateless = WeakSet(each for each in live_optimizers() if "betas" in each.defaults and not each.state)

    def state_to_come(self, graph: CompiledGraph) -> int:
        """Return the bytes that optimizers are expected to take on a GPU at their first step.

        Their state is cut from the segments that the steps before it have left, and pins those for good. So those steps
        should have the plans that later ones will have, whose blocks fit such segments.
        """
        parameters = (parameter for each in self._stateless if not each.state for parameter in _parameters(each))
        own = (p for p in parameters if p.requires_grad and p.device == graph.program.torch_device)
        return MOMENTS * sum(map(local_bytes, own)) if graph.has_backward else 0

    def step_starts(self, graph: CompiledGraph, parameters: Sequence[ParameterHistory], peak: int) -> bool:
        """Read the job as a known step starts, and return whether anything that plans depend on has changed."""
        if self.optimizers and any(recording.has_stepped for recording in self.optimizers):
            self.close()
        gradient_bytes = self.gradients.step_starts(parameters)
        usage = self.usages and self._usage(graph)
        if stepped := [optimizer for optimizer in self._stateless if optimizer.state] if self._stateless else []:
            self._stateless.difference_update(stepped)
        return bool(usage and usage.step_starts(gradient_bytes, peak)) | self.have_uses_changed() | bool(stepped)

    def left_by_micro_batches(self, device: torch.device) -> int:
        """Return the bytes that a pipeline's schedule has left on the device so far.

        In its last stage each micro-batch can be a step by itself, but a budget in bytes is meant for the schedule.
        """
        if self.budget.is_for_the_job or (number := running_micro_batch()) is None:
            return 0
        in_use = torch.cuda.memory_allocated(device) if device.type == "cuda" else live_cpu_bytes()
        if not number:
            self._before_the_schedule = in_use
        return max(in_use - self._before_the_schedule, 0)

    def have_uses_changed(self) -> bool:
        """Return whether a parameter has been freed, or its gradient's use has changed, since the last call."""
        if has_changed := bool(self.gradients.changed):
            self.gradients.changed.clear()
        return has_changed

    def read_again(self, graph: CompiledGraph, peak: int) -> bool:
        """Read the device if that was skipped for a step that has turned out larger. Return whether its room is new."""
        usage = self._usage(graph)
        return bool(usage and usage.read_for(peak))

    def take_spare_room(self, graph: CompiledGraph) -> bool:
        """Use room that the device has gained only lately, and return whether there was any."""
        usage = self._usage(graph)
        return bool(usage and usage.take_spare_room())

    def capacity(self, graph: CompiledGraph, parameters: Sequence[ParameterHistory] | None) -> Capacity | None:
        """Return the device's capacity, if the budget is of a device. `parameters` are the step's, if it is known."""
        if not (usage := self._usage(graph)):
            return None
        accumulated = self.gradients.accumulated_bytes(parameters) if parameters else self.gradient_bytes
        return replace(usage.capacity, accumulated_bytes=accumulated)

    def prepare_device(self, graph: CompiledGraph, forecast: Forecast) -> None:
        if self.usages and graph.program.sizes_change and (usage := self._usage(graph)):
            usage.prepare_for(forecast, forecast.peak_bytes)

    def taken_since_the_start(self, graph: CompiledGraph) -> int:
        """Return how much less room the step has than it was given, because of other processes."""
        usage = self.usages and self._usage(graph)
        return usage.taken_since_the_start() if usage else 0

    def backward_ends(self, parameters: Sequence[ParameterHistory], forecast: Forecast) -> None:
        """Have the optimizer's next step measured, once, if that could come near the budget."""
        self.gradients.forget_freed()
        gradients = sum(parameter.bytes for parameter in parameters if parameter.has_gradient)
        least = max((forecast.limit.bytes or 0) / 2, WORTH_A_WARNING)
        if self.optimizers is None and MOST_OPTIMIZER_BYTES * gradients > least:
            own = (found for found in live_optimizers() if any(map(self.gradients.of, _parameters(found))))
            device = forecast.planned[0].graph.program.torch_device
            on_step = partial(self._optimizer_stepped, parameters, forecast, gradients)
            self.optimizers = [OptimizerRecording(optimizer, device.type, on_step) for optimizer in own]

    def _optimizer_stepped(
        self, parameters: Sequence[ParameterHistory], forecast: Forecast, gradient_bytes: int, found: OptimizerStep
    ) -> None:
        """Warn if the optimizer's step is the job's peak, unless the budget has much room to spare."""
        limit, accumulated = forecast.limit, self.gradients.accumulated_bytes(parameters)
        peak = forecast.peak_bytes + accumulated
        if limit.bytes is not None:
            room = limit.bytes + accumulated - (found.state_bytes if limit.capacity else 0)
            peak = room if forecast.is_guess and forecast.baseline_peak_bytes > room else peak
            peak = max(min(peak, room), room // 2)
        if gradient_bytes + found.temporary_bytes > peak and found.temporary_bytes >= WORTH_A_WARNING:
            self.warn([optimizer_peaks(found.name, gradient_bytes, found.temporary_bytes)])

    def close(self) -> None:
        while self.optimizers:
            self.optimizers.pop().close()


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
