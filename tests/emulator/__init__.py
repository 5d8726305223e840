"""Two emulated GPUs for a CPU build of torch. docs/gpu.md says what is real and what is stood in for."""

import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.emulator import native


@dataclass
class State:
    installed: bool = False
    computes: bool = True
    faults: list[str] = field(default_factory=list)  # what would crash or race on a real GPU


state = State()


def install():
    assert "torch" not in sys.modules, "the emulator has to be loaded before torch"
    native.library()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # worker processes would have no GPU
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(tempfile.gettempdir(), f"remat-emulator-{os.getuid()}")))
    from tests.emulator import kernels, runtime

    runtime.install()
    kernels.install()
    # Dynamo and Inductor copy torch.cuda's functions as they are imported.
    from tests.emulator import triton_kernels

    triton_kernels.install()
    state.installed = True


@contextmanager
def allocating_only():
    """Large ops allocate their results and compute nothing, so that real sizes take seconds."""
    before, state.computes = state.computes, False
    try:
        yield
    finally:
        state.computes = before


def take_faults():
    """Those since the last call. They are listed rather than raised, so that no `except` can hide one."""
    from tests.emulator import streams

    streams.synchronize()
    faults, state.faults = state.faults, []
    return faults
