"""An op that would read the default dtype when it runs is given it now, since it may change before the backward."""

import torch
from torch import fx

from remat.adapter.ops import has_tag, named_arguments, op_name
from remat.adapter.tracing import faking
from remat.passes.analysis.drift import COMPARISONS
from remat.passes.fx.nodes import is_tensor, namespace, tensors_of, val

CAST = torch.ops.prims.convert_element_type.default


def pin_default_dtype(joint: fx.GraphModule) -> None:
    """Give `rand(n)` a `dtype`, and cast the `ids` of `ids / 2`. Bodies, such as those of `cond`, are included."""
    for module in joint.modules():
        if isinstance(module, fx.GraphModule):
            for node in (pinned := list(filter(reads_default_dtype, module.graph.nodes))):
                _pin(node)
            if pinned and module is not joint:
                module.recompile()


def reads_default_dtype(node: fx.Node) -> bool:
    """Return whether the op computes in floats, and neither a tensor nor an argument says of which dtype."""
    if namespace(node) != "aten" or any(_is_float(t) for other in node.all_input_nodes for t in tensors_of(other)):
        return False
    if op_name(node.target) in COMPARISONS:
        return any(isinstance(number, float | torch.SymFloat) for number in fx.map_arg(node.args, val))
    names_a_dtype = any(isinstance(argument, torch.dtype) for argument in named_arguments(node).values())
    return not names_a_dtype and any(map(_is_float, tensors_of(node)))


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _pin(node: fx.Node) -> None:
    """Give the op a `dtype` or cast an operand. An op that allows neither is left, and is then never recomputed."""
    operands = list(filter(is_tensor, node.all_input_nodes))
    if is_tensor(node) and "dtype" in named_arguments(node):
        node.update_kwarg("dtype", val(node).dtype)
    elif is_tensor(node) and operands and has_tag(node.target, torch.Tag.pointwise):
        # One float operand decides the dtype, so the one with the fewest dimensions will do.
        operand = min(operands, key=lambda operand: val(operand).ndim)
        dtype = val(node).dtype if _is_float(val(node)) else torch.get_default_dtype()
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(CAST, (operand, dtype))
        with faking(val(node)):
            cast.meta = node.meta | {"val": CAST(val(operand), dtype)}
        for key in ("tensor_meta", "eager_input_vals"):
            cast.meta.pop(key, None)
        node.replace_input_with(operand, cast)
    node.meta.pop("eager_input_vals", None)
