"""A GPU whose kernels do nothing, for a CUDA build of torch. docs/gpu.md says what is real on it and what is absent.

It keeps no values, except for copies of up to 256 KiB and Inductor's folded constants.
"""

import ctypes
import gc
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from tests.nullgpu import native

KIB, MIB, GIB = 2**10, 2**20, 2**30
CONTEXT_BYTES = 500 * MIB  # A process holds about this much of a real card before its first tensor.


class Card(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char * 64)] + [
        (name, ctypes.c_int64)
        for name in "capacity major minor processors threads_per_processor shared_bytes l2_bytes most_pinned".split()  # noqa: SIM905
    ]


class Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("launches", "waits", "device_bytes", "pinned_bytes")]


# Each name ends as the real card's does, so that remat finds its profile and no result can pass for a real one.
CARDS = {
    "h100": Card(b"Null GPU as H100 80GB HBM3", int(79.1 * GIB), 9, 0, 132, 2048, 228 * KIB, 50 * MIB, sys.maxsize),
    "rtx4090": Card(b"Null GPU as RTX 4090", int(23.5 * GIB), 8, 9, 128, 1536, 100 * KIB, 72 * MIB, sys.maxsize),
}

state = SimpleNamespace(installed=False)


def install():
    """Load the null GPU as the card that REMAT_NULL_GPU names. torch reads a card's properties only once."""
    assert "torch" not in sys.modules, "the null GPU has to be loaded before torch"
    name = os.environ.get("REMAT_NULL_GPU", "h100")
    assert name in CARDS, f"REMAT_NULL_GPU is one of {', '.join(CARDS)}"
    assert native.is_possible(), "the null GPU needs Linux, a build of torch for CUDA 13, and no real driver"
    ctypes.pointer(_card())[0] = CARDS[name]
    counters().device_bytes = CONTEXT_BYTES
    os.environ["TRITON_LIBCUDA_PATH"] = str(native.folder())
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Worker processes would have no GPU.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(native.folder() / name))
    from tests.nullgpu import constants

    constants.install()
    state.installed = True


def _card():
    return Card.in_dll(native.library(), "null_card")


def counters():
    """Return the live counts of launches, of the host's waits, and of the bytes that are now taken."""
    return Counters.in_dll(native.library(), "null_counters")


@contextmanager
def card(**limits):
    """Give the card another `capacity`, or the host another `most_pinned`, and empty torch's cache."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = Card.from_buffer_copy(_card())
    for name, value in limits.items():
        setattr(_card(), name, value)
    try:
        yield
    finally:
        ctypes.pointer(_card())[0] = before
