"""A size that depends on data is bounded by the size that it counts: a mask selects at most all of its elements.

Torch finds that bound only where the mask's size has a constant bound itself.
"""

import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.adapter.symbols import expression
from remat.passes.fx.nodes import tensors_of

UNIQUES = ("aten._unique", "aten._unique2", "aten.unique_consecutive", "aten.unique_dim")
COUNT_ELEMENTS = ("aten.nonzero", "aten.masked_select", *UNIQUES)


def count_limits(graphs: Iterable[fx.Graph]) -> dict[sympy.Symbol, Any]:
    """Return the most that each counting symbol can be, as an expression of the symbols that exist before it."""
    limits: dict[sympy.Symbol, Any] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        if (name := op_name(node.target)) not in (*COUNT_ELEMENTS, "aten.index"):
            continue
        operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
        counted = operands if name in COUNT_ELEMENTS else [t for t in operands if t.dtype in (torch.bool, torch.uint8)]
        shapes = [list(map(expression, tensor.shape)) for tensor in counted]
        if name == "aten.masked_select":
            shapes = [_broadcast(shapes)]
        for symbol in _symbols(tensors_of(node)) - _symbols(operands) if shapes else ():
            limits.setdefault(symbol, sympy.Max(*map(math.prod, shapes)))
    return limits


def _broadcast(shapes: list[list[Any]]) -> list[Any]:
    rank = max(map(len, shapes))
    return [sympy.Max(*sizes) for sizes in zip(*([1] * (rank - len(shape)) + shape for shape in shapes))]


def _symbols(tensors: Iterable[torch.Tensor]) -> set[sympy.Symbol]:
    sizes = (size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt))
    return {symbol for size in sizes for symbol in expression(size).free_symbols}
