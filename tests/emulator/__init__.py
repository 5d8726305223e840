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
    faults: list[str] = field(default_factory=list)  # Each of these would crash or race on a real GPU.


state = State()


def install():
    assert "torch" not in sys.modules, "the emulator has to be loaded before torch"
    native.library()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Worker processes would have no GPU.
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
    """Make large ops allocate their results and compute nothing, so that real sizes take only seconds."""
    before, state.computes = state.computes, False
    try:
        yield
    finally:
        state.computes = before


def take_faults():
    """Return the faults since the last call. They are listed and not raised, so that no `except` can hide one."""
    from tests.emulator import streams

    streams.synchronize()
    faults, state.faults = state.faults, []
    return faults
