"""This module counts Dynamo's graphs and sets up stock `torch.compile`, for which torch has only private names."""

from collections.abc import Callable
from typing import Any

import torch


def graphs_compiled() -> int:
    """Return a count that goes up with each graph that Dynamo compiles."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def stock_inductor(activation_memory_budget: float = 1.0) -> Callable[..., Any]:
    """Return Inductor with PyTorch's own partitioner. Each call makes a new backend, so no two share compiled code."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with config.patch(activation_memory_budget=activation_memory_budget):
            return compile_fx(graph, inputs)

    return backend


def tracing_through_checkpoints(forward: Callable[..., object]) -> Callable[..., object]:
    """Let Dynamo compile checkpoints that have side effects in Python. It would run Hugging Face's blocks eagerly."""
    from torch._dynamo import config

    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(forward)
