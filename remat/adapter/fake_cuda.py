"""Makes fake CPU tensors follow CUDA's rules. Fake CUDA tensors cannot trace a backward where there is no GPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# Of the ops for which only CUDA has an autocast rule, those that are named in neither set run in float32.
LOW_PRECISION = {"addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot", "_convolution"}
LOW_PRECISION |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
WIDEST = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "index_put", "tensordot", "scatter_add"}
WIDEST |= {"grid_sampler"}


@contextmanager
def cuda_rules() -> Iterator[None]:
    """CUDA's autocast lists, and attention that stays fused when it has dropout."""
    on_cuda, on_cpu = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in ("AutocastCUDA", "AutocastCPU")
    )
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        for name in sorted(name.removeprefix("aten::") for name in on_cuda ^ on_cpu if name.startswith("aten::")):
            rule = _rule(name) if f"aten::{name}" in on_cuda else torch.library.fallthrough_kernel
            library.impl(name, rule, "AutocastCPU")
        library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
        # The Python dispatcher remembers which kernel it found for an op.
        forget = aten.scaled_dot_product_attention.default._dispatch_cache.clear
        forget()
        try:
            yield
        finally:
            forget()


def _rule(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    return partial(_autocast, getattr(getattr(aten, packet), overload or "default"), packet)


def _autocast(op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    given = tree_leaves((args, kwargs))
    floats = [leaf.dtype for leaf in given if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    low = name in LOW_PRECISION or (name in WIDEST and torch.float32 not in floats)
    dtype = torch.get_autocast_dtype("cpu") if low else torch.float32

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        if not any(isinstance(leaf, torch.dtype) for leaf in given):  # a dtype that the caller names stands
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """The CPU's fused op has the results that a GPU's has. It refuses dropout only when it really runs."""
    if not dropout_p or query.ndim != 4:
        usual = partial(aten.scaled_dot_product_attention.default._op_dk, DispatchKey.CompositeImplicitAutograd)
        return usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]
