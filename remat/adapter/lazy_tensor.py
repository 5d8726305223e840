"""A tensor whose elements are computed when an op first reads them."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from remat.adapter.dynamo import untraced
from remat.errors import RematError

aten = torch.ops.aten

COPIES = (aten._to_copy.default, aten.clone.default)
ALIASES = (aten.detach.default, aten.alias.default)
AS_IT_IS = (None, torch.preserve_format, torch.contiguous_format)


class LazyTensor(torch.Tensor):
    """It is contiguous. Ops reach it below autograd, so it has a gradient like any other tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _compute: Callable[[], torch.Tensor]  # a new tensor each time
    _value: Any  # `_compute`, cached; aliases share it

    @staticmethod
    def __new__(cls, compute: Callable[[], torch.Tensor], shape: Sequence[int], **placement: Any) -> "LazyTensor":
        self = torch.Tensor._make_wrapper_subclass(cls, shape, **placement)
        self._compute, self._value = compute, cache(compute)
        return self

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise RematError(f"{op} cannot change the shape of a lazy output. Use the form that is not in place.")
        if op in ALIASES:
            (source,) = args
            alias = LazyTensor(source._compute, source.shape, dtype=source.dtype, device=source.device)
            alias._value = source._value
            return alias
        if op in COPIES and not (source := args[0])._is_computed() and kwargs.get("memory_format") in AS_IT_IS:
            compute, placement = source._compute, {"dtype": source.dtype, "device": source.device}
            placement |= {name: kwargs[name] for name in placement if kwargs.get(name)}
            # A move that does not block could be read before it has arrived.
            return LazyTensor(lambda: compute().to(**placement), source.shape, **placement)
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy._value(), (args, kwargs))
        return op(*args, **kwargs)

    def _is_computed(self) -> bool:
        return bool(self._value.cache_info().currsize)

    def _plain(self) -> torch.Tensor:
        return self._value().detach().requires_grad_(self.requires_grad)

    # These read memory directly, so they reach no op.

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._value().tolist()

    def data_ptr(self) -> int:
        return self._value().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """A debugger or a log line must not compute it."""
        if self._is_computed():
            return repr(self._value())
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to, as far as autograd knows."""
    return 0 if tensor.is_inference() else tensor._version
