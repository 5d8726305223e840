"""Tracks how much memory the process may have on a device, and how much of that is in use as each step starts."""

import gc
import time
from contextlib import suppress
from dataclasses import replace

import torch

from remat.adapter.cuda import allocator_in_use
from remat.adapter.heap import give_back_free_pages, heap_bytes
from remat.adapter.live_objects import live_cpu_bytes
from remat.errors import RematError
from remat.plan.budget import CONTEXT_BYTES, Budget, Capacity
from remat.util.host_memory import Memory, host_limits

TOLERANCE = 0.01  # A change in room below this share of a step's peak is ignored, since the slack covers it.
# More room is used once it has been there for some steps in a row. The wait doubles each time that such room is lost
# again, because a step that loses room while it runs can no longer move to a plan with tiles.
FIRST_WAIT, LONGEST_WAIT = 8, 128
# A machine with room to spare is read no more often than this, since a reading takes as long as a small step.
SECONDS_BETWEEN_READINGS = 1
# A reading takes longer than a tiny step. So once the room has long been `AMPLE_ROOM` times the step's peak, the device
# is read only once in `STEPS_BETWEEN_READINGS` steps.
AMPLE_ROOM, STEPS_BETWEEN_READINGS = 128, 32


class DeviceUsage:
    """The room that one device has for a step, under an "auto" or a "total" budget.

    A step's own gradients come and go, so the caller gives their bytes, and they are not counted as in use.
    """

    def __init__(self, budget: Budget, device: torch.device, gradient_bytes: int) -> None:
        if device.type not in ("cuda", "cpu"):
            raise RematError(
                f"remat cannot tell how much memory a {device.type} device has. Give a budget, such as '6GiB'."
            )
        self.budget, self.device = budget, device
        self.holes = 0
        self._latest_plans: object = None
        # The step keeps its room while the GPU has this many bytes that are free or are this process's own.
        self._needed: int | None = None
        if device.type == "cuda":
            # Memory that stays reserved but unallocated now may fit no tensor, so it counts as in use. Later holes in
            # the allocator's segments are the step's own, and its slack counts them.
            torch.cuda.empty_cache()
            self.holes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # These are the bytes on the heap and in tensors at the latest search of Python's objects, without gradients.
        self._searched: tuple[int, int] | None = None
        self._readings_without_a_search, self._highest_peak = 0, 0
        self.capacity = self._latest_reading = self._read(gradient_bytes, collect=True)
        self.steps_with_more_room, self.next_reading = 0, 0.0
        self._wait, self._has_grown = FIRST_WAIT, False
        self._gradient_bytes, self.planned_peak, self._is_read = gradient_bytes, 0, True
        self.left, self.steps_with_ample_room = self.capacity.left, 0

    def step_starts(self, gradient_bytes: int, peak: int) -> bool:
        """Take less room at once, and more only when it has lasted. Return whether the capacity is new."""
        self._gradient_bytes, self.planned_peak, self._needed = gradient_bytes, peak, None
        self._highest_peak = max(self._highest_peak, peak)
        is_ample = AMPLE_ROOM * (peak + gradient_bytes) <= self.left
        steps = self.steps_with_ample_room = self.steps_with_ample_room + 1 if is_ample else 0
        self._is_read = steps <= STEPS_BETWEEN_READINGS / 2 or not steps % STEPS_BETWEEN_READINGS
        if not self._is_read:
            return False
        if self.device.type == "cpu" and self.budget.kind == "auto" and self._machine_has_room(peak):
            self._is_read = False
            return False
        now = replace(self._read(gradient_bytes), has_run=True)
        if now.left < min(self.left, peak):  # Garbage that could be collected is no reason for a slower plan.
            now = replace(self._read(gradient_bytes, collect=True), has_run=True)
        gain, self._latest_reading = now.left - self.left, now
        self.steps_with_more_room = self.steps_with_more_room + 1 if gain > TOLERANCE * peak else 0
        has_shrunk, has_grown = gain < -TOLERANCE * peak, self.steps_with_more_room > self._wait
        if has_shrunk and self._has_grown:
            self._wait = min(2 * self._wait, LONGEST_WAIT)
        if has_shrunk or has_grown or not self.capacity.has_run:
            self._use_the_latest_reading(has_grown)
        return self.capacity is now

    def take_spare_room(self) -> bool:
        """Stop waiting to see whether more room lasts. Return whether there was any."""
        if has_spare_room := self.steps_with_more_room > 0:
            self._use_the_latest_reading(has_grown=True)
        return has_spare_room

    def _use_the_latest_reading(self, has_grown: bool) -> None:
        self.capacity, self.left = self._latest_reading, self._latest_reading.left
        self._has_grown, self.steps_with_more_room = has_grown, 0

    def read_for(self, peak: int) -> bool:
        """Read the device after all, if that was skipped for a much smaller peak.

        Return whether the capacity is new.
        """
        if self._is_read or peak <= 2 * self.planned_peak:
            self.planned_peak = peak
            return False
        self.steps_with_ample_room, self.next_reading = 0, 0.0
        return self.step_starts(self._gradient_bytes, peak)

    def prepare_for(self, plans: object, peak: int) -> None:
        """Empty CUDA's cache before a step that has new plans and takes over half of the room.

        Its blocks would otherwise split the segments that other plans have left in the cache.
        """
        if self.device.type == "cuda" and plans is not self._latest_plans and 2 * peak > self.left:
            torch.cuda.empty_cache()
        self._latest_plans = plans

    def taken_since_the_start(self) -> int:
        """Return how much of the step's room other processes have taken.

        Only on a GPU can their memory be told apart.
        """
        if self._needed is None:
            return 0
        reachable = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        spare = max(self._latest_reading.left - self.left, 0)
        return max(self._needed - spare - reachable, 0)

    def _machine_has_room(self, peak: int) -> bool:
        """Return whether the machine has over twice the step's peak free.

        Other processes make its free memory vary all the time, which matters only near the step's peak.
        """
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
            self._searched = None
        if self.device.type == "cuda":
            capacity = self._read_gpu()
        elif self.budget.kind == "total":
            capacity = Capacity(int(self.budget.amount), self._cpu_tensor_bytes(gradient_bytes))
        else:
            capacity = Capacity(*min(host_limits(), key=lambda memory: memory.free))
        return replace(capacity, in_use=max(capacity.in_use - gradient_bytes, 0))

    def _cpu_tensor_bytes(self, gradient_bytes: int) -> int:
        """Return the bytes in the CPU's tensors.

        Searching for them takes tenths of a second, so that is repeated at once only if the heap has changed in size.
        """
        heap = heap_bytes()
        self._readings_without_a_search += 1
        if heap and self._searched and self._readings_without_a_search < STEPS_BETWEEN_READINGS:
            heap_then, found = self._searched
            if abs(heap - gradient_bytes - heap_then) <= TOLERANCE * min(self._highest_peak, self.left):
                return found + gradient_bytes
        found, self._readings_without_a_search = live_cpu_bytes(), 0
        self._searched = (heap - gradient_bytes, found - gradient_bytes) if heap else None
        return found

    def _read_gpu(self) -> Capacity:
        device, budget = self.device, self.budget
        (free, total), own = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device) + self.holes
        outside = max(total - free - torch.cuda.memory_reserved(device), 0)
        context = min(outside, 2 * CONTEXT_BYTES)  # Any more than this belongs to other processes.
        real = Memory(total, own + outside)
        limits = [Memory(int(budget.amount), own + context), real] if budget.kind == "total" else [real]
        with suppress(RuntimeError, AttributeError):  # Only torch's own allocators have a memory fraction.
            if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
                limits.append(Memory(int(fraction * total), own))
        least = min(limits, key=lambda memory: memory.free)
        self._needed = total - outside - (real.free - least.free)
        return Capacity(*least, 0, allocator_in_use(), context)
