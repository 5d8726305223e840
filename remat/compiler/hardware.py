"""The profile of the device that a live step runs on."""

from dataclasses import replace

import torch

from remat.adapter.cuda import allocator_in_use
from remat.plan.cost.devices import DEVICES, GENERIC_GPU, Device, profile_named
from remat.plan.graph import Unit


def profile_of(device: torch.device) -> Device:
    if device.type != "cuda":
        return DEVICES.get(device.type, GENERIC_GPU)
    return with_torchs_settings(profile_named(torch.cuda.get_device_name(device)) or GENERIC_GPU)


def with_torchs_settings(gpu: Device) -> Device:
    backends = {Unit.MATMUL: torch.backends.cuda.matmul, Unit.CONVOLUTION: torch.backends.cudnn.conv}  # type: ignore
    in_tf32 = frozenset(unit for unit, backend in backends.items() if backend.fp32_precision == "tf32")
    return replace(gpu, tf32_units=in_tf32, allocator=allocator_in_use())


def unknown_card(device: torch.device) -> str | None:
    """Its name, if it has no profile."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return None if name == "cpu" or profile_named(name) else name
