"""Avoids the zeros that autograd makes for an output that the loss does not use, such as returned logits.

A *tangent* is the gradient of one of the forward's outputs, and so an input of the backward.
"""

import copy
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import op_name
from remat.passes.fx.clean import results
from remat.passes.fx.editing import trace_views_again
from remat.passes.fx.nodes import SIZE_OPS, is_tensor, val, viewed
from remat.passes.fx.sizes import Sizes

SMALLEST_WORTH_SPARING = 2**20  # bytes; a wrong guess costs a compilation, which less is not worth risking
SUMS = ("aten.add", "aten.sub")


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if aot.is_backward_input(node) and is_tensor(node)]


def tangents_behind(graph: fx.Graph) -> dict[fx.Node, frozenset[str]]:
    """Returns for each node the names of the tangents that its result is computed from.

    A custom backward may make a gradient from no tangent, as for an auxiliary loss. Nothing shows which output that
    belongs to, so a sum that has it is taken to come from them all.
    """
    behind = {node: frozenset([node.name]) for node in tangents_of(graph)}
    every = frozenset().union(*behind.values())
    for node in graph.nodes:
        sources = () if op_name(node.target) in SIZE_OPS else node.all_input_nodes
        found = behind.get(node) or frozenset().union(*map(behind.__getitem__, sources))
        has_own_term = op_name(node.target) in SUMS and not all(map(behind.get, node.args[:2]))  # type: ignore[arg-type]
        behind[node] = every if found and has_own_term else found
    return behind


def likely_unused(joint: fx.GraphModule, sizes: Sizes) -> set[str]:
    """The names of the large tangents that will be absent if the graph's scalar output is the loss."""
    tangents = tangents_of(joint.graph)
    if aot.has_subclasses(joint) or not all(aot.is_plain_tangent(t) and _has_simple_shape(t) for t in tangents):
        return set()
    if not any(val(tangent).ndim == 0 for tangent in tangents):
        return set()
    return {t.name for t in tangents if sizes.span_bytes(val(t)) >= SMALLEST_WORTH_SPARING and _is_only_added(t)}


def _has_simple_shape(node: fx.Node) -> bool:
    """Whether each size is a number or one of the backward's own inputs."""
    return all(isinstance(size, int) or size.node.expr.is_Symbol for size in val(node).shape)


def _is_only_added(node: fx.Node) -> bool:
    """Whether it is only added to other values, so that a broadcast zero can replace it and change no strides."""
    for user in node.users:
        if viewed(user) is node and user.target is not torch.ops.aten.as_strided.default:
            if not _is_only_added(user):
                return False
            continue
        others = [val(other) for other in user.all_input_nodes if other is not node]
        if user.target is not torch.ops.aten.add.Tensor or len(others) != 1 or not _same_layout(others[0], val(user)):
            return False
    return True


def _same_layout(first: object, second: torch.Tensor) -> bool:
    return isinstance(first, torch.Tensor) and str((first.shape, first.stride())) == str(
        (second.shape, second.stride())
    )


def without_tangents(
    backward: fx.GraphModule, examples: Sequence[Any], names: Set[str]
) -> tuple[fx.GraphModule, list[Any]]:
    """A copy of a backward that takes a scalar zero instead of each named tangent."""
    graph = copy.deepcopy(backward.graph)
    placeholders = graph.find_nodes(op="placeholder")
    symbols = {str(val(node)): node for node in placeholders if isinstance(val(node), torch.SymInt)}
    examples = list(examples)
    for position, node in enumerate(placeholders):
        if node.name not in names:
            continue
        traced = val(node)
        shape = [size if isinstance(size, int) else symbols[str(size)] for size in traced.shape]
        with graph.inserting_after(placeholders[-1]):
            zeros = graph.call_function(torch.ops.aten.expand.default, (node, shape))
        node.replace_all_uses_with(zeros, delete_user_cb=lambda user, zeros=zeros: user is not zeros)
        examples[position] = traced.new_empty(())
        zeros.meta = {"val": examples[position].expand(traced.shape)}
        node.meta = node.meta | {"val": examples[position]}
        trace_views_again(zeros)
    return aot.module_of(backward, graph), examples


def signature_of(backward: fx.GraphModule) -> fx.GraphModule:
    """A graph with the same inputs, and None for each output."""
    graph, output = fx.Graph(), backward.graph.output_node()
    for node in backward.graph.find_nodes(op="placeholder"):
        graph.node_copy(node)
    graph.output([None] * len(results(backward.graph))).meta = dict(output.meta)
    return aot.module_of({}, graph)


def zero_makers(backward: fx.GraphModule) -> dict[int, Callable[[list[Any]], torch.Tensor]]:
    """For the position of each tangent among the backward's inputs, what makes its zeros from those inputs."""
    placeholders = backward.graph.find_nodes(op="placeholder")
    positions = {
        str(val(node)): position for position, node in enumerate(placeholders) if isinstance(val(node), torch.SymInt)
    }

    def maker(traced: torch.Tensor) -> Callable[[list[Any]], torch.Tensor]:
        shape = [size if isinstance(size, int) else str(size) for size in traced.shape]
        order = traced.dim_order()
        options: dict[str, Any] = {"dtype": traced.dtype, "device": traced.device}

        def make(inputs: list[Any]) -> torch.Tensor:
            sizes = [size if isinstance(size, int) else inputs[positions[size]] for size in shape]
            return torch.empty_permuted(sizes, order, **options).zero_()

        return make

    return {placeholders.index(node): maker(val(node)) for node in tangents_of(backward.graph)}
