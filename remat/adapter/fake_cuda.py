"""Makes fake CPU tensors follow CUDA's rules for autocast and attention, in one thread.

They stand in for fake CUDA tensors, which cannot trace a backward on a machine without a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import _ops
from torch._C import DispatchKey, DispatchKeySet
from torch.library import _scoped_library, fallthrough_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from remat.adapter.dynamo import untraced
from remat.adapter.isolation import SharedPatch

aten = torch.ops.aten

# The rules are kernels under a dispatch key that torch leaves unused, and that comes before autocast's. Only a thread
# that switches the key on runs them. An autocast key would not do: AOTAutograd switches all of those off at times.
KEY_NAME = "DeferredInit"
KEY: Any = torch._C._parse_dispatch_key(KEY_NAME)

# Under autocast, an op that has a kernel here runs in low precision, in the dtype of its widest argument, or, if it is
# in neither set, in float32.
LOW_PRECISION = {"addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot", "_convolution"}
LOW_PRECISION |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "scaled_dot_product_attention"}
WIDEST = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "index_put", "tensordot", "scatter_add"}
WIDEST |= {"grid_sampler"}


@contextmanager
def cuda_rules() -> Iterator[None]:
    """Inside, CPU autocast casts the ops that CUDA's does, and attention stays one fused op when it has dropout."""
    with _kernels, _higher_order_ops_skip_the_key, torch._C._IncludeDispatchKeyGuard(KEY):
        yield


@SharedPatch
@contextmanager
def _kernels() -> Iterator[None]:
    """Uncompiled code between two graphs calls them, where Dynamo would take them for the model's own."""
    on_cuda, on_cpu = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in ("AutocastCUDA", "AutocastCPU")
    )
    with _scoped_library("_", "IMPL") as every_op, _scoped_library("aten", "IMPL") as library:
        every_op.fallback(fallthrough_kernel, KEY_NAME)
        for name in sorted(name.removeprefix("aten::") for name in on_cuda ^ on_cpu if name.startswith("aten::")):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if f"aten::{name}" in on_cuda:
                library.impl(name, untraced(partial(_autocast, op, packet)), KEY_NAME)
            else:
                library.impl(name, untraced(partial(_skip_autocast, op)), KEY_NAME, with_keyset=True)
        attention = partial(_autocast, _attention, "scaled_dot_product_attention")
        library.impl("scaled_dot_product_attention", untraced(attention), KEY_NAME)
        yield


@SharedPatch
@contextmanager
def _higher_order_ops_skip_the_key() -> Iterator[None]:
    """Ops such as checkpoint and cond are dispatched in Python, which raises on a key that they do not know."""
    for_new_ops = _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    for_new_ops.append(KEY)
    try:
        for op in list(_ops._higher_order_ops.values()):
            op.fallthrough(KEY)
        yield
    finally:
        for_new_ops.remove(KEY)
        for op in list(_ops._higher_order_ops.values()):
            op.non_fallthrough_keys = op.non_fallthrough_keys | DispatchKeySet(KEY)


def _autocast(op: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    given = tree_leaves((args, kwargs))
    floats = [leaf.dtype for leaf in given if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    low = name in LOW_PRECISION or (name in WIDEST and torch.float32 not in floats)
    dtype = torch.get_autocast_dtype("cpu") if low else torch.float32
    names_a_dtype = any(isinstance(leaf, torch.dtype) for leaf in given)  # as in `sum(dtype=...)`
    casts = torch.is_autocast_enabled("cpu") and not names_a_dtype

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(KEY) | DispatchKeySet(DispatchKey.AutocastCPU)):
        if casts:
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _skip_autocast(op: Any, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    """Skips the CPU's rule for this op only. The ops that it calls, as cross-entropy calls softmax, keep theirs."""
    # The Python dispatcher stays, because tracing finds some decompositions through it.
    later = torch._C._dispatch_keyset_full_after(KEY) | DispatchKeySet(DispatchKey.PythonDispatcher)
    return op.redispatch((keys & later).remove(DispatchKey.AutocastCPU), *args, **kwargs)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """With dropout, the CPU would store the whole attention matrix, and a GPU would not.

    The CPU's fused op saves what a GPU's saves. It rejects dropout only on real tensors.
    """
    if not dropout_p or query.ndim != 4:
        usual = aten.scaled_dot_product_attention.default
        return usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]
