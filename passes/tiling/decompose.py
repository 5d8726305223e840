"""Replaces an op that has no rule for tiles by torch's decomposition of it, whose ops may have rules.

The op itself could not simply run on a tile: what it derives from its input's size, such as a mean's divisor, would
change. In the decomposition those are numbers.
"""

from typing import Any

import torch
from torch import fx

from remat.adapter.ops import written_arguments
from remat.adapter.tracing import decomposition_of, has_decomposition
from remat.passes.cost import work
from remat.passes.fx.clean import has_effect
from remat.passes.fx.nodes import is_getitem, is_tensor, tensors_of, val
from remat.passes.fx.shapes import as_size
from remat.passes.tiling.builder import VALUE_KEYS
from remat.passes.tiling.rules import NLL_LOSSES, aten, rule_of

# These have rules, but not for the dimension that they work along. Their parts are sums, maxima and gathers, which do.
ACROSS_ROWS = (
    *NLL_LOSSES,
    aten.nll_loss_backward.default,
    aten.logsumexp.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
)


def can_decompose(node: fx.Node) -> bool:
    """A fused attention's parts take far more memory than it does."""
    is_plain = not (has_effect(node) or work.is_attention(node) or node.meta.get("unbacked_bindings"))
    return (
        has_decomposition(node.target)
        and is_plain
        and bool(tensors_of(node))
        and (node.target in ACROSS_ROWS or not rule_of(node))
    )


def decompose(node: fx.Node) -> bool:
    """Returns whether it has. The ops that follow rely on each result's dtype and strides, so those must not change."""
    sources = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(sources, values)).__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    parts = decomposition_of(node.target, call, list(map(val, sources)), tensors_of(node)[0])
    if parts is None or any(n.op == "get_attr" or n.target is node.target or written_arguments(n) for n in parts.nodes):
        return False
    result: Any = parts.output_node().args[0]
    pairs = [(node, result)] if is_tensor(node) else [(user, result[user.args[1]]) for user in node.users]
    if not all((old is node or is_getitem(old)) and _can_stand_for(new, old) for old, new in pairs):
        return False
    graph, copies = node.graph, dict(zip(parts.find_nodes(op="placeholder"), sources))
    marks = {key: value for key, value in node.meta.items() if key not in VALUE_KEYS}
    with graph.inserting_before(node):
        for part in parts.nodes:
            if part.op == "call_function":
                copies[part] = copy = graph.node_copy(part, copies.__getitem__)
                copy.meta = marks | {"val": val(part)}
    for old, new in pairs:
        old.replace_all_uses_with(copies[new])
        graph.erase_node(old)
    if not is_tensor(node):
        graph.erase_node(node)
    return True


def _can_stand_for(new: Any, old: fx.Node) -> bool:
    return is_tensor(new) and new.op != "placeholder" and _layout(val(new)) == _layout(val(old))


def _layout(tensor: torch.Tensor) -> object:
    sizes = list(map(as_size, tensor.shape))
    return tensor.dtype, sizes, [as_size(stride) for size, stride in zip(sizes, tensor.stride()) if size != 1]
