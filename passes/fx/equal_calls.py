"""Calls that do the same work, as those of repeated layers do, are found here so that each is costed once."""

from collections.abc import Hashable
from contextlib import suppress

import torch
from torch import fx

from remat.adapter.ops import is_operator
from remat.adapter.symbols import expression
from remat.passes.fx.nodes import ADDS_IN_PLACE, namespace, storage_root, val


def first_equal_calls(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Map each node to the first that calls the same op of torch with the same constants and layouts, or to itself."""
    layouts: dict[Hashable, fx.Node] = {}
    calls: dict[Hashable, fx.Node] = {}
    laid_out_like: dict[fx.Node, fx.Node] = {}
    found = {}
    for node in graph.nodes:
        # Reading an input of the graph takes no memory of its own, which decides whether an op can be measured.
        key = _described(val(node)), storage_root(node).op == "placeholder"
        found[node], laid_out_like[node] = node, layouts.setdefault(key, node)
        if is_operator(node.target) and namespace(node) in ("aten", "prims") and "unbacked_bindings" not in node.meta:
            arguments = (node, node.args, tuple(node.kwargs.items()), tuple(node.all_input_nodes))
            call = node.target, node.meta.get(ADDS_IN_PLACE), fx.map_arg(arguments, laid_out_like.__getitem__)
            with suppress(TypeError):  # A constant may have no hash, as a symbolic one has none.
                found[node] = calls.setdefault(call, node)
    return found


def layout_of(tensor: torch.Tensor) -> Hashable:
    """Return a tensor's dtype, sizes and strides, in a form that can be compared without adding a guard."""
    sizes = (*tensor.shape, *tensor.stride())
    return tensor.dtype, *[size if type(size) is int else expression(size) for size in sizes]


def _described(value: object) -> Hashable:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return layout_of(value), value.device, value.is_conj(), value.is_neg()
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, torch.SymInt):
        return expression(value)
    return None if value is None else object()  # A new object is equal to nothing else.
