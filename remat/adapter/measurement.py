"""The recording of one step, from its first compiled call to the end of its last backward."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from remat.adapter.recorder import Recorder
from remat.plan.memory.measured import Mark, RecordedCall, RecordedSpan, Recording

ENGINES = (RecordedSpan.ENGINE, RecordedSpan.RETAINING_ENGINE)


class StepRecording:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        # These storages are older than the first call. Each has its bytes, and whether the step surely made it.
        self._earlier: dict[weakref.ref[torch.UntypedStorage], tuple[int, bool]] = {}

    def add_earlier(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note tensors that were allocated before the recording began, and may belong to the step."""
        for tensor in filter(self.recorder.sees, tensors):
            base = tensor if tensor._base is None else tensor._base
            if not isinstance(base, nn.Parameter):
                storage = tensor.untyped_storage()
                self._earlier.setdefault(weakref.ref(storage), (storage.nbytes(), base.grad_fn is not None))

    def add_made(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Note storages that the step is known to have allocated before the recording began."""
        self._earlier |= {weakref.ref(storage): (storage.nbytes(), True) for storage in storages}

    def freed(self, call: int, is_the_last: bool) -> None:
        """Note that a call was dropped with no backward. After the last call, stop unless a backward has begun."""
        if is_the_last and not self.recorder.backwards and not self.recorder.engine:
            self.recorder.close()
        elif not self.recorder.is_of_another_thread():
            self.recorder.mark(Mark(RecordedSpan.FREED, True, call))

    def recording(self, calls: Sequence[RecordedCall], backwards: int) -> Recording | None:
        """Return the step's recording, or None unless it has all of the step's `backwards`.

        Another profiler may have cut it short.
        """
        events, first = self.recorder.events, Mark(RecordedSpan.FORWARD, True, 0)
        if first not in events or self.recorder.backwards != backwards:
            return None
        last = max(n for n, event in enumerate(events) if isinstance(event, Mark) and event.span in ENGINES)
        # A storage that outlives the backward, such as a buffer or the batch, was there before the step.
        earlier = sum(size for storage, (size, is_made) in self._earlier.items() if is_made or storage() is None)
        return Recording(events[events.index(first) : last + 1], calls, earlier, self.recorder.real)
