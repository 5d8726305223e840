"""The private functions that a schedule calls, as Inductor's code does. The public ops take several times as long."""

from collections.abc import Callable
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards  # type: ignore[attr-defined]

# This gives another shape to a tensor's memory. Autograd does not take the result for a view.
reinterpret = _guards._reinterpret_tensor


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Return a function that allocates a tensor on `device` from sizes, strides and a dtype.

    torch's fast one for CUDA allocates on the current device, so it serves only where there is one GPU.
    """
    if device.type == "cpu":
        return _guards._empty_strided_cpu  # type: ignore[no-any-return]
    if device.type == "cuda" and torch.version.cuda and torch.cuda.device_count() == 1:
        return _guards._empty_strided_cuda  # type: ignore[no-any-return]
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)
