"""Where a backward compares two of the forward's floats, the forward can do so, and save a bit for each result.

The backward of `amax` compares its input with its result. Both have to be the forward's own, so the input would
otherwise be saved whole, even by a loop.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import fx

from remat.passes.analysis.legality import DISCRETE, Legality
from remat.passes.fx.clean import remove_dead_nodes
from remat.passes.fx.editing import copy_of, insert, pass_meta
from remat.passes.fx.nodes import in_backward, is_tensor, storage_root, val, viewed
from remat.passes.fx.shapes import memory_order, shape_of
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.regions import Region
from remat.passes.tiling.rules import aten, compares_floats, operands_of

MOVED = "remat_moved_comparison"  # This marks a comparison that the forward now makes.
PACKED = "remat_packed_bits"  # This marks the bytes that hold its results.
BITS = 8


def with_comparisons_in_the_forward(
    joint: fx.GraphModule, graph: Dependencies, regions: Iterable[Region]
) -> fx.GraphModule | None:
    """Return a copy of the joint graph, or None if these regions have no such comparison."""
    found = [node for region in regions for node in region.members if _may_move(node, graph, region)]
    if not found:
        return None
    module, copies = copy_of(joint)
    for node in found:
        _move(copies[node])
    remove_dead_nodes(module)
    return module


def protect_comparisons(graph: fx.Graph, legality: Legality) -> None:
    """Keep the bits, and have both sides stored: a float that Inductor inlines is not rounded as a stored one is."""
    for node in graph.nodes:
        if PACKED in node.meta:
            legality.kept[node] = DISCRETE
        if MOVED in node.meta:
            legality.stored |= dict.fromkeys(map(storage_root, operands_of(node)), True)


def _views(node: fx.Node) -> list[fx.Node]:
    """Return the backward's views that lead to this value, in their order, after the value that they start from."""
    base = viewed(node) if in_backward(node) else None
    return [*_views(base), node] if base else [node]


def _may_move(node: fx.Node, graph: Dependencies, region: Region) -> bool:
    if node not in graph.backward or not compares_floats(node):
        return False
    chains = [_views(operand) for operand in operands_of(node)]
    sizes = [n for _, *views in chains for view in views for n in view.all_input_nodes if not is_tensor(n)]
    sources = [chain[0] for chain in chains]
    return (
        graph.backward.isdisjoint([*sources, *sizes])
        and all(size.op == "placeholder" for size in sizes)
        and all(source in region.members and region.axes[0].ops[source].result for source in map(storage_root, sources))
    )


def _move(node: fx.Node) -> None:
    graph, chains = node.graph, [_views(operand) for operand in operands_of(node)]
    end = max(chain[0] for chain in chains).next
    copies: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(end):
        for old in (*(view for chain in chains for view in chain[1:]), node):
            copies[old] = graph.node_copy(old, lambda source: copies.get(source, source))
            copies[old].meta |= pass_meta(backward=False)
    mask = copies[node]
    mask.meta[MOVED] = True
    shape, smaller = shape_of(node), min((shape_of(n) for n in operands_of(node)), key=lambda each: -each.count(1))
    reduced = [dim for dim, size in enumerate(smaller, len(shape) - len(smaller)) if size == 1 and shape[dim] != 1]
    can_pack = reduced and all(isinstance(size, int) for size in shape) and memory_order(val(node)) is not None
    node.replace_all_uses_with(_through_bits(mask, reduced[-1], end, node) if can_pack else mask)


def _through_bits(mask: fx.Node, dim: int, end: fx.Node, reader: fx.Node) -> fx.Node:
    """Pack `mask` into bits along `dim` before `end`, and return the same mask as it is unpacked before `reader`."""
    forward, backward = partial(insert, mask, end, False), partial(insert, reader, reader, True)
    shape, after = list(shape_of(mask)), len(shape_of(mask)) - dim - 1
    count = -(-shape[dim] // BITS)
    options = {"start": 0, "step": 1, "dtype": torch.int64, "device": val(mask).device, "requires_grad": False}
    powers = forward(aten.pow.Scalar, 2, forward(torch.ops.prims.iota.default, BITS, **options))
    powers = forward(torch.ops.prims.convert_element_type.default, powers, torch.uint8)
    powers = forward(aten.view.default, powers, [BITS, *[1] * after])
    padded = forward(aten.constant_pad_nd.default, mask, [0, 0] * after + [0, count * BITS - shape[dim]], 0)
    grouped = forward(aten.view.default, padded, [*shape[:dim], count, BITS, *shape[dim + 1 :]])
    # A sum of bytes is promoted to 64 bits unless its dtype is given.
    packed = forward(
        aten.sum.dim_IntList, forward(aten.mul.Tensor, grouped, powers), [dim + 1], True, dtype=torch.uint8
    )
    packed.meta[PACKED] = True
    bits = backward(aten.ne.Scalar, backward(aten.bitwise_and.Tensor, packed, powers), 0)
    bits = backward(aten.clone.default, bits, memory_format=torch.contiguous_format)
    bits = backward(aten.view.default, bits, [*shape[:dim], count * BITS, *shape[dim + 1 :]])
    bits = backward(aten.slice.Tensor, bits, dim, 0, shape[dim])
    # The ops that follow rely on the mask's strides.
    order = memory_order(val(mask)) or []
    bits = backward(
        aten.clone.default, backward(aten.permute.default, bits, order), memory_format=torch.contiguous_format
    )
    return backward(aten.permute.default, bits, [order.index(each) for each in range(len(order))])
