"""Makes fake CPU tensors follow CUDA's rules for autocast and attention, in one thread.

They stand in for fake CUDA tensors, which cannot trace a backward on a machine without a GPU. torch has no public way
to change an op's kernel for one thread, so this module uses the dispatcher's private functions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import _ops
from torch._C import DispatchKey, DispatchKeySet
from torch.library import _scoped_library, fallthrough_kernel
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_leaves, tree_map_only

from remat.adapter.attention_kernels import CUDNN, EFFICIENT, FLASH, AttentionCall, predicted_kernel
from remat.adapter.dynamo import untraced
from remat.adapter.isolation import SharedPatch
from remat.plan.cost.devices import GENERIC_GPU, Capability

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
# Flash attention's heads and the rows of the efficient kernel's mask are padded to a multiple of this many elements.
ALIGNMENT = 8

_capability: ContextVar[Capability] = ContextVar("capability")


@contextmanager
def cuda_rules(capability: Capability = GENERIC_GPU.capability) -> Iterator[None]:
    """Inside, CPU autocast casts the ops that CUDA's does, and attention is traced to the kernel of such a card."""
    token = _capability.set(capability)
    try:
        with _kernels, _higher_order_ops_skip_the_key, torch._C._IncludeDispatchKeyGuard(KEY):
            yield
    finally:
        _capability.reset(token)


@SharedPatch
@contextmanager
def _kernels() -> Iterator[None]:
    """Register CUDA's rules as kernels under `KEY`.

    The kernels are untraced, because uncompiled code between two graphs calls them, and Dynamo would take them for the
    model's own code.
    """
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
    """Have ops such as checkpoint and cond skip `KEY`. Their dispatcher is in Python, and raises on an unknown key."""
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
    names_a_dtype = any(isinstance(leaf, torch.dtype) for leaf in given)  # A call such as `sum(dtype=...)` is not cast.
    casts = torch.is_autocast_enabled("cpu") and not names_a_dtype

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(KEY) | DispatchKeySet(DispatchKey.AutocastCPU)):
        if casts:
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _skip_autocast(op: Any, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op without the CPU's autocast rule. The ops that it calls, as cross-entropy calls softmax, keep theirs."""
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
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Call the kernel that the card would get, with its arguments as torch would prepare them."""
    call = AttentionCall(query, key, value, attn_mask, dropout_p, is_causal)
    broadcasts = query.ndim == key.ndim == 4 and call.is_grouped and not enable_gqa
    kernel = SDPBackend.MATH if broadcasts else predicted_kernel(call, _capability.get())
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, torch.scalar_tensor(0, dtype=query.dtype), -torch.inf)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call[:3])
    if kernel == FLASH:
        width = query.size(-1)
        padded = [F.pad(tensor, (0, -width % ALIGNMENT)) if width % ALIGNMENT else tensor for tensor in call[:3]]
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., :width] if width % ALIGNMENT else output
    if kernel == SDPBackend.MATH:
        unfused = aten._scaled_dot_product_attention_math
        return unfused(*call[:3], attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if kernel == EFFICIENT and attn_mask is not None:
        keys = attn_mask.size(-1)
        if any(not isinstance(stride, int) or stride % ALIGNMENT for stride in attn_mask.stride()[:-1]):
            attn_mask = aten.slice(F.pad(attn_mask, (0, ALIGNMENT - keys % ALIGNMENT)), -1, 0, keys)
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    fused = (
        aten._scaled_dot_product_cudnn_attention if kernel == CUDNN else aten._scaled_dot_product_efficient_attention
    )
    return fused(*call[:3], attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
