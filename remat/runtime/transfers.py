"""The ops that copy a value for the backward, and that offload it and bring it back.

`store` and `load` start a transfer, and `wait_store` and `wait_load` wait for it, so that compute can run in between.
The destination is HOST or a directory.

The backward waits for each copy of its own gradients and temporaries, so those transfers hide less than their price
assumes.
"""

import errno
import mmap
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary, finalize

import torch

from remat.adapter.autograd import has_saved_tensor_hooks
from remat.adapter.heap import give_back_free_pages
from remat.errors import RematError
from remat.runtime.host_buffers import HostBuffers

HOST = "host"

_library = torch.library.Library("remat", "FRAGMENT")
for _schema in (
    "snapshot(Tensor value) -> Tensor",
    "wait_store(Tensor(a) stored, Tensor value) -> Tensor(a)",
    "load(Tensor stored, Device device) -> Tensor",
    "wait_load(Tensor(a) value) -> Tensor(a)",
):
    _library.define(_schema, tags=[torch.Tag.flexible_layout])
# Inductor gives the forward's results their traced strides. If `store` made others, it would copy its result in memory.
_library.define("store(Tensor value, str destination) -> Tensor", tags=[torch.Tag.needs_fixed_stride_order])

# This maps the address that each copy in flight writes to, to a function that waits for the copy.
_waits: dict[int, Callable[[], object]] = {}
_mappings: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # The mapped files are found by address.


def check_destination(destination: str, device_type: str) -> None:
    if destination == HOST and device_type != "cuda":
        raise RematError(
            "offload='host', or 'cpu', moves values from a GPU to the CPU's memory, and this model is on the "
            f"{device_type}, where that would free nothing. Give a directory instead."
        )
    if destination != HOST:
        _write_file(b"\0", destination)


def _write_file(data: bytes | memoryview, directory: str) -> mmap.mmap:
    """Write to a file and return its mapping. It has no name, so the system deletes it however the process ends."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(data)
            file.flush()
            return mmap.mmap(file.fileno(), len(data))
    except OSError as error:
        advice = "Give the `offload` option a writable directory with room, or leave it out."
        if error.errno == errno.EMFILE:
            advice = "Each offloaded value holds a file open until the backward: raise the limit with `ulimit -n`."
        raise RematError(f"cannot offload {len(data)} bytes to {directory}: {error.strerror}. {advice}") from error


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _host_buffers(device: torch.device) -> HostBuffers:
    return HostBuffers(_side_stream(device))


def _start_copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    host, gpu = (target, source) if source.is_cuda else (source, target)
    if not gpu.is_cuda or not host.is_pinned():
        return target.copy_(source)
    side, main, address = _side_stream(gpu.device), torch.cuda.current_stream(gpu.device), target.data_ptr()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    done = side.record_event()

    def wait() -> None:
        _waits.pop(address, None)
        main.wait_event(done)

    # If an exception frees the GPU's tensor first, the kernels that reuse its memory still have to wait.
    _waits[address] = finalize(gpu.untyped_storage(), wait)
    return target


def _finish_copy(target: torch.Tensor) -> torch.Tensor:
    if wait := _waits.get(target.data_ptr()):
        wait()
    return torch.ops.aten.alias(target)


def _wait_store(stored: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if value.is_cuda and has_saved_tensor_hooks():
        _side_stream(value.device).synchronize()  # A hook may read the offloaded tensor on the CPU.
    return _finish_copy(stored)


def _store(value: torch.Tensor, destination: str) -> torch.Tensor:
    """Copy a value to a CPU tensor, pinned or mapped from a file, which is then freed like any saved tensor."""
    if not value.numel():
        return torch.empty_like(value, device="cpu")
    if destination == HOST:
        return _start_copy(_host_buffers(value.device).empty_like(value), value)
    strides = torch.empty_like(value, device="meta").stride()
    dense = value if value.stride() == strides else torch.empty_like(value).copy_(value)
    data = dense.detach().as_strided((value.numel(),), (1,)).cpu().view(torch.uint8).numpy()
    mapped = _write_file(data.data, destination)
    stored = torch.frombuffer(mapped, dtype=value.dtype).as_strided(value.shape, strides)
    _mappings[stored.data_ptr()] = mapped
    give_back_free_pages(value.device)
    return stored


def _load(stored: torch.Tensor, device: torch.device) -> torch.Tensor:
    value = _start_copy(torch.empty_like(stored, device=device), stored)
    if (mapped := _mappings.get(stored.data_ptr())) and hasattr(mapped, "madvise"):  # Windows has no madvise.
        # Otherwise the pages that were read would stay resident until the value's last load.
        mapped.madvise(mmap.MADV_DONTNEED)
        give_back_free_pages(device)
    return value


def _snapshot(value: torch.Tensor) -> torch.Tensor:
    """Return a copy with the same strides, so that every view that works on the value works on the copy."""
    copied = value.new_empty_strided(value.shape, value.stride())
    span = copied.untyped_storage().nbytes() // value.itemsize
    copied.as_strided((span,), (1,)).copy_(value.as_strided((span,), (1,)))
    return copied


_KERNELS: dict[str, tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]] = {
    "snapshot": (_snapshot, lambda value: value.new_empty_strided(value.shape, value.stride())),
    "store": (_store, lambda value, destination: torch.empty_like(value, device="cpu")),
    "wait_store": (_wait_store, lambda stored, value: torch.ops.aten.alias(stored)),
    "load": (_load, lambda stored, device: torch.empty_like(stored, device=device)),
    "wait_load": (_finish_copy, lambda value: torch.ops.aten.alias(value)),
}
for _name, (_kernel, _fake) in _KERNELS.items():
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"remat::{_name}", _fake, lib=_library)
