"""The cost model's figures for each device. A plan depends on these figures, and times nothing itself."""

import re
from dataclasses import dataclass, field

from remat.plan.cost.prices import Prices, prices_of
from remat.plan.graph import Unit
from remat.plan.memory.allocator import Allocator

Capability = tuple[int, int]  # CUDA numbers each generation of cards, and torch chooses its kernels by that.

GIB = 2**30


@dataclass(frozen=True)
class Device:
    """A device's memory and nominal rates. Those in FLOP/s are of dense matrix products."""

    name: str
    type: str
    memory_bytes: int | None
    half_flops: float  # This is the rate of fp16 and bf16. The 8-bit types run at twice this.
    tf32_flops: float
    single_flops: float
    double_flops: float
    bytes_per_second: float
    link_bytes_per_second: float  # Transfers to pinned host memory run at this rate, one way.
    names: str = ""  # This pattern matches the end of the name that CUDA gives the card.
    capability: Capability = (0, 0)
    # These kinds of op run fp32 in TF32. The default is torch's.
    tf32_units: frozenset[Unit] = frozenset({Unit.CONVOLUTION})
    allocator: Allocator = field(default_factory=Allocator)
    family: str = ""  # The cards of this family stand in for any timings that this card lacks.
    prices: Prices = field(default_factory=Prices)

    @property
    def launch_seconds(self) -> float:
        return self.prices.launch_seconds

    def allocation(self, size: int) -> int:
        """Return the most memory that a tensor of `size` bytes can take, after the allocator's rounding."""
        return self.allocator.largest_block(size) if self.type == "cuda" else size

    def flops(self, unit: Unit, dtype: str) -> float:
        if dtype == "int8" or dtype.startswith("float8"):
            return 2 * self.half_flops
        if dtype in ("float16", "bfloat16"):
            return self.half_flops
        if dtype in ("float64", "complex128"):
            return self.double_flops
        return self.tf32_flops if unit in self.tf32_units else self.single_flops


def _gpu(name: str, names: str, family: str, sm: int, gib: float, rates: tuple[float, ...]) -> Device:
    half, tf32, single, double, memory, link = rates
    scaled = half * 1e12, tf32 * 1e12, single * 1e12, double * 1e12, memory * 1e9, link * 1e9
    prices = prices_of(name, family)
    return Device(name, "cuda", int(gib * GIB), *scaled, names, divmod(sm, 10), family=family, prices=prices)


# The CPU is one AMD EPYC (Zen 4) core, fitted to the times of whole steps. The GPUs have NVIDIA's nominal rates:
# TFLOP/s in half precision with sums in fp32, in TF32, fp32 and fp64, and then GB/s of memory and to the host.
DEVICES = {
    device.name: device
    for device in (
        Device("cpu", "cpu", None, 200e9, 100e9, 100e9, 50e9, 16e9, 0),
        _gpu("t4", r"T4", "inference", 75, 14.5, (65, 8.1, 8.1, 0.25, 300, 16)),
        _gpu("v100", r"V100-SXM2-32GB", "ampere", 70, 31.7, (125, 15.7, 15.7, 7.8, 900, 16)),
        _gpu("l4", r"L4", "inference", 89, 22, (121, 60, 30.3, 0.47, 300, 32)),
        _gpu("a10", r"A10", "inference", 86, 22, (125, 62.5, 31.2, 0.49, 600, 32)),
        _gpu("a10g", r"A10G", "ampere", 86, 22, (70, 35, 31.5, 0.49, 600, 32)),
        _gpu("a6000", r"RTX A6000", "inference", 86, 47.4, (155, 77.4, 38.7, 0.6, 768, 32)),
        _gpu("l40s", r"L40S", "inference", 89, 44.3, (362, 183, 91.6, 1.4, 864, 32)),
        _gpu("rtx3060", r"RTX 3060", "ampere", 86, 11.6, (25.5, 12.7, 12.7, 0.2, 360, 32)),
        _gpu("rtx3070", r"RTX 3070", "ampere", 86, 7.6, (40.6, 20.3, 20.3, 0.32, 448, 32)),
        _gpu("rtx3080", r"RTX 3080", "ampere", 86, 9.6, (59.5, 29.8, 29.8, 0.47, 760, 32)),
        _gpu("rtx3090", r"RTX 3090", "ampere", 86, 23.5, (71, 35.6, 35.6, 0.56, 936, 32)),
        _gpu("rtx4060", r"RTX 4060", "ampere", 89, 7.6, (30.2, 15.1, 15.1, 0.24, 272, 16)),
        _gpu("rtx4070", r"RTX 4070", "ampere", 89, 11.6, (58.3, 29.1, 29.1, 0.46, 504, 32)),
        _gpu("rtx4080", r"RTX 4080", "ampere", 89, 15.5, (97.5, 48.7, 48.7, 0.76, 717, 32)),
        _gpu("rtx4090", r"RTX 4090", "ampere", 89, 23.5, (165, 82.6, 82.6, 1.3, 1008, 32)),
        _gpu("rtx5060", r"RTX 5060", "ampere", 120, 7.5, (38.4, 19.2, 19.2, 0.3, 448, 32)),
        _gpu("rtx5070", r"RTX 5070", "ampere", 120, 11.5, (61.7, 30.9, 30.9, 0.48, 672, 64)),
        _gpu("rtx5080", r"RTX 5080", "ampere", 120, 15.4, (112.6, 56.3, 56.3, 0.88, 960, 64)),
        _gpu("rtx5090", r"RTX 5090", "ampere", 120, 31.3, (209.5, 104.8, 104.8, 1.6, 1792, 64)),
        _gpu("a100-40gb", r"A100-(SXM4|PCIE)-40GB", "ampere", 80, 39.3, (312, 156, 19.5, 19.5, 1555, 32)),
        _gpu("a100-pcie", r"A100 80GB PCIe", "ampere", 80, 79.1, (312, 156, 19.5, 19.5, 1935, 32)),
        _gpu("a100", r"A100-SXM4-80GB", "ampere", 80, 79.1, (312, 156, 19.5, 19.5, 2039, 32)),
        _gpu("h100-pcie", r"H100 PCIe", "hopper", 90, 79.1, (756, 378, 51, 51, 2000, 64)),
        _gpu("h100-nvl", r"H100 NVL", "hopper", 90, 93, (835, 417, 60, 60, 3900, 64)),
        _gpu("h100", r"H100 80GB HBM3", "hopper", 90, 79.1, (989, 495, 67, 67, 3350, 64)),
        _gpu("h200", r"H200", "hopper", 90, 139.7, (989, 495, 67, 67, 4800, 64)),
        _gpu("gh200", r"GH200( \d+GB)?", "hopper", 90, 94.5, (989, 495, 67, 67, 4000, 450)),
        _gpu("b200", r"B200", "hopper", 100, 178.3, (2250, 1100, 75, 37, 7700, 64)),
    )
}
GENERIC_GPU = DEVICES["a100"]  # A card that has no profile gets these rates.
DISK_BYTES_PER_SECOND = 2e9  # This is about the rate of an NVMe drive, or of a copy through the page cache.


def profile_named(card: str) -> Device | None:
    """Return the profile of the card that CUDA gives this name, if there is one.

    The name must end with the pattern: an "RTX 4090 Laptop GPU" or an "H200 NVL" is another card.
    """
    return next((gpu for gpu in DEVICES.values() if gpu.names and re.search(rf"\b{gpu.names}$", card, re.I)), None)
