"""The device that an analysis is for, and what it has to hold beside the step."""

import re
from dataclasses import dataclass, replace

from remat.errors import OptionError
from remat.options import Budget
from remat.plan.devices import DEVICES, Device
from remat.plan.graph import Kind
from remat.report.model import DeviceMemory, Report
from remat.step.room import OPTIMIZER_COPIES, SLACK, TEMPORARY_COPIES, Room

ALIASES = {"a10080gb": "a100", "h10080gb": "h100", "v10032gb": "v100"}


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
    device: Device
    budget: Budget
    resident_bytes: int
    trained_bytes: int

    @property
    def capacity(self) -> int | None:
        return int(self.budget.amount) if self.budget.kind == "total" else self.device.memory_bytes

    @property
    def room(self) -> int | None:
        """The highest peak that the device has room for."""
        return None if self.capacity is None else Room(self.capacity, self.resident_bytes, self.trained_bytes).left

    def step_budget(self) -> Budget:
        """With "auto" worked out for the profile. The machine that analyses says nothing of the one that trains."""
        if self.budget.kind not in ("auto", "total"):
            return self.budget
        return Budget("share", 1.0) if self.room is None else Budget("bytes", self.room)

    def added_to(self, report: Report, subject: str) -> Report:
        values = [(graph.calls, value) for graph in report.graphs for value in graph.graph.values]
        gradients = sum(calls * value.bytes for calls, value in values if value.kind is Kind.GRADIENT)
        memory = DeviceMemory(
            self.resident_bytes,
            OPTIMIZER_COPIES * self.trained_bytes,
            TEMPORARY_COPIES * self.trained_bytes,
            report.peak_bytes,
            min(gradients, self.trained_bytes),
            int(SLACK * max((self.capacity or 0) - self.resident_bytes, 0)),
            self.capacity,
        )
        notes = list(report.notes)
        if self.budget.kind == "auto" and self.capacity is None:
            notes.append(
                "With neither a budget nor a device's size to fit, the budget is the peak with nothing recomputed."
            )
        if self.room and not memory.fits and self.budget.kind not in ("auto", "total", "min"):
            notes.append('The device has less room than the budget allows. The budget "auto" plans for what it has.')
        return replace(
            report, notes=tuple(notes), analysis=replace(report.analysis, subject=subject, device_memory=memory)
        )
