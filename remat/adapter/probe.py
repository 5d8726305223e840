"""Runs one op on scratch tensors to see what it allocates. This counts bytes, and never time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.utils._python_dispatch import _disable_current_modes

from remat.adapter.ops import tree_leaves

Prepare = Callable[[], Callable[[], Any]]


def allocated_by(prepare: Prepare, device: torch.device) -> tuple[int, list[int]]:
    """The peak of the call that `prepare` returns, and the storage bytes of each tensor that it gives."""
    if device.type == "cuda":
        with _disable_current_modes(), torch._C._DisableAutocast(), torch.no_grad(), torch.random.fork_rng([device]):
            return _on_cuda(prepare(), device)
    # A new thread has none of the compiler's modes, and a profiler that the user is running does not see it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_on_cpu, prepare).result()


def _storage_bytes(result: object) -> list[int]:
    return [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _on_cpu(prepare: Prepare) -> tuple[int, list[int]]:
    call = prepare()
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    with torch.random.fork_rng([]):
        torch.autograd._enable_profiler_legacy(config)
        try:
            sizes = _storage_bytes(call())
        finally:
            threads = torch.autograd._disable_profiler_legacy()
    changes = [event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"]
    return max(accumulate(changes, initial=0)), sizes


def _on_cuda(call: Callable[[], Any], device: torch.device) -> tuple[int, list[int]]:
    """The sum of all allocations, which bounds the peak without resetting the user's peak statistics."""
    call()  # the first call may allocate what a library then keeps, or try several algorithms
    before = torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
    sizes = _storage_bytes(call())
    return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"] - before, sizes
