"""Lists the functions of torch that are recorded on a lazy output. None draws numbers or writes to an operand."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

# These may return their first operand, or a view of it.
VIEWS = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose permute movedim swapaxes narrow
    expand expand_as __getitem__ detach chunk split tensor_split unbind
"""
# These keep the shape, and some name a device, so they cannot be tried on meta tensors.
CASTS = "to type type_as float double half bfloat16 cpu cuda contiguous clone"
ARITHMETIC = """
    add sub mul div true_divide neg pow square sqrt rsqrt reciprocal abs sign exp expm1 log log1p log2 sin cos xlogy
    logaddexp maximum minimum clamp clamp_min clamp_max clip lerp nan_to_num masked_fill where
    __rsub__ __rdiv__ __rtruediv__ __rpow__ __pow__
    eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or __eq__ __invert__ __and__ __or__
"""
REARRANGEMENTS = " cat stack flip roll pad interpolate cumsum "
ACTIVATIONS = "tanh sigmoid logsigmoid relu gelu silu softplus softmax log_softmax normalize"
REDUCTIONS = """
    sum mean nansum var std norm vector_norm max min amax amin argmax argmin topk logsumexp any all count_nonzero
    gather take_along_dim index_select matmul mm bmm einsum linear __matmul__ cosine_similarity
"""
LOSSES = """
    cross_entropy nll_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss
    smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss multilabel_soft_margin_loss
"""
NAMESPACES: tuple[ModuleType, ...] = (torch, F, torch.special, torch.linalg)


def _named(names: str) -> dict[Any, str]:
    """Map each of torch's functions with one of these names to the code that calls it. A method's starts with a dot."""
    found: dict[Any, str] = {}
    for name in names.split():
        found |= {getattr(module, name, None): f"{module.__name__}.{name}" for module in NAMESPACES}
        found[getattr(torch.Tensor, name, None)] = f".{name}"
    return {function: code for function, code in found.items() if callable(function)}


KEEP_THE_SHAPE = _named(CASTS)
MAY_ALIAS = _named(VIEWS) | KEEP_THE_SHAPE
RECORDED = MAY_ALIAS | _named(ARITHMETIC + REARRANGEMENTS + ACTIVATIONS + REDUCTIONS + LOSSES)
DATA, GRAD_FN = (getattr(torch.Tensor, name).__get__ for name in ("data", "grad_fn"))
# These ask for the gradient of a tensor itself, or give its node, which can be asked.
ASK_FOR_GRADIENTS = {
    GRAD_FN,
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
    torch.autograd.grad,
    torch.autograd.backward,
}
