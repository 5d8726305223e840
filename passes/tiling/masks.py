"""Masks and one-hot labels are made from a few integers for each position, so each tile can make its own strip."""

import math
from collections.abc import Iterable

from torch import fx

from remat.passes.fx.nodes import storage_root
from remat.passes.fx.shapes import shape_of
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.rows import Rows, remaking
from remat.passes.tiling.rules import operands_of


def mask_ops(
    graph: Dependencies, entering: Iterable[tuple[fx.Node, Rows]], narrow_elements: float = math.inf
) -> frozenset[fx.Node]:
    """Return the ops that make the masks among `entering`, back to values with one number for each query or key."""
    found, pending = set(), list(entering)
    while pending:
        node, rows = pending.pop()
        shape = shape_of(node)
        # A value of two dimensions may be [batch, positions], which is far smaller than [queries, keys].
        has_keys = len(shape) > 2 or graph.symbols.elements(node) >= graph.symbols.planned(rows.length) ** 2
        is_square = len(shape) > 1 and has_keys and 1 not in shape[-2:] and node not in graph.from_floats
        is_mask = (is_square or graph.symbols.elements(node) > narrow_elements) and graph.may_remake(node)
        op = remaking(node, rows) if is_mask and node not in found else None
        if op and graph.mutated.isdisjoint(map(storage_root, operands_of(node))):
            found.add(node)
            pending += [(operand, cut) for operand, cut in zip(operands_of(node), op.operands) if cut]
    return frozenset(found)
