"""Gives a kernel's result the strides that tracing expected of it."""

from collections.abc import Sequence

import torch


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return the tensor with these strides, copying it only if they differ for a dimension of several elements."""
    dimensions = list(zip(tensor.shape, tensor.stride(), strides))
    if not tensor.numel() or all(size == 1 or found == wanted for size, found, wanted in dimensions):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)  # A broadcast cannot be written to.
    copy[once].copy_(tensor[once])
    return copy
