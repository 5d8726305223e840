"""Predicts which of CUDA's kernels takes a call of attention.

torch decides that in C++, for the card that it runs on and only as it traces. A rewritten call has to be decided again,
and a step that is analysed offline has no card. The tests compare these rules with torch's own on two cards.
"""

from typing import NamedTuple

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from remat.adapter.version import TORCH
from remat.plan.cost.devices import Capability

CUDNN, FLASH, EFFICIENT = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
PREFERRING_CUDNN = ((9, 0), (10, 0), (10, 3))
# On these cards, flash attention's backward has room for only some of the widest heads.
WITH_LITTLE_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))
# Until torch 2.12, a boolean mask became this number for cuDNN, where the other kernels get minus infinity.
CUDNNS_MINUS_INFINITY = -65504.0 if TORCH < (2, 12) else -torch.inf


class AttentionCall(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False

    @property
    def is_grouped(self) -> bool:
        """Return whether several heads of queries share one head of keys."""
        return bool(self.query.size(-3) != self.key.size(-3))


def predicted_kernel(call: AttentionCall, capability: Capability) -> SDPBackend:
    """Return the kernel that torch would choose for a call in training, on a card of this compute capability."""
    order = [CUDNN] * (capability in PREFERRING_CUDNN) + [FLASH, EFFICIENT]
    last = [CUDNN] * (not cuda.math_sdp_enabled())
    return next((kernel for kernel in order + last if takes(kernel, call, capability)), SDPBackend.MATH)


def takes(kernel: SDPBackend, call: AttentionCall, capability: Capability) -> bool:
    """Return whether a kernel accepts a call. On a real card torch is asked too, as its build may lack the kernel."""
    query, tensors = call.query, call[:3]
    if any(t.ndim != 4 or t.size(0) != query.size(0) or not t.numel() or t.stride(-1) != 1 for t in tensors):
        return False
    if query.dtype is torch.bfloat16 and capability < (8, 0):
        return False
    rule, torchs_own = _RULES[kernel]
    if not rule(call, capability):
        return False
    return not (query.is_cuda and cuda.is_built()) or torchs_own(cuda.SDPAParams(*call, call.is_grouped))


def draws_are_eagers() -> bool:
    """Return whether the graph that Inductor is compiling has to draw the random numbers that it would uncompiled."""
    from torch._inductor import config

    return config.fallback_random


def _is_half(call: AttentionCall) -> bool:
    return call.query.dtype in (torch.float16, torch.bfloat16)


def _flash_takes(call: AttentionCall, capability: Capability) -> bool:
    if not (cuda.flash_sdp_enabled() and _is_half(call) and capability >= (8, 0)) or call.mask is not None:
        return False
    width = call.query.size(-1)
    if capability in WITH_LITTLE_SHARED_MEMORY and width > 192 and (width <= 224 or call.dropout):
        return False
    is_square = not call.is_causal or call.query.size(-2) == call.key.size(-2)
    return bool(width <= 256 and width == call.value.size(-1) and is_square)


def _efficient_takes(call: AttentionCall, capability: Capability) -> bool:
    if not (cuda.mem_efficient_sdp_enabled() and (_is_half(call) or call.query.dtype is torch.float32)):
        return False
    if (call.mask is not None and call.mask.stride(-1) != 1) or (call.is_grouped and TORCH < (2, 14)):
        return False
    alignment = 8 if _is_half(call) else 4 if capability >= (8, 0) else 1
    return all(tensor.size(-1) % alignment == 0 for tensor in call[:3])


def _cudnn_takes(call: AttentionCall, capability: Capability) -> bool:
    if not (cuda.cudnn_sdp_enabled() and _is_half(call) and capability >= (8, 0)):
        return False
    if call.mask is not None and (call.mask.requires_grad or call.mask.ndim not in (2, 4)):
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    widths = call.query.size(-1), call.value.size(-1)
    if call.key.size(-2) == 1 or any(width % 8 or width > (256 if capability == (9, 0) else 128) for width in widths):
        return False
    # From torch 2.14, cuDNN's dropout has to be in sixteenths, and its backward takes only two kinds of wide head.
    return TORCH < (2, 14) or (
        call.dropout * 16 % 1 == 0 and (max(widths) <= 128 or widths in ((192, 128), (256, 256)))
    )


_RULES = {
    FLASH: (_flash_takes, cuda.can_use_flash_attention),
    EFFICIENT: (_efficient_takes, cuda.can_use_efficient_attention),
    CUDNN: (_cudnn_takes, cuda.can_use_cudnn_attention),
}
