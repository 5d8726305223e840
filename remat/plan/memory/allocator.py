"""A model of CUDA's caching allocator (c10/cuda/CUDACachingAllocator.cpp), of its rounding and what it reserves.

It takes *segments* from the driver and cuts *blocks* from them. A segment goes back only when all of it is free.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass

MIB = 2**20
# These are the allocator's own constants.
GRAIN = 512  # Every request is rounded up to a multiple of this.
# The small pool serves requests up to this size. The large pool splits a block only if more than this is left.
SMALL = MIB
SMALL_SEGMENT, LARGE_SEGMENT = 2 * MIB, 20 * MIB  # These are also the sizes of an expandable segment's pages.
OWN_SEGMENT = 10 * MIB  # A request of at least this size gets a segment of its own.
ENDLESS_SEGMENT = 2**50  # An expandable segment is only addresses, so it can be larger than any card.


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


@dataclass(frozen=True)
class Allocator:
    """The settings of PYTORCH_ALLOC_CONF that change sizes."""

    expandable: bool = False  # This is `expandable_segments`.
    max_split: float = math.inf  # This is `max_split_size_mb`, in bytes.
    divisions: int = 1  # This is `roundup_power2_divisions`.

    def rounded(self, size: int) -> int:
        if self.divisions > 1 and size > GRAIN * self.divisions:
            return _round_up(size, 2 ** (size.bit_length() - 1) // self.divisions)
        return _round_up(size, GRAIN)

    def unsplit(self, size: int) -> int:
        """Return the most bytes beyond a rounded request that the allocator leaves unsplit in its block."""
        return LARGE_SEGMENT if size >= self.max_split else 0 if self.expandable or size <= SMALL else SMALL

    def largest_block(self, size: int) -> int:
        return self.rounded(size) + self.unsplit(self.rounded(size))

    def request(self, largest_block: int) -> int:
        """Return the rounded request whose `largest_block` has this size."""
        sizes = (largest_block - rest for rest in (LARGE_SEGMENT, SMALL))
        return next((size for size in sizes if size + self.unsplit(size) == largest_block), largest_block)


class Cache:
    """A simulation of the allocator. Blocks are known by their addresses. `peak` is the most that was reserved."""

    def __init__(self, allocator: Allocator, capacity: float = math.inf) -> None:
        self.allocator, self.capacity = allocator, capacity
        self.reserved = self.peak = self.top = 0
        # The small pool (True) and the large pool each list the size and the address of their free blocks, in order.
        self.pools: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        self.starts: dict[int, int] = {}  # This maps a free block's address to its size.
        self.ends: dict[int, int] = {}  # This maps a free block's end to its address.
        self.segments: dict[int, int] = {}
        self.used: dict[int, int] = {}
        # This counts the blocks that start or end in each page of an expandable segment.
        self.pages: Counter[int] = Counter()

    def allocate(self, size: int) -> int:
        """Return the address of a new block, or raise MemoryError where torch would run out of memory."""
        size = self.allocator.rounded(size)
        small = size <= SMALL
        address = self._best_fit(size, small) or self._new_segment(size, small)
        rest = self._take(address, small) - size
        if rest > self.allocator.unsplit(size):
            self._put(address + size, rest, small)
            rest = 0
        self.used[address] = size + rest
        if self.allocator.expandable:
            self._count_pages(address, size, +1)
        return address

    def free(self, *addresses: int) -> None:
        for address in addresses:
            self._free(address)

    def _free(self, address: int) -> None:
        size = self.used.pop(address)
        small = size <= SMALL
        if self.allocator.expandable:
            self._count_pages(address, size, -1)
        if address + size in self.starts:
            size += self._take(address + size, small)
        if address in self.ends:
            address = self.ends[address]
            size += self._take(address, small)
        self._put(address, size, small)

    def _best_fit(self, size: int, small: bool) -> int | None:
        pool, most = self.pools[small], self.allocator.max_split
        if (index := bisect_left(pool, (size, 0))) == len(pool):
            return None
        found, address = pool[index]
        return address if self.allocator.expandable or found < (most if size < most else size + LARGE_SEGMENT) else None

    def _new_segment(self, size: int, small: bool) -> int:
        if self.allocator.expandable:
            size = ENDLESS_SEGMENT
        else:
            size = SMALL_SEGMENT if small else LARGE_SEGMENT if size < OWN_SEGMENT else _round_up(size, SMALL_SEGMENT)
            if self.reserved + size > self.capacity:
                self._release_free_segments()
            self._reserve(size)
        address = _round_up(self.top + 1, LARGE_SEGMENT)  # The gap keeps blocks of two segments from merging.
        self.top, self.segments[address] = address + size, size
        self._put(address, size, small)
        return address

    def _release_free_segments(self) -> None:
        for address in [address for address, size in self.segments.items() if self.starts.get(address) == size]:
            self.reserved -= self._take(address, small=self.segments.pop(address) == SMALL_SEGMENT)

    def _reserve(self, size: int) -> None:
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        if self.reserved > self.capacity:
            raise MemoryError

    def _count_pages(self, address: int, size: int, change: int) -> None:
        """Reserve only the pages that hold a block, since any other can be unmapped when memory runs short."""
        page = SMALL_SEGMENT if size <= SMALL else LARGE_SEGMENT
        first, last = address // page * page, (address + size - 1) // page * page
        changed = max(last - first - page, 0)
        for edge in {first, last}:
            changed += page * (self.pages[edge] == 0 or self.pages[edge] + change == 0)
            self.pages[edge] += change
        self._reserve(change * changed)

    def _put(self, address: int, size: int, small: bool) -> None:
        insort(self.pools[small], (size, address))
        self.starts[address], self.ends[address + size] = size, address

    def _take(self, address: int, small: bool) -> int:
        size, pool = self.starts.pop(address), self.pools[small]
        del self.ends[address + size], pool[bisect_left(pool, (size, address))]
        return size
