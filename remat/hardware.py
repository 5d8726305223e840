"""The device that a live step runs on: its profile, and how much memory the process may have on it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from remat.adapter.cuda import allocator_in_use
from remat.errors import RematError
from remat.plan.budget import CONTEXT_BYTES, Budget, Capacity
from remat.plan.devices import DEVICES, GENERIC_GPU, Device, profile_named
from remat.plan.graph import Unit

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The folder under CGROUPS, the files of the limit and the usage, and the entry of memory.stat that can be reclaimed.
CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")


class Memory(NamedTuple):
    total: int
    in_use: int

    @property
    def free(self) -> int:
        return self.total - self.in_use


def profile_of(device: torch.device) -> Device:
    if device.type != "cuda":
        return DEVICES.get(device.type, GENERIC_GPU)
    return with_torchs_settings(profile_named(torch.cuda.get_device_name(device)) or GENERIC_GPU)


def with_torchs_settings(gpu: Device) -> Device:
    backends = {Unit.MATMUL: torch.backends.cuda.matmul, Unit.CONVOLUTION: torch.backends.cudnn.conv}  # type: ignore
    in_tf32 = frozenset(unit for unit, backend in backends.items() if backend.fp32_precision == "tf32")
    return replace(gpu, tf32_units=in_tf32, allocator=allocator_in_use())


def unknown_card(device: torch.device) -> str | None:
    """Its name, if it has no profile."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return None if name == "cpu" or profile_named(name) else name


def capacity_for(budget: Budget, device: torch.device, resident_bytes: int, trained_bytes: int) -> Capacity | None:
    """None unless the budget depends on the device. `resident_bytes` stands in for a count that a CPU lacks."""
    if budget.kind not in ("auto", "total"):
        return None
    if device.type == "cuda":
        return _gpu_capacity(budget, device, trained_bytes)
    if budget.kind == "total":
        return Capacity(int(budget.amount), resident_bytes, trained_bytes)
    if device.type != "cpu":
        raise RematError(
            f"remat cannot tell how much memory a {device.type} device has. Give a budget, such as '6GiB'."
        )
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.total - machine.available), *_cgroup_limits()]
    return Capacity(*min(limits, key=lambda memory: memory.free), trained_bytes)


def _gpu_capacity(budget: Budget, device: torch.device, trained_bytes: int) -> Capacity:
    """What is still reserved after the cache has been emptied counts as in use: its holes may fit nothing."""
    torch.cuda.empty_cache()
    (free, total), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    context = min(max(total - free - reserved, 0), 2 * CONTEXT_BYTES)  # any more is other processes'
    limits = [Memory(int(budget.amount), reserved + context) if budget.kind == "total" else Memory(total, total - free)]
    with suppress(RuntimeError, AttributeError):  # only torch's own allocators have a fraction
        if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
            limits.append(Memory(int(fraction * total), reserved))
    return Capacity(*min(limits, key=lambda memory: memory.free), trained_bytes, allocator_in_use(), context)


def _cgroup_limits() -> list[Memory]:
    """Of the process's own group and of each above it. In a container, only the top one may be visible."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit, usage, reclaimable = CGROUP_V1 if controllers else CGROUP_V2
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / root / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a group with no limit has no such file, or "max" in it
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                in_use = int((folder / usage).read_text()) - int(statistics.get(reclaimable, 0))
                limits.append(Memory(int((folder / limit).read_text()), in_use))
    return limits
