"""Tells whether tensors still hold the same bits, for writes that change no version and so escape autograd's check."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from remat.adapter.autograd import assert_on_device, plain_parts
from remat.adapter.ops import is_fake, words_of
from remat.errors import RematError

# A tensor's words are summed in this many columns. As it is a prime, the rows of a matrix fall on different columns.
COLUMNS = 509
# The sums so far are multiplied by this before each tensor, so that the order of the tensors counts. It is odd, so the
# multiplication loses no bit.
MULTIPLIER = 0x9E3779B1


class Fingerprint:
    """A checksum of some tensors, which can tell later whether they have changed.

    It keeps the tensors alive, and takes no memory on their device. Making it never waits for the device.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = list(tensors)
        self.sums = {device: sums.to("cpu", non_blocking=True) for device, sums in _sums(self.tensors).items()}

    def require_unchanged(self, message: str, may_wait: bool = True) -> None:
        """Raise if any of the tensors has changed.

        If `may_wait` is false, a change on a GPU fails an assertion there instead, before any later kernel runs.
        """
        if (now := _sums(self.tensors)).keys() != self.sums.keys():
            raise RematError(message)
        for device, sums in now.items():
            if device.type == "cuda" and not may_wait:
                assert_on_device((sums == self.sums[device].to(device, non_blocking=True)).all(), message)
            elif not torch.equal(sums.cpu(), self.sums[device]):  # This copy waits for the earlier one too.
                raise RematError(message)


def gpu_workspace(size: int) -> int:
    """Return the most bytes that making or checking a fingerprint takes on a GPU, if its largest tensor has `size`.

    It holds two rows of sums and two flags. From 4,096 rows on, CUDA's reduction also keeps 32 rows of partial sums for
    each block of threads. It has a block for every 256 rows until the card is full, and at least one for every 4,096.
    """
    partial_sums = max(min(size // 7, 8 * 2**20), size // 100) if size >= 4000 * COLUMNS else 0
    return 2 * 4096 + 2 * 512 + partial_sums


def _sums(tensors: Iterable[torch.Tensor]) -> dict[torch.device, torch.Tensor]:
    """Return the checksums of the tensors on each device. Integer sums wrap around, so they are exact in any order."""
    by_device = defaultdict(list)
    for part in (part for tensor in tensors for part in plain_parts(tensor)):
        if not (is_fake(part) or part.is_meta) and part.numel():
            by_device[part.device].append(part)
    return {device: _column_sums(parts, device) for device, parts in by_device.items()}


def _column_sums(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    # On a CPU NumPy does the sums, since torch's own temporaries would count against the budget.
    is_cpu = device.type == "cpu"
    total: Any = np.zeros(COLUMNS, np.int64)
    if not is_cpu:
        # The zeros come by a copy and not from a kernel, so that sums agree on a stand-in GPU that runs no kernels.
        zeros = torch.from_numpy(total)
        total = (zeros.pin_memory() if device.type == "cuda" else zeros).to(device, non_blocking=True)
    for tensor in tensors:
        words: Any = np.from_dlpack(words_of(tensor)) if is_cpu else words_of(tensor)
        rows, rest = divmod(len(words), COLUMNS)
        total *= MULTIPLIER
        total += words[: rows * COLUMNS].reshape(rows, COLUMNS).sum(0, dtype=words.dtype)
        total[:rest] += words[rows * COLUMNS :]
    return torch.from_numpy(total) if is_cpu else total
