"""Finds how much memory the machine has, and how much of it the process's control groups allow."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Each tuple names the folder under CGROUPS, the files of the limit and of the usage, and the entry of memory.stat for
# memory that can be reclaimed.
CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")


class Memory(NamedTuple):
    total: int
    in_use: int

    @property
    def free(self) -> int:
        return self.total - self.in_use


def host_limits() -> list[Memory]:
    machine = psutil.virtual_memory()
    return [Memory(machine.total, machine.total - machine.available), *_cgroup_limits()]


def _cgroup_limits() -> list[Memory]:
    """Return the limits of the process's group and of each above it. A container may show only the top one."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit, usage, reclaimable = CGROUP_V1 if controllers else CGROUP_V2
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / root / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # A group with no limit has no such file, or has "max" in it.
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                in_use = int((folder / usage).read_text()) - int(statistics.get(reclaimable, 0))
                limits.append(Memory(int((folder / limit).read_text()), in_use))
    return limits
