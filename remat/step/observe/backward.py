"""Walks the autograd graph of a backward, and sizes each node: the calls of compiled graphs, and the ops around them.

Uncompiled ops are sized from their results and from what they save. Their kernels' workspaces are not known.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.step.graph import CompiledGraph

VIEWS = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Alias|T|Transpose|Permute|Slice|Select|Expand|Squeeze|Unsqueeze|Split\w*|Unbind|"
    r"AsStrided|BackwardHookFunction|RegisterPostBackwardFunction|_DDPSink|_(To|From)TorchTensor)Backward\d*"
)


@dataclass
class SizedNode:
    """A call of a compiled graph, or one uncompiled op."""

    graph: CompiledGraph | None
    result_bytes: int
    held: bool  # whether its result is saved for the backward
    saves_inputs: bool
    mask_bytes: int = 0  # of the tensors without gradients that it saves
    input_gradient_bytes: int = 0
    parameter_bytes: int = 0  # of the gradients that it is the first to give
    resident_bytes: int = 0  # of those parameters that are whole in memory as the backward starts


def sized_nodes(nodes: list[Node], graph_of: Callable[[Node], CompiledGraph | None]) -> list[SizedNode]:
    """In the forward's order, like `nodes`, and without those that only take a leaf's gradient."""
    leaves = leaves_of(nodes)
    walk = _Walk(dict(leaves))
    return [walk.visit(node, graph_of(node)) for node in reversed(nodes) if node not in leaves][::-1]


def leaves_of(nodes: list[Node]) -> dict[Node, torch.Tensor]:
    return {node: node.variable for node in nodes if node.name() == autograd.LEAF_NODE_NAME}  # type: ignore[attr-defined]


@dataclass
class _Walk:
    """Goes through the nodes in the backward's order."""

    leaves_left: dict[Node, torch.Tensor]  # that have no gradient yet
    saved: set[Node | None] = field(default_factory=set)  # nodes whose results a later node saves
    counted: set[torch.UntypedStorage] = field(default_factory=set)  # so that a shared mask counts once
    # False until the walk meets a compiled graph: the ops after the last one have run, and freed what they saved.
    yet_to_run: bool = False

    def visit(self, node: Node, graph: CompiledGraph | None) -> SizedNode:
        self.yet_to_run |= graph is not None
        is_view = bool(VIEWS.fullmatch(node.name()))
        sources = [(source, index) for source, index in node.next_functions if source]
        saves_inputs = bool(graph) or (node in self.saved if is_view else autograd.may_save_its_inputs(node))
        held = node in self.saved or autograd.saves_its_result(node)
        sized = SizedNode(graph, 0 if is_view else autograd.result_bytes(node), held, saves_inputs)
        tensors = autograd.saved_inputs(node) if self.yet_to_run and not (graph or is_view) else None
        if tensors is not None:
            self.saved.update(tensor.grad_fn for tensor in tensors)
            sized.mask_bytes = sum(map(self._new_bytes, filter(autograd.is_activation_without_gradient, tensors)))
        elif saves_inputs:
            self.saved.update(source for source, _ in sources)
        for source, index in sources:
            if source in self.leaves_left:
                _add_parameter(sized, self.leaves_left.pop(source))
            elif not is_view:
                sized.input_gradient_bytes += autograd.result_bytes(source, index)
        return sized

    def _new_bytes(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        size = 0 if storage in self.counted else min(storage.nbytes(), autograd.local_bytes(tensor))
        self.counted.add(storage)
        return size


def _add_parameter(sized: SizedNode, parameter: torch.Tensor) -> None:
    sized.parameter_bytes += autograd.local_bytes(parameter)
    if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
        sized.resident_bytes += min(autograd.local_bytes(parameter), parameter.untyped_storage().nbytes())
