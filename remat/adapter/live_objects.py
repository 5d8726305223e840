"""Searches Python's objects for the CPU's tensors and for the optimizers, since torch keeps no record of either."""

import gc
from itertools import compress
from typing import TypeVar

import torch
from torch.optim import Optimizer

T = TypeVar("T")


def _instances(kind: type[T]) -> list[T]:
    """Return the live objects of a class. Real types are compared, as `isinstance` would run the code of proxies."""
    objects = gc.get_objects()
    types = list(map(type, objects))
    wanted = {found for found in set(types) if type.__subclasscheck__(kind, found)}
    return list(compress(objects, map(wanted.__contains__, types)))


def live_optimizers() -> list[Optimizer]:
    """Return the live optimizers, apart from wrappers such as accelerate's, which have no hooks of their own."""
    return [optimizer for optimizer in _instances(Optimizer) if "_optimizer_step_pre_hooks" in vars(optimizer)]


def live_cpu_bytes() -> int:
    """Return the bytes of all the CPU tensors that Python refers to, and of their gradients.

    This misses the tensors that only C++ holds, such as DDP's buckets.
    """
    tensors = _instances(torch.Tensor)
    sizes: dict[int, int] = {}
    with torch._C.DisableTorchFunction():
        for tensor in [*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)]:
            if tensor is not None and _has_memory(tensor):
                storage = tensor.untyped_storage()
                sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())


def _has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a storage of its own on the CPU.

    A fake tensor has none, and the tensors inside a wrapper are found as objects of their own.
    """
    is_plain = tensor.layout is torch.strided and torch._C._has_storage(tensor) and not tensor.is_nested
    is_wrapper = torch._is_functional_tensor(tensor) or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_plain and not is_wrapper and tensor.is_cpu
