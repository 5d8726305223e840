"""Tiling asks here which nodes of a joint graph depend on which."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from torch import fx

from remat.adapter.ops import op_name, written_arguments
from remat.passes.analysis.drift import SEEDED
from remat.passes.fx.nodes import HOISTED, in_backward, is_random, is_tensor, storage_root, val
from remat.passes.fx.shapes import Symbols, shape_of
from remat.passes.tiling.rules import FROM_NOTHING, MATMULS, TRANSPOSES, operands_of, size_query


class Dependencies:
    """The order and the dependencies of the joint graph. Reading only a tensor's size is not a dependency."""

    def __init__(self, graph: fx.Graph, outputs: int, symbols: Symbols, frozen: Callable[[fx.Node], bool]) -> None:
        self.symbols = symbols
        self.frozen = frozen
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self._size_queries = {
            n for n in self.nodes if (size := size_query(n)) is not None and symbols.can_compute(size)
        }
        self._inputs = {node: [] if node in self._size_queries else node.all_input_nodes for node in self.nodes}
        results: list[object] = []
        fx.node.map_aggregate(self.nodes[-1].args[0], results.append)  # type: ignore[arg-type]
        self.returned = {node for node in results[:outputs] if isinstance(node, fx.Node)}
        self.mutated = {storage_root(written) for node in self.nodes for written in written_arguments(node)}
        self.backward: set[fx.Node] = set()
        for node in self.nodes:
            if in_backward(node) or not self.backward.isdisjoint(self.inputs(node)):
                self.backward.add(node)

    @cached_property
    def from_floats(self) -> set[fx.Node]:
        """Return the nodes that depend on a floating-point input or on a random number."""
        inputs = (node for node in self.nodes if node.op == "placeholder" and is_tensor(node))
        draws = (node for node in self.nodes if is_random(node) or op_name(node.target) in SEEDED)
        return self.downstream([*(node for node in inputs if val(node).is_floating_point()), *draws], self.nodes)

    def gradients_of(self, product: fx.Node) -> list[fx.Node]:
        """Return the nodes that hold the gradient of a matrix product's result, as its backward's products read it.

        A gradient that is only a fill or a broadcast is left out.
        """
        found = []
        for operand in (n for other in self._backward_products[product.meta.get("seq_nr")] for n in operands_of(other)):
            while operand.target in TRANSPOSES:
                operand = operand.all_input_nodes[0]
            if (
                self._is_a_gradient(operand)
                and shape_of(operand) == shape_of(product)
                and operand.target not in FROM_NOTHING
            ):
                found.append(operand)
        return found if product.target in MATMULS else []

    @cached_property
    def _backward_products(self) -> defaultdict[int | None, list[fx.Node]]:
        """Return the backward's matrix products, by autograd's number for the forward op that each belongs to."""
        products = defaultdict[int | None, list[fx.Node]](list)
        for node in self.nodes:
            if node.target in MATMULS and self._is_a_gradient(node) and "seq_nr" in node.meta:
                products[node.meta["seq_nr"]].append(node)
        return products

    def _is_a_gradient(self, node: fx.Node) -> bool:
        return node in self.backward or HOISTED in node.meta

    def may_remake(self, node: fx.Node) -> bool:
        """Return whether each tile may compute its own piece of `node`.

        A float that is computed again may differ in its last bit. That is harmless in a gradient, which nothing
        compares, so the backward's nodes qualify even if they depend on floats.
        """
        return (node in self.backward or node not in self.from_floats) and not self.frozen(node)

    def inputs(self, node: fx.Node) -> list[fx.Node]:
        return self._inputs[node]

    def readers(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user not in self._size_queries]

    def in_order(self, nodes: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
        return tuple(sorted(nodes, key=self.position.__getitem__))

    def span(self, nodes: tuple[fx.Node, ...]) -> list[fx.Node]:
        return self.nodes[self.position[nodes[0]] : self.position[nodes[-1]] + 1] if nodes else []

    def downstream(self, sources: Iterable[fx.Node], within: Iterable[fx.Node]) -> set[fx.Node]:
        reached = set(sources)
        for node in within:
            if not reached.isdisjoint(self._inputs[node]):
                reached.add(node)
        return reached

    def upstream(self, sinks: Iterable[fx.Node], within: list[fx.Node]) -> set[fx.Node]:
        reached = set(sinks)
        for node in reversed(within):
            if node in reached:
                reached.update(self.inputs(node))
        return reached.intersection(within)
