"""What the cost model knows of each device. A plan depends on these figures, never on a timing."""

from dataclasses import dataclass

GIB = 2**30
MIB = 2**20


@dataclass(frozen=True)
class Device:
    name: str
    type: str
    memory_bytes: int | None
    half_flops: float  # dense fp16 and bf16 matrix FLOP/s
    single_flops: float  # fp32 FLOP/s, without TF32
    bytes_per_second: float
    link_bytes_per_second: float  # to pinned host memory, one way
    source: str

    @property
    def launch_seconds(self) -> float:
        return 4e-6 if self.type == "cuda" else 2e-6

    def allocation(self, size: int) -> int:
        """What a request counts for. CUDA's allocator rounds to 512 bytes, and does not split off less than 1 MiB."""
        if self.type != "cuda":
            return size
        grain = MIB if size > MIB else 512
        return -(-size // grain) * grain


def _gpu(name: str, gib: float, half: float, single: float, memory: float, link: float, sheet: str) -> Device:
    source = f"nominal rates of the NVIDIA {sheet}; not measured"
    return Device(name, "cuda", int(gib * GIB), half * 1e12, single * 1e12, memory * 1e9, link * 1e9, source)


DEVICES = {
    device.name: device
    for device in (
        Device("cpu", "cpu", None, 200e9, 100e9, 16e9, 0, "one AMD EPYC (Zen 4) core; `python -m bench.costs`"),
        _gpu("t4", 14.5, 65, 8.1, 300, 16, "T4"),
        _gpu("v100", 31.7, 125, 15.7, 900, 16, "V100 SXM2 32GB"),
        _gpu("l4", 22, 121, 30.3, 300, 32, "L4"),
        _gpu("a10", 22, 125, 31.2, 600, 32, "A10"),
        _gpu("l40s", 44.3, 362, 91.6, 864, 32, "L40S"),
        _gpu("rtx3090", 23.5, 71, 35.6, 936, 32, "GeForce RTX 3090"),
        _gpu("rtx4090", 23.5, 165, 82.6, 1008, 32, "GeForce RTX 4090"),
        _gpu("a100-40gb", 39.3, 312, 19.5, 1555, 32, "A100 SXM 40GB"),
        _gpu("a100", 79.1, 312, 19.5, 2039, 32, "A100 SXM 80GB"),
        _gpu("h100", 79.1, 989, 67, 3350, 64, "H100 SXM"),
        _gpu("h200", 139.7, 989, 67, 4800, 64, "H200 SXM"),
    )
}
GENERIC_GPU = DEVICES["a100"]
DISK_BYTES_PER_SECOND = 2e9  # an NVMe drive, or a copy through the page cache
