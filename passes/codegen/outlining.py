"""Cuts an emitted graph into functions, so that its equal layers can be compiled once.

Cuts fall between fusion groups, where a barrier already keeps Inductor from fusing and the plan has every value in
memory. No view or size is passed from one function to the next: each makes its own views, and the caller the sizes.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.adapter import aot, rng
from remat.adapter.ops import is_higher_order, op_name
from remat.adapter.symbols import expression, python_code, simplified, symbols_of
from remat.adapter.tracing import faking
from remat.passes.analysis.storages import addresses_storage
from remat.passes.codegen.emit import COMPUTED_ONCE, FUSION_GROUP, STORED
from remat.passes.codegen.rng import STRIDES_MATTER
from remat.passes.cost.work import CONVOLUTIONS
from remat.passes.fx.clean import results
from remat.passes.fx.equal_calls import layout_of
from remat.passes.fx.nodes import computes, is_collective, is_tensor, namespace, storage_root, val
from remat.plan.linking import Call, Operand
from remat.plan.memory.gradients import Segment
from remat.plan.repeats import cuts_at_repeats

MARKS = (FUSION_GROUP, STORED, COMPUTED_ONCE, STRIDES_MATTER, "low_precision_pointwise_barrier")  # that change code
TRANSFERS = ("remat.store", "remat.load")
LOOKUP_SEED = "prims.inductor_lookup_seed"


class Function:
    """A stretch of a graph as a graph of its own, whose names depend only on positions."""

    def __init__(self, nodes: list[fx.Node], needed: set[fx.Node], symbols: dict[Any, fx.Node]) -> None:
        """`needed` are the nodes that later functions read, or that the whole graph returns."""
        self.graph, self._symbols = fx.Graph(), symbols
        self._first_group = next((node.meta[FUSION_GROUP] for node in nodes if FUSION_GROUP in node.meta), 0)
        self._copies: dict[Hashable, fx.Node] = {}
        self.arguments: list[tuple[Operand, fx.Node | None]] = []  # each with the tensor that it is, if it is one
        self.reads: set[fx.Node] = set()
        self._last_input: fx.Node | None = None
        for symbol in symbols.values():
            self._size(val(symbol))
        for node in nodes:
            self._copies[node] = self._copy(node, node.meta.get(FUSION_GROUP) if computes(node) else None)
        self.outputs = [node for node in nodes if node in needed]
        self.graph.output(tuple(map(self._copies.__getitem__, self.outputs)))

    @property
    def call(self) -> Call:
        return Call(tuple(operand for operand, _ in self.arguments), tuple(node.name for node in self.outputs))

    @property
    def signature(self) -> Hashable:
        """Equal for functions that can share their code, if their arguments are laid out alike."""
        return tuple(
            described(val(node))
            if node.op == "placeholder"
            else (node.target, repr((node.args, node.kwargs)), *map(node.meta.get, MARKS))
            for node in self.graph.nodes
        )

    def _copy(self, node: fx.Node, group: int | None) -> fx.Node:
        args: Any
        kwargs: Any
        if op_name(node.target) == LOOKUP_SEED and node.args[0] not in self._copies:
            args, kwargs = (self._seed(*node.args), 0), {}
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: self._source(source, group))
        copy = self.graph.create_node(node.op, node.target, args, kwargs)
        copy.meta = {key: value for key, value in node.meta.items() if key != FUSION_GROUP}
        if group is not None:
            copy.meta[FUSION_GROUP] = group - self._first_group
        return copy

    def _source(self, node: fx.Node, group: int | None) -> Any:
        if node in self._copies:
            return self._copies[node]
        if isinstance(val(node), torch.SymInt | int) and not isinstance(val(node), bool):
            return self._size(val(node))
        if node.op == "placeholder" or computes(node):
            self.reads.add(node)
            return self._input(Operand(node.name, node.name), val(node), node)
        if (node, group) not in self._copies:
            self._copies[node, group] = self._copy(node, group)
        return self._copies[node, group]

    def _size(self, size: Any) -> Any:
        if isinstance(size, int) or not expression(size).free_symbols:
            return int(expression(size))
        return self._input(size_operand(size, self._symbols), simplified(size))

    def _seed(self, seeds: Any, index: Any) -> fx.Node:
        """Each random op has its own index into one tensor of seeds, which would make all layers differ."""
        self.reads.add(seeds)
        with faking(val(seeds)):
            example = val(seeds).new_empty(2)[1:]  # so that Inductor assumes no alignment
        return self._input(Operand(f"{seeds.name}[{index}:{index + 1}]", seeds.name), example)

    def _input(self, operand: Operand, traced: Any, tensor: fx.Node | None = None) -> fx.Node:
        if operand not in self._copies:
            with self.graph.inserting_after(self._last_input):
                self._last_input = self._copies[operand] = self.graph.placeholder(f"input_{len(self.arguments)}")
            self._last_input.meta["val"] = traced
            self.arguments.append((operand, tensor))
        return self._copies[operand]


class Outline(NamedTuple):
    functions: list[Function]  # one for each call
    results: list[Operand]


def described(value: Any) -> Hashable:
    """All that compiled code assumes of an argument."""
    if not isinstance(value, torch.Tensor):
        return expression(value)
    return layout_of(value), expression(value.storage_offset()), value.device, value.is_conj(), value.is_neg()


def size_operand(size: Any, symbols: dict[Any, fx.Node]) -> Operand:
    return Operand(python_code(size, {symbol: node.name for symbol, node in symbols.items()}))


def outline(module: fx.GraphModule, segments: Sequence[Segment]) -> Outline | None:
    """None if the graph is to be compiled whole."""
    inputs, returned = module.graph.find_nodes(op="placeholder"), list[Any](results(module.graph))
    sizes = {expression(val(node)): node for node in inputs if isinstance(val(node), torch.SymInt)}
    symbols = {size: node for size, node in sizes.items() if size.is_Symbol}
    if not _can_be_cut(module.graph, symbols) or not (groups := _fusion_groups(module.graph)):
        return None
    singles, dying = _functions(groups, returned, symbols)
    last_use = {node: index for index, f in enumerate(singles) for node in (*f.reads, *map(storage_root, f.outputs))}
    handovers, due = set(), 0
    for positions, parameters in segments:
        nodes = [*(storage_root(returned[n]) for n in positions), *map(inputs.__getitem__, parameters)]
        handovers.add(due := max([due, *(last_use.get(node, -1) + 1 for node in nodes)]))
    items = [(function.signature, dies) for function, dies in zip(singles, dying)]
    if not (cuts := cuts_at_repeats(items, [len(function.graph.nodes) for function in singles], handovers)):
        return None
    stretches = [[node for group in groups[a:b] for node in group] for a, b in pairwise([*cuts, len(groups)])]
    functions, _ = _functions(stretches, returned, symbols)
    convolving = [f.signature for f in functions if any(op_name(n.target) in CONVOLUTIONS for n in f.graph.nodes)]
    # Inductor lays out the values around a convolution for it, which it cannot do from another function.
    if len(set(convolving)) < len(convolving) or not all(is_tensor(n) for f in functions for n in f.outputs):
        return None
    return Outline(functions, [_result(node, symbols) for node in returned])


def _result(node: Any, symbols: dict[Any, fx.Node]) -> Operand:
    if is_tensor(node):
        return Operand(node.name, node.name)
    return Operand("None") if node is None else size_operand(val(node), symbols)


def _can_be_cut(graph: fx.Graph, symbols: dict[Any, fx.Node]) -> bool:
    """Not if Inductor has to see two ops together: a transfer or a collective and its wait, a kernel that writes in
    place or a view by strides and the op that made its tensor, or a size that depends on data and its uses.
    """
    for node in graph.nodes:
        replays = node.target in (rng.run_and_save_rng_state, rng.run_with_rng_state)
        is_asynchronous = is_collective(node) or op_name(node.target) in TRANSFERS or namespace(node) == "streams"
        is_opaque = is_higher_order(node.target) and not replays
        if is_asynchronous or is_opaque or addresses_storage(node) or node.meta.get("unbacked_bindings"):
            return False
    passed = [*graph.find_nodes(op="placeholder"), *(node for node in results(graph) if node is not None)]
    are_plain = all(
        isinstance(node, fx.Node)
        and (isinstance(val(node), torch.SymInt) or (is_tensor(node) and val(node).layout is torch.strided))
        for node in passed
    )
    found = symbols_of(map(val, graph.nodes)) if are_plain else []
    return are_plain and all(symbol.backed and symbol.expr in symbols for symbol in found)


def _fusion_groups(graph: fx.Graph) -> list[list[fx.Node]]:
    """The nodes that compute. A view that the graph returns is made with its storage, so that it can leave early."""
    groups: list[list[fx.Node]] = []
    group_of, number = {}, math.nan
    for node in filter(computes, graph.nodes):
        if not groups or node.meta.get(FUSION_GROUP, number) != number:
            groups.append([])
            number = node.meta.get(FUSION_GROUP, -1)
        groups[-1].append(node)
        group_of[node] = groups[-1]
    for node in dict.fromkeys(list[Any](filter(is_tensor, results(graph)))) if groups else ():
        if node.op != "placeholder" and not computes(node):
            group_of.get(storage_root(node), groups[-1]).append(node)
    return groups


def _functions(
    stretches: list[list[fx.Node]], returned: Sequence[Any], symbols: dict[Any, fx.Node]
) -> tuple[list[Function], list[tuple[bool, ...]]]:
    """One for each stretch, and which of its arguments nothing reads after it."""
    needed, functions, dying = set(returned), [], []
    for nodes in reversed(stretches):
        functions.append(function := Function(nodes, needed, symbols))
        dying.append(tuple(tensor not in needed for _, tensor in function.arguments))
        needed |= function.reads
    return functions[::-1], dying[::-1]


def module_of(function: Function, whole: fx.GraphModule) -> fx.GraphModule:
    """Its outputs keep their traced layouts, since Inductor would take a later function's from its inputs'."""
    function.graph.output_node().meta["user_visible_output_idxs"] = list(range(len(function.outputs)))
    return aot.module_of(whole, function.graph)
