"""Streams and events. Work is done at once, and vector clocks tell whether a real GPU would have kept that order."""

import mmap
import threading
from collections import Counter, deque
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.emulator import native, state

REMEMBERED = 4096  # Each stream remembers this many of its latest accesses.

_streams = []
_host_has_seen = Counter()  # For each stream, this counts the launches that the host knows to be done.
_pinned_copies = []  # The host has not waited for these accesses. Each comes with the storage that it keeps alive.
_local = threading.local()


def device_index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native.call("current_device") if index is None or index < 0 else index


@dataclass
class Access:
    stream: "Stream"
    launch: int
    start: int
    end: int
    writes: bool
    name: str
    storage: StorageWeakRef


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, stream_id=len(_streams), device_index=device_index(device), device_type=1)

    def __init__(self, device=None, priority=0):
        self.has_seen = Counter()  # For each stream, this counts the launches that come before this stream's next one.
        self.accesses = deque(maxlen=REMEMBERED)
        self.cuda_stream = self.stream_id
        _streams.append(self)

    def __enter__(self):
        self.outer = current_stream(self.device), device_index()
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self.outer[0])
        native.call("set_device", self.outer[1])

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _learn(self.has_seen, event.has_seen)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def unseen_by(self, has_seen):
        for access in reversed(self.accesses):
            if access.launch <= max(has_seen[self], _host_has_seen[self]):
                return
            yield access


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, device="cpu")

    def __init__(self, *_, **__):
        self.has_seen = Counter()

    def record(self, stream=None):
        self.has_seen = (stream or current_stream()).has_seen.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Return whether the host has waited for the event. Nothing is done before that, as on the slowest GPU."""
        return self.has_seen <= _host_has_seen

    def synchronize(self):
        _learn(_host_has_seen, self.has_seen)
        if native.call("take_pinned_touches"):
            state.faults.append("race: the CPU touched pinned memory while a copy was in flight")
        done = [access for access, _ in _pinned_copies if access.launch <= _host_has_seen[access.stream]]
        for access in done:
            native.call("protect_pinned", access.start, mmap.PROT_READ | mmap.PROT_WRITE)
        _pinned_copies[:] = [copy for copy in _pinned_copies if copy[0].launch > _host_has_seen[copy[0].stream]]
        for start in {access.start for access in done}:
            _protect(start)


def _learn(has_seen, news):
    """Add `news` to a clock, and report tensors that were freed before this wait, while they were in flight."""
    for stream in _streams[2:]:
        for access in stream.unseen_by(has_seen):
            waited_for = any(default.has_seen[stream] >= access.launch for default in _streams[:2])
            if access.launch <= news[stream] and access.storage.expired() and not waited_for:
                state.faults.append(f"race: a tensor was freed while {access.name} had it in flight")
    has_seen |= news


def default_stream(device=None):
    while len(_streams) < 2:
        Stream(len(_streams))
    return _streams[device_index(device)]


def current_stream(device=None):
    return vars(_local).get(device_index(device)) or default_stream(device)


def set_stream(stream):
    vars(_local)[stream.device_index] = stream
    native.call("set_device", stream.device_index)


def synchronize(device=None):
    for stream in _streams:
        stream.synchronize()


def launch(name, device, reads, writes):
    """Note a kernel or a copy on the device's current stream, and report what it races with."""
    if len(_streams) <= 2 and all(tensor.is_cuda for tensor in (*reads, *writes)):
        return  # With no side stream, a device's kernels run in order.
    stream = current_stream(device)
    stream.has_seen[stream] += 1
    others = [access for other in _streams if other is not stream for access in other.unseen_by(stream.has_seen)]
    for tensor, is_written in [*((tensor, False) for tensor in reads), *((tensor, True) for tensor in writes)]:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        access = Access(
            stream, stream.has_seen[stream], start, start + storage.nbytes(), is_written, name, StorageWeakRef(storage)
        )
        for other in others:
            if other.start < access.end and access.start < other.end and (is_written or other.writes):
                state.faults.append(f"race: {name} and {other.name} use the same memory, and neither waits")
        stream.accesses.append(access)
        if tensor.is_cpu and tensor.numel():
            # torch's allocator of pinned memory does not reuse a buffer until its copies are done.
            _pinned_copies.append((access, storage))
            _protect(start)


def _protect(start):
    if writes := [access.writes for access, _ in _pinned_copies if access.start == start]:
        native.call("protect_pinned", start, 0 if any(writes) else mmap.PROT_READ)


def unprotect(pinned):
    """Make pinned memory readable and writable, for the copy that is about to be launched."""
    native.call("protect_pinned", pinned.untyped_storage().data_ptr(), mmap.PROT_READ | mmap.PROT_WRITE)
