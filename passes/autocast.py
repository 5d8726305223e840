"""Stamps every node of Dynamo's graph with the autocast state that it runs under.

The stamp is for reports and checks. Recomputation never enters autocast: the casts are already ops in the graph.
"""

from typing import NamedTuple

import torch
from torch import fx

from remat.adapter.dynamo import enter_autocast, exit_autocast
from remat.adapter.ops import tree_leaves
from remat.passes.nodes import bodies_of

STAMP = "remat_autocast"


class Autocast(NamedTuple):
    device_type: str
    enabled: bool
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.device_type} {str(self.dtype).removeprefix('torch.')}" if self.enabled else ""


States = dict[str, Autocast]


def ambient(device_type: str) -> Autocast:
    """The state of the thread that is compiling."""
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
            states |= _entered(states, *(device or ["cuda"]), None, enabled)
        elif node.target is torch.set_autocast_dtype:
            states[node.args[0]] = _state(states, node.args[0])._replace(dtype=node.args[1])
        elif node.op.startswith("call_"):
            state = _state(states, _device_type(node, "example_value"))
            # Of a node's meta, only "custom" follows it through decompositions into the joint graph.
            node.meta["custom"] = node.meta.get("custom", {}) | {STAMP: tuple(state)}
            for body in bodies_of(node, module):
                stamp(body, states)


def _state(states: States, device_type: str) -> Autocast:
    return states.get(device_type) or ambient(device_type)


def _entered(states: States, device: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: object) -> States:
    return {device: Autocast(device, enabled, dtype or _state(states, device).dtype)}


def _device_type(node: fx.Node, key: str) -> str:
    values = tree_leaves([other.meta.get(key) for other in (node, *node.all_input_nodes)])
    return next((value.device.type for value in values if isinstance(value, torch.Tensor)), "cpu")


def stamp_traced(joint: fx.GraphModule) -> None:
    """Stamps a graph that did not come through Dynamo with the caller's autocast, if the graph has its casts."""
    # The depth of autocast blocks can be read only by changing it.
    inside_autocast = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    casts = {node.kwargs.get("dtype") for node in joint.graph.nodes if node.target is torch.ops.aten._to_copy.default}
    for node in joint.graph.nodes:
        if node.op == "call_function" and STAMP not in node.meta.get("custom", {}):
            state = ambient(_device_type(node, "val"))
            state = state._replace(enabled=inside_autocast and state.dtype in casts)
            node.meta["custom"] = node.meta.get("custom", {}) | {STAMP: tuple(state)}


def autocast_of(node: fx.Node) -> Autocast:
    """A node that a compiler pass made has no stamp, and takes that of a neighbour."""
    for other in (node, *node.users, *node.all_input_nodes):
        if state := other.meta.get("custom", {}).get(STAMP):
            return Autocast(*state)
    return ambient(_device_type(node, "val"))._replace(enabled=False)
