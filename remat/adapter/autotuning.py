"""Makes Inductor tune a Triton kernel in the memory that the kernel's arguments take anyway.

Inductor times a kernel's configurations at its first launch, in the middle of a step. To do so it clones each argument
that the kernel writes in place, and flushes the L2 cache with a buffer of that size. No option turns either off, short
of not tuning, so the first step would be over its budget.
"""

import math
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from remat.adapter.ops import words_of

FEWEST_LAUNCHES, MOST_LAUNCHES, ENOUGH_SECONDS = 3, 30, 0.02  # These limits apply to each configuration.
MOST_SPILLS = 16  # Inductor's own tuner passes over a configuration that spills more registers.
# The card spins for this many cycles before each launch, so that the host's time to launch is not measured.
HEAD_START = 400_000


def tune_in_place(kernels: Iterable[object]) -> None:
    """Give the in-place tuner to each of these objects that is a Triton kernel for CUDA."""
    for kernel in kernels:
        if type(kernel) is CachingAutotuner and kernel.device_props.type == "cuda":
            kernel.__class__ = _InPlaceAutotuner


class _InPlaceAutotuner(CachingAutotuner):
    def bench(self, launcher: Any, *args: Any, with_profiler: bool = False, **kwargs: Any) -> float:
        """Return a configuration's least time in milliseconds.

        The arguments that the kernel writes to are copied to the host, and put back after each launch.
        """
        if not self.custom_kernel and (launcher.n_spills or 0) > self.inductor_meta.get("spill_threshold", MOST_SPILLS):
            return math.inf
        arguments = [*zip(self.fn.arg_names, args), *kwargs.items()]
        written = [words_of(tensor) for name, tensor in arguments if name in self.mutated_arg_names]
        originals, times = [words.cpu() for words in written], list[float]()
        deadline = time.perf_counter() + ENOUGH_SECONDS
        while len(times) < FEWEST_LAUNCHES or (len(times) < MOST_LAUNCHES and time.perf_counter() < deadline):
            self.reset_to_zero_args(*args, **kwargs)
            try:
                times.append(_milliseconds(launcher, args, kwargs))
            except RuntimeError as error:
                if "invalid configuration" not in str(error).lower():
                    raise
                return math.inf
            finally:
                for words, original in zip(written, originals):
                    words.copy_(original)
        self.reset_to_zero_args(*args, **kwargs)
        return min(times)


def _milliseconds(launcher: Any, args: Any, kwargs: Any) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream()
    torch.cuda._sleep(HEAD_START)
    start.record(stream)
    launcher(*args, **kwargs, stream=stream.cuda_stream)
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end))
