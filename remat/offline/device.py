"""The device that an analysis is for, and what it has to hold beside the step."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate

from remat.errors import OptionError
from remat.offline.loop import Optimizer, Parameter, TrainingLoop
from remat.plan.budget import CONTEXT_BYTES, Budget, Capacity
from remat.plan.candidates import Choice
from remat.plan.check import check
from remat.plan.cost.devices import DEVICES, Device, profile_named
from remat.plan.graph import Graph, Kind, Plan
from remat.plan.memory.fragmentation import requests_of
from remat.plan.memory.gradients import segments_of
from remat.plan.stages import Stage
from remat.reporting.messages import slack_advice
from remat.reporting.model import Analysis, DeviceMemory
from remat.reporting.report import Report
from remat.util.units import size_text

ALIASES = {"a10080gb": "a100", "h10080gb": "h100", "h100sxm": "h100", "v10032gb": "v100"}


def device_named(name: str) -> Device:
    """Return the device for a profile's name, a card's name as nvidia-smi prints it, or a card's number alone."""

    def bare(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|[\s_-]", "", text.lower())

    wanted = ALIASES.get(bare(str(name)), bare(str(name)))
    named = (device for device in DEVICES.values() if bare(device.name) == wanted)
    if device := next(named, None) or profile_named(" ".join(str(name).split())):
        return device
    raise OptionError(
        f"unknown device {name!r}. The devices are {', '.join(DEVICES)}. For another card, name the nearest of its "
        'generation and give its own memory as the budget, as in --device rtx4070 --budget "16GiB total".'
    )


@dataclass(frozen=True)
class Occupancy:
    """The memory that a job takes on a device.

    That is its parameters, the optimizer's state, the larger of the model's step and the optimizer's, and the slack.
    """

    device: Device
    budget: Budget
    optimizer: Optimizer
    loop: TrainingLoop
    resident_bytes: int
    trained: Sequence[Parameter]

    @cached_property
    def trained_bytes(self) -> int:
        return sum(parameter.bytes for parameter in self.trained)

    @property
    def accumulated_bytes(self) -> int:
        return self.trained_bytes if self.loop is TrainingLoop.ACCUMULATE else 0

    @property
    def total(self) -> int | None:
        return int(self.budget.amount) if self.budget.kind == "total" else self.device.memory_bytes

    @cached_property
    def held_bytes(self) -> int:
        """Return the bytes that the job holds as a step starts."""
        return self.resident_bytes + self.optimizer.state_bytes(self.trained)

    @property
    def capacity(self) -> Capacity | None:
        """Return the device's capacity once the job is under way, before any slack for a plan is set aside."""
        if self.total is None:
            return None
        capacity = Capacity(self.total, self.held_bytes, self.accumulated_bytes)
        if self.device.type == "cuda":
            capacity = replace(capacity, allocator=self.device.allocator, context_bytes=CONTEXT_BYTES)
        return replace(capacity, in_use=self.held_bytes + capacity.context_bytes + capacity.library_bytes, has_run=True)

    @property
    def planned_capacity(self) -> Capacity | None:
        """Return the capacity that the budget is derived from, if it is "auto" or a total.

        It is never read from this machine, which says nothing of the one that trains.
        """
        return self.capacity if self.budget.is_of_a_device else None

    def step_budget(self) -> Budget:
        return Budget("share", 1.0) if self.budget.kind == "auto" and self.capacity is None else self.budget

    def with_slack(self, capacity: Capacity, calls: Sequence[Choice]) -> Capacity:
        if capacity.allocator is None:
            return capacity
        choices = set(calls)
        requests = {choice: requests_of(choice.variant.graph, choice.plan) for choice in choices}
        return capacity.with_slack_for([requests[choice] for choice in calls])

    @cached_property
    def peak_in_hooks(self) -> Callable[[Choice], int]:
        """Return a function that gives the peak of a plan's backward while a hook updates one parameter.

        That peak includes the hook's temporaries.
        """
        return cache(lambda choice: self._peak_in_hooks(choice.variant.graph, choice.plan))

    def _peak_in_hooks(self, graph: Graph, plan: Plan) -> int:
        playback = check(graph, plan)
        # This updates `playback`, since small gradients wait to leave together.
        segments_of(graph, plan, playback, within_peak=True)
        largest = max((parameter.bytes for parameter in self.trained), default=0)
        gradients = {value for value, found in enumerate(graph.values) if found.kind is Kind.GRADIENT}
        # This is the change in the memory that stays once each instruction has run.
        change = [0] * (len(plan.schedule) + 1)
        for instance in playback.instances:
            change[instance.birth] += instance.bytes
            change[instance.death + (instance.held or instance.value in gradients)] -= instance.bytes
        leaving: dict[int, int] = {}  # This has the largest gradient that leaves at each time.
        for instance in {i.value: i for i in playback.instances if i.value in gradients}.values():
            leaving[instance.death] = max(leaving.get(instance.death, 0), min(instance.bytes, largest))
        live = list(accumulate(change))
        peaks = (live[time] + self.optimizer.temporary_bytes([size], self.device) for time, size in leaving.items())
        return max(peaks, default=0)

    def with_hooks(self, stages: Sequence[Stage], choices: Mapping[int, Choice]) -> list[Stage]:
        """Return the stages with what the optimizer's hooks take beyond each plan, which a live run would measure."""
        if self.loop is not TrainingLoop.IN_BACKWARD:
            return list(stages)
        excess = {
            index: self.peak_in_hooks(choice) - choice.plan.backward_peak_bytes for index, choice in choices.items()
        }
        backward = (max(stage.fixed.backward_peak_bytes, excess.get(index, 0)) for index, stage in enumerate(stages))
        return [replace(s, fixed=s.fixed._replace(backward_peak_bytes=size)) for s, size in zip(stages, backward)]

    def memory(self, peak: int, calls: Sequence[Choice], capacity: Capacity | None) -> DeviceMemory:
        """Return all that the device holds. `peak` is that of these calls, without any accumulated gradients."""
        if self.loop is not TrainingLoop.IN_BACKWARD:
            temporaries = self.optimizer.temporary_bytes([parameter.bytes for parameter in self.trained], self.device)
            update = self.trained_bytes + temporaries if self.optimizer is not Optimizer.NONE else 0
        else:  # With several calls, the step's peak already includes the hooks.
            update = self.peak_in_hooks(calls[0]) if len(calls) == 1 else peak
        values = (value for variant, _ in calls for value in variant.graph.values)
        kept = sum(value.bytes for value in values if value.kind is Kind.GRADIENT and not value.released)
        return DeviceMemory(
            resident_bytes=self.resident_bytes,
            optimizer_bytes=self.held_bytes - self.resident_bytes,
            temporary_bytes=max(update - peak - self.accumulated_bytes, 0),
            peak_bytes=peak + self.accumulated_bytes,
            gradient_bytes=self.accumulated_bytes or min(kept, self.trained_bytes),
            slack_bytes=capacity.slack + capacity.in_use - self.held_bytes if capacity else 0,
            capacity_bytes=self.total,
            optimizer=self.optimizer.value,
            optimizer_step_bytes=update,
            accumulated_bytes=self.accumulated_bytes,
        )

    def added_to(self, report: Report, subject: str, peak: int, calls: list[Choice], known: Capacity | None) -> Report:
        """Return the report with the device's memory and with notes on it.

        `peak` is as for `memory`. `known` is the capacity with the slack of these calls, if that has been worked out.
        """
        capacity = known or (self.capacity and self.with_slack(self.capacity, calls))
        memory = self.memory(peak, calls, capacity)
        notes = list(report.notes)
        if self.budget.kind == "auto" and self.total is None:
            notes.append(
                "With neither a budget nor a device's size to fit, the budget is the peak with nothing recomputed."
            )
        if self.accumulated_bytes and not report.accumulated_bytes:
            notes.append(
                "The budget and the peak are those of a first micro-batch, which keeps its gradients. "
                f"Later ones add to those, and peak at {size_text(memory.peak_bytes)} with them."
            )
        if memory.temporary_bytes and self.optimizer is Optimizer.ADAMW:
            notes.append(self._optimizer_is_the_peak(memory))
        if capacity and not self.planned_capacity and (advice := slack_advice(capacity)):
            notes.append(advice)
        is_the_plans_fault = not memory.fits and not memory.temporary_bytes
        if capacity and capacity.left and is_the_plans_fault and not self.budget.is_for_the_job:
            notes.append('The device has less room than the budget allows. The budget "auto" plans for what it has.')
        card = "" if self.total is None else "device" if self.budget.kind == "total" else self.device.name
        analysis = Analysis(subject, memory, card, is_budget_the_cards=self.budget.is_of_a_device)
        return replace(report, notes=tuple(notes), analysis=analysis)

    def _optimizer_is_the_peak(self, memory: DeviceMemory) -> str:
        start = "The optimizer's own step is the peak, and no budget lowers that: its gradients and temporaries take"
        cure = "AdamW(fused=True) has no temporaries (--optimizer adamw-fused)."
        if self.loop is TrainingLoop.IN_BACKWARD:
            start = "The optimizer's own step is the peak: with its temporaries in a hook, the backward takes"
        elif self.loop is TrainingLoop.PLAIN:
            cure += " Stepping each parameter in a hook also frees the gradients (--optimizer-in-backward)."
        own, step = size_text(memory.optimizer_step_bytes), size_text(memory.peak_bytes)
        return f"{start} {own}, against {step} for the step. {cure}"
