"""Every node of Dynamo's graph is stamped with the autocast state that it runs under.

The stamp is for reports and checks. Recomputation never enters autocast: the casts are already ops in the graph.
"""

import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from remat.adapter.dynamo import autocast_takes_effect, enter_autocast, exit_autocast
from remat.adapter.ops import is_fake, named_arguments, op_name, tree_leaves
from remat.passes.fx.nodes import bodies_of, in_backward

STAMP = "remat_autocast"
CAST_DOWN = "remat_cast_down"  # This key, beside the stamp, says whether the node calls a function in ALWAYS_CAST_DOWN.
ALWAYS_CAST_DOWN = (operator.matmul, torch.matmul, torch.mm, torch.bmm, torch.addmm, F.linear, F.conv1d, F.conv2d)
PRODUCTS = ("aten.mm", "aten.bmm", "aten.addmm", "aten.convolution")
# The search for a stamp stops at about this many nodes. A pass replaces an op by only a few, so a longer search would
# find unrelated ones.
MOST_UNSTAMPED = 32


class Autocast(NamedTuple):
    """The state of autocast for one type of device.

    `enabled` and `dtype` are None where they are unknown: only Dynamo's graph shows where autocast is entered.
    """

    device_type: str
    enabled: bool | None
    dtype: torch.dtype | None

    def __str__(self) -> str:
        if self.enabled is None:
            return "unknown"
        return f"{self.device_type} {str(self.dtype).removeprefix('torch.')}" if self.enabled else ""


States = dict[str, Autocast]


def ambient(device_type: str) -> Autocast:
    """Return the autocast state of the thread that is compiling."""
    if not torch.amp.is_autocast_available(device_type):
        return Autocast(device_type, False, torch.float32)
    return Autocast(device_type, torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type))


def stamp(module: fx.GraphModule, outer: States | None = None) -> None:
    stack = [dict(outer or {})]
    for node in module.graph.nodes:
        states = stack[-1]
        if node.target is enter_autocast:
            stack.append(states | _entered(states, *node.args))
        elif node.target is exit_autocast and len(stack) > 1:
            stack.pop()
        elif node.target is torch.set_autocast_enabled:
            *device, enabled = node.args
            state = _state(states, *(device or ["cuda"]))
            states[state.device_type] = state._replace(enabled=enabled)
        elif node.target is torch.set_autocast_dtype:
            states[node.args[0]] = _state(states, node.args[0])._replace(dtype=node.args[1])
        elif node.op.startswith("call_"):
            state = _state(states, _device_type(node, "example_value"))
            # Of a node's meta, only "custom" follows it through decompositions into the joint graph.
            node.meta["custom"] = node.meta.get("custom", {}) | {STAMP: tuple(state), CAST_DOWN: _casts_down(node)}
            for body in bodies_of(node, module):
                stamp(body, states)


def _casts_down(node: fx.Node) -> bool:
    """Return whether autocast is sure to cast this call's operands down to its own dtype.

    A tensor subclass, such as a quantized weight, may multiply in whichever dtype it likes.
    """
    plain = (is_fake(operand.meta.get("example_value")) for operand in node.all_input_nodes)
    return node.target in ALWAYS_CAST_DOWN and "out" not in node.kwargs and all(plain)


def _state(states: States, device_type: str) -> Autocast:
    return states.get(device_type) or ambient(device_type)


def _entered(states: States, device: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: object) -> States:
    dtype = dtype or _state(states, device).dtype
    return {device: Autocast(device, enabled and autocast_takes_effect(device, dtype), dtype)}


def _device_type(node: fx.Node, key: str) -> str:
    values = tree_leaves([other.meta.get(key) for other in (node, *node.all_input_nodes)])
    return next((value.device.type for value in values if isinstance(value, torch.Tensor)), "cpu")


def autocast_of(node: fx.Node) -> Autocast:
    """Return the autocast state that a node of the joint graph was traced under.

    A node that a compiler pass made has no stamp. It takes that of its nearest stamped reader, or else of an input.
    """
    pending = [node]
    for other in pending:
        if state := other.meta.get("custom", {}).get(STAMP):
            return Autocast(*state)
        if len(pending) < MOST_UNSTAMPED:
            pending += [user for user in other.users if user.op != "output" and in_backward(user) == in_backward(node)]
    states = (source.meta.get("custom", {}).get(STAMP) for source in node.all_input_nodes)
    return Autocast(*next(filter(None, states), (_device_type(node, "val"), None, None)))


def exempt_from_autocast(node: fx.Node) -> None:
    """Mark a product that a pass has widened on purpose, so that it is not held to autocast's dtype."""
    node.meta["custom"] = node.meta.get("custom", {}) | {CAST_DOWN: False}


def autocast_decides(node: fx.Node) -> bool:
    """Return whether `node` is the product inside a call, such as `F.linear`, whose operands autocast casts down."""
    is_product = op_name(node.target) in PRODUCTS and "out_dtype" not in named_arguments(node)
    return is_product and bool(node.meta.get("custom", {}).get(CAST_DOWN))
