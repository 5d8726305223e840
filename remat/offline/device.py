"""The device that an analysis is for, and what it has to hold beside the step."""

import re
from dataclasses import dataclass, replace

from remat.errors import OptionError
from remat.plan.budget import CONTEXT_BYTES, Budget, Capacity
from remat.plan.devices import DEVICES, Device
from remat.plan.fragmentation import requests_of
from remat.plan.graph import Kind
from remat.reporting.messages import slack_advice
from remat.reporting.model import DeviceMemory
from remat.reporting.report import Report

OPTIMIZER_COPIES, TEMPORARY_COPIES = 2, 1
ALIASES = {"a10080gb": "a100", "h10080gb": "h100", "h100sxm": "h100", "v10032gb": "v100"}


def device_named(name: str) -> Device:
    def bare(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", text.lower())

    wanted = ALIASES.get(bare(str(name)), bare(str(name)))
    for device in DEVICES.values():
        if bare(device.name) == wanted:
            return device
    raise OptionError(f"unknown device {name!r}. The devices are {', '.join(DEVICES)}.")


@dataclass(frozen=True)
class Occupancy:
    """A job on a device: its parameters, the optimizer's state, the step and the slack."""

    device: Device
    budget: Budget
    resident_bytes: int
    trained_bytes: int

    @property
    def total(self) -> int | None:
        return int(self.budget.amount) if self.budget.kind == "total" else self.device.memory_bytes

    @property
    def capacity(self) -> Capacity | None:
        """Before any slack for a plan."""
        if self.total is None:
            return None
        if self.device.type != "cuda":
            return Capacity(self.total, self.resident_bytes + 3 * self.trained_bytes)
        in_use = self.resident_bytes + CONTEXT_BYTES
        return Capacity(self.total, in_use + 3 * self.trained_bytes, 0, self.device.allocator, CONTEXT_BYTES)

    @property
    def planned_capacity(self) -> Capacity | None:
        """What the budget comes from. The machine that analyses says nothing of the one that trains."""
        return self.capacity if self.budget.kind in ("auto", "total") else None

    def step_budget(self) -> Budget:
        return Budget("share", 1.0) if self.budget.kind == "auto" and self.capacity is None else self.budget

    def capacity_for(self, report: Report) -> Capacity | None:
        """With the slack of the report's plans."""
        capacity = self.capacity
        if capacity is None or capacity.allocator is None:
            return capacity
        return capacity.with_slack_for([r for g in report.graphs for r in [requests_of(g.graph, g.plan)] * g.calls])

    def added_to(self, report: Report, subject: str) -> Report:
        values = [(graph.calls, value) for graph in report.graphs for value in graph.graph.values]
        gradients = sum(calls * value.bytes for calls, value in values if value.kind is Kind.GRADIENT)
        capacity = self.capacity_for(report)
        memory = DeviceMemory(
            self.resident_bytes,
            OPTIMIZER_COPIES * self.trained_bytes,
            TEMPORARY_COPIES * self.trained_bytes,
            report.peak_bytes,
            min(gradients, self.trained_bytes),
            capacity.slack + capacity.library_bytes + capacity.context_bytes if capacity else 0,
            self.total,
        )
        notes = list(report.notes)
        if self.budget.kind == "auto" and self.total is None:
            notes.append(
                "With neither a budget nor a device's size to fit, the budget is the peak with nothing recomputed."
            )
        if capacity and not self.planned_capacity and (advice := slack_advice(capacity)):
            notes.append(advice)
        if capacity and capacity.left and not memory.fits and self.budget.kind not in ("auto", "total", "min"):
            notes.append('The device has less room than the budget allows. The budget "auto" plans for what it has.')
        return replace(
            report, notes=tuple(notes), analysis=replace(report.analysis, subject=subject, device_memory=memory)
        )
