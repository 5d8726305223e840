"""The private torch names that a pass needs to add nodes to a traced graph."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.functions import FloorDiv

__all__ = ["FloorDiv", "empty_graph_like", "faking"]


def empty_graph_like(graph: fx.Graph) -> fx.Graph:
    """A graph with no nodes that packs its inputs and outputs as `graph` does."""
    empty = fx.Graph()
    empty.set_codegen(copy.copy(graph._codegen))
    return empty


@contextmanager
def faking(example: Any) -> Iterator[None]:
    """Runs ops on fake tensors like `example`, without autocast, and leaves no guard or symbol to be bound."""
    mode = example.fake_mode
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def has_decomposition(op: Any) -> bool:
    return op in decomposition_table


def decomposition_of(op: Any, call: Callable[..., Any], examples: list[Any], like: Any) -> fx.Graph | None:
    """The graph of a `call` of `op` on fake tensors, one level down. What it assumes of sizes is guarded."""
    with torch.no_grad(), torch._C._DisableAutocast(), like.fake_mode, enable_python_dispatcher():
        try:
            graph = make_fx(call, decomposition_table={op: decomposition_table[op]})(*examples).graph
        except RuntimeError:  # some need values, or refuse a symbolic size
            return None
    graph.eliminate_dead_code()
    return graph
