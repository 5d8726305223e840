"""The tensors that the process holds. A CPU's allocator keeps no count, so they are found among Python's objects."""

import gc
from itertools import compress

import torch


def live_cpu_bytes() -> int:
    objects = gc.get_objects()
    types = list(map(type, objects))
    wanted = {kind for kind in set(types) if issubclass(kind, torch.Tensor)}
    sizes: dict[int, int] = {}
    with torch._C.DisableTorchFunction():
        tensors = list(compress(objects, map(wanted.__contains__, types)))
        for tensor in [*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)]:
            if tensor is not None and _has_memory(tensor):
                storage = tensor.untyped_storage()
                sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())


def _has_memory(tensor: torch.Tensor) -> bool:
    """Fake tensors have none, and the tensors inside a wrapper are objects of their own."""
    is_plain = tensor.layout is torch.strided and torch._C._has_storage(tensor) and not tensor.is_nested
    is_wrapper = torch._is_functional_tensor(tensor) or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_plain and not is_wrapper and tensor.is_cpu
