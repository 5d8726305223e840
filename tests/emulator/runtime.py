"""Stands in for the functions of `torch.cuda` that concern devices, memory statistics and generators."""

import ctypes
import gc
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.emulator import native, streams
from tests.emulator.streams import device_index

STATISTICS = (
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "allocated_bytes.all.allocated",
    "reserved_bytes.all.current",
    "reserved_bytes.all.peak",
    "requested_bytes.all.allocated",
    "allocation.small_pool.allocated",
    "allocation.large_pool.allocated",
)
H100 = {
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "warp_size": 32,
    "L2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_multiprocessor": 233472,
}


@dataclass(frozen=True)
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    capacity: int = 80 * 2**30
    fraction: float = 1.0
    expandable: bool = False


@dataclass
class Generator:
    seed: int = 0
    offset: int = 0


cards = [Card(), Card()]
generators = [Generator(), Generator()]


def _configure(index, new):
    cards[index] = new
    native.call("configure_card", index, new.capacity, int(new.fraction * new.capacity), new.expandable)


@contextmanager
def card(**changes):
    """Give device 0 another name, capacity or kind of segments, and an empty cache."""
    before, settings = cards[0], torch._C._accelerator_setAllocatorSettings
    gc.collect()
    native.call("empty_cache")
    _configure(0, replace(before, **changes))
    settings(f"expandable_segments:{cards[0].expandable}")
    reset_peak_memory_stats(0)
    try:
        yield
    finally:
        _configure(0, before)
        settings(f"expandable_segments:{before.expandable}")


def _counters(device):
    return native.call("card_statistics", device_index(device), returns=ctypes.POINTER(ctypes.c_int64))


def memory_stats(device=None):
    return dict(zip(STATISTICS, _counters(device)[: len(STATISTICS)]))


def reset_peak_memory_stats(device=None):
    counters = _counters(device)
    for peak, name in enumerate(STATISTICS):
        if name.endswith(".peak"):
            counters[peak] = counters[STATISTICS.index(name.replace(".peak", ".current"))]


def mem_get_info(device=None):
    capacity = cards[device_index(device)].capacity
    return capacity - torch.cuda.memory_reserved(device), capacity


def get_device_properties(device=None):
    found = cards[device_index(device)]
    return SimpleNamespace(name=found.name, gcnArchName=found.name, total_memory=found.capacity, **H100)


def get_rng_state(device="cuda"):
    generator = generators[device_index(device)]
    with _disable_current_modes():
        return torch.tensor([generator.seed, generator.offset]).view(torch.uint8)


def set_rng_state(state, device="cuda"):
    with _disable_current_modes():
        generators[device_index(device)] = Generator(*state.view(torch.int64).tolist())


def manual_seed_all(seed):
    generators[:] = [Generator(seed % 2**63) for _ in generators]


def next_philox_state(device):
    """Return the seed and the offset for one random kernel, and advance the generator."""
    generator = generators[device_index(device)]
    generator.offset += 4
    return generator.seed, generator.offset - 4


@contextmanager
def drawing_from(seed, offset):
    """Make CPU kernels draw numbers that depend only on this seed and offset."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((seed, offset)) % 2**32)
        yield


def exchange_device(index):
    before = device_index()
    if index < 0:
        return -1
    native.call("set_device", index)
    return before


class Cudart:
    """The calls that pin memory which the caller has allocated. Each returns CUDA's code for success."""

    cudaError = SimpleNamespace(success=0)

    def cudaHostRegister(self, address, size, flags):
        native.call("register_pinned", address, size)
        return 0

    def cudaHostUnregister(self, address):
        native.call("unregister_pinned", address)
        return 0


def install():
    streams.default_stream()
    vars(torch.cuda).update(
        _initialized=True,
        _cudart=Cudart(),
        _lazy_init=lambda: None,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: len(cards),
        current_device=device_index,
        set_device=lambda device: exchange_device(device_index(device)),
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # Dynamo needs a distinct function for each name.
        get_device_properties=get_device_properties,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
        manual_seed_all=manual_seed_all,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=lambda stream: stream or nullcontext(),
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=streams.set_stream,
        synchronize=streams.synchronize,
    )
    memory = {
        "memory_stats": memory_stats,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "mem_get_info": mem_get_info,
        "empty_cache": lambda: native.call("empty_cache"),
        "get_per_process_memory_fraction": lambda device=None: cards[device_index(device)].fraction,
        "set_per_process_memory_fraction": lambda fraction, device=None: _configure(
            device_index(device), replace(cards[device_index(device)], fraction=fraction)
        ),
    }
    vars(torch.cuda).update(memory)
    vars(torch.cuda.memory).update(memory)
    torch._C._cuda_getCurrentRawStream = lambda index: streams.current_stream(index).cuda_stream
    torch._C._cuda_cudaCachingAllocator_is_enabled = lambda: True
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
