"""Autograd makes zeros for an output that the loss does not use, such as returned logits. This module avoids them.

A *tangent* is the gradient of one of the forward's outputs, and so an input of the backward.
"""

from collections.abc import Set

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import op_name
from remat.adapter.symbols import depends_on_data
from remat.adapter.tracing import faking
from remat.passes.fx.nodes import SIZE_OPS, is_tensor, storage_root, val, viewed
from remat.passes.fx.sizes import Sizes

# A wrong guess takes a step over its budget, which is not worth risking for a tangent of fewer bytes than this.
SMALLEST_WORTH_SPARING = 2**20
SUMS = ("aten.add", "aten.sub")


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if aot.is_backward_input(node) and is_tensor(node)]


def tangents_behind(graph: fx.Graph) -> dict[fx.Node, frozenset[str]]:
    """Return for each node the names of the tangents that its result is computed from.

    A custom backward may make a gradient from no tangent, as for an auxiliary loss. Nothing shows which output that
    belongs to, so a sum that has it is taken to come from them all.
    """
    behind = {node: frozenset([node.name]) for node in tangents_of(graph)}
    every = frozenset().union(*behind.values())
    for node in graph.nodes:
        sources = () if op_name(node.target) in SIZE_OPS else node.all_input_nodes
        found = behind.get(node) or frozenset().union(*map(behind.__getitem__, sources))
        has_own_term = op_name(node.target) in SUMS and not all(map(behind.get, node.args[:2]))  # type: ignore[arg-type]
        behind[node] = every if found and has_own_term else found
    return behind


def likely_unused(joint: fx.GraphModule, sizes: Sizes) -> set[str]:
    """Return the names of the large tangents that will be absent if the graph's scalar output is the loss."""
    tangents = tangents_of(joint.graph)
    if aot.has_subclasses(joint) or not all(
        aot.is_plain_tangent(t) and not any(map(depends_on_data, val(t).shape)) for t in tangents
    ):
        return set()
    if not any(val(tangent).ndim == 0 for tangent in tangents):
        return set()
    return {t.name for t in tangents if sizes.may_reach(val(t), SMALLEST_WORTH_SPARING) and _is_only_added(t)}


def _is_only_added(node: fx.Node) -> bool:
    """Return whether a value is only added to others, so that a broadcast zero can replace it and change no strides."""
    for user in node.users:
        if viewed(user) is node and user.target is not torch.ops.aten.as_strided.default:
            if not _is_only_added(user):
                return False
            continue
        others = [val(other) for other in user.all_input_nodes if other is not node]
        if user.target is not torch.ops.aten.add.Tensor or len(others) != 1 or not _same_layout(others[0], val(user)):
            return False
    return True


def _same_layout(first: object, second: torch.Tensor) -> bool:
    return isinstance(first, torch.Tensor) and str((first.shape, first.stride())) == str(
        (second.shape, second.stride())
    )


def as_broadcast_zeros(graph: fx.Graph, names: Set[str]) -> dict[fx.Node, torch.Tensor]:
    """Return examples of the named tangents and of their views, for a call that gives one zero in place of each."""
    found: dict[fx.Node, torch.Tensor] = {}
    for node in graph.nodes if names else ():
        if node.name in names:
            with faking(val(node)):
                found[node] = val(node).new_empty(()).expand(val(node).shape)
        elif viewed(node) in found:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: found.get(source, val(source)))
            with faking(val(storage_root(node))):
                found[node] = node.target(*args, **kwargs)
    return found
