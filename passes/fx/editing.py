"""Helpers that add nodes to a traced graph, each with its fake value and its origin's metadata."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from remat.adapter import aot
from remat.adapter.tracing import empty_graph_like, faking
from remat.passes.fx.nodes import BACKWARD, RESHAPE, in_backward, tensors_of, val, viewed

aten = torch.ops.aten

# A new node takes its module, source line and autocast state from the original that it is made for.
ORIGIN_KEYS = ("custom", "fwd_nn_module_stack", "nn_module_stack", "seq_nr", "stack_trace")


def pass_meta(backward: bool) -> dict[str, Any]:
    return {BACKWARD: backward, "partitioner_tag": "is_backward" if backward else "is_forward"}


def meta_from(origin: fx.Node, backward: bool) -> dict[str, Any]:
    return {key: origin.meta[key] for key in ORIGIN_KEYS if key in origin.meta} | pass_meta(backward)


def evaluate(node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), val)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def insert(origin: fx.Node, before: fx.Node, backward: bool, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call of `op` before `before`, with the module and source line of `origin`, which has to give a tensor."""
    with before.graph.inserting_before(before), faking(tensors_of(origin)[0]):
        node = before.graph.call_function(op, args, kwargs)
        node.meta = meta_from(origin, backward) | {"val": evaluate(node)}
    return node


def update_value(node: fx.Node) -> None:
    """Compute a node's fake value again, after its arguments have changed."""
    with faking(tensors_of(node)[0]):
        node.meta = without_value(node.meta) | {"val": evaluate(node)}


def without_value(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in meta.items() if key not in ("eager_input_vals", "tensor_meta", "val")}


def size_of(before: fx.Node, tensor: fx.Node, dim: int) -> Any:
    """Return a dimension's size: a number, or for a symbolic size a new node that reads it."""
    size = val(tensor).shape[dim]
    return (
        size if isinstance(size, int) else insert(tensor, before, in_backward(before), aten.sym_size.int, tensor, dim)
    )


def all_zero(nodes: Sequence[fx.Node], before: fx.Node) -> fx.Node:
    """Add to the backward a test of whether these tensors hold nothing but zeros."""
    tests = []
    for node in nodes:
        call = partial(insert, node, before, True)
        # On a CPU `any` copies its input, so it serves only for a tensor that may have no largest element.
        has_extremes = statically_known_true(val(node).numel() > 0) and not val(node).is_complex()
        for op in (aten.amax.default, aten.amin.default) if has_extremes else (aten.any.default,):
            tests.append(call(aten.logical_not.default, call(op, node)))
    return reduce(partial(call, aten.logical_and.default), tests)


def trace_views_again(node: fx.Node) -> None:
    """Compute the fake values of a node's views again, after its storage or strides have changed."""
    for user in node.users:
        if viewed(user) is node or user.target is RESHAPE:
            with faking(tensors_of(node)[0]):
                user.meta["val"] = evaluate(user)
            trace_views_again(user)


def copy_of(joint: fx.GraphModule) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """Return a copy of the module that can be edited, and the copy's node for each of the original's."""
    graph, copies = empty_graph_like(joint.graph), dict[fx.Node, fx.Node]()
    for node in joint.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    module = aot.module_of(joint, graph)
    module.meta.update(joint.meta)
    return module, copies
