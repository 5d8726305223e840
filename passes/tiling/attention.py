"""Fused attention can be tiled: it treats each query by itself, so a tile needs only a strip of the mask.

Attention with dropout is not tiled, since its strips would draw other numbers. Under Inductor, a mask that is made in
strips cannot have a declared range of lengths, because Inductor guards their remainders.
"""

from typing import Any

import sympy
from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.adapter.tracing import FloorDiv
from remat.passes.fx.nodes import is_getitem, is_random, is_tensor, storage_root, viewed
from remat.passes.fx.shapes import Size, as_size, shape_of
from remat.passes.joint.attention import BACKWARDS, backward_of, mask_of
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.growth import MIN_INNER_BYTES, MIN_WIDENING, NO_RULE, has_no_rule
from remat.passes.tiling.masks import mask_ops
from remat.passes.tiling.regions import Axis, Loop, Obstacle, Region
from remat.passes.tiling.rows import Rows, TiledOp
from remat.passes.tiling.rules import operands_of

QUERIES = 2  # The queries lie along this dimension of [batch, heads, queries, width].
STATISTICS_ALIGNMENT = 32  # The memory-efficient kernel pads its statistics to a multiple of this many queries.
WITH_ROWS = ("query", "grad_out", "grad_out_", "out")
MASKS = ("attn_mask", "attn_bias")


def attention_region(graph: Dependencies, node: fx.Node) -> Region | Obstacle | None:
    symbols, mask = graph.symbols, mask_of(node) if node.target in BACKWARDS else None
    if mask is None or len(shape_of(mask)) < 2 or not all(map(symbols.can_compute, shape_of(mask))):
        return None
    given, stored = named_arguments(node), storage_root(mask)
    rows, backward = Rows(QUERIES, shape_of(given["query"])[QUERIES]), backward_of(node)
    strips = Rows(len(shape_of(mask)) - 2, rows.length)
    remade = mask_ops(graph, [(mask, strips)]) if shape_of(mask)[-2] == rows.length else frozenset()
    # These parts of the mask stay whole for want of a rule, as the result of `tril` does until it is decomposed.
    unknown = graph.in_order(
        source
        for source in {mask}.union(*map(operands_of, remade)) - remade - graph.from_floats
        if has_no_rule(source) and MIN_WIDENING * symbols.elements(given["query"]) <= symbols.elements(source)
    )
    obstacles = tuple(Obstacle(source, (source,), NO_RULE) for source in unknown)
    # The mask's logic is often on 64-bit positions, and its last step may be a broadcast over the heads.
    inner_bytes = max((symbols.bytes(other) for other in remade if not viewed(other)), default=0)
    edge_bytes = symbols.bytes(given["query"])
    if stored not in remade or inner_bytes < max(MIN_INNER_BYTES, MIN_WIDENING * edge_bytes):
        return next(iter(obstacles), None)
    results = [user for call in filter(None, (node, backward)) for user in call.users]
    # Only the output, and the gradients of the query, the key and the value, can be put together from tiles.
    private = [user for user in node.users if user.args[1] != 0]
    if is_random(node):
        return Obstacle(stored, (node,), "draws random numbers")
    if given["is_causal"] or graph.frozen(node) or not all(map(is_getitem, results)):
        return None
    if any(set(user.users) - {backward} for user in private) or (backward and mask_of(backward) is not mask):
        return Obstacle(stored, (node,), "has results that cannot be joined from tiles")
    if backward and any(user.args[1] not in (0, 1, 2) for user in backward.users):
        return Obstacle(stored, (node,), "gives its mask a gradient")
    statistics = [user for user in private if user.args[1] == 1]
    # There is no dropout, so no kernel reads these random seeds.
    seeds = [user for user in private if is_tensor(user) and user not in statistics]
    ops = {call: _tiled(call, rows, strips, statistics) for call in filter(None, (node, backward))}
    ops |= {user: TiledOp((rows,), rows if user.args[0] is node or user.args[1] == 0 else None) for user in results}
    ops |= dict.fromkeys(seeds, TiledOp((rows,), None))
    loops = tuple(_loop(graph, call, ops) for call in filter(None, (node, backward)))
    axis = Axis(ops, 0, rows.length, rows.length)
    saved = frozenset(user for user in node.users if user.args[1] in (0, 1))
    return Region(node, (axis,), loops, frozenset(), inner_bytes, edge_bytes, rows.length, remade, obstacles, saved)


def rows_of_statistics(call: fx.Node, queries: Size) -> Size:
    """Return the length, with any padding, of the statistics that attention's forward gives its backward.

    The statistics are the log of each query's sum of weights.
    """
    if "efficient" not in op_name(call.target):
        return queries
    return as_size(
        STATISTICS_ALIGNMENT * FloorDiv(sympy.sympify(queries + STATISTICS_ALIGNMENT - 1), STATISTICS_ALIGNMENT)
    )


def with_length_of_strip(call: fx.Node, args: tuple[Any, ...], queries: Size) -> tuple[Any, ...]:
    """Return `args` with `max_q` set to the tile's queries, since cuDNN's backward expands its mask to that number."""
    if call.target not in BACKWARDS.values():
        return args
    return tuple(queries if name == "max_q" else given for name, given in zip(named_arguments(call), args))


def _tiled(call: fx.Node, rows: Rows, strips: Rows, statistics: list[fx.Node]) -> TiledOp:
    """Return how the call is tiled. Operands are told apart by name, since one tensor can be both query and key."""
    given = named_arguments(call)
    names = [*list(given)[: len(call.args)], *call.kwargs]
    tensors = [name for name in names if given[name] in operands_of(call)]
    cuts = dict.fromkeys(WITH_ROWS, rows) | dict.fromkeys(MASKS, strips)
    return TiledOp(tuple(rows if given[name] in statistics else cuts.get(name) for name in tensors), rows)


def _loop(graph: Dependencies, call: fx.Node, ops: dict[fx.Node, TiledOp]) -> Loop:
    nodes = graph.in_order([call, *call.users])
    leaving = frozenset(user for user in call.users if user.args[1] == 0 and not ops.keys() >= user.users.keys())
    delayed = graph.downstream(nodes, graph.span(nodes)).difference(nodes)
    return Loop(nodes, call in graph.backward, nodes[-1], leaving, frozenset(delayed))
