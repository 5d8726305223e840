"""Decides which steps are recorded, and learns from them what the code around the compiled graphs takes."""

import resource
from collections.abc import Callable, Sequence
from operator import add
from typing import Any

import torch

from remat.adapter import autograd, modules
from remat.adapter.measurement import StepRecording
from remat.adapter.recorder import Recorder
from remat.plan.memory.measured import RecordedCall, measured
from remat.plan.stages import NOTHING, CallCost, Stage
from remat.reporting.messages import not_measurable
from remat.step.events import Backward
from remat.step.graph import PlannedCall
from remat.step.history import NOISE_BYTES, SAME_SIZE, WORTH_MEASURING, KnownStep
from remat.step.job import Job
from remat.step.misses import Misses
from remat.step.model_call import current_call
from remat.step.observe.backward import ObservedBackwards, activation_sizes
from remat.step.observe.frame import Scope
from remat.step.running import Forecast, Step

MOST_STEPS_UNMEASURED = 30  # Uncompiled code can appear or grow at any time, and on a CPU only a recording shows that.
COUNTERS_TOLERANCE = 1.02
BACKWARD_COPIES = 2  # The backward of an op holds the gradients of its result and of its operand.


class Measurer:
    """Starts the recordings of steps, and turns them into the memory that uncompiled code takes."""

    def __init__(self, job: Job, misses: Misses) -> None:
        self.job, self.misses, self.recorder_type = job, misses, Recorder
        self.highest_peak = 0  # Each step counts with its measured peak, or else with its planned one.

    def step_starts(self, step: Step, first: PlannedCall, args: Sequence[Any]) -> StepRecording | None:
        known, call, device = step.known, current_call.get(), first.graph.program.torch_device
        if device.type == "cuda" and self.recorder_type.real:
            step.counters = _counters(device)
        if known and call and call.checkpointed_bytes > known.most_checkpointed:
            # Checkpointed blocks, such as a vision tower's, can grow while no graph's sizes do.
            known.most_checkpointed, known.wants_measuring = call.checkpointed_bytes, True
        is_due = not known or known.wants_measuring
        if known and known.steps_unmeasured >= MOST_STEPS_UNMEASURED:
            is_due |= not self._has_surely_fitted(step.forecast, device)
        # Uncompiled code need not grow with the inputs, so only a recording can tell whether this step is over.
        may_be_over = not step.forecast.fits and step.forecast.growth > SAME_SIZE
        if not (is_due or may_be_over or step.forecast.growth > WORTH_MEASURING):
            return None
        if not self.recorder_type.can_start():
            if may_be_over and step.forecast.graphs_fit:
                self.misses.may_be_over(step.forecast)
            return None
        measurement = StepRecording(self.recorder_type(device.type))
        # If the graph is the whole step, its inputs that have no `grad_fn` are the batch, which no budget counts.
        is_part = first.graph.frame.scope is Scope.PART
        measurement.add_earlier(arg for arg in args if isinstance(arg, torch.Tensor) and (is_part or arg.grad_fn))
        # A model may have made tensors that only later calls take, such as the mask of its second kind of layer.
        measurement.add_earlier(modules.tensors_in_forwards() if is_part else ())
        measurement.add_made(call.hidden_storages() if call else ())
        return measurement

    def _has_surely_fitted(self, forecast: Forecast, device: torch.device) -> bool:
        """Return whether the fastest plans are known to have fitted, whatever uncompiled code has done meanwhile.

        They fit a share of 100% by its definition, and on a CPU any limit that the whole process has stayed within.
        """
        budget = self.job.budget
        if budget.kind == "share":
            return budget.amount >= 1
        most_resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return device.type == "cpu" and most_resident <= (forecast.limit.bytes or 0) and forecast.is_fastest

    def call_starts(self, step: Step, args: Sequence[Any]) -> None:
        """Note the sizes of a call's inputs if its step has never been recorded, since a plan counts none of them."""
        if not (step.known and step.known.measurements):
            made = (arg for arg in args if getattr(arg, "grad_fn", None) and not autograd.saved_sizes(arg.grad_fn))
            step.made_outside[2 * len(step.calls)] = activation_sizes(made)

    def expect_a_read(self, step: Step, size: int) -> bool:
        """Assume that uncompiled code goes on to use an output of `size` bytes. Return whether that is news.

        The assumption stands until recordings show what the code really takes.
        """
        known, stage, forecast = step.known, 2 * len(step.calls), step.forecast
        if not known or stage >= len(forecast.stages):
            return False
        known.is_provisional |= step.measurement is not None  # This step's recording will show the read itself.
        if forecast.stages[stage].fixed.forward_peak_bytes * WORTH_MEASURING >= size:
            return False
        index = min(stage, len(known.fixed) - 1)
        # The caller may hold the output, and what it makes from it, until the earlier stages' backwards are over.
        most = (1 + BACKWARD_COPIES) * size / max(forecast.growth, 1)
        assumed = [*[CallCost(0, 0, most)] * index, CallCost(most, most, most), *[NOTHING] * len(known.fixed)]
        known.fixed = [CallCost(*map(add, *costs)) for costs in zip(known.fixed, assumed)]
        known.wants_measuring = True
        known.forget_plans()
        return True

    def backward_starts(self, step: Step, is_new: bool, on_end: Callable[[], None]) -> None:
        """Read the autograd graph if need be, and have `on_end` run once the backward and its recording end."""
        measurement = step.measurement
        if measurement and measurement.recorder.is_open and not measurement.recorder.engine:
            self.misses.warn_once([not_measurable()])
            measurement = None
        is_recorded = bool(measurement and measurement.recorder.is_open)
        if step.observed or (step.latest_reached < 0 and (is_new or is_recorded or not step.known.observed)):
            nodes = autograd.running_backward()
            step.observed = step.observed or ObservedBackwards(not (step.known and step.known.measurements))
            step.observed.add(nodes, step.number_of, len(step.calls), self.job.gradients)
            if measurement and step.latest_reached < 0:
                earlier = nodes[: next((n for n, node in enumerate(nodes) if step.number_of(node) is not None), 0)]
                measurement.add_earlier(tensor for node in earlier for tensor in autograd.saved_tensors(node))
        if measurement and is_recorded:
            measurement.recorder.after_backward = on_end
        else:
            autograd.after_backward(on_end)
        if step.counters and step.known:
            self._compare_counters(step, step.known)

    def step_ends(self, step: Step, known: KnownStep) -> None:
        known.steps_unmeasured += 1
        if not step.measurement:
            accumulated = step.forecast.limit.capacity.accumulated_bytes if step.forecast.limit.capacity else 0
            self.highest_peak = max(self.highest_peak, step.forecast.peak_bytes + accumulated)
        if step.counters:
            self._compare_counters(step, known)

    def _compare_counters(self, step: Step, known: KnownStep) -> None:
        """Ask for a recording if CUDA's counters, which cost nothing to read, show a step over its forecast."""
        assert step.counters
        (at_the_start, earlier_peak), (now, peak) = step.counters, _counters(step.calls[0].graph.program.torch_device)
        taken = (
            (peak if peak > earlier_peak else now)
            - at_the_start
            - self.job.gradients.accumulated_bytes(known.parameters)
        )
        if taken > COUNTERS_TOLERANCE * step.forecast.peak_bytes + 2**20 and known.steps_unmeasured > 1:
            known.wants_measuring = True

    def learn(self, step: Step, known: KnownStep, stages: Sequence[Stage]) -> int | None:
        """Learn what a step's uncompiled code takes. Return its peak if it was recorded with real tensors."""
        calls = [_recorded(call, step.measurement.recorder) for call in step.calls] if step.measurement else []
        backwards = sum(isinstance(event, Backward) and event.is_first for event in step.events)
        recording = step.measurement.recording(calls, backwards) if step.measurement else None
        graphs = {call.graph for call in step.calls}
        is_first_run = any(not graph.has_run and graph.program.torch_device.type != "cpu" for graph in graphs)
        for graph in graphs:
            graph.has_run = True
        if not recording:
            if step.observed and step.observed.reads_saved and not known.measurements:
                known.estimate(_estimated(step))
            return None
        peak, found = measured(recording, stages)
        accumulated = self.job.gradients.accumulated_bytes(known.parameters)
        makes_state = not known.measurements and any(parameter.has_hooks for parameter in known.parameters)
        is_typical = not (is_first_run or makes_state or (accumulated and not recording.adds_to_gradients))
        before = known.fixed
        known.add_measurement(found, is_typical and bool(known.measurements or step.known))
        known.is_first_run = is_first_run
        is_seen = recording.is_real and not any(graph.is_captured for graph in graphs)
        known.measured_peak = peak + accumulated if is_seen else None
        self.highest_peak = max(self.highest_peak, known.measured_peak or 0)
        # The next step takes other plans than a guess had, or may take less than a first run did.
        known.wants_measuring = known.measurements == 1 and (not is_typical or not step.forecast.is_fastest)
        # What hooks add to a call's peak depends on its plan, which is about to change.
        in_calls = zip(before[1::2], known.fixed[1::2])
        known.wants_measuring |= any(
            new.backward_peak_bytes > old.backward_peak_bytes + NOISE_BYTES for old, new in in_calls
        )
        return peak if is_seen else None


