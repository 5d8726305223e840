"""The settings of CUDA's caching allocator."""

import math
import os
import re

import torch

from remat.plan.memory.allocator import MIB, Allocator


def allocator_in_use() -> Allocator:
    # torch reads the first of these variables that is set. From 2.13 it also tells what was set last, by any means.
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
