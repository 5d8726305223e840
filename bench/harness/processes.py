"""A measurement runs in a new process, so that nothing that was compiled or allocated before can affect it."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar
from unittest import mock

import torch

Result = TypeVar("Result")


def cpu_seconds() -> float:
    """Return the user and system time of this process, and of the children that it has waited for."""
    return sum(os.times()[:4])


def in_a_new_process(function: Callable[..., Result], *args: object, **environment: str) -> Result:
    """Call the function in a process that has one thread and these further environment variables."""
    environment |= {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"}  # The second silences the profiler.
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *args).result()


def with_cache(cache: str | None, function: Callable[..., Result], *args: object) -> Result:
    """Call the function in a new process that compiles by itself, with its caches in that folder or in an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        # Inductor keeps its precompiled headers under TMPDIR.
        folders = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), cache or empty)
        return in_a_new_process(function, *args, TORCHINDUCTOR_COMPILE_THREADS="1", **folders)
