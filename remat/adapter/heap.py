"""Reads and trims glibc's heap, from which torch takes the memory of CPU tensors."""

import ctypes
import platform
from functools import cache

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# These index the ten counters that `mallinfo2` returns. Large blocks are mapped, and the others are in its arenas.
_MAPPED_BYTES, _BYTES_IN_ARENAS = 4, 7


class _Counters(ctypes.Structure):
    _fields_ = (("values", ctypes.c_size_t * 10),)


def give_back_free_pages(device: torch.device) -> None:
    """Return freed pages to the system. glibc keeps them, so offloading from a CPU would not shrink the process."""
    if _GLIBC and device.type == "cpu":
        _GLIBC.malloc_trim(0)


def heap_bytes() -> int | None:
    """Return the bytes that are allocated on the heap, or None if tensors are not among them."""
    return _allocated() if _holds_tensors() else None


def _allocated() -> int:
    assert _GLIBC
    counters = ctypes.CFUNCTYPE(_Counters)(("mallinfo2", _GLIBC))().values
    return counters[_MAPPED_BYTES] + counters[_BYTES_IN_ARENAS]


@cache
def _holds_tensors() -> bool:
    """Return whether glibc counts a new storage, which it does not under another allocator such as jemalloc."""
    if not hasattr(_GLIBC, "mallinfo2"):
        return False
    before, storage = _allocated(), torch.UntypedStorage(2**16, device="cpu")
    return _allocated() - before >= storage.nbytes()
