"""A budget in bytes, and how much of a device is left for a step under "auto" and "24GiB total"."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from remat.options import Budget
from remat.plan import fragmentation
from remat.plan.allocator import MIB, Allocator
from remat.plan.audit import Requests
from remat.units import size_text

OPTIMIZER_COPIES = 2  # Adam's two moments
TEMPORARY_COPIES = 1  # the optimizer's temporaries; under accumulation, the gradients that exist before a step
CPU_SLACK = 0.05  # of what is free, for the heap's fragmentation and the libraries' own buffers
BLAS_BYTES = 2 * 33 * MIB  # the largest workspaces of cuBLAS and cuBLASLt, for the forward's thread and the backward's
CONTEXT_BYTES = 512 * MIB  # about what CUDA's context takes before it has loaded the libraries' kernels
WORTH_TELLING = 0.01  # of the device


@dataclass(frozen=True)
class Room:
    total: int
    in_use: int
    trained_bytes: int
    allocator: Allocator | None = None  # None on a CPU
    context_bytes: int = 0  # a part of `in_use`
    gpu_slack: int = 0
    # The requests that the slack was derived from, and whether their sizes change.
    basis: tuple[Sequence[Requests], bool] = field(default=((), False), compare=False, repr=False)

    @property
    def slack(self) -> int:
        return self.gpu_slack if self.allocator else int(CPU_SLACK * max(self.total - self.in_use, 0))

    @property
    def library_bytes(self) -> int:
        """The context is taken to grow by half as kernels are loaded."""
        return BLAS_BYTES + self.context_bytes // 2 if self.allocator else 0

    @property
    def reserves(self) -> dict[str, int]:
        return {
            "in use": self.in_use,
            "for optimizer state": OPTIMIZER_COPIES * self.trained_bytes,
            "for its temporaries or accumulated gradients": TEMPORARY_COPIES * self.trained_bytes,
            **({"for CUDA's libraries": self.library_bytes} if self.allocator else {}),
            "for the allocator's slack": self.slack,
        }

    @property
    def left(self) -> int:
        return max(self.total - sum(self.reserves.values()), 0)

    def with_slack_for(self, calls: Sequence[Requests], sizes_change: bool = False) -> "Room":
        if not self.allocator:
            return self
        slack = fragmentation.slack(self.allocator, calls, sizes_change, self.allocator)
        return replace(self, gpu_slack=slack, basis=(calls, sizes_change))

    def below(self, peak: int) -> "Room":
        """For the next plan to try, after one with this peak did not fit. That plan may need much less slack."""
        step = max((peak - self.left) // 4, peak // 50, 1)
        return replace(self, gpu_slack=self.total - sum(self.reserves.values()) + self.gpu_slack - (peak - step))

    def total_for(self, peak: int) -> int:
        """The smallest device that would leave this much."""
        if self.allocator:
            return peak + sum(self.reserves.values())
        return self.in_use + int((peak + sum(self.reserves.values()) - self.in_use - self.slack) / (1 - CPU_SLACK)) + 2

    def describe(self) -> str:
        reserves = ", ".join(f"{size_text(size)} {use}" for use, size in self.reserves.items())
        return f"The budget is the device's {size_text(self.total)}, less {reserves}.{self.advice()}"

    def explain_refusal(self, peak: int) -> str:
        enough = size_text(self.total_for(peak), round_up=True).replace(" ", "")
        return f'{self.describe()} The lowest peak needs a device of "{enough} total".'

    def advice(self) -> str:
        if not self.allocator or self.allocator.expandable or not self.basis[0]:
            return ""
        gain = self.slack - fragmentation.slack(replace(self.allocator, expandable=True), *self.basis, self.allocator)
        if gain < WORTH_TELLING * self.total:
            return ""
        return f" PYTORCH_ALLOC_CONF=expandable_segments:True would cut the allocator's slack by {size_text(gain)}."


def in_bytes(budget: Budget, room: Room | None, baseline_peak: int) -> int | None:
    """None for "min"."""
    if room:
        return room.left
    if budget.kind == "share":
        return int(budget.amount * baseline_peak)
    return None if budget.kind == "min" else int(budget.amount)


def is_relative(budget: Budget) -> bool:
    """Whether the budget grows with the sizes of the inputs."""
    return budget.kind in ("min", "share")
