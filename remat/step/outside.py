"""Reads a step from its autograd graph: which graphs it calls, and what uncompiled code around them holds.

Uncompiled ops are sized from their results and from what they save. Their kernels' workspaces are not known.
"""

import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.step.compiled import CompiledGraph

VIEWS = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Alias|T|Transpose|Permute|Slice|Select|Expand|Squeeze|Unsqueeze|Split\w*|Unbind|"
    r"AsStrided|BackwardHookFunction|RegisterPostBackwardFunction|_DDPSink|_(To|From)TorchTensor)Backward\d*"
)
FSDP_MARK = "RegisterPostBackwardFunctionBackward"


@dataclass
class Event:
    """A call of a compiled graph, or one uncompiled op."""

    graph: CompiledGraph | None
    result_bytes: int
    held: bool  # until its backward
    saves_inputs: bool
    mask_bytes: int = 0  # of the tensors without gradients that it saves
    input_gradient_bytes: int = 0
    parameter_bytes: int = 0  # of the gradients that it is the first to give
    resident_bytes: int = 0  # of those parameters that are whole in memory as the backward starts


@dataclass(frozen=True)
class Observed:
    events: list[Event]
    sharded: bool  # FSDP gathers parameters around each call
    trained_bytes: int
    is_gone: Callable[[], bool]  # whether its model has been freed

    @property
    def graphs(self) -> list[CompiledGraph]:
        return [event.graph for event in self.events if event.graph]


def observe(nodes: list[Node], graph_of: Callable[[Node], CompiledGraph | None]) -> Observed:
    leaves = {node: node.variable for node in nodes if node.name() == autograd.LEAF_MARK}  # type: ignore[attr-defined]
    walk = _Walk(dict(leaves))
    events = [walk.visit(node, graph_of(node)) for node in reversed(nodes) if node not in leaves]
    parameters = [leaf for leaf in leaves.values() if isinstance(leaf, nn.Parameter)]
    sharded = any(node.name() == FSDP_MARK for node in nodes)
    return Observed(events[::-1], sharded, sum(map(autograd.local_bytes, parameters)), _freed(parameters))


@dataclass
class _Walk:
    """Goes through the nodes in the backward's order."""

    leaves_left: dict[Node, torch.Tensor]  # that have no gradient yet
    saved: set[Node | None] = field(default_factory=set)  # whose results are held
    counted: set[torch.UntypedStorage] = field(default_factory=set)
    past_the_tail: bool = False  # the nodes after the last compiled graph have run, and freed what they saved

    def visit(self, node: Node, graph: CompiledGraph | None) -> Event:
        self.past_the_tail |= graph is not None
        is_view = bool(VIEWS.fullmatch(node.name()))
        sources = [(source, place) for source, place in node.next_functions if source]
        saves_inputs = bool(graph) or (node in self.saved if is_view else autograd.may_save_its_inputs(node))
        held = node in self.saved or autograd.saves_its_result(node)
        event = Event(graph, 0 if is_view else autograd.result_bytes(node), held, saves_inputs)
        tensors = autograd.saved_inputs(node) if self.past_the_tail and not (graph or is_view) else None
        if tensors is not None:
            self.saved.update(tensor.grad_fn for tensor in tensors)
            event.mask_bytes = sum(map(self._new_bytes, filter(autograd.is_activation_without_gradient, tensors)))
        elif saves_inputs:
            self.saved.update(source for source, _ in sources)
        for source, place in sources:
            if source in self.leaves_left:
                _add_parameter(event, self.leaves_left.pop(source))
            elif not is_view:
                event.input_gradient_bytes += autograd.result_bytes(source, place)
        return event

    def _new_bytes(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        size = 0 if storage in self.counted else min(storage.nbytes(), autograd.local_bytes(tensor))
        self.counted.add(storage)
        return size


def _add_parameter(event: Event, parameter: torch.Tensor) -> None:
    event.parameter_bytes += autograd.local_bytes(parameter)
    if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
        event.resident_bytes += min(autograd.local_bytes(parameter), parameter.untyped_storage().nbytes())


def _freed(parameters: list[Any]) -> Callable[[], bool]:
    """Follows a storage, because a weak reference to a parameter would stop `Module.to` from swapping it."""
    strided = [parameter for parameter in parameters if parameter.layout is torch.strided]
    reference = weakref.ref(strided[0].untyped_storage()) if strided else None
    return lambda: reference is not None and reference() is None
