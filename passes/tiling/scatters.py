"""Scatters whose results are only added to each other are added up within each tile.

The backward of a bicubic resize is 16 scatters, each as large as the resize's input. A loop that returned them one by
one would hold all 16.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import fx

from remat.passes.fx.nodes import in_backward, val
from remat.passes.fx.shapes import shape_of
from remat.passes.tiling.linearity import is_zeros
from remat.passes.tiling.regions import Loop
from remat.passes.tiling.rows import TiledOp
from remat.passes.tiling.rules import SCATTERS, aten


def sums_of_scatters(loop: Loop, ops: Mapping[fx.Node, TiledOp]) -> dict[fx.Node, TiledOp]:
    """Return how the additions of a loop's scatters run on a tile, and how those scatters then do."""
    terms = {node: ops[node] for node in loop.nodes if _is_plain_scatter(node, ops[node])}
    found: dict[fx.Node, TiledOp] = {}
    pending = list(terms)
    while pending:
        add = next(iter(pending.pop().users))
        operands = add.all_input_nodes
        is_plain = add.target is aten.add.Tensor and len(operands) == 2 and not add.kwargs and add not in ops
        if add in terms or not (
            is_plain and all(n in terms and len(n.users) == 1 and _is_like(n, add) for n in operands)
        ):
            continue
        if (rows := terms[operands[0]].result) == terms[operands[1]].result:
            found |= {operand: replace(terms[operand], is_term=rows is None) for operand in operands}
            found[add] = terms[add] = TiledOp((rows, rows), rows)
            pending.append(add)
    return found


def total_of(term: fx.Node, ops: Mapping[fx.Node, TiledOp]) -> fx.Node:
    """Return the addition that has the whole sum to which this term belongs."""
    return total_of(next(iter(term.users)), ops) if ops[term].is_term else term


def _is_plain_scatter(node: fx.Node, op: TiledOp) -> bool:
    """Return whether the op scatters into zeros, and in a dtype that a loop would not widen for its sums."""
    is_scatter = node.target in SCATTERS and not op.counts_rows and is_zeros(node.all_input_nodes[0])
    return is_scatter and val(node).dtype in (torch.float32, torch.float64)


def _is_like(term: fx.Node, add: fx.Node) -> bool:
    return (
        shape_of(term) == shape_of(add) and val(term).dtype == val(add).dtype and in_backward(term) == in_backward(add)
    )
