"""A tensor whose elements are computed when an op first reads them.

It is a wrapper subclass, which has a shape and no memory. torch makes those only through private names.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Self

import torch
from torch._guards import active_fake_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from remat.adapter.dynamo import untraced
from remat.adapter.ops import span_of
from remat.errors import RematError

aten = torch.ops.aten

COPIES = (aten._to_copy.default, aten.clone.default)
ALIASES = (aten.detach.default, aten.alias.default)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# These take only the dtype and the device of a tensor.
FACTORIES = (aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)

Check = Callable[[], None]
Compute = Callable[[], torch.Tensor]

without_torch_function = torch._C.DisableTorchFunctionSubclass
is_transformed = torch._C._are_functorch_transforms_active  # This tells whether `vmap` or `torch.func.grad` is running.
_check: ContextVar[Check | None] = ContextVar("check", default=None)


@contextmanager
def deferring(check: Check) -> Iterator[None]:
    """Inside, ops on lazy tensors give lazy results. `check` runs before such a result is computed."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


class LazyTensor(torch.Tensor):
    """A tensor that is computed on demand. Ops reach it below autograd, so it has a gradient, views and hooks."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _unedited: Compute  # This gives the elements as they were before any edit in place.
    _value: Compute  # This gives the same memory each time.
    _base_value: Any  # This is the cached function behind `_value`. Views share it.

    @staticmethod
    def __new__(cls, compute: Compute, shape: Sequence[int], **layout: Any) -> Self:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, **layout)
        self._value = self._base_value = cache(compute)
        self._unedited = partial(_unedited, compute, weakref.ref(self._base_value))
        return self

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise RematError(f"{op} cannot change the shape of a lazy output. Use the form that is not in place.")
        with without_torch_function():
            if op in FACTORIES:
                return op(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
            lazy = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyTensor)]
            may_wait = op in COPIES or (_check.get() and (op in SPLITS or _gives_one_tensor(op)))
            if op in ALIASES or (may_wait and not any(tensor.is_computed() for tensor in lazy)):
                # Inference mode skips autograd, where torch would have replaced such an op as `reshape` by its parts.
                if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
                return lazy[0]._parts(op, args, kwargs) if op in SPLITS else lazy[0]._deferred(op, args, kwargs)
            args, kwargs = tree_map_only(LazyTensor, lambda tensor: tensor._value(), (args, kwargs))
        return op(*args, **kwargs)

    def _deferred(self, op: Any, args: Any, kwargs: dict[str, Any]) -> "LazyTensor":
        device = kwargs.get("device") or self.device
        placed = {name: value for name, value in kwargs.items() if name not in ("device", "pin_memory")}
        like = op(*on_meta(args), **on_meta(placed))
        if op.is_view:
            return self._view(like, partial(_applied, op, args[1:], kwargs))
        # A move that does not block could be read before it has arrived.
        kwargs = {name: value for name, value in kwargs.items() if name != "non_blocking"}
        operands = tree_map_only(torch.Tensor, _later, (args, kwargs))
        compute = partial(_computed, op, operands, like.stride(), _check.get())
        return type(self)(compute, like.shape, device=device, **_layout(like))

    def _parts(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list["LazyTensor"]:
        split = partial(_applied, op, args[1:], kwargs)
        return [self._view(like, partial(_part, split, n)) for n, like in enumerate(split(on_meta(self)))]

    def _view(self, like: torch.Tensor, take: Callable[[torch.Tensor], torch.Tensor]) -> "LazyTensor":
        unedited, value = self._unedited, self._value
        with torch.inference_mode(self.is_inference()):  # A view has to be of the same kind as its base.
            view = type(self)(value, like.shape, device=self.device, **_layout(like))
        view._value, view._base_value = lambda: take(value()), self._base_value
        view._unedited = lambda: take(unedited())
        return view

    def is_computed(self) -> bool:
        return bool(self._base_value.cache_info().currsize)

    def _plain(self) -> torch.Tensor:
        return self._value().detach().requires_grad_(self.requires_grad)

    # The methods below read memory directly, so they would not reach `__torch_dispatch__`.

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._value().tolist()

    def data_ptr(self) -> int:
        return self._value().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        """Compute the tensor and return its storage.

        An analysis on fake tensors asks for storages only to tell them apart, so it gets the wrapper's empty one.
        """
        return super().untyped_storage() if active_fake_mode() else self._value().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Describe the tensor without computing it, which a debugger or a log line must not cause."""
        if self.is_computed():
            return repr(self._value())
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def _layout(like: torch.Tensor) -> dict[str, Any]:
    return {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}


def _applied(op: Any, args: Any, kwargs: dict[str, Any], tensor: torch.Tensor) -> Any:
    return op(tensor, *args, **kwargs)


def _part(split: Callable[[torch.Tensor], list[torch.Tensor]], number: int, tensor: torch.Tensor) -> torch.Tensor:
    return split(tensor)[number]


def _gives_one_tensor(op: Any) -> bool:
    """Return whether an op gives one tensor whose shape depends on no data, and neither writes nor draws numbers."""
    unknown = {torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
    # Its shape depends on data only with a mask, and no op is deferred unless its shape is known.
    if op is aten.index.Tensor:
        return True
    results = [str(result.type) for result in op._schema.returns]
    return results == ["Tensor"] and not op._schema.is_mutable and unknown.isdisjoint(op.tags)


def _unedited(compute: Compute, reference: weakref.ref[Any]) -> torch.Tensor:
    """Return a lazy tensor's elements as they were before any edit in place.

    If the tensor is still alive, it keeps the first result, as it would in eager. That may be edited from then on, so
    later calls compute the elements again.
    """
    cached = reference()
    return cached() if cached and not cached.cache_info().currsize else compute()  # type: ignore[no-any-return]


def _later(tensor: torch.Tensor) -> Compute:
    return tensor._unedited if isinstance(tensor, LazyTensor) else tensor.detach().detach


def _computed(op: Any, operands: Any, strides: Sequence[int], check: Check | None) -> torch.Tensor:
    if check:
        check()
    args, kwargs = tree_map(lambda leaf: leaf() if callable(leaf) else leaf, operands)
    with torch._C._DisableAutocast():  # Autocast was applied already, before the op was deferred.
        value: torch.Tensor = op(*args, **kwargs)
    # A kernel may choose other strides than its meta function, and views have relied on those.
    return value if value.stride() == strides else value.new_empty_strided(value.shape, strides).copy_(value)


def on_meta(tree: Any) -> Any:
    """Replace each tensor by one with its layout and no memory."""

    def like(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(tensor.storage_offset() + span_of(tensor), dtype=tensor.dtype, device="meta")
        return empty.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    return tree_map_only(torch.Tensor, like, tree)


def version_of(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been written to, as far as autograd knows. That count is not public."""
    return 0 if tensor.is_inference() else tensor._version
