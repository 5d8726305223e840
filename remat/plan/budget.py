"""A budget as the user gave it, and what it comes to in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from remat.plan.memory import fragmentation
from remat.plan.memory.allocator import MIB, Allocator
from remat.plan.memory.fragmentation import Requests

CPU_SLACK = 0.05  # This share of the free memory is left for the heap's fragmentation and the libraries' buffers.
# These are the largest workspaces of cuBLAS and cuBLASLt, for both the forward's thread and the backward's.
BLAS_BYTES = 2 * 33 * MIB
CONTEXT_BYTES = 512 * MIB  # CUDA's context takes about this much before it has loaded the libraries' kernels.


@dataclass(frozen=True)
class Capacity:
    """A device's memory, and what has to be set aside from it. An "auto" or a "total" budget is what is `left`."""

    total: int
    in_use: int  # This much is in use as a step starts, apart from the step's own gradients.
    accumulated_bytes: int = 0  # Earlier micro-batches have left this many bytes of gradients.
    allocator: Allocator | None = None  # This is None on a CPU.
    context_bytes: int = 0  # CUDA's context takes this part of `in_use`.
    has_run: bool = False  # A step has run, so `in_use` includes what CUDA's libraries take.
    gpu_slack: int = 0  # This much is set aside for fragmentation, which depends on the plans.
    # This has the requests that the slack was derived from, and whether their sizes change.
    basis: tuple[Sequence[Requests], bool] = field(default=((), False), compare=False, repr=False)

    @property
    def slack(self) -> int:
        return self.gpu_slack if self.allocator else int(CPU_SLACK * max(self.total - self.in_use, 0))

    @property
    def library_bytes(self) -> int:
        """Return what CUDA's libraries have yet to take. The context is assumed to grow by half as kernels load."""
        return BLAS_BYTES + self.context_bytes // 2 if self.allocator and not self.has_run else 0

    @property
    def reserves(self) -> dict[str, int]:
        return {
            "in use": self.in_use,
            **({"for accumulated gradients": self.accumulated_bytes} if self.accumulated_bytes else {}),
            **({"for CUDA's libraries": self.library_bytes} if self.library_bytes else {}),
            "for the allocator's slack": self.slack,
        }

    @property
    def left(self) -> int:
        return max(self.total - sum(self.reserves.values()), 0)

    def with_slack_of(self, other: "Capacity") -> "Capacity":
        return replace(self, gpu_slack=other.gpu_slack, basis=other.basis)

    def with_slack_for(self, calls: Sequence[Requests], sizes_change: bool = False) -> "Capacity":
        if not self.allocator:
            return self
        slack = fragmentation.slack(self.allocator, calls, sizes_change, self.allocator, self.accumulated_bytes > 0)
        return replace(self, gpu_slack=slack, basis=(calls, sizes_change))

    def lowered_for(self, peak: int, with_their_slack: "Capacity") -> "Capacity | None":
        """Return what to plan for next, if plans with this peak fit what is left but not beside their own slack."""
        if peak > self.left or (excess := peak - with_their_slack.left) <= 0:
            return None
        # The limit drops by a quarter of the excess, since a lower plan may need much less slack. It drops by at least
        # 2%, so that the search ends in a few rounds.
        next_left = peak - max(excess // 4, peak // 50, 1)
        return replace(self, gpu_slack=self.gpu_slack + self.left - next_left)

    def total_for(self, peak: int) -> int:
        """Return the memory of the smallest device that would leave `peak` bytes for a step."""
        if self.allocator:
            return peak + sum(self.reserves.values())
        needed = peak + sum(self.reserves.values()) - self.in_use - self.slack
        # The 2 makes up for rounding down both this and the slack.
        return self.in_use + int(needed / (1 - CPU_SLACK)) + 2

    def gain_from_expandable_segments(self) -> int:
        if not self.allocator or self.allocator.expandable or not self.basis[0]:
            return 0
        expandable = replace(self.allocator, expandable=True)
        return self.slack - fragmentation.slack(expandable, *self.basis, self.allocator, self.accumulated_bytes > 0)


@dataclass(frozen=True)
class Budget:
    """A budget as the user gave it."""

    kind: Literal["bytes", "share", "min", "auto", "total"]
    amount: float = 0

    @property
    def is_relative(self) -> bool:
        """Return whether the budget grows with the sizes of the inputs."""
        return self.kind in ("min", "share")

    @property
    def is_of_a_device(self) -> bool:
        return self.kind in ("auto", "total")

    @property
    def is_for_the_job(self) -> bool:
        """Return whether earlier micro-batches' gradients count against the budget. Other budgets are for one step."""
        return self.kind in ("min", "auto", "total")


@dataclass(frozen=True)
class Limit:
    """The bytes that a step may take."""

    step_bytes: int | None = None  # With neither this nor a capacity, the step is to take as little as it can.
    capacity: Capacity | None = None

    @property
    def bytes(self) -> int | None:
        return self.capacity.left if self.capacity else self.step_bytes


def limit_of(budget: Budget, baseline_peak: int, capacity: Capacity | None) -> Limit:
    """Return what a budget comes to, for a step with this peak when nothing is recomputed, on this device."""
    if budget.is_of_a_device:
        return Limit(capacity=capacity) if capacity else Limit(baseline_peak)
    if budget.kind == "share":
        return Limit(int(budget.amount * baseline_peak))
    return Limit(None if budget.kind == "min" else int(budget.amount))
