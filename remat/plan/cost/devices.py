"""What the cost model knows of each device. A plan depends on these figures, never on a timing."""

import re
from dataclasses import dataclass, field

from remat.plan.graph import Unit
from remat.plan.memory.allocator import Allocator

Capability = tuple[int, int]  # CUDA's number for a generation of cards, by which torch chooses its kernels

GIB = 2**30
# A rough cost for starting any kernel, so that the planner does not take many tiny ops to be free.
CUDA_LAUNCH_SECONDS, CPU_LAUNCH_SECONDS = 4e-6, 2e-6


@dataclass(frozen=True)
class Device:
    """Rates are of dense matrix products, in FLOP/s."""

    name: str
    type: str
    memory_bytes: int | None
    half_flops: float  # fp16 and bf16; the 8-bit types run at twice this
    tf32_flops: float
    single_flops: float
    double_flops: float
    bytes_per_second: float
    link_bytes_per_second: float  # to pinned host memory, one way
    names: str = ""  # a pattern for what CUDA calls the card
    capability: Capability = (0, 0)
    tf32_units: frozenset[Unit] = frozenset({Unit.CONVOLUTION})  # as torch sets it by default
    allocator: Allocator = field(default_factory=Allocator)

    @property
    def launch_seconds(self) -> float:
        return CUDA_LAUNCH_SECONDS if self.type == "cuda" else CPU_LAUNCH_SECONDS

    def allocation(self, size: int) -> int:
        """The most memory that a tensor of `size` bytes can take, after the allocator's rounding."""
        return self.allocator.largest_block(size) if self.type == "cuda" else size

    def flops(self, unit: Unit, dtype: str) -> float:
        if dtype == "int8" or dtype.startswith("float8"):
            return 2 * self.half_flops
        if dtype in ("float16", "bfloat16"):
            return self.half_flops
        if dtype in ("float64", "complex128"):
            return self.double_flops
        return self.tf32_flops if unit in self.tf32_units else self.single_flops


def _gpu(name: str, names: str, sm: int, gib: float, tflops: tuple[float, ...], memory: float, link: float) -> Device:
    half, tf32, single, double = (rate * 1e12 for rate in tflops)
    rates = half, tf32, single, double, memory * 1e9, link * 1e9
    return Device(name, "cuda", int(gib * GIB), *rates, names, divmod(sm, 10))


# The CPU is one AMD EPYC (Zen 4) core, from `python -m bench.suites.costs`. The GPUs have NVIDIA's nominal rates:
# TFLOP/s in half precision, TF32, fp32 and fp64, and then GB/s of memory and of PCIe.
DEVICES = {
    device.name: device
    for device in (
        Device("cpu", "cpu", None, 200e9, 100e9, 100e9, 50e9, 16e9, 0),
        _gpu("t4", r"T4", 75, 14.5, (65, 8.1, 8.1, 0.25), 300, 16),
        _gpu("v100", r"V100-SXM2-32GB", 70, 31.7, (125, 15.7, 15.7, 7.8), 900, 16),
        _gpu("l4", r"L4", 89, 22, (121, 60, 30.3, 0.47), 300, 32),
        _gpu("a10", r"A10", 86, 22, (125, 62.5, 31.2, 0.49), 600, 32),
        _gpu("l40s", r"L40S", 89, 44.3, (362, 183, 91.6, 1.4), 864, 32),
        _gpu("rtx3090", r"RTX 3090", 86, 23.5, (71, 35.6, 35.6, 0.56), 936, 32),
        _gpu("rtx4090", r"RTX 4090", 89, 23.5, (165, 82.6, 82.6, 1.3), 1008, 32),
        _gpu("a100-40gb", r"A100-(SXM4|PCIE)-40GB", 80, 39.3, (312, 156, 19.5, 19.5), 1555, 32),
        _gpu("a100-pcie", r"A100 80GB PCIe", 80, 79.1, (312, 156, 19.5, 19.5), 1935, 32),
        _gpu("a100", r"A100-SXM4-80GB", 80, 79.1, (312, 156, 19.5, 19.5), 2039, 32),
        _gpu("h100-pcie", r"H100 PCIe", 90, 79.1, (756, 378, 51, 51), 2000, 64),
        _gpu("h100", r"H100 80GB HBM3", 90, 79.1, (989, 495, 67, 67), 3350, 64),
        _gpu("h200", r"H200", 90, 139.7, (989, 495, 67, 67), 4800, 64),
    )
}
GENERIC_GPU = DEVICES["a100"]  # the rates for a card that has no profile
DISK_BYTES_PER_SECOND = 2e9  # an NVMe drive, or a copy through the page cache


def profile_named(card: str) -> Device | None:
    """The name must end with the pattern: an "RTX 4090 Laptop GPU" or an "H200 NVL" is another card."""
    return next((gpu for gpu in DEVICES.values() if gpu.names and re.search(rf"\b{gpu.names}$", card, re.I)), None)
