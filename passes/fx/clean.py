"""This pass puts each node of a joint graph in the forward or the backward, and removes dead and repeated nodes."""

from collections.abc import Hashable, Iterable

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import op_name, tree_leaves, written_arguments
from remat.errors import RematError
from remat.passes.fx.nodes import BACKWARD, SIZE_OPS, in_backward, is_getitem, is_random, namespace, storage_root, val


def clean(joint: fx.GraphModule, num_fwd_outputs: int) -> None:
    remove_dead_nodes(joint)
    _assign_passes(joint.graph, num_fwd_outputs)
    _merge_repeats(joint.graph)


def remove_dead_nodes(joint: fx.GraphModule) -> None:
    for node in reversed(joint.graph.nodes):
        checks_tracing = node.target is torch.ops.aten._assert_tensor_metadata.default
        if checks_tracing or not (node.users or must_run(node)):
            joint.graph.erase_node(node)


def has_effect(node: fx.Node) -> bool:
    return node.is_impure(impure_random=False) or is_random(node) or op_name(node.target).endswith(".with_effects")


def _binds_a_size(node: fx.Node) -> bool:
    """Return whether the backward may have to get a data-dependent size from this node."""
    value = val(node)
    return isinstance(value, torch.SymInt) and value.node.expr.is_Symbol and value.node.hint is None


def must_run(node: fx.Node) -> bool:
    """Return whether the node has to run even if nothing reads it."""
    return has_effect(node) or _binds_a_size(node)


def results(graph: fx.Graph) -> list[object]:
    """Return the forward's outputs, followed by the backward's."""
    return tree_leaves(graph.output_node().args)


def _assign_passes(graph: fx.Graph, num_fwd_outputs: int) -> None:
    backward_only: set[fx.Node] = set()
    for node in graph.nodes:
        if (
            aot.is_backward_input(node)
            or aot.must_be_in_backward(node)
            or not backward_only.isdisjoint(node.all_input_nodes)
        ):
            backward_only.add(node)
    roots = [node for node in results(graph)[:num_fwd_outputs] if isinstance(node, fx.Node)]
    if any(map(aot.is_backward_input, with_ancestors(roots))):
        raise RematError(
            "a custom backward writes to a tensor that the compiled code returns, which AOTAutograd cannot trace. "
            "Have that backward write to a copy."
        )
    for node in graph.nodes:
        unread_effect = not node.users and has_effect(node) and not aot.traced_in_backward(node)
        if node not in backward_only and (aot.traced_in_forward(node) or aot.must_be_in_forward(node) or unread_effect):
            roots.append(node)
    forward = with_ancestors(roots) | {node for node in graph.find_nodes(op="placeholder") if node not in backward_only}
    for node in list(graph.nodes):
        # Reading a part of a result, or a tensor's size, must not keep the whole of it for the backward.
        if (is_getitem(node) or op_name(node.target) in SIZE_OPS) and node not in forward and node.args[0] in forward:
            forward.add(node)
            if node.args[0].op != "placeholder":
                node.args[0].append(node)
        node.meta[BACKWARD] = node not in forward


def with_ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _merge_repeats(graph: fx.Graph) -> None:
    """Merge equal calls within the forward, and within the backward.

    Merging across the two would turn the backward's own work into values to save.
    """
    returned = {storage_root(node) for node in results(graph) if isinstance(node, fx.Node)}
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if written_arguments(node):
            seen.clear()
        mergeable = namespace(node) in ("aten", "prims") and "empty" not in op_name(node.target)
        if not (mergeable or is_getitem(node)) or "unbacked_bindings" in node.meta:
            continue
        # Two results that the caller receives must not come to share a storage.
        if storage_root(node) in returned or any(is_getitem(user) and user in returned for user in node.users):
            continue
        marks = [node.meta.get(key) for key in ("recompute", "ac_graph_id", aot.UNCHECKED)]
        key = (node.target, repr(node.args), repr(node.kwargs), in_backward(node), *marks)
        if (first := seen.setdefault(key, node)) is not node and not has_effect(node):
            node.replace_all_uses_with(first)
            graph.erase_node(node)
