"""Tests the profiles of cards, the allocator's settings, and limits on a process's memory."""

import mmap
from dataclasses import replace

import pytest
import torch

import remat
from remat.adapter.cuda import allocator_in_use
from remat.options import Budget
from remat.plan.cost.devices import DEVICES, profile_named
from remat.plan.cost.seconds import priced
from remat.plan.graph import Unit
from remat.plan.memory.allocator import MIB, Allocator
from remat.runtime import transfers
from remat.step import device_usage
from remat.util import host_memory
from tests.plan.graphs import graph_of
from tests.support import WithLoss, mlp

CARDS = {
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA A100 80GB PCIe": "a100-pcie",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-PCIE-40GB": "a100-40gb",
    "Tesla T4": "t4",
    "NVIDIA L4": "l4",
    "NVIDIA GeForce RTX 4090": "rtx4090",
    "NVIDIA GeForce RTX 4090 Laptop GPU": None,
    "NVIDIA H200 NVL": None,
    "NVIDIA GeForce RTX 3060 Ti": None,
    "NVIDIA GeForce RTX 3060": "rtx3060",
    "NVIDIA GeForce RTX 5090": "rtx5090",
    "NVIDIA RTX A6000": "a6000",
    "NVIDIA H100 NVL": "h100-nvl",
    "NVIDIA GH200 480GB": "gh200",
    "NVIDIA A10G": "a10g",
    "NVIDIA B200": "b200",
}


@pytest.mark.parametrize("card", CARDS)
def test_a_card_gets_its_own_profile_or_none(card):
    assert profile_named(card) is DEVICES.get(CARDS[card])


@pytest.mark.parametrize(
    ("card", "operand", "result", "tf32", "tflops"),
    [
        ("h100", "float8_e4m3fn", "bfloat16", False, 1978),
        ("h100", "int8", "int32", False, 1978),
        ("h100", "float32", "float32", False, 67),
        ("h100", "float32", "float32", True, 495),
        ("t4", "float32", "float32", True, 8.1),
        ("rtx4090", "float64", "float64", True, 1.3),
    ],
)
def test_a_product_is_priced_at_the_rate_of_its_operands(card, operand, result, tf32, tflops):
    device = replace(DEVICES[card], tf32_units=frozenset({Unit.MATMUL} if tf32 else ()))
    graph = graph_of(
        ("a", "x", 8, {"dtype": operand}), ("mm", "a", 8, {"flops": 10**13, "dtype": result}), ("d0", "mm", 8)
    )
    share = device.prices.tensor_cores if tflops > 100 else device.prices.single
    assert priced(graph, device).ops[1].seconds == pytest.approx(10 / (share * tflops), rel=0.01)


def test_an_analysis_follows_torchs_choice_of_tf32():
    def seconds():
        with torch.device("meta"):
            model, x = WithLoss(mlp(2, 4096)), torch.empty(4096, 4096)
        return remat.analyze(model, x, device="h100", compiler="eager").graphs[0].plan.seconds

    matmul = torch.backends.cuda.matmul
    without, before = seconds(), matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        assert seconds() < without / 4
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", Allocator()),
        ("expandable_segments: True", Allocator(expandable=True)),
        ("max_split_size_mb:128,expandable_segments:False", Allocator(max_split=128 * MIB)),
        ("roundup_power2_divisions:[256:8,512:2,>:1], garbage_collection_threshold:0.5", Allocator(divisions=2)),
    ],
)
@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_allocators_settings_are_read(variable, settings, expected, monkeypatch):
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", str, raising=False)
    monkeypatch.setenv(variable, settings)
    assert allocator_in_use() == expected


@pytest.mark.parametrize(
    ("allocator", "size", "most"),
    [
        (Allocator(), 1, 512),
        (Allocator(), MIB, MIB),
        (Allocator(), 11 * MIB, 12 * MIB),
        (Allocator(expandable=True), 11 * MIB, 11 * MIB),
        (Allocator(max_split=64 * MIB), 100 * MIB, 120 * MIB),
        (Allocator(divisions=4), 1200 * MIB, 1281 * MIB),
    ],
)
def test_a_request_counts_for_the_largest_block_that_it_could_get(allocator, size, most):
    assert allocator.largest_block(size) == most
    assert allocator.request(most) == allocator.rounded(size)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", ("job", "memory.max", "memory.current", "inactive_file")),
        ("0::/hidden/from/the/container", ("", "memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/job",
            ("memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_auto_keeps_within_a_cgroups_limit(membership, files, tmp_path, monkeypatch):
    folder, limit, usage, reclaimable = files
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for group, most in ((tmp_path / "job/task", "max"), (tmp_path / folder, 100 * MIB)):
        (group / limit).write_text(f"{most}\n")
        (group / usage).write_text(f"{70 * MIB}\n")
        (group / "memory.stat").write_text(f"anon 1\n{reclaimable} {30 * MIB}\n")
    (tmp_path / "own").write_text(membership + "\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    capacity = device_usage.DeviceUsage(Budget("auto"), torch.device("cpu"), 0).capacity
    assert (capacity.total, capacity.in_use) == (100 * MIB, 40 * MIB)


def test_offloading_needs_no_madvise(tmp_path, monkeypatch):
    """Windows has no `madvise`."""

    class WithoutAdvice(mmap.mmap):
        madvise = property()

    monkeypatch.setattr(transfers.mmap, "mmap", WithoutAdvice)
    value = torch.randn(64)
    assert torch.equal(torch.ops.remat.load(torch.ops.remat.store(value, str(tmp_path)), value.device), value)
