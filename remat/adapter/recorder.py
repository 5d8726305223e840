"""Records the allocations of a running step, with a profiler that only one thread and its backward can see.

The allocator's statistics would not do: a CPU has none, and a GPU's peak can be read only by resetting the user's. The
profiler is torch's legacy one, which belongs to one thread, and is driven through its private functions.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._C._profiler import ActiveProfilerType, ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._dynamo.eval_frame import skip_code
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from remat.adapter.autograd import in_backward, leaves_under, local_bytes
from remat.adapter.dynamo import is_compiling, untraced
from remat.adapter.interrupts import Interrupts
from remat.adapter.isolation import SharedPatch
from remat.adapter.lazy_tensor import LazyTensor
from remat.plan.memory.measured import Event, Mark, RecordedSpan

MARK = "remat mark "
# After this many allocations and frees with no compiled call or backward among them, no step is under way.
LONGEST_WAIT = 200_000


def start_memory_profiler() -> None:
    _spend_first_warning()
    _enable()


def _enable() -> None:
    # Of the flags, only `profile_memory` is set.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)


@cache
def _spend_first_warning() -> None:
    """Trigger a warning that torch prints only once, with stderr closed off.

    When a profiler first sees an older CPU tensor freed, torch's C++ prints a line that no filter reaches.
    """
    older, stderr = torch.UntypedStorage(1, device="cpu"), os.dup(2)
    _enable()
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        del older
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        torch.autograd._disable_profiler_legacy()


def memory_events(device_type: str) -> list[int | str]:
    """Stop the profiler, and return its events: the bytes of an allocation, negative for a free, or a range's name."""
    events = [event for thread in torch.autograd._disable_profiler_legacy() for event in thread]
    events.sort(key=events[0].cpu_elapsed_us)
    sizes = (event.cuda_memory_usage() if device_type == "cuda" else event.cpu_memory_usage() for event in events)
    return [size or event.name() for size, event in zip(sizes, events) if size or event.kind() == "push"]


