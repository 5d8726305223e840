"""Finds the parts of a joint graph that can run in tiles of rows.

A region grows from a *seed*: a matrix product whose result has much longer rows than its input, as logits do. It takes
in every op that makes or reads such a *wide* value, in the forward and in the backward. So it ends at *narrow* values,
which can exist whole at little cost.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx

from remat.adapter.ops import written_arguments
from remat.passes.nodes import in_backward, is_getitem, is_random, is_scalar_expression, namespace, storage_root, viewed
from remat.passes.tiling.rows import RESULT, Rows, TiledOp, factors, follow
from remat.passes.tiling.rules import FILLS, MATMULS, TORCH_NAMESPACES, aten, operands_of, size_query
from remat.passes.tiling.sizes import Size, Symbols, as_size, memory_order, product, shape_of
from remat.runtime.embedding import ADD_ROWS

MIN_INNER_BYTES = 2**20  # tiling a smaller value saves too little to pay for the extra kernels and compile time
# How much larger a seed's result must be than its input, and the wide values than what leaves the region. Tiles that
# leave are live beside their concatenation, so with less than twice there is little to gain.
MIN_WIDENING = 2
# A value is still wide at more than this share of the seed's result, which may be split in two or three, as a fused
# gate and up projection is.
MOST_NARROW_SHARE = 1 / 4
FROM_NOTHING = (*FILLS, aten.expand.default)  # each tile makes its own piece of these


@dataclass(frozen=True)
class Axis:
    """One way to cut a region. Every value covers the positions from `start` to `end`; some reach further."""

    ops: dict[fx.Node, TiledOp]
    start: int
    end: Size
    length: Size  # in the seed


@dataclass(frozen=True)
class Loop:
    """A region's nodes in one pass. They run as an unrolled loop over the tiles, where the last of them was."""

    nodes: tuple[fx.Node, ...]
    backward: bool
    leaving: frozenset[fx.Node]  # those whose tiles are concatenated for a reader outside the region
    delayed: frozenset[fx.Node]  # untiled nodes between them that need their results, and so move after the loop


@dataclass(frozen=True)
class Region:
    product: fx.Node  # its seed
    axes: tuple[Axis, ...]
    loops: tuple[Loop, ...]
    whole: frozenset[fx.Node]  # not tiled in the forward, because the graph returns a wide value made from them
    derived: tuple[fx.Node, ...]  # those, and the forward's tiles that are made from them
    inner_bytes: int  # of the largest value that exists only in tiles
    edge_bytes: int  # of the largest narrow value that enters or leaves


