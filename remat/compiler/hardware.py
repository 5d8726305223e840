"""Finds the profile of the device that a live step runs on."""

from dataclasses import replace

import torch

from remat.adapter.cuda import allocator_in_use
from remat.errors import RematError
from remat.plan.cost.devices import DEVICES, GENERIC_GPU, Device, profile_named
from remat.plan.graph import Unit


def profile_of(device: torch.device) -> Device:
    """Return a device's profile, and refuse one whose allocator, generators and kernels remat has no model of."""
    if device.type == "cpu":
        return DEVICES["cpu"]
    if device.type != "cuda" or torch.version.hip:
        kind = "ROCm" if device.type == "cuda" else device.type.upper()
        raise RematError(
            f"remat runs on CPUs and on NVIDIA's GPUs, and this graph is on {kind}, where it could promise neither "
            "the budget nor the same result. Use torch.utils.checkpoint there."
        )
    profile = profile_named(torch.cuda.get_device_name(device)) or GENERIC_GPU
    return with_torchs_settings(replace(profile, capability=torch.cuda.get_device_capability(device)))


def with_torchs_settings(gpu: Device) -> Device:
    backends = {Unit.MATMUL: torch.backends.cuda.matmul, Unit.CONVOLUTION: torch.backends.cudnn.conv}  # type: ignore
    in_tf32 = frozenset(unit for unit, backend in backends.items() if backend.fp32_precision == "tf32")
    return replace(gpu, tf32_units=in_tf32, allocator=allocator_in_use())


def unknown_card(device: torch.device) -> str | None:
    """Return the device's name if remat has no profile of it, and otherwise None."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return None if name == "cpu" or profile_named(name) else name
