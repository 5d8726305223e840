"""The backward of a region that ends in one scalar can move into the forward, so that no tile is computed twice.

A backward is linear in its *tangent*, the gradient of that scalar. So it can run with a tangent of 1 while each tile is
there, and the real backward only has to scale the results.
"""

from collections.abc import Container

import torch
from torch import fx

from remat.adapter.ops import is_dense, named_arguments, op_name
from remat.passes.analysis.tangents import tangents_of
from remat.passes.cost import work
from remat.passes.fx.clean import has_effect, remove_dead_nodes
from remat.passes.fx.editing import copy_of, insert, pass_meta
from remat.passes.fx.nodes import HOISTED, is_tensor, namespace, storage_root, tensors_of, val
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.linearity import is_linear
from remat.passes.tiling.regions import Region
from remat.passes.tiling.rules import TORCH_NAMESPACES, aten, compares_floats
from remat.passes.tiling.scaling import NLL_BACKWARDS, masked_nan, scale

TOTAL_WEIGHT = 6  # This is the position of `total_weight` among the arguments of NLL_BACKWARDS.


def hoist(joint: fx.GraphModule, graph: Dependencies, region: Region) -> fx.GraphModule | None:
    """Return a copy of the graph with the region's backward in the forward, or None if the gradients would differ."""
    if (
        [loop.backward for loop in region.loops] != [False, True]
        or region.whole
        or not (found := _backward_and_tangent(graph, region))
    ):
        return None
    moved, tangent = found
    scaled = graph.downstream([tangent], moved)
    leaving = [node for node in scaled - {tangent} if node.users.keys() - moved]
    # Scaling keeps the strides, on which views rely, only of a dense tensor.
    if not all(is_tensor(node) and is_dense(val(node)) for node in leaving):
        return None
    if not all(_may_move(node, scaled) for node in moved):
        return None
    module, copies = copy_of(joint)
    # The moved nodes go after the last forward value that they read. Nothing writes to those values.
    read = {source for node in moved for source in node.all_input_nodes} - graph.backward
    last = graph.in_order([*read, *region.loops[0].nodes])[-1]
    _move([copies[node] for node in moved], copies[tangent], {copies[node] for node in scaled}, copies[last])
    remove_dead_nodes(module)
    return module


def _backward_and_tangent(graph: Dependencies, region: Region) -> tuple[list[fx.Node], fx.Node] | None:
    """Return the region's backward with the narrow ops that lead to it, and the one scalar that those start from."""
    forward, backward = region.loops
    # Most regions are far from the loss, which this shows without a walk over the whole graph.
    if _follows_a_product(graph, region):
        return None
    later = graph.downstream(forward.nodes, graph.nodes)
    sums = [n for n in later if n not in graph.backward and is_tensor(n) and val(n).ndim == 0]
    unknown = graph.downstream(sums, graph.nodes)  # These values are not known until the last tile is done.
    tangents = tangents_of(graph.nodes[0].graph)
    from_tangents = graph.downstream(tangents, graph.nodes)
    moved, starts, pending = set(), set(), list(backward.nodes)
    while pending:
        if (node := pending.pop()) in moved:
            continue
        is_scalar = is_tensor(node) and val(node).ndim == 0 and node not in region.members
        if node.op == "placeholder" or (is_scalar and node in unknown):
            starts.add(node)
        elif _is_in_the_way(node, region):
            return None
        else:
            moved.add(node)
            # The count that a mean divides by is taken from the labels instead.
            counted = node.args[TOTAL_WEIGHT] if node.target in NLL_BACKWARDS and node.args[3] is None else None
            sources = [source for source in node.all_input_nodes if source is not counted]
            if any(source in unknown and source not in graph.backward for source in sources):
                return None
            pending += [source for source in sources if source in graph.backward]
    if len(starts) != 1 or (tangent := starts.pop()) not in from_tangents or val(tangent).ndim:
        return None
    if any(storage_root(source) in graph.mutated for node in moved for source in node.all_input_nodes):
        return None
    return list(graph.in_order(moved)), tangent


def _follows_a_product(graph: Dependencies, region: Region) -> bool:
    """Return whether the region's backward gets a gradient from a product, with no scalar in between."""
    seen, pending = set(), list(region.loops[1].nodes)
    while pending:
        node = pending.pop()
        if node not in seen and not (is_tensor(node) and val(node).ndim == 0):
            if _is_in_the_way(node, region):
                return True
            seen.add(node)
            if node.target not in NLL_BACKWARDS:
                pending += [source for source in node.all_input_nodes if source in graph.backward]
    return False


def _is_in_the_way(node: fx.Node, region: Region) -> bool:
    """Return whether `node` is attention, or a product or convolution outside the region.

    If the region's backward depends on one, the region is not the last before the loss, or its forward and backward
    cannot share one loop.
    """
    is_product = op_name(node.target) in work.MATMULS or op_name(node.target) in work.CONVOLUTIONS
    return work.is_attention(node) or (is_product and node not in region.members)


def _may_move(node: fx.Node, scaled: Container[fx.Node]) -> bool:
    """Return whether this op of the backward gives the same gradients when it runs in the forward.

    In fp16, small gradients vanish unless the loss scale comes first. Floats that are compared must be stored.
    """
    if any(tensor.dtype is torch.float16 for tensor in tensors_of(node)) or has_effect(node):
        return False
    if compares_floats(node):
        return False
    if node in scaled:
        return is_linear(node, scaled)
    return not tensors_of(node) or namespace(node) in ("", *TORCH_NAMESPACES)


def _move(moved: list[fx.Node], tangent: fx.Node, scaled: set[fx.Node], last: fx.Node) -> None:
    inside, end = set(moved), last.next
    while end.op == "placeholder" or end in inside:
        end = end.next

    like = val(tangent)
    one = insert(tangent, end, False, aten.full.default, [], 1, dtype=like.dtype, device=like.device)
    for node in moved:
        node.replace_input_with(tangent, one)
        if node.target in NLL_BACKWARDS and node.args[3] is None:
            counted = insert(node, end, False, aten.ne.Scalar, node.args[2], node.args[5])
            count = insert(node, end, False, aten.sum.default, counted)
            dtype = val(named_arguments(node)["total_weight"]).dtype
            node.update_arg(TOTAL_WEIGHT, insert(node, end, False, aten._to_copy.default, count, dtype=dtype))
        end.prepend(node)
        node.meta |= pass_meta(backward=False) | {HOISTED: True}
    linear = [node for node in moved if node in scaled]
    leaving = [node for node in linear if node.users.keys() - inside]
    scale(leaving, tangent, masked_nan(one, linear, end))
