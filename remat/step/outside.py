"""Reads a step from its autograd graph: which graphs it calls, and what uncompiled code around them holds.

Uncompiled ops are sized from their results, and from whether their kind saves its inputs or its result.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.autograd.graph import Node

from remat.adapter import autograd

if TYPE_CHECKING:
    from remat.step.compiled import CompiledGraph

VIEWS = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Alias|T|Transpose|Permute|Slice|Select|Expand|Squeeze|Unsqueeze|Split\w*|Unbind|"
    r"AsStrided|BackwardHookFunction|RegisterPostBackwardFunction|_(To|From)TorchTensor)Backward\d*"
)
FSDP_MARK = "RegisterPostBackwardFunctionBackward"


@dataclass
class Event:
    """A call of a compiled graph, or one uncompiled op."""

    graph: "CompiledGraph | None"
    result_bytes: int
    held: bool  # until its backward
    input_gradient_bytes: int = 0
    parameter_bytes: int = 0  # of the gradients that it is the first to give
    resident_bytes: int = 0  # of those parameters that are whole in memory as the backward starts


@dataclass(frozen=True)
class Observed:
    events: list[Event]
    sharded: bool  # FSDP gathers parameters around each call

    @property
    def graphs(self) -> list["CompiledGraph"]:
        return [event.graph for event in self.events if event.graph]


def local_bytes(tensor: torch.Tensor) -> int:
    local = getattr(tensor, "_local_tensor", tensor)
    sizes = [size if isinstance(size, int) else size.node.hint or 1 for size in (() if local.is_nested else local.shape)]
    return torch.Size(sizes).numel() * local.itemsize


def observe(nodes: list[Node], graph_of: Callable[[Node], "CompiledGraph | None"]) -> Observed:
    events: list[Event] = []
    saved: set[Node] = set()
    given: set[Node] = set()
    for node in reversed(nodes):
        if hasattr(node, "variable"):
            continue
        graph, is_view = graph_of(node), bool(VIEWS.fullmatch(node.name()))
        sources = [source for source, _ in node.next_functions if source]
        if graph or (node in saved if is_view else autograd.saves_its_inputs(node)):
            saved.update(sources)
        size = 0 if is_view else autograd.result_bytes(node)
        event = Event(graph, size, held=node in saved or autograd.saves_its_result(node))
        for source, place in node.next_functions:
            if hasattr(source, "variable") and source not in given:
                given.add(source)  # type: ignore[arg-type]
                _add_parameter(event, source.variable)  # type: ignore[union-attr]
            elif source and not is_view and not hasattr(source, "variable"):
                event.input_gradient_bytes += autograd.result_bytes(source, place)
        events.append(event)
    return Observed(events[::-1], sharded=any(node.name() == FSDP_MARK for node in nodes))


def _add_parameter(event: Event, parameter: torch.Tensor) -> None:
    event.parameter_bytes += local_bytes(parameter)
    if type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided:
        event.resident_bytes += min(local_bytes(parameter), parameter.untyped_storage().nbytes())
