"""These classes say which positions of an operand an op reads to make a range of its result, where the two differ.

A range is given by how far its two ends lie from the two ends of a tile, so one range describes every tile.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Range: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Sliding:
    """Position `p` on the coarse side meets `extent` positions on the fine side, from `p * stride - padding` on."""

    stride: int
    padding: int
    extent: int
    transposed: bool = False  # The result is the fine side.
    fill: float | None = None  # The op reads this number beyond its operand's ends, if it reads there at all.

    def fine(self, coarse: Range) -> Range:
        return coarse[0] * self.stride - self.padding, (coarse[1] - 1) * self.stride - self.padding + self.extent

    def coarse(self, fine: Range) -> Range:
        """Return the coarse range that meets `fine`, widened to span it if the kernel is shorter than the stride."""
        first, last = fine[0] + self.padding, fine[1] - 1 + self.padding
        low = min(-((self.extent - 1 - first) // self.stride), first // self.stride)
        return low, 1 + max(last // self.stride, -((self.extent - 1 - last) // self.stride))


@dataclass(frozen=True)
class Resampling:
    """A gather, or the scatter that is its backward, by indices that are known before the graph runs."""

    indices: tuple[int, ...]
    slack: int  # The indices may be off by this much where the graph runs, since they are rounded from floats.
    scatters: bool

    def gathered(self, wanted: Range, step: int, source_step: int, length: int) -> Range:
        """Return the range of the source that the `wanted` range of the indices points into.

        The axis has `length` positions, each of `step` indices and of `source_step` elements of the source.
        """
        lowest, highest = self._bounds()
        starts, last = np.arange(length), len(self.indices) - 1
        low = lowest[np.clip(starts * step + wanted[0], 0, last)] - starts * source_step
        high = highest[np.clip((starts + 1) * step + wanted[1] - 1, 0, last)] + 1 - (starts + 1) * source_step
        return min(int(low.min()), 0), max(int(high.max()), 0)

    def scattered(self, wanted: Range, step: int, source_step: int, length: int) -> Range:
        """Return a range of the indices that holds all those that point into the `wanted` range of the result.

        The axis has `length` positions, each of `step` elements of the result and of `source_step` indices.
        """
        lowest, highest = self._bounds()
        starts = np.arange(length)
        low = np.searchsorted(highest, starts * step + wanted[0]) - starts * source_step
        high = np.searchsorted(lowest, (starts + 1) * step + wanted[1]) - (starts + 1) * source_step
        return min(int(low.min()), 0), max(int(high.max()), 0)

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest index from each one on, and the highest up to each one."""
        indices = np.array(self.indices)
        return np.minimum.accumulate(indices[::-1])[::-1] - self.slack, np.maximum.accumulate(indices) + self.slack


@dataclass(frozen=True)
class Halo:
    reach: Sliding | Resampling
    operands: tuple[int, ...]  # These are read with a halo. Any other that is cut has the range of the op itself.
