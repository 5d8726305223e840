"""How much of a device is left for a step, under the budgets "auto" and "24GiB total"."""

from dataclasses import dataclass

import psutil
import torch

from remat.errors import RematError
from remat.report.sizes import size_text

OPTIMIZER_COPIES = 2  # Adam's two moments
TEMPORARY_COPIES = 1  # the optimizer's temporaries; under accumulation, the gradients that exist before a step
SLACK = 0.05  # for the allocator's fragmentation and the libraries' own buffers


@dataclass(frozen=True)
class Room:
    total: int
    in_use: int

    def reserves(self, trained_bytes: int) -> dict[str, int]:
        return {
            "in use": self.in_use,
            "for optimizer state": OPTIMIZER_COPIES * trained_bytes,
            "for its temporaries or accumulated gradients": TEMPORARY_COPIES * trained_bytes,
            "for the allocator's slack": int(SLACK * (self.total - self.in_use)),
        }

    def budget(self, trained_bytes: int) -> int:
        return max(self.total - sum(self.reserves(trained_bytes).values()), 0)

    def describe(self, trained_bytes: int) -> str:
        reserves = ", ".join(f"{size_text(size)} {use}" for use, size in self.reserves(trained_bytes).items())
        return f"The budget is the device's {size_text(self.total)}, less {reserves}."


def room_on(device: torch.device, total: int | None, input_bytes: int) -> Room:
    """`total` is the size to pretend that the device has. A CPU has no count of its tensors, so it takes the inputs'."""
    if device.type == "cuda":
        free, size = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return Room(total, torch.cuda.memory_allocated(device)) if total else Room(size, size - free - cached)
    if total is not None:
        return Room(total, input_bytes)
    if device.type != "cpu":
        raise RematError(f"remat cannot tell how much memory a {device.type} device has. Give a budget, such as '6GiB'.")
    memory = psutil.virtual_memory()
    return Room(memory.total, memory.total - memory.available)
