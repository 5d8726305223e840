"""Runs the code that builds a model so that its large tensors take no memory, whatever device it names."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from remat.adapter.isolation import tree_map_only
from remat.adapter.ops import tree_leaves

FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint}
# A tensor of up to this many elements is real. Building a model often reads small tensors, such as a schedule of drop
# rates.
LARGEST_REAL = 4096


class Weightless(TorchFunctionMode):
    """A mode that makes large tensors on the meta device and small ones on the CPU, and never moves either kind."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to:
            return _converted(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        any_meta = any(tensor.is_meta for tensor in tensors)
        if func in FACTORIES:
            kwargs["device"] = "meta" if _elements(args, kwargs) > LARGEST_REAL else "cpu"
        elif kwargs.get("device") is not None:
            kwargs["device"] = "meta" if any_meta else "cpu"
        if any_meta and not all(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        return func(*args, **kwargs)


def _elements(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return math.prod(kwargs.get("size") or next((size for size in args if isinstance(size, tuple | list)), args))


def _converted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    given = [getattr(argument, "dtype", argument) for argument in (*args, *kwargs.values())]
    dtype = next((argument for argument in given if isinstance(argument, torch.dtype)), tensor.dtype)
    return tensor.to(dtype, memory_format=kwargs.get("memory_format", torch.preserve_format))
