"""What the code of a schedule calls, as Inductor's own code does, where the public op takes several times as long."""

from collections.abc import Callable
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards  # type: ignore[attr-defined]

# This gives another shape to a tensor's memory. Autograd does not take the result for a view.
reinterpret = _guards._reinterpret_tensor


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Return a function of sizes, strides and a dtype. Torch's own for CUDA allocates on the current device."""
    if device.type == "cpu":
        return _guards._empty_strided_cpu  # type: ignore[no-any-return]
    if torch.version.cuda and torch.cuda.device_count() == 1:
        return _guards._empty_strided_cuda  # type: ignore[no-any-return]
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)
