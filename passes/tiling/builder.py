"""The builder makes a graph node by node, and gives each node its fake value and its origin's metadata."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import sympy
import torch
from torch import fx

from remat.adapter.symbols import Symbolic
from remat.adapter.tracing import FloorDiv
from remat.passes.fx.editing import evaluate, meta_from, pass_meta
from remat.passes.fx.nodes import is_getitem, val, viewed
from remat.passes.fx.shapes import Size, Symbols, as_size, shape_of
from remat.passes.tiling.rules import FILLS, aten, size_query
from remat.runtime.loops import Result

# These describe the original's whole value, so a tile must not inherit them.
VALUE_KEYS = ("eager_input_vals", "example_value", "tensor_meta", "unbacked_bindings", "val")


class Builder:
    """A builder fills an empty graph from an original one. It must be used inside `faking`."""

    def __init__(self, graph: fx.Graph, symbols: Symbols) -> None:
        self.graph = graph
        # This maps each original node to the new node, or tuple of nodes, that has its whole value.
        self.whole: dict[fx.Node, Any] = {}
        self._symbols = symbols
        self._sizes: dict[Size, fx.Node] = {}
        self._erasable: set[fx.Node] = set()
        self._prefix = "tile"
        self._meta = pass_meta(backward=False)

    @contextmanager
    def on_behalf_of(self, origin: fx.Node, suffix: str, backward: bool) -> Iterator[None]:
        """Nodes made inside are named after `origin`, and are reported under its module and source line."""
        previous = self._prefix, self._meta
        self._prefix = f"{suffix}_{origin.name}"
        self._meta = meta_from(origin, backward)
        try:
            yield
        finally:
            self._prefix, self._meta = previous

    def copy(self, node: fx.Node) -> None:
        """Copy a node that is not tiled into the new graph."""
        if size_query(node) is not None and node.args[0] not in self.whole:
            with self.on_behalf_of(node, "size", backward=False):
                self.whole[node] = self.size(size_query(node))
        elif is_getitem(node) and isinstance(self.whole[node.all_input_nodes[0]], tuple):
            self.whole[node] = self.whole[node.all_input_nodes[0]][node.args[1]]
        else:
            self.whole[node] = self._copy_as_it_is(node)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add an op. Symbolic sizes among its arguments become the nodes that compute them."""
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._as_argument)
        node = self.graph.create_node("call_function", target, args, kwargs, name=f"{self._prefix}_{_name(target)}")
        node.meta.update(self._meta, val=evaluate(node))
        self._erasable.add(node)
        return node

    def input(self, example: Any) -> fx.Node:
        first = next((node for node in self.graph.nodes if node.op != "placeholder"), None)
        with self.graph.inserting_before(first) if first else nullcontext():
            node = self.graph.placeholder(f"primals_{len(self.graph.find_nodes(op='placeholder')) + 1}")
        node.meta.update(pass_meta(backward=False), val=example)
        return node

    def empty(self, shape: Sequence[Size], like: Result) -> torch.Tensor:
        return torch.empty_permuted(self.numbers(shape), like.order, dtype=like.dtype, device=like.device)

    def numbers(self, sizes: Sequence[Size]) -> list[Any]:
        """Return `sizes` as the integers, symbolic or not, that fake tensors take."""
        return list(fx.map_arg(list(map(self._as_argument, sizes)), val))

    def number(self, node: fx.Node) -> Any:
        """Return the value of an original node that is not a tensor, as a constant or computed from the symbols."""
        if isinstance(val(node), torch.SymInt) and self._symbols.can_compute(as_size(val(node))):
            return self.size(as_size(val(node)))
        if not isinstance(val(node), Symbolic):
            return val(node)
        return self.call(node.target, *fx.map_arg(node.args, self.number))

    def unpack(self, node: fx.Node) -> list[fx.Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(node.meta["val"]))]

    def inherit(self, tile: fx.Node, original: fx.Node) -> None:
        """Make a new node count as a piece of `original`, with its checkpoint policy and its other marks."""
        tile.meta = {key: value for key, value in original.meta.items() if key not in VALUE_KEYS} | tile.meta

    def size(self, size: Size) -> fx.Node | int:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._symbols.inputs:
            return self.whole[self._symbols.inputs[size]]
        if size not in self._sizes:
            self._sizes[size] = self._compute(size)
            self._sizes[size].meta.update(pass_meta(backward=False))  # Either pass may come to use this size.
        return self._sizes[size]

    def reshape(self, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
        """Return a view if the strides allow one. Otherwise the copy is a node of its own, which the planner sees."""
        if shape_of(node) == tuple(shape):
            return node
        view = self.call(aten.reshape.default, node, list(shape))
        if viewed(view):
            return view
        return self.call(aten.reshape.default, self.contiguous(node), list(shape))

    def contiguous(self, node: fx.Node) -> fx.Node:
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def permute(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if node.meta["val"].dtype == dtype:
            return node
        return self.call(torch.ops.prims.convert_element_type.default, node, dtype)

    def finish(self) -> fx.Graph:
        for node in reversed(self.graph.nodes):
            if node in self._erasable and not node.users:
                self.graph.erase_node(node)
        return self.graph

    def _copy_as_it_is(self, node: fx.Node) -> fx.Node:
        copied = self.graph.node_copy(node, self.whole.__getitem__)
        aliases = viewed(node) is not None or is_getitem(node)
        if aliases and self._has_new_storage(node.all_input_nodes[0]):
            copied.meta["val"] = evaluate(copied)
        if node.users and (aliases or node.target in FILLS or size_query(node) is not None):
            self._erasable.add(copied)  # Its readers may all be tiled, and compute their own pieces of it.
        return copied

    def _has_new_storage(self, node: fx.Node) -> bool:
        return self.whole[node].meta.get("val") is not node.meta.get("val")

    def _as_argument(self, argument: Any) -> Any:
        # Factored, a flattened size reads as the product of its parts, which torch then need not prove.
        return self.size(sympy.factor_terms(argument)) if isinstance(argument, sympy.Expr) else argument

    def _compute(self, size: sympy.Expr) -> Any:
        if size.is_Pow:
            combine, terms = operator.mul, [size.base] * int(size.exp)
        elif isinstance(size, FloorDiv):
            combine, terms = operator.floordiv, list(size.args)
        else:
            combine, terms = operator.add if size.is_Add else operator.mul, list(size.args)
        return functools.reduce(functools.partial(self.call, combine), map(self.size, terms))


def _name(target: Any) -> str:
    return str(target.__name__).partition(".")[0].strip("_")
