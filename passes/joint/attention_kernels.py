"""This module moves a call of fused attention, with its backward, from one of CUDA's kernels to another."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend

from remat.adapter.attention_kernels import CUDNN, EFFICIENT, FLASH
from remat.adapter.ops import argument_names, named_arguments
from remat.adapter.tracing import faking
from remat.passes.fx.editing import evaluate, insert, size_of, without_value
from remat.passes.fx.nodes import in_backward, is_getitem, val
from remat.passes.fx.shapes import memory_order, shape_of

aten = torch.ops.aten

FORWARDS = {
    FLASH: aten._scaled_dot_product_flash_attention.default,
    EFFICIENT: aten._scaled_dot_product_efficient_attention.default,
    CUDNN: aten._scaled_dot_product_cudnn_attention.default,
}
KERNELS: dict[object, SDPBackend] = {op: kernel for kernel, op in FORWARDS.items()}
# Each kernel that a call may move to has its backward here, and the index of each of the forward's results that the
# backward takes, by the name of that argument.
BACKWARDS = {
    FLASH: (
        aten._scaled_dot_product_flash_attention_backward.default,
        {"out": 0, "logsumexp": 1, "philox_seed": 6, "philox_offset": 7},
    ),
    EFFICIENT: (
        aten._scaled_dot_product_efficient_attention_backward.default,
        {"out": 0, "logsumexp": 1, "philox_seed": 2, "philox_offset": 3},
    ),
}


def can_move(call: fx.Node, backward: fx.Node | None) -> bool:
    """Return whether the call can change its kernel.

    Only the output and the gradients are the same from every kernel, so only the backward may read the other results.
    """
    results = [*call.users, *(backward.users if backward else ())]
    own = (user for user in call.users if is_getitem(user) and user.args[1] != 0)
    return all(map(is_getitem, results)) and all(set(user.users) <= {backward} for user in own)


def move(call: fx.Node, backward: fx.Node | None, kernel: SDPBackend, repeats_heads: bool, **changes: Any) -> None:
    """Replace the call and its backward by those of `kernel`, with these `changes` to the arguments.

    `repeats_heads` gives each head of queries its own keys and values.
    """
    given: dict[str, Any] = named_arguments(call) | {"return_debug_mask": False} | changes
    if repeats_heads:
        given |= {name: _with_repeated_heads(call, given[name], given["query"]) for name in ("key", "value")}
    (op, saved), new = BACKWARDS[kernel], _call_like(call, FORWARDS[kernel], given)
    results = {name: _result(new, index, call) for name, index in saved.items()}
    for old in list(call.users):
        if old.args[1] == 0:
            old.replace_all_uses_with(_laid_out_like(old, results["out"]))
    if backward:
        incoming, size = backward.args[0], partial(size_of, backward)
        given |= results | {"grad_out": incoming, "grad_out_": incoming, "grad_input_mask": [True] * 3 + [False]}
        given |= {"cum_seq_q": None, "cum_seq_k": None}
        given |= {"max_q": size(given["query"], 2), "max_k": size(given["key"], 2)} if kernel == FLASH else {}
        gradients = _call_like(backward, op, given)
        for old in list(backward.users):
            gradient = _result(gradients, old.args[1], backward)
            if repeats_heads and old.args[1] != 0:
                gradient = _summed_over_repeats(backward, gradient, backward.args[1 + old.args[1]])  # type: ignore
            old.replace_all_uses_with(_laid_out_like(old, gradient))
    for old in filter(None, (backward, call)):
        for node in [*old.users, old]:
            node.graph.erase_node(node)


def _adding_before(node: fx.Node) -> Callable[..., fx.Node]:
    return partial(insert, node, node, in_backward(node))


def _call_like(old: fx.Node, op: Any, given: dict[str, Any]) -> fx.Node:
    arguments = [given[name] for name in argument_names(op) if name != "scale"]
    return _with_marks(old, _adding_before(old)(op, *arguments, scale=given["scale"]))


def _result(call: fx.Node, index: Any, old: fx.Node) -> fx.Node:
    with call.graph.inserting_after(call), faking(val(call)[0]):
        result = call.graph.call_function(operator.getitem, (call, index))
        result.meta["val"] = evaluate(result)
    return _with_marks(old, result)


def _with_marks(old: fx.Node, new: fx.Node) -> fx.Node:
    """Return `new` with the metadata of `old`, which includes a checkpoint's policy."""
    new.meta = without_value(old.meta) | new.meta
    return new


def _laid_out_like(old: fx.Node, new: fx.Node) -> fx.Node:
    """Return `new`, or a copy of it, with the layout of `old`.

    Kernels lay out their results differently, and the views that follow were traced for the old layout.
    """
    orders = [memory_order(val(node)) or [] for node in (old, new)]
    if len({tuple(dim for dim in order if shape_of(old)[dim] != 1) for order in orders}) == 1:
        return new
    add, order = _adding_before(old), orders[0]
    copy = add(aten.clone.default, add(aten.permute.default, new, order), memory_format=torch.contiguous_format)
    return add(aten.permute.default, copy, [order.index(dim) for dim in range(len(order))])


def _in_groups(at: fx.Node, shared: fx.Node, whole: fx.Node) -> list[Any]:
    """Return the shape of `shared`, with a dimension after its heads for the heads of `whole` that share each."""
    batch, heads, *rest = (size_of(at, shared, dim) for dim in range(4))
    sizes = size_of(at, whole, 1), heads
    groups = sizes[0] // heads if set(map(type, sizes)) == {int} else _adding_before(at)(operator.floordiv, *sizes)
    return [batch, heads, groups, *rest]


def _with_repeated_heads(call: fx.Node, shared: fx.Node, query: fx.Node) -> fx.Node:
    add, shape = _adding_before(call), _in_groups(call, shared, query)
    repeated = add(aten.expand.default, add(aten.unsqueeze.default, shared, 2), shape)
    copy = add(aten.clone.default, repeated, memory_format=torch.contiguous_format)
    return add(aten.view.default, copy, [shape[0], size_of(call, query, 1), *shape[3:]])


def _summed_over_repeats(backward: fx.Node, gradient: fx.Node, shared: fx.Node) -> fx.Node:
    add = _adding_before(backward)
    return add(aten.sum.dim_IntList, add(aten.view.default, gradient, _in_groups(backward, shared, gradient)), [2])
