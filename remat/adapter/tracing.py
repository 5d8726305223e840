"""Helps a pass to add nodes to a traced graph. torch keeps fake tensors and decompositions under private names."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._logging import trace_structured
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv

__all__ = ["FloorDiv", "empty_graph_like", "faking"]


def interpolate_undecomposed(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Call `interpolate` so that tracing records its kernel. torch has no public way to turn one decomposition off."""
    with no_python_dispatcher():
        return torch.nn.functional.interpolate(*args, **kwargs)


def empty_graph_like(graph: fx.Graph) -> fx.Graph:
    """Return a graph with no nodes that packs its inputs and outputs as `graph` does."""
    empty = fx.Graph()
    empty.set_codegen(copy.copy(graph._codegen))
    return empty


@contextmanager
def faking(example: Any) -> Iterator[None]:
    """Inside, ops run on fake tensors like `example`, without autocast, and leave no guard or symbol to be bound."""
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


@contextmanager
def outside_the_step() -> Iterator[None]:
    """Inside, ops are seen by none of the modes that the user's code has entered, and are neither cast nor recorded."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def dump_graph(name: str, module: fx.GraphModule) -> None:
    """Add a graph to the log that `TORCH_TRACE` turns on. Without that, the graph is not printed."""
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": name, "encoding": "string"},
        payload_fn=lambda: module.print_readable(print_output=False, include_stride=True),
    )


def has_decomposition(op: Any) -> bool:
    return op in decomposition_table


def decomposition_of(op: Any, call: Callable[..., Any], examples: list[Any], like: Any) -> fx.Graph | None:
    """Trace a `call` of `op` on fake tensors, with `op` decomposed by one level. With no `op`, trace the call as it is.

    Return None if that fails or would assume anything of sizes, since Dynamo has its guards by now. Before 2.13 torch
    cannot tell whether it would, so the result is None for all symbolic sizes.
    """
    if not (no_guards := getattr(like.fake_mode.shape_env, "error_on_new_guards", None)) and free_symbols(examples):
        return None
    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        like.fake_mode,
        enable_python_dispatcher(),
        (no_guards or nullcontext)(),
    ):
        try:
            table = {op: decomposition_table[op]} if op else {}
            graph = make_fx(call, decomposition_table=table)(*examples).graph
        except RuntimeError:  # Some decompositions need a tensor's values, or refuse a symbolic size.
            return None
    graph.eliminate_dead_code()
    return graph