class Recorder:
    """Records a thread's allocations, from its creation until it is closed.

    It closes itself if the thread goes on to other work, as after a forward that was only a trial.
    """

    real = True  # The allocations are those of real kernels, and not of fake tensors.

    def __init__(self, device_type: str) -> None:
        self.device_type, self.thread = device_type, threading.get_ident()
        self.events: list[Event] = []  # Events arrive here whenever the profiler stops, as at the end of a backward.
        self.marks: list[Mark] = []
        self.is_open = True
        self.backwards = 0  # This many of the step's backwards have ended.
        self.engine: Mark | None = None  # This marks the start of the backward that is running.
        # A caller sets this if the running backward belongs to the step. It is called once that backward has returned.
        self.after_backward: Callable[[], None] | None = None
        self.busy = 0  # This many spans and backwards are under way.
        self.interrupts: Interrupts | None = None
        _hooks.__enter__()
        _this_thread.owner = _Owner(self)
        self.start()

    @classmethod
    def can_start(cls) -> bool:
        """Return whether a recording can start. Only one profiler runs at a time, and the user's comes first."""
        return not ((cls.real and torch.autograd._profiler_enabled()) or open_recorder() or in_backward())

    def is_of_another_thread(self) -> bool:
        """Return whether the calling thread is one that this recorder cannot see.

        A GPU's backward runs on a thread of autograd's, which shares the profiler of the thread that started it.
        """
        return threading.get_ident() != self.thread and not self.engine

    def sees(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has one storage, on the type of device that is recorded."""
        is_plain = tensor.layout is torch.strided and not is_traceable_wrapper_subclass(tensor)
        return is_plain and not isinstance(tensor, LazyTensor) and tensor.device.type == self.device_type

    @contextmanager
    def span(self, span: RecordedSpan, call: int | None = None) -> Iterator[None]:
        self.busy += 1
        self.mark(Mark(span, True, call))
        try:
            yield
        finally:
            self.mark(Mark(span, False, call))
            self.busy -= 1
            if span is RecordedSpan.FORWARD and self.real and self.is_open and self.interrupts is None:
                self.interrupts = Interrupts(self._close_if_abandoned)

    def _close_if_abandoned(self) -> None:
        """Close the recorder if the thread has long been allocating with no sign of a step.

        The profiler's events can be counted only by stopping it. They then also take far less memory.
        """
        if self.busy or not self.is_open or in_backward() or is_compiling() or not _is_profiling():
            return
        self.stop()
        self.start()
        if len(self.events) > LONGEST_WAIT and not any(isinstance(e, Mark) for e in self.events[-LONGEST_WAIT:]):
            self.close()
            self.events.clear()

    def mark(self, mark: Mark) -> None:
        if self.is_open and _is_profiling():
            self.marks.append(mark)
            torch.autograd._enable_record_function(True)
            with torch.autograd.profiler.record_function(f"{MARK}{len(self.marks) - 1}"):
                pass
            torch.autograd._enable_record_function(False)

    def start(self) -> None:
        start_memory_profiler()
        torch.autograd._enable_record_function(False)  # An event for every op would take time and memory.

    def stop(self) -> None:
        if _is_profiling():
            torch.autograd._enable_record_function(True)
            for event in memory_events(self.device_type):
                if isinstance(event, int):
                    self.events.append(event)
                elif event.startswith(MARK):
                    self.events.append(self.marks[int(event.removeprefix(MARK))])

    def close(self) -> None:
        """Stop recording, except in another thread or inside a backward, where the profiler cannot be stopped."""
        if self.is_open and threading.get_ident() == self.thread and not in_backward():
            self.is_open, _this_thread.owner = False, None
            if self.interrupts is not None:
                self.interrupts.cancel()
            self.stop()
            _hooks.__exit__()

    @untraced
    def backward_starts(self, roots: Any, retains: bool, accumulates: bool) -> None:
        self.busy += 1
        sizes = [(local_bytes(leaf), not accumulates or leaf.grad is None) for leaf in _leaves(roots)]
        share = sum(size for size, new in sizes if new) / max(sum(size for size, _ in sizes), 1)
        self.engine = Mark(RecordedSpan.RETAINING_ENGINE if retains else RecordedSpan.ENGINE, True, None, share)
        self.mark(self.engine)

    @untraced
    def backward_ends(self, failed: bool) -> None:
        engine, action, self.engine, self.after_backward = self.engine, self.after_backward, None, None
        self.stop()
        if not action:  # A backward that is not the step's, such as one inside the forward, counts as uncompiled code.
            self.events = [event for event in self.events if event is not engine]
        elif engine:
            self.events.append(engine._replace(starts=False))
        self.backwards += bool(action)
        if failed:
            self.close()
        try:
            if action and not failed:
                action()
        finally:
            if self.is_open:
                self.start()
            self.busy -= 1


def _is_profiling() -> bool:
    return torch._C._autograd._profiler_type() == ActiveProfilerType.LEGACY


def _leaves(roots: Any) -> list[torch.Tensor]:
    """Return the leaves under a backward's roots. A root without a gradient is left for autograd to complain of."""
    return leaves_under(root for root in roots if getattr(root, "requires_grad", True))


class _Owner:
    """Closes a recorder as its thread ends, since a profiler must not outlive its thread."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __del__(self) -> None:
        self.recorder.close()


class _RecorderState(threading.local):
    owner: _Owner | None = None


_this_thread = _RecorderState()


def open_recorder() -> Recorder | None:
    return _this_thread.owner.recorder if _this_thread.owner else None


@untraced
def _recorder_outside_backward() -> Recorder | None:
    """Return this thread's recorder, unless a backward or a compilation is under way.

    A backward that is being traced would take the recorder's marks into its graph.
    """
    return None if in_backward() or is_compiling() else open_recorder()


def close_recorder() -> None:
    if recorder := open_recorder():
        recorder.close()


@contextmanager
def not_recorded() -> Iterator[None]:
    """Leave what is allocated inside out of the step that this thread may be recording."""
    with recorder.span(RecordedSpan.COMPILATION) if (recorder := open_recorder()) else nullcontext():
        yield


atexit.register(close_recorder)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_recorder)  # A data loader's worker would otherwise record for ever.


@SharedPatch
@contextmanager
def _hooks() -> Iterator[None]:
    """Patch torch to tell the recorder when a backward starts and ends, and when the user starts a profiler.

    torch has no hook for a profiler's start, or for after `backward()` has returned, which is when the recorder's
    profiler can be stopped.
    """
    run_backward, on_profiler_start = (
        torch.autograd._engine_run_backward,
        torch.autograd.profiler._run_on_profiler_start,
    )

    def backward(roots: Any, gradients: Any, retains: bool, *args: Any, **kwargs: Any) -> Any:
        if (recorder := _recorder_outside_backward()) is None:
            return run_backward(roots, gradients, retains, *args, **kwargs)
        failed = True
        try:
            recorder.backward_starts(roots, retains, kwargs.get("accumulate_grad", False))
            result, failed = run_backward(roots, gradients, retains, *args, **kwargs), False
            return result
        finally:
            recorder.backward_ends(failed)

    def profiler_starts() -> None:
        if (recorder := open_recorder()) and recorder.real:
            recorder.busy += 1
            recorder.stop()  # Inside a backward `close` does nothing, so this has to stop the profiler.
            recorder.events.clear()
            recorder.close()
        on_profiler_start()

    skip_code(backward.__code__)  # A compiled function may call `backward()`, and Dynamo must not compile this.
    vars(torch.autograd)["_engine_run_backward"] = backward
    vars(torch.autograd.profiler)["_run_on_profiler_start"] = profiler_starts
    try:
        yield
    finally:
        vars(torch.autograd)["_engine_run_backward"] = run_backward
        vars(torch.autograd.profiler)["_run_on_profiler_start"] = on_profiler_start
