"""Reads the profiler's record as plain values.

The profiler's public events lack the addresses of allocations, so this module reads its private results.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from torch._C._profiler import _EventType
from torch.autograd.profiler import profile

_PYTHON_DISPATCH = ("PythonDispatchMode", "PythonSubclass")
# The profiler has these names for a compilation. The ops inside one run on fake tensors.
_COMPILING = ("_compile.compile_inner (dynamo_timed)", "entire_frame_compile (dynamo_timed)")


class Allocation(NamedTuple):
    """A block of CPU memory being allocated, or freed if `nbytes` is negative."""

    time_ns: int
    address: int
    nbytes: int


class OpCall(NamedTuple):
    """One call of an op. A tensor argument is given as its shape."""

    name: str
    arguments: list[Any]


def cpu_allocations(profiler: profile) -> list[Allocation]:
    """Return every allocation and free on the CPU, in order of time."""
    allocations = [
        Allocation(event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size)
        for event in _event_tree(profiler)
        if event.tag == _EventType.Allocation and event.extra_fields.device.type == "cpu"
    ]
    return sorted(allocations, key=lambda allocation: allocation.time_ns)


def outermost_calls(profiler: profile, names: Container[str]) -> Iterator[OpCall]:
    """Yield the calls of the named ops that reached a kernel, without those that such a call made itself."""
    threads = defaultdict(list)
    for event in _results(profiler).events():
        if event.name() in names or event.name() in (*_PYTHON_DISPATCH, *_COMPILING):
            threads[event.start_thread_id()].append(event)
    for events in threads.values():
        events.sort(key=lambda event: (event.start_ns(), -event.end_ns()))
        busy_until_ns = 0
        for event, following in zip_longest(events, events[1:]):
            if event.name() in _COMPILING:
                busy_until_ns = max(busy_until_ns, event.end_ns())
            elif event.name() in names and event.start_ns() >= busy_until_ns and not _intercepts(following, event):
                busy_until_ns = event.end_ns()
                yield OpCall(event.name(), _shapes_and_values(event))


def _results(profiler: profile) -> Any:
    return profiler.kineto_results


def _intercepts(following: Any, call: Any) -> bool:
    """Return whether Python took a call over, as selective checkpointing and DTensor do. The real ops come later."""
    return following is not None and following.name() in _PYTHON_DISPATCH and following.start_ns() < call.end_ns()


def _event_tree(profiler: profile) -> Iterator[Any]:
    """Yield every event in the profiler's tree, which has the addresses of allocations that its flat list lacks."""
    pending = _results(profiler).experimental_event_tree()[::-1]
    while pending:
        event = pending.pop()
        yield event
        pending.extend(reversed(event.children))


def _shapes_and_values(event: Any) -> list[Any]:
    return [shape if value is None else value for shape, value in zip(event.shapes(), event.concrete_inputs())]