class _Graph:
    """The order and the dependencies of the joint graph. Reading only a tensor's size is not a dependency."""

    def __init__(self, graph: fx.Graph, outputs: int, symbols: Symbols, frozen: Callable[[fx.Node], bool]) -> None:
        self.symbols = symbols
        self.frozen = frozen
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        results: list[object] = []
        fx.node.map_aggregate(self.nodes[-1].args[0], results.append)  # type: ignore[arg-type]
        self.returned = {node for node in results[:outputs] if isinstance(node, fx.Node)}
        self.mutated = {storage_root(written) for node in self.nodes for written in written_arguments(node)}
        self.backward: set[fx.Node] = set()
        for node in self.nodes:
            if in_backward(node) or not self.backward.isdisjoint(self.inputs(node)):
                self.backward.add(node)

    def inputs(self, node: fx.Node) -> list[fx.Node]:
        return [] if self._needs_only_a_shape(node) else node.all_input_nodes

    def readers(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if not self._needs_only_a_shape(user)]

    def in_order(self, nodes: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
        return tuple(sorted(nodes, key=self.position.__getitem__))

    def span(self, nodes: tuple[fx.Node, ...]) -> list[fx.Node]:
        return self.nodes[self.position[nodes[0]] : self.position[nodes[-1]] + 1] if nodes else []

    def downstream(self, sources: Iterable[fx.Node], within: Iterable[fx.Node]) -> set[fx.Node]:
        reached = set(sources)
        for node in within:
            if not reached.isdisjoint(self.inputs(node)):
                reached.add(node)
        return reached

    def upstream(self, sinks: Iterable[fx.Node], within: list[fx.Node]) -> set[fx.Node]:
        reached = set(sinks)
        for node in reversed(within):
            if node in reached:
                reached.update(self.inputs(node))
        return reached.intersection(within)

    def _needs_only_a_shape(self, node: fx.Node) -> bool:
        size = size_query(node)
        return size is not None and self.symbols.can_compute(size)


class _Growth:
    """One attempt to grow a region from a seed, along one axis."""

    def __init__(self, graph: _Graph, seed: fx.Node, rows: Rows) -> None:
        self.graph = graph
        self.seed = seed
        self.rows = rows
        self.ops: dict[fx.Node, TiledOp] = {}
        self.wide: set[fx.Node] = set()
        self.shorter_axes: list[Rows] = []  # to try instead, if a reshape split this one
        elements = graph.symbols.elements
        self._narrow_elements = max(elements(_rows_operand(seed)), int(elements(seed) * MOST_NARROW_SHARE))

    def region(self) -> Region | None:
        self._spread()
        if self.shorter_axes or not self.ops or not all(map(self._close_gaps, (False, True))):
            return None
        whole = self._whole()
        loops = [self._loop(backward, whole) for backward in (False, True)]
        axis = self._axis()
        if axis is None or not self._operands_agree() or not all(self._can_run(loop) for loop in loops):
            return None
        inner_bytes = self._largest(node for node in self.wide - whole if not viewed(node))
        if inner_bytes < MIN_INNER_BYTES or any(self._bytes_leaving(s) * MIN_WIDENING > inner_bytes for s in loops):
            return None
        if not loops[1].delayed.isdisjoint(loops[0].nodes) or not loops[0].delayed.isdisjoint(loops[1].nodes):
            return None
        used = tuple(loop for loop in loops if loop.nodes)
        edge_bytes = self._largest(node for node in self._edge(loops) if not self._is_large(node))
        return Region(self.seed, (axis,), used, frozenset(whole), self._derived(whole), inner_bytes, edge_bytes)

    def _spread(self) -> None:
        pending = [(self.seed, RESULT, self.rows)]
        while pending and not self.shorter_axes:
            node, value, rows = pending.pop()
            if node not in self.ops and self._admit(node, value, rows):
                pending.extend(self._neighbours(node))

    def _admit(self, node: fx.Node, value: int, rows: Rows) -> bool:
        if node.op != "call_function" or self.graph.frozen(node):
            return False
        if not all(self.graph.symbols.can_compute(size) for size in shape_of(node)):
            return False
        op = follow(node, value, rows)
        if op is not None:
            self.ops[node] = op
        elif rows.length == self.rows.length:
            self.shorter_axes = [self._within_seed(factor) for factor in factors(node, value, rows)]
        return op is not None

    def _within_seed(self, factor: Rows) -> Rows:
        outer, inner = product([self.rows.outer, factor.outer]), product([self.rows.inner, factor.inner])
        return replace(self.rows, length=factor.length, outer=outer, inner=inner)

    def _neighbours(self, node: fx.Node) -> Iterator[tuple[fx.Node, int, Rows]]:
        op = self.ops[node]
        for operand, rows in zip(operands_of(node), op.operands):
            if rows and self._is_large(operand) and operand.target not in FROM_NOTHING:
                yield operand, RESULT, rows
        if op.result and (self._is_large(node) or self._is_view_of_large(node)):
            self.wide.add(node)
            for reader in self.graph.readers(node):
                yield reader, operands_of(reader).index(node), op.result

    def _is_large(self, node: fx.Node) -> bool:
        """Several results count as large too: only the `getitem`s that follow them can leave a region."""
        return _has_several_results(node) or self.graph.symbols.elements(node) > self._narrow_elements

    def _is_view_of_large(self, node: fx.Node) -> bool:
        return viewed(node) is not None and self._is_large(storage_root(node))

    def _members(self, backward: bool) -> tuple[fx.Node, ...]:
        return self.graph.in_order(node for node in self.ops if (node in self.graph.backward) == backward)

    def _close_gaps(self, backward: bool) -> bool:
        """Takes in the narrow values that lead from the region back into it, such as a softmax's row maximum."""
        members = self._members(backward)
        span = self.graph.span(members)
        between = self.graph.downstream(members, span) & self.graph.upstream(members, span)
        return all(self._admit_from_operand(node) for node in self.graph.in_order(between.difference(self.ops)))

    def _admit_from_operand(self, node: fx.Node) -> bool:
        for value, operand in enumerate(operands_of(node)):
            rows = self.ops[operand].result if operand in self.ops else None
            if rows:
                return self._admit(node, value, rows)
        return False

    def _operands_agree(self) -> bool:
        return all(
            self._can_supply(operand, rows, node)
            for node, op in self.ops.items()
            for operand, rows in zip(operands_of(node), op.operands)
        )

    def _can_supply(self, operand: fx.Node, rows: Rows | None, reader: fx.Node) -> bool:
        if operand not in self.ops:
            computable = all(self.graph.symbols.can_compute(size) for size in shape_of(operand))
            return computable and not _has_several_results(operand) and storage_root(operand) not in self.graph.mutated
        made = self.ops[operand].result
        if made is None:  # a sum over the rows is complete only after the last tile of its pass
            return rows is None and reader in self.graph.backward and operand not in self.graph.backward
        return made == rows

    def _whole(self) -> set[fx.Node]:
        """The forward's nodes that lead to a wide value which the graph returns."""
        returned = self.wide & self.graph.returned
        whole = self.graph.upstream(returned, self.graph.span(self._members(backward=False)))
        other_results = (user for node in whole for user in node.users if is_getitem(user))
        return whole.union(other_results).intersection(self.ops)

    def _derived(self, whole: set[fx.Node]) -> tuple[fx.Node, ...]:
        forward = self._members(backward=False)
        derived = self.graph.downstream(whole, forward)
        return tuple(node for node in forward if node in derived and self.ops[node].result)

    def _loop(self, backward: bool, whole: set[fx.Node]) -> Loop:
        nodes = tuple(node for node in self._members(backward) if node not in whole)
        with_rows = (node for node in nodes if self.ops[node].result)
        leaving = (node for node in with_rows if not self.ops.keys() >= set(self.graph.readers(node)))
        delayed = self.graph.downstream(nodes, self.graph.span(nodes)).difference(nodes)
        return Loop(nodes, backward, frozenset(leaving), frozenset(delayed))

    def _can_run(self, loop: Loop) -> bool:
        return (
            not any(map(_must_not_move, loop.delayed))
            and not any(written_arguments(node) for node in self.graph.span(loop.nodes))
            and all(self._can_join(node) for node in loop.leaving)
        )

    def _can_join(self, node: fx.Node) -> bool:
        return node not in self.wide and not _has_several_results(node) and memory_order(node.meta["val"]) is not None

    def _bytes_leaving(self, loop: Loop) -> int:
        """For the backward only the largest counts, since it often gives several gradients of one input to add up."""
        sizes = [self.graph.symbols.bytes(node) for node in loop.leaving]
        return max(sizes, default=0) if loop.backward else sum(sizes)

    def _edge(self, loops: list[Loop]) -> Iterator[fx.Node]:
        """The values with rows that enter or leave the region."""
        for loop in loops:
            yield from loop.leaving
        for node, op in self.ops.items():
            operands = zip(operands_of(node), op.operands)
            yield from (operand for operand, rows in operands if rows and operand not in self.ops)

    def _largest(self, nodes: Iterable[fx.Node]) -> int:
        return max(map(self.graph.symbols.bytes, nodes), default=0)

    def _axis(self) -> Axis | None:
        """The stretch of the axis that every value covers, though slices shift and shorten some."""
        every = {rows for op in self.ops.values() for rows in (*op.operands, op.result) if rows}
        overhangs = [as_size(rows.start + rows.length - self.rows.length) for rows in every]
        if not all(isinstance(overhang, int) for overhang in overhangs):
            return None
        start, end = max(rows.start for rows in every), as_size(self.rows.length + min(overhangs))
        shared = as_size(end - start)
        # A symbolic length is known not to be negative only if some value has it.
        if not (shared > 0 if isinstance(shared, int) else any(rows.length == shared for rows in every)):
            return None
        return Axis(self.ops, start, end, self.rows.length)


def find_regions(graph: fx.Graph, outputs: int, symbols: Symbols, frozen: Callable[[fx.Node], bool]) -> list[Region]:
    """Regions that share no node and can all be tiled at once. The first `outputs` results are the forward's."""
    seeds = [node for node in graph.nodes if _widens(node, symbols)]
    if not seeds:
        return []
    facts = _Graph(graph, outputs, symbols, frozen)
    regions = []
    visited: set[fx.Node] = set()
    taken: set[fx.Node] = set()
    delayed: set[fx.Node] = set()
    for seed in seeds:
        region = None if seed in visited or seed in facts.backward else _grow(facts, seed, visited)
        if region is None:
            continue
        members = region.axes[0].ops.keys()
        moves = {node for loop in region.loops for node in loop.delayed}
        # Two loops that each wait for the other could not be put in any order.
        if members.isdisjoint(taken) and members.isdisjoint(delayed) and moves.isdisjoint(taken):
            regions.append(region)
            taken.update(members)
            delayed.update(moves)
    return regions


def _grow(graph: _Graph, seed: fx.Node, visited: set[fx.Node]) -> Region | None:
    """The region of `seed` with every axis along which it can be cut, outermost first."""
    shape = shape_of(seed)
    pending = [Rows(len(shape) - 2, shape[-2])]
    found = []
    while pending:
        growth = _Growth(graph, seed, pending.pop())
        region = growth.region()
        visited.update(growth.wide)
        pending.extend(reversed(growth.shorter_axes))
        if region is not None:
            found.append(region)
    if not found:
        return None
    longest = max(found, key=lambda region: graph.symbols.planned(region.axes[0].length))
    alike = [region.axes[0] for region in found if replace(region, axes=longest.axes) == longest]
    return replace(longest, axes=tuple(alike))


def _widens(node: fx.Node, symbols: Symbols) -> bool:
    if node.target not in MATMULS or not all(symbols.can_compute(size) for size in shape_of(node)):
        return False
    elements = symbols.elements(node)
    could_be_large = elements * torch.float64.itemsize >= MIN_INNER_BYTES
    return could_be_large and elements >= MIN_WIDENING * symbols.elements(_rows_operand(node))


def _rows_operand(matmul: fx.Node) -> fx.Node:
    return operands_of(matmul)[-2]


def _has_several_results(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (tuple, list))


def _must_not_move(node: fx.Node) -> bool:
    """Random ops, collectives and effects depend on their order, and any op from outside torch might."""
    return is_random(node) or not (
        namespace(node) in TORCH_NAMESPACES or node.target is ADD_ROWS or is_getitem(node) or is_scalar_expression(node)
    )
