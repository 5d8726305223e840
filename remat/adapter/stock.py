"""Asks PyTorch's own partitioner what it would save. torch has no public way to ask that without compiling."""

from typing import Any

import torch._functorch.config
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition


def copy_of(joint: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(joint.graph, {})).meta = joint.graph.output_node().meta
    return fx.GraphModule(joint, graph)


def saved_by_pytorch(joint: fx.GraphModule, context: dict[str, Any], activation_memory_budget: float) -> list[fx.Node]:
    """Return the nodes that PyTorch would save for the backward. They are copies, with their names in `joint`."""
    with torch._functorch.config.patch(activation_memory_budget=activation_memory_budget):
        forward, _ = min_cut_rematerialization_partition(copy_of(joint), (), **context)
    return list(forward.graph.output_node().args[0][context["num_fwd_outputs"] :])  # type: ignore[arg-type,index]