def _estimated(step: Step) -> list[CallCost]:
    """Estimate uncompiled code's memory with no recording, from what autograd saved and from the calls' inputs."""
    costs, seen = [], set[int]()
    for index in range(2 * len(step.calls) + 1):
        found = step.made_outside.get(index, {}) | step.observed.saved.get(index, {})
        held, largest = sum(size for key, size in found.items() if key not in seen), max(found.values(), default=0)
        seen |= found.keys()
        costs.append(CallCost(held + largest, held, held + BACKWARD_COPIES * largest))
    return costs


def _recorded(call: PlannedCall, recorder: Recorder) -> RecordedCall:
    """Describe a call for its step's recording, with its plan's cost only if this run should have matched that.

    On a GPU a first run also tunes kernels and sets up libraries, and a CUDA graph's replay allocates nothing.
    """
    graph, conditions = call.graph, call.conditions
    is_typical = recorder.real and not graph.is_captured and (graph.has_run or recorder.device_type == "cpu")
    tangents = graph.program.tangent_bytes(conditions.sizes)
    absent = graph.program.tangent_bytes(conditions.sizes, conditions.absent_tangents)
    return RecordedCall(CallCost.of(call.with_spare) if is_typical else None, tangents - absent)


def _counters(device: torch.device) -> tuple[int, int]:
    """Return the bytes that are allocated, and the most that have been."""
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
