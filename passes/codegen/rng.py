"""A random op is replayed from the generator state that it had in the forward, and leaves the generator as it was.

Inductor's own random ops need none of this: they are functions of a seed, which is saved.
"""

import operator

import torch
from torch import fx

from remat.adapter.ops import fake_mode_of
from remat.adapter.rng import run_and_save_rng_state, run_with_rng_state, state_bytes
from remat.passes.fx.nodes import IN_MEMORY, device_of, val


def saving_state(node: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Rewrite the graph's last node to give the generator's state too. Return the nodes of the state and the result."""
    graph, result = node.graph, val(node)
    with fake_mode_of(graph):
        state = torch.empty(state_bytes(node.target, device_of(node)), dtype=torch.uint8, device="cpu")
    _wrap(node, run_and_save_rng_state)
    parts = graph.call_function(operator.getitem, (node, 0)), graph.call_function(operator.getitem, (node, 1))
    parts[0].meta["val"], parts[1].meta = state, dict(node.meta)
    node.meta["val"] = (state, result)
    return parts


def replay(node: fx.Node, state: fx.Node) -> None:
    _wrap(node, run_with_rng_state, state)


def gpu_of(node: fx.Node) -> int | None:
    return device_of(node).index if device_of(node).type == "cuda" else None


def _wrap(node: fx.Node, wrapper: object, *first: fx.Node) -> None:
    for source in node.all_input_nodes:  # A kernel may draw its numbers in the order of their memory.
        source.meta[IN_MEMORY] = True
    node.args, node.target = (*first, node.target, *node.args), wrapper  # type: ignore[assignment,arg-type]
    node.kwargs = {**node.kwargs, "gpu": gpu_of(node)}
    node.meta.pop("eager_input_vals", None)
