"""How much memory the process may have on a device, and how much of that is in use as each step starts."""

import gc
import time
from contextlib import suppress
from dataclasses import replace

import torch

from remat.adapter.cuda import allocator_in_use
from remat.adapter.live_objects import live_cpu_bytes
from remat.errors import RematError
from remat.plan.budget import CONTEXT_BYTES, Budget, Capacity
from remat.runtime.transfers import give_back_free_pages
from remat.util.host_memory import Memory, host_limits

TOLERANCE = 0.01  # of a step's peak: the slack covers a smaller change
# Steps in a row with more room, after which it is used. This doubles each time, so that memory which comes and goes
# does not keep a model compiling.
FIRST_WAIT = 8
SECONDS_BETWEEN_READINGS = 1  # of a machine with room to spare, since a reading takes as long as a small step
# A reading takes longer than a tiny step. One that has long had this many times its peak is read for only seldom.
AMPLE_ROOM, STEPS_BETWEEN_READINGS = 128, 32


class DeviceUsage:
    """For "auto" and "total". A step's own gradients come and go, so its caller says how much of them there is."""

    def __init__(self, budget: Budget, device: torch.device, gradient_bytes: int) -> None:
        if device.type not in ("cuda", "cpu"):
            raise RematError(
                f"remat cannot tell how much memory a {device.type} device has. Give a budget, such as '6GiB'."
            )
        self.budget, self.device = budget, device
        self.holes = 0
        if device.type == "cuda":
            # What stays reserved now may fit nothing. Later holes are the step's own, and its slack counts them.
            torch.cuda.empty_cache()
            self.holes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        self.capacity = self._read(gradient_bytes, collect=True)
        self.steps_with_more_room, self.wait, self.next_reading = 0, FIRST_WAIT, 0.0
        self.left, self.steps_with_ample_room = self.capacity.left, 0

    def step_starts(self, gradient_bytes: int, peak: int, is_compiling: bool) -> bool:
        """Takes less room at once, and more only when it has lasted or a graph is being compiled anyway. Returns
        whether the capacity is new.
        """
        is_ample = AMPLE_ROOM * (peak + gradient_bytes) <= self.left
        steps = self.steps_with_ample_room = self.steps_with_ample_room + 1 if is_ample else 0
        if steps > STEPS_BETWEEN_READINGS / 2 and steps % STEPS_BETWEEN_READINGS and not is_compiling:
            return False
        if self.device.type == "cpu" and self.budget.kind == "auto" and self._machine_has_room(peak):
            return False
        now = replace(self._read(gradient_bytes), has_run=True)
        if is_compiling or now.left < min(self.left, peak):  # garbage is no reason to plan again
            now = replace(self._read(gradient_bytes, collect=True), has_run=True)
        gain = now.left - self.left
        self.steps_with_more_room = self.steps_with_more_room + 1 if gain > TOLERANCE * peak else 0
        if has_lasted := self.steps_with_more_room > self.wait:
            self.wait *= 2
        if has_lasted or is_compiling or gain < -TOLERANCE * peak or not self.capacity.has_run:
            self.capacity, self.left = now, now.left
        return self.capacity is now

    def _machine_has_room(self, peak: int) -> bool:
        """Other processes make its free memory vary all the time, which matters only near the step's peak."""
        if time.monotonic() < self.next_reading:
            return True
        if has_room := min(self._read(0).left, self.left) > 2 * peak:
            self.next_reading = time.monotonic() + SECONDS_BETWEEN_READINGS
        else:
            give_back_free_pages(self.device)
        return has_room

    def _read(self, gradient_bytes: int, collect: bool = False) -> Capacity:
        if collect and self.budget.kind == "total":
            gc.collect()
        if self.device.type == "cuda":
            capacity = self._read_gpu()
        elif self.budget.kind == "total":
            capacity = Capacity(int(self.budget.amount), live_cpu_bytes())
        else:
            capacity = Capacity(*min(host_limits(), key=lambda memory: memory.free))
        return replace(capacity, in_use=max(capacity.in_use - gradient_bytes, 0))

    def _read_gpu(self) -> Capacity:
        device, budget = self.device, self.budget
        (free, total), own = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device) + self.holes
        outside = max(total - free - torch.cuda.memory_reserved(device), 0)
        context = min(outside, 2 * CONTEXT_BYTES)  # any more is other processes'
        limits = [Memory(int(budget.amount), own + context) if budget.kind == "total" else Memory(total, own + outside)]
        with suppress(RuntimeError, AttributeError):  # only torch's own allocators have a fraction
            if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
                limits.append(Memory(int(fraction * total), own))
        return Capacity(*min(limits, key=lambda memory: memory.free), 0, allocator_in_use(), context)
