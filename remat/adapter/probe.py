"""Runs one op on scratch tensors to see what it allocates. This counts bytes, and never time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from remat.adapter.ops import tree_leaves
from remat.adapter.recorder import memory_events, start_memory_profiler
from remat.plan.memory.allocator import GRAIN, SMALL

# Such a function allocates an op's arguments, and returns a function that calls the op.
Prepare = Callable[[], Callable[[], Any]]
COUNTERS = ("requested_bytes.all.allocated", "allocation.small_pool.allocated", "allocation.large_pool.allocated")


def allocated_by(prepare: Prepare, device: torch.device) -> tuple[int, list[int]] | None:
    """Return the workspace of the call that `prepare` returns, and the storage bytes of each tensor that it gives.

    Return None if the device's allocator keeps no count.
    """
    if device.type == "cuda":
        with _disable_current_modes(), torch._C._DisableAutocast(), torch.no_grad(), torch.random.fork_rng([device]):
            try:
                return _on_cuda(prepare, device)
            finally:
                torch.cuda.empty_cache()  # Otherwise the step's own tensors would be cut from the probe's segments.
    # A new thread has none of the compiler's modes, and a profiler that the user is running does not see it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_on_cpu, prepare).result()


def _storage_bytes(result: object) -> list[int]:
    return [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _on_cpu(prepare: Prepare) -> tuple[int, list[int]]:
    call = prepare()
    with torch.random.fork_rng([]):
        start_memory_profiler()
        try:
            sizes = _storage_bytes(call())
        finally:
            changes = [event for event in memory_events("cpu") if isinstance(event, int)]
    return max(max(accumulate(changes, initial=0)) - sum(sizes), 0), sizes


def _on_cuda(prepare: Prepare, device: torch.device) -> tuple[int, list[int]] | None:
    """Sum all that the call requests. Unlike a peak, the sum depends on no cached block, and resets no statistic."""
    call = prepare()
    if not torch.cuda.memory_stats(device).get(COUNTERS[0]):
        return None
    call()  # The first call may allocate what a library then keeps, or try several algorithms.
    before = torch.cuda.memory_stats(device)
    sizes = _storage_bytes(call())
    after = torch.cuda.memory_stats(device)
    requested, small, large = (after[counter] - before[counter] for counter in COUNTERS)
    # The caller rounds the workspace up as one request. Each further request may be rounded too, which is added here.
    rounding = SMALL * max(large - sum(size > SMALL for size in sizes) - 1, 0)
    rounding += GRAIN * max(small + large - sum(map(bool, sizes)) - 1, 0)
    return max(requested - sum(sizes), 0) + rounding, sizes
