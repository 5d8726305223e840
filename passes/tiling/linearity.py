"""This module tells whether an op of a backward is linear in the gradients that it reads.

Autograd's own formulas all are. A custom Function's need not be: it may clip its gradient, or take its sign.
"""

from collections.abc import Container
from typing import Any

from torch import fx

from remat.adapter.ops import op_name
from remat.passes.analysis.drift import CASTS
from remat.passes.analysis.positions import Affine, Positions
from remat.passes.fx.nodes import is_getitem, namespace, op_names, tensors_of, viewed

IN_THE_FIRST = op_names("clone neg sum mean cumsum div gather index index_select flip") | set(CASTS)
IN_EITHER = op_names("mul mm bmm")
# The arguments at these positions are added up or picked from, so each must be a gradient, or zero.
IN_ALL = {
    **dict.fromkeys(op_names("add sub slice_scatter select_scatter"), (0, 1)),
    **dict.fromkeys(op_names("masked_fill index_put _unsafe_index_put constant_pad_nd"), (0, 2)),
    **dict.fromkeys(op_names("scatter scatter_add index_add"), (0, 3)),
    **dict.fromkeys(op_names("cat stack"), (0,)),
    "aten.where": (1, 2),
}
ZEROS = op_names("new_zeros zeros zeros_like")


def is_linear(node: fx.Node, gradients: Container[fx.Node]) -> bool:
    name = op_name(node.target)
    if name in ZEROS or is_getitem(node):
        return True
    if not all(tensor.is_floating_point() for tensor in tensors_of(node)) or node.kwargs.keys() & {"reduce"}:
        return False
    read = [position for position, argument in enumerate(node.args) if any(n in gradients for n in _nodes(argument))]
    if any(source in gradients for source in _nodes(node.kwargs)) or node.kwargs.get("rounding_mode"):
        return False
    if name in IN_ALL:
        terms = [term for index in IN_ALL[name] for term in _listed(node.args[index : index + 1])]
        return set(read) <= set(IN_ALL[name]) and all(_is_gradient_or_zero(term, gradients) for term in terms)
    if name == "prims.fma":
        return read in ([0, 2], [1, 2])
    if name == "aten.convolution":
        return read == [0] and node.args[2] is None
    is_formula = namespace(node) == "aten" and name.endswith(("_backward", "_backward_data"))
    return (
        len(read) == 1
        if name in IN_EITHER
        else read == [0] and (name in IN_THE_FIRST or is_formula or bool(viewed(node)))
    )


def is_zeros(node: fx.Node) -> bool:
    return op_name(node.target) in ZEROS or (op_name(node.target) == "aten.full" and bool(node.args[1] == 0))


def _nodes(argument: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(argument, found.append)
    return found


def _listed(arguments: tuple[Any, ...]) -> list[Any]:
    return [item for argument in arguments for item in (argument if isinstance(argument, list | tuple) else [argument])]


def _is_gradient_or_zero(term: Any, gradients: Container[fx.Node]) -> bool:
    return (isinstance(term, fx.Node) and (term in gradients or is_zeros(term))) or Positions().of(term) == Affine(0)
