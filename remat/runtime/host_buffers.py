"""The host's memory for values that are offloaded from a GPU.

torch's own allocator of pinned memory rounds each request up to a power of two, has no limit, and fails where the
system will pin no more, as WSL often will not. This one pins what is asked for, and keeps it for the next step.
"""

import math
import mmap
import os
import threading
import warnings
from collections.abc import Iterator
from weakref import finalize

import torch

from remat.adapter.cuda import pin, unpin
from remat.errors import RematError
from remat.util.host_memory import host_limits
from remat.util.units import size_text

ALIGNMENT = 512  # Sizes are rounded up to this many bytes, as in the GPU's allocator.
# Pinned pages cannot be swapped or moved, so the ranks on a machine together pin at most this share of its memory.
MOST_PINNED_SHARE = 0.5


class _Segment:
    def __init__(self, size: int) -> None:
        self.size, self.pages, self.is_pinned = size, mmap.mmap(-1, size), False
        self.address = torch.frombuffer(self.pages, dtype=torch.uint8).data_ptr()
        self.in_use: dict[int, int] = {}  # This maps the start of each buffer to its end.

    def gaps(self) -> Iterator[tuple[int, int]]:
        """Yield the size and the start of each stretch that no buffer occupies."""
        free_from = 0
        for start, end in [*sorted(self.in_use.copy().items()), (self.size, self.size)]:
            yield start - free_from, free_from
            free_from = end


class HostBuffers:
    """Allocates host memory for one stream's copies. They run in order, so memory can be reused while some run."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._segments, self._lock = stream, list[_Segment](), threading.Lock()
        self._most_pinned = math.inf  # There is no limit until the system refuses to pin more.

    def empty_like(self, value: torch.Tensor) -> torch.Tensor:
        """Return a tensor like `value` on the host. Its memory is free again once its storage is gone."""
        size = -(-value.nbytes // ALIGNMENT) * ALIGNMENT
        with self._lock:
            segment, start = self._best_fit(size) or (self._new_segment(size), 0)
            segment.in_use[start] = start + size
        view = memoryview(segment.pages)[start : start + value.nbytes]
        finalize(view, segment.in_use.pop, start)
        strides = torch.empty_like(value, device="meta").stride()
        return torch.frombuffer(view, dtype=value.dtype).as_strided(value.shape, strides)

    def _best_fit(self, size: int) -> tuple[_Segment, int] | None:
        fits = [(segment, gap, start) for segment in self._segments for gap, start in segment.gaps() if gap >= size]
        best = min(fits, key=lambda fit: (not fit[0].is_pinned, fit[1]), default=None)
        return best and (best[0], best[2])

    def _new_segment(self, size: int) -> _Segment:
        self._release_unused(size)
        limits, held = host_limits(), sum(segment.size for segment in self._segments)
        if size > (free := min(limit.free for limit in limits)):
            raise RematError(
                f"cannot offload {size_text(size)} more to the host, which holds {size_text(held)} of offloaded "
                f"values and has {size_text(max(free, 0))} free. Raise the budget, or give `offload` a directory."
            )
        self._segments.append(segment := _Segment(size))
        pinned = sum(other.size for other in self._segments if other.is_pinned)
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if pinned + size > MOST_PINNED_SHARE * min(limit.total for limit in limits) / ranks:
            _warn(f"remat pins at most {MOST_PINNED_SHARE:.0%} of the host's memory")
        elif pinned + size < self._most_pinned:
            segment.is_pinned = pin(segment.address, size, self._stream.device)
            if not segment.is_pinned:
                self._most_pinned = pinned + size
                _warn("The system would not pin more of the host's memory")
        return segment

    def _release_unused(self, size: int) -> None:
        """Free the largest unused segments, up to about `size` bytes in all. They are too small for the new request."""
        for segment in sorted((each for each in self._segments if not each.in_use), key=lambda each: -each.size):
            if size > 0:
                size -= segment.size
                self._segments.remove(segment)
                if segment.is_pinned:
                    self._stream.synchronize()
                    unpin(segment.address)


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}, so some offloaded values are copied more slowly, while the GPU waits.", stacklevel=1)
