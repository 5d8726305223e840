"""Fused attention needs no mask of queries x keys where `is_causal` and one row of padding say the same.

Under torch.compile, transformers builds such a mask from positions even for a batch with no padding, because it cannot
look at the batch. At 65,536 tokens that takes 8 GiB.
"""

import math
import operator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn.attention import SDPBackend

from remat.adapter.attention_kernels import (
    CUDNN,
    CUDNNS_MINUS_INFINITY,
    EFFICIENT,
    FLASH,
    AttentionCall,
    draws_are_eagers,
    takes,
)
from remat.adapter.ops import argument_names, named_arguments, op_name
from remat.adapter.tracing import faking
from remat.passes.analysis.positions import FILLS, SAME_VALUES, Affine, Positions
from remat.passes.fx.clean import with_ancestors
from remat.passes.fx.editing import insert, size_of
from remat.passes.fx.nodes import in_backward, is_getitem, is_tensor, storage_root, val
from remat.passes.fx.shapes import shape_of
from remat.passes.joint.attention_kernels import FORWARDS, KERNELS, can_move, move
from remat.plan.cost.devices import Device

aten = torch.ops.aten

BACKWARDS = {
    getattr(aten, name).default: getattr(aten, f"{name}_backward").default
    for name in (
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
}
# A causal mask needs this, the query's position less the key's, not to be negative.
CAUSAL = Affine(0, {-2: 1, -1: -1})
# CUDA's kernels want each row of the mask to start at a multiple of 16 bytes, which this many elements ensure.
ALIGNMENT = 8


def mask_of(call: fx.Node) -> fx.Node | None:
    return named_arguments(call)[_mask_name(call)]


def _mask_name(call: fx.Node) -> str:
    return "attn_mask" if "for_cpu" in op_name(call.target) else "attn_bias"


def backward_of(call: fx.Node) -> fx.Node | None:
    readers = [reader for result in call.users for reader in result.users]
    return next((n for n in readers if n.target is BACKWARDS[call.target] and _reads_statistics(n, call)), None)


def _reads_statistics(backward: fx.Node, call: fx.Node) -> bool:
    statistics = named_arguments(backward)["logsumexp"]
    return is_getitem(statistics) and statistics.args[0] is call


class _Terms(NamedTuple):
    """A mask as the conjunction of a causal mask, if there is one, and masks of the keys."""

    causal: bool
    of_keys: tuple[fx.Node, ...]  # Each of these masks is the same for every query.


def simplify_masks(graph: fx.Graph, device: Device | None = None, inductor: bool = False) -> None:
    """Replace each mask that is causal, a row of padding, or both, by `is_causal` and that row.

    `device` is the one planned for, if the tensors are not on it. The old masks' nodes are left, with no reader.
    """
    positions, biases = Positions(), {}
    backwards = [node for op in BACKWARDS.values() for node in graph.find_nodes(op="call_function", target=op)]
    paired = {node: backward_of(node) for node in graph.nodes if node.target in BACKWARDS}
    if not set(paired.values()).issuperset(backwards):
        return  # A forward and its backward have to change together.
    for call, backward in paired.items():
        mask, given = mask_of(call), named_arguments(call)
        allowed = _allowed(call, positions) if mask and not given["is_causal"] else None
        if not (mask and allowed) or shape_of(allowed)[-2:-1] in ((), (1,)) or (backward and _has_gradient(backward)):
            continue
        lengths = shape_of(given["query"])[-2], shape_of(given["key"])[-2]
        terms = _terms(allowed, positions) if shape_of(allowed)[-2:] == lengths else None
        # With more keys than queries, kernels differ in where they put the diagonal.
        if not terms or (terms.causal and lengths[0] != lengths[1]):
            continue
        # Each kernel has its own way to draw a dropout's mask.
        may_move = can_move(call, backward) and (not given["dropout_p"] or (inductor and not draws_are_eagers()))
        if not (choice := _choose(call, terms, may_move, device)):
            continue
        op = FORWARDS[choice.kernel] if choice.kernel else call.target
        if terms.of_keys and (key := (terms.of_keys, val(mask).dtype, op, shape_of(given["query"]))) not in biases:
            biases[key] = _bias(call, op, terms.of_keys)
        bias = biases[key] if terms.of_keys else None
        if choice.kernel:
            move(call, backward, choice.kernel, choice.repeats_heads, attn_bias=bias, is_causal=terms.causal)
            continue
        for node in filter(None, (call, backward)):
            _set(node, _mask_name(node), bias)
            _set(node, "is_causal", terms.causal)


class _KernelChoice(NamedTuple):
    kernel: SDPBackend | None = None  # The call moves to this kernel, or stays on its own if this is None.
    repeats_heads: bool = False


def _choose(call: fx.Node, terms: _Terms, may_move: bool, device: Device | None) -> _KernelChoice | None:
    """Return the kernel for the call once its mask is simplified, or None if none is known to take it.

    Only the CPU's and the efficient kernel are known to take both a bias and `is_causal`. The efficient one is the
    slowest, so a call that has no bias left goes from it to flash.
    """
    given, present = named_arguments(call), KERNELS.get(call.target)
    has_to_move = present == CUDNN and terms.causal and bool(terms.of_keys)
    if may_move and (has_to_move or (present == EFFICIENT and not terms.of_keys)):
        query, key, value = (val(given[name]) for name in ("query", "key", "value"))
        capability = device.capability if device else torch.cuda.get_device_capability(query.device)
        kernel = EFFICIENT if has_to_move else FLASH
        simplified = AttentionCall(query, key, value, None, given["dropout_p"], terms.causal)
        if takes(kernel, simplified, capability):
            return _KernelChoice(kernel)
        if has_to_move and simplified.is_grouped:
            with faking(query):
                repeated = [t.new_empty(t.size(0), query.size(1), *t.shape[2:]) for t in (key, value)]
            if takes(kernel, simplified._replace(key=repeated[0], value=repeated[1]), capability):
                return _KernelChoice(kernel, repeats_heads=True)
    return None if has_to_move else _KernelChoice()


def masks_made_from(graph: fx.Graph, inputs: set[fx.Node]) -> set[fx.Node]:
    """Return the values by which these inputs alone become attention's mask, such as its form in floats.

    If every block of a model is given one mask, no block should hold a copy of its own.
    """
    found = set[fx.Node]()
    for mask in filter(None, (mask_of(node) for node in graph.nodes if inputs and node.target in BACKWARDS)):
        made = {node for node in with_ancestors([mask]) if is_tensor(node) and not in_backward(node)}
        if {node for node in made if node.op == "placeholder"} <= inputs:
            found |= {node for node in made if node.op == "call_function" and storage_root(node) is node}
    return found


def _has_gradient(backward: fx.Node) -> bool:
    return any(named_arguments(backward).get("grad_input_mask", ())[3:])


def _allowed(call: fx.Node, positions: Positions) -> fx.Node | None:
    """Return the booleans that the call's mask was made from, if it is a mask of zeros and minus infinity."""
    mask: Any = mask_of(call)
    while op_name(mask.target) in SAME_VALUES or _is_aligned_copy(mask):
        mask = storage_root(mask).args[0] if _is_aligned_copy(mask) else mask.args[0]
    if mask.target is not aten.where.self:
        return None
    allowed, kept, masked = mask.args
    is_masked = positions.of(masked) == Affine(-torch.inf) or _is_filled_with(masked, _minus_infinity(call.target))
    return allowed if positions.of(kept) == Affine(0) and is_masked else None


def _minus_infinity(op: Any) -> float:
    return CUDNNS_MINUS_INFINITY if op is FORWARDS[CUDNN] else -torch.inf


def _is_filled_with(node: fx.Node, number: float) -> bool:
    """Return whether `node` is filled with about `number`. Inductor's constant folding may have rounded it to bf16."""
    fill = named_arguments(node).get(str(FILLS.get(op_name(node.target))))
    return isinstance(fill, int | float) and math.isclose(fill, number, rel_tol=2**-8)


def _is_aligned_copy(node: fx.Node) -> bool:
    """Return whether `node` is the copy that torch makes for CUDA's kernels, by padding a mask's rows and slicing."""
    padded = node.all_input_nodes[0] if node.target is aten.slice.Tensor else node
    if padded is node or padded.target is not aten.constant_pad_nd.default:
        return False
    given, (before, *after) = named_arguments(node), named_arguments(padded)["pad"]
    is_prefix = not given["start"] and given["step"] == 1 and before == 0 and len(after) == 1
    return bool(is_prefix) and shape_of(node) == shape_of(padded.all_input_nodes[0])


def _terms(node: fx.Node, positions: Positions) -> _Terms | None:
    name = op_name(node.target)
    if positions.of(node) == Affine(True):
        return _Terms(False, ())
    if positions.not_negative(node) == CAUSAL:
        return _Terms(True, ())
    if shape_of(node)[-2:-1] == (1,) and len(shape_of(node)) == 4:
        return _Terms(False, (node,))
    if name in SAME_VALUES:
        return _terms(node.all_input_nodes[0], positions)
    operands: Any = node.args
    if name in ("aten.bitwise_and", "aten.logical_and") and all(
        is_tensor(n) and val(n).dtype is torch.bool for n in operands
    ):
        left, right = (_terms(operand, positions) for operand in operands)
        return left and right and _Terms(left.causal or right.causal, left.of_keys + right.of_keys)
    return None


def _bias(call: fx.Node, op: Any, of_keys: tuple[fx.Node, ...]) -> fx.Node:
    """Return a bias with one row for all queries, laid out as the kernel `op` wants it."""
    mask: Any = mask_of(call)
    like, add, size = val(mask), partial(insert, mask, call, in_backward(mask)), partial(size_of, call)
    given, allowed = named_arguments(call), of_keys[0]
    for other in of_keys[1:]:
        allowed = add(aten.bitwise_and.Tensor, allowed, other)
    zero, minus_infinity = (
        add(aten.full.default, [], n, dtype=like.dtype, device=like.device) for n in (0, _minus_infinity(op))
    )
    keys = size(given["key"], 2)
    row = add(aten.where.self, add(aten.expand.default, allowed, [-1, -1, -1, keys]), zero, minus_infinity)
    if "for_cpu" in op_name(op):
        return row
    # A symbolic length is padded to ALIGNMENT times itself. Inductor could not prove a rounded length aligned, and
    # would guard its remainder.
    if room := -keys % ALIGNMENT if isinstance(keys, int) else add(operator.mul, keys, ALIGNMENT - 1):
        row = add(aten.slice.Tensor, add(aten.constant_pad_nd.default, row, [0, room], 0.0), -1, 0, keys)
    heads = -1 if op is FORWARDS[CUDNN] else size(given["query"], 1)
    return add(aten.expand.default, row, [size(given["query"], 0), heads, size(given["query"], 2), keys])


def _set(call: fx.Node, name: str, value: Any) -> None:
    names = argument_names(call.target)  # type: ignore[arg-type]
    if names.index(name) < len(call.args):
        call.update_arg(names.index(name), value)
    else:
        call.update_kwarg(name, value)
