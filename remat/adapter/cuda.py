"""Reads the settings of CUDA's caching allocator, and pins the host's memory."""

import math
import os
import re
from contextlib import suppress

import torch

from remat.plan.memory.allocator import MIB, Allocator

FOR_EVERY_DEVICE = 1  # CUDA calls this flag cudaHostRegisterPortable.


def allocator_in_use() -> Allocator:
    # torch reads the first of these variables that is set. It has no public way to read the settings back, but from
    # 2.13 a private function tells what was set last, by any means.
    at_start = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    latest = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    settings = dict(re.findall(r"(\w+):(\[.*?\]|\w+)", f"{at_start},{latest}".replace(" ", "")))
    # `roundup_power2_divisions` may have a count for each range of sizes. The lowest count rounds up the most.
    divisions = map(int, re.findall(r"(\d+)(?:[,\]]|$)", settings.get("roundup_power2_divisions", "")))
    return Allocator(
        expandable=settings.get("expandable_segments") == "True",
        max_split=float(settings.get("max_split_size_mb", math.inf)) * MIB,
        divisions=min((count for count in divisions if count > 1), default=1),
    )


def pin(address: int, size: int, device: torch.device) -> bool:
    """Pin a range of the host's memory, and return whether the system agreed."""
    with torch.cuda.device(device):
        if not int(torch.cuda.cudart().cudaHostRegister(address, size, FOR_EVERY_DEVICE)):
            return True
        # CUDA reports the failure again after the next launch, and torch has no call that only clears it.
        with suppress(RuntimeError):
            torch.cuda._sleep(0)
    return False


def unpin(address: int) -> None:
    torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(address)))
