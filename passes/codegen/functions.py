"""The ops of one kernel are copied into a graph of their own, which depends on nothing but what they compute."""

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import op_name
from remat.adapter.scheduler import WRITE
from remat.adapter.symbols import Symbolic, expression
from remat.adapter.tracing import faking
from remat.passes.codegen.overlapping_views import copy_overlapping_targets
from remat.passes.fx.equal_calls import layout_of
from remat.passes.fx.nodes import is_getitem, is_tensor, val, viewed

LOOKUP_SEED = "prims.inductor_lookup_seed"
# These keys of a node's meta change the code that Inductor writes.
MARKS = ("low_precision_pointwise_barrier", "inductor_realize_to_strides")


class Operand(NamedTuple):
    node: fx.Node  # This is a node of the joint graph.
    element: int | None = None  # If this is given, only that element is passed.


class FunctionGraph(NamedTuple):
    module: fx.GraphModule
    # If the function writes its last result to a tensor that it is given, that tensor comes after these.
    operands: list[Operand]

    @property
    def content(self) -> Hashable:
        """Return a key that is equal for graphs that can share their code."""
        return _content_of(self.module)


def function_graph(
    results: Sequence[fx.Node], in_memory: Container[fx.Node], given: Mapping[fx.Node, Any], writes_last: bool
) -> FunctionGraph:
    """Return the graph that computes `results` from the values that are `in_memory`.

    `given` has the examples of the values that are not laid out as they were traced. With `writes_last`, the caller
    provides the memory of the last result, so one function serves whether or not that is an input's.
    """
    copier = _Copier(in_memory, given)
    made = list(map(copier.copy, results))
    if writes_last:
        copier.graph.call_function(WRITE, (copier.input(val(results[-1])), made.pop())).meta["val"] = None
    copier.graph.output(tuple(made)).meta["user_visible_output_idxs"] = list(range(len(made)))
    module = aot.module_of(results[0].graph.owning_module or {}, copier.graph)
    copy_overlapping_targets(module)
    return FunctionGraph(module, copier.operands)


class _Copier:
    def __init__(self, in_memory: Container[fx.Node], given: Mapping[fx.Node, Any]) -> None:
        self.in_memory, self.given = in_memory, given
        self.graph, self.operands = fx.Graph(), list[Operand]()
        self.copies: dict[Hashable, fx.Node] = {}
        self.last_input: fx.Node | None = None

    def copy(self, node: fx.Node) -> Any:
        if isinstance(val(node), torch.SymInt | int) and not isinstance(val(node), bool):
            size = expression(val(node))
            is_constant = isinstance(size, int) or not size.free_symbols
            return int(size) if is_constant else self._operand(size, Operand(node), val(node))
        is_constant = node.op == "get_attr" and is_tensor(node)
        # A view that finds a size is made by the caller, which then knows that size.
        if node in self.in_memory or is_constant or (viewed(node) and node.meta.get("unbacked_bindings")):
            return self._operand(node, Operand(node), self.given.get(node, val(node)))
        if node not in self.copies:
            self.copies[node] = self._call(node)
        return self.copies[node]

    def _call(self, node: fx.Node) -> fx.Node:
        args: Any
        kwargs: Any
        if op_name(node.target) == LOOKUP_SEED and node.args[0] in self.in_memory:
            # Each random op has its own index into one tensor of seeds, which would make all layers differ.
            seeds, index = node.all_input_nodes[0], node.args[1]
            with faking(val(seeds)):
                unaligned = val(seeds).new_empty(2)[1:]
            args, kwargs = (self._operand((seeds, index), Operand(seeds, index), unaligned), 0), {}  # type: ignore[arg-type]
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.copy)
        name = "body" if node.op == "get_attr" else "item" if is_getitem(node) else None
        copy = self.graph.create_node(node.op, node.target, args, kwargs, name)
        copy.meta = dict(node.meta)
        return copy

    def _operand(self, key: Hashable, operand: Operand, example: Any) -> fx.Node:
        if key not in self.copies:
            self.copies[key] = self.input(example)
            self.operands.append(operand)
        return self.copies[key]

    def input(self, example: Any) -> fx.Node:
        with self.graph.inserting_after(self.last_input):
            self.last_input = self.graph.placeholder(f"input_{len(self.operands)}")
        self.last_input.meta["val"] = example
        return self.last_input


def _content_of(module: fx.GraphModule) -> Hashable:
    def described(node: fx.Node) -> Hashable:
        if node.op == "placeholder":
            return _described(val(node))
        if node.op == "get_attr":
            attribute = getattr(module, str(node.target))
            return _content_of(attribute) if isinstance(attribute, fx.GraphModule) else id(attribute)
        return node.target, repr((node.args, node.kwargs)), *map(node.meta.get, MARKS)

    return tuple(map(described, module.graph.nodes))


def _described(value: Any) -> Hashable:
    """Return all that compiled code assumes of an argument."""
    if not isinstance(value, torch.Tensor):
        return expression(value) if isinstance(value, Symbolic) else repr(value)
    return layout_of(value), expression(value.storage_offset()), value.device, value.is_conj(), value.is_neg()
