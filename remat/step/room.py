"""A budget in bytes, and how much of a device is left for a step under "auto" and "24GiB total"."""

from dataclasses import dataclass

import psutil
import torch

from remat.errors import RematError
from remat.options import Budget
from remat.report.sizes import size_text

OPTIMIZER_COPIES = 2  # Adam's two moments
TEMPORARY_COPIES = 1  # the optimizer's temporaries; under accumulation, the gradients that exist before a step
SLACK = 0.05  # for the allocator's fragmentation and the libraries' own buffers


@dataclass(frozen=True)
class Room:
    total: int
    in_use: int
    trained_bytes: int

    @property
    def reserves(self) -> dict[str, int]:
        return {
            "in use": self.in_use,
            "for optimizer state": OPTIMIZER_COPIES * self.trained_bytes,
            "for its temporaries or accumulated gradients": TEMPORARY_COPIES * self.trained_bytes,
            "for the allocator's slack": int(SLACK * max(self.total - self.in_use, 0)),
        }

    @property
    def left(self) -> int:
        return max(self.total - sum(self.reserves.values()), 0)

    def describe(self) -> str:
        reserves = ", ".join(f"{size_text(size)} {use}" for use, size in self.reserves.items())
        return f"The budget is the device's {size_text(self.total)}, less {reserves}."


def room_for(budget: Budget, device: torch.device, resident_bytes: int, trained_bytes: int) -> Room | None:
    """None unless the budget depends on the device. `resident_bytes` stands in for a count that a CPU lacks."""
    if budget.kind == "total":
        in_use = torch.cuda.memory_allocated(device) if device.type == "cuda" else resident_bytes
        return Room(int(budget.amount), in_use, trained_bytes)
    if budget.kind != "auto":
        return None
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return Room(total, total - free - cached, trained_bytes)
    if device.type != "cpu":
        raise RematError(
            f"remat cannot tell how much memory a {device.type} device has. Give a budget, such as '6GiB'."
        )
    memory = psutil.virtual_memory()
    return Room(memory.total, memory.total - memory.available, trained_bytes)


def in_bytes(budget: Budget, room: Room | None, baseline_peak: int) -> int | None:
    """None for "min"."""
    if room:
        return room.left
    if budget.kind == "share":
        return int(budget.amount * baseline_peak)
    return None if budget.kind == "min" else int(budget.amount)


def is_relative(budget: Budget) -> bool:
    """Whether the budget grows with the sizes of the inputs."""
    return budget.kind in ("min", "share")
