"""This module finds which of a joint graph's gradients can be handed to autograd before the backward has ended."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from remat.adapter import aot
from remat.adapter.ops import is_dense, written_arguments
from remat.passes.fx.clean import results
from remat.passes.fx.editing import insert
from remat.passes.fx.nodes import bodies_of, in_backward, is_tensor, readers, storage_root, val

aten = torch.ops.aten


def gradients_of(joint: fx.GraphModule, num_fwd_outputs: int) -> dict[int, tuple[fx.Node, fx.Node]]:
    """Return each gradient's input and the gradient itself, by its position among the backward's results."""
    primals = [node for node in joint.graph.find_nodes(op="placeholder") if not in_backward(node)]
    pairs = enumerate(zip(primals, results(joint.graph)[num_fwd_outputs:]))
    return {position: (primal, gradient) for position, (primal, gradient) in pairs if isinstance(gradient, fx.Node)}


def why_handed_over_at_the_end(joint: fx.GraphModule, num_fwd_outputs: int) -> str | None:
    """Return why no gradient can be handed to autograd early, or None if some may be.

    To hand them over early, the forward is given an alias of each input that has one. See runtime/gates.py.
    """
    primals = {primal for primal, _ in gradients_of(joint, num_fwd_outputs).values()}
    if not aot.has_plain_inputs(joint) or any(val(primal).layout is not torch.strided for primal in primals):
        return "it has effects, or inputs that are not plain tensors"
    if len({val(primal).device for primal in primals}) > 1:
        return "they are on several devices"
    returned = [storage_root(node) for node in results(joint.graph)[:num_fwd_outputs] if isinstance(node, fx.Node)]
    if not primals.isdisjoint([*returned, *aot.mutated_after_the_graph(joint)]):
        return "it edits an input that has a gradient, or returns a view of one"
    written = (
        target
        for node in joint.graph.nodes
        if node.op == "call_function" and in_backward(node)
        for target in written_arguments(node)
    )
    if any(storage_root(target).op == "placeholder" for target in written):
        return "its backward edits an input"
    return None


def lay_out_like_parameters(
    joint: fx.GraphModule, num_fwd_outputs: int, is_parameter: Callable[[fx.Node], bool]
) -> None:
    """Give each parameter's gradient the parameter's strides.

    Autograd would otherwise copy the gradient itself. In the graph, the plan can place that copy.
    """
    graph = joint.graph
    outputs: list[Any] = list(results(graph))

    def call(op: torch._ops.OpOverload, source: fx.Node, *args: object, **kwargs: object) -> fx.Node:
        return insert(source, source.next, True, op, source, *args, **kwargs)

    for position, (primal, gradient) in gradients_of(joint, num_fwd_outputs).items():
        is_made = gradient.op == "call_function" and in_backward(gradient) and val(gradient).layout is torch.strided
        if is_parameter(primal) and is_made and is_dense(val(primal)) and not _same_strides(val(primal), val(gradient)):
            order = list(val(primal).dim_order())
            dense = call(
                aten.clone.default, call(aten.permute.default, gradient, order), memory_format=torch.contiguous_format
            )
            outputs[num_fwd_outputs + position] = call(
                aten.permute.default, dense, list(map(order.index, range(len(order))))
            )
    graph.output_node().args = (outputs,)


def _same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    dimensions = zip(first.shape, first.stride(), second.stride())
    return all(statically_known_true(size == 1) or statically_known_true(sym_eq(a, b)) for size, a, b in dimensions)


def early_gradients(
    joint: fx.GraphModule, num_fwd_outputs: int, is_parameter: Callable[[fx.Node], bool]
) -> dict[fx.Node, list[fx.Node]]:
    """Return the storages that hold only parameters' gradients, which autograd takes without a copy.

    Each maps to the inputs that a hook may then update: those parameters, and any input that shares their memory.
    """
    pairs = list(gradients_of(joint, num_fwd_outputs).values())
    aliases, owners = defaultdict(list), defaultdict(list)
    for node in joint.graph.find_nodes(op="placeholder"):
        if is_tensor(node) and val(node).layout is torch.strided:
            aliases[id(val(node).untyped_storage())].append(node)
    for primal, gradient in pairs:
        owners[storage_root(gradient)].append((primal, gradient))
    early = {}
    for root, shared in owners.items():
        inputs = [alias for primal, _ in shared for alias in aliases[id(val(primal).untyped_storage())]]
        is_own = root.op == "call_function" and in_backward(root) and len({g for _, g in shared}) == len(shared)
        is_taken = all(
            is_parameter(p) and val(g).layout is torch.strided and _same_strides(val(p), val(g)) for p, g in shared
        )
        # A nested region saves its inputs under other names, so the last read of one is not known.
        if is_own and is_taken and not any(bodies_of(reader, joint) for node in inputs for reader in readers(node)):
            early[root] = list(dict.fromkeys(inputs))
    return early
