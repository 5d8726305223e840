"""Finds the parts of a joint graph that can run in tiles of rows.

A region grows from a matrix product that widens its rows. It takes in every op that makes or reads a wide value, in the
forward and in the backward, and so it ends at narrow values: those can exist whole at little cost.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx

from remat.adapter.ops import written_arguments
from remat.passes.nodes import in_backward, is_getitem, is_random, is_scalar_expression, namespace, storage_root, viewed
from remat.passes.tiling.rows import RESULT, Rows, Step, factors, follow
from remat.passes.tiling.rules import FILLS, MATMULS, TORCH_NAMESPACES, aten, operands_of, size_query
from remat.passes.tiling.sizes import Size, Symbols, as_size, memory_order, product, shape_of, tensor_of

MIN_INNER_BYTES = 2**20
MIN_WIDENING = 2  # of the first product's result over its input, and of the inner values over what leaves a pass
FROM_NOTHING = (*FILLS, aten.expand.default)  # each tile makes its own piece of these


@dataclass(frozen=True)
class Axis:
    """One way to cut a region. Every value covers the positions from `start` to `end`; some reach further."""

    steps: dict[fx.Node, Step]
    start: int
    end: Size
    length: Size  # of the first product


@dataclass(frozen=True)
class Stage:
    """The nodes of one pass that run together, tile after tile, in the place of the last of them."""

    nodes: tuple[fx.Node, ...]
    backward: bool
    leaving: frozenset[fx.Node]  # those whose tiles are concatenated for a reader outside the region
    delayed: frozenset[fx.Node]  # other nodes among them that need their results, and so have to move after them


@dataclass(frozen=True)
class Region:
    product: fx.Node  # the matrix product that it grew from
    axes: tuple[Axis, ...]
    stages: tuple[Stage, ...]
    whole: frozenset[fx.Node]  # not tiled in the forward, because the graph returns a wide value made from them
    repeated: tuple[fx.Node, ...]  # what the backward's tiles compute again, so as not to read that value
    inner_bytes: int  # of the largest value that exists only in tiles
    edge_bytes: int  # of the largest narrow value that enters or leaves


class _Graph:
    """What the search asks about the joint graph."""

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
    """One attempt to grow a region from a product, along one axis."""

    def __init__(self, graph: _Graph, seed: fx.Node, rows: Rows) -> None:
        self.graph = graph
        self.seed = seed
        self.rows = rows
        self.steps: dict[fx.Node, Step] = {}
        self.wide: set[fx.Node] = set()
        self.shorter_axes: list[Rows] = []  # to try instead, if a reshape split this one
        elements = graph.symbols.elements
        # The quarter leaves room for a product that is split in two or three, as in a fused gate and up projection.
        self._narrow_elements = max(elements(_rows_operand(seed)), elements(seed) // 4)

    def region(self) -> Region | None:
        self._spread()
        if self.shorter_axes or not self.steps or not all(map(self._close_gaps, (False, True))):
            return None
        whole = self._whole()
        stages = [self._stage(backward, whole) for backward in (False, True)]
        axis = self._axis()
        if axis is None or not self._operands_agree() or not all(self._can_run(stage) for stage in stages):
            return None
        if whole and any(map(self._compares_floats, stages[1].nodes)):
            return None  # a product that is repeated in tiles can round differently from the whole one
        inner_bytes = self._largest(node for node in self.wide - whole if not viewed(node))
        if inner_bytes < MIN_INNER_BYTES or any(self._bytes_leaving(s) * MIN_WIDENING > inner_bytes for s in stages):
            return None
        if not stages[1].delayed.isdisjoint(stages[0].nodes) or not stages[0].delayed.isdisjoint(stages[1].nodes):
            return None
        used = tuple(stage for stage in stages if stage.nodes)
        edge_bytes = self._largest(node for node in self._edge(stages) if not self._is_large(node))
        return Region(self.seed, (axis,), used, frozenset(whole), self._repeated(whole), inner_bytes, edge_bytes)

    def _spread(self) -> None:
        pending = [(self.seed, RESULT, self.rows)]
        while pending and not self.shorter_axes:
            node, value, rows = pending.pop()
            if node not in self.steps and self._admit(node, value, rows):
                pending.extend(self._neighbours(node))

    def _admit(self, node: fx.Node, value: int, rows: Rows) -> bool:
        if node.op != "call_function" or self.graph.frozen(node):
            return False
        if not all(self.graph.symbols.can_compute(size) for size in shape_of(node)):
            return False
        step = follow(node, value, rows)
        if step is not None:
            self.steps[node] = step
        elif rows.length == self.rows.length:
            self.shorter_axes = [self._within_seed(factor) for factor in factors(node, value, rows)]
        return step is not None

    def _within_seed(self, factor: Rows) -> Rows:
        outer, inner = product([self.rows.outer, factor.outer]), product([self.rows.inner, factor.inner])
        return replace(self.rows, length=factor.length, outer=outer, inner=inner)

    def _neighbours(self, node: fx.Node) -> Iterator[tuple[fx.Node, int, Rows]]:
        step = self.steps[node]
        for operand, rows in zip(operands_of(node), step.operands):
            if rows and self._is_large(operand) and operand.target not in FROM_NOTHING:
                yield operand, RESULT, rows
        if step.result and (self._is_large(node) or self._is_view_of_large(node)):
            self.wide.add(node)
            for reader in self.graph.readers(node):
                yield reader, operands_of(reader).index(node), step.result

    def _is_large(self, node: fx.Node) -> bool:
        """Several results count as large too: only the `getitem`s that follow them can leave a region."""
        return _has_several_results(node) or self.graph.symbols.elements(node) > self._narrow_elements

    def _is_view_of_large(self, node: fx.Node) -> bool:
        return viewed(node) is not None and self._is_large(storage_root(node))

    def _members(self, backward: bool) -> tuple[fx.Node, ...]:
        return self.graph.in_order(node for node in self.steps if (node in self.graph.backward) == backward)

    def _close_gaps(self, backward: bool) -> bool:
        """Takes in the narrow values that lead from the region back into it, such as a softmax's row maximum."""
        members = self._members(backward)
        span = self.graph.span(members)
        between = self.graph.downstream(members, span) & self.graph.upstream(members, span)
        return all(self._admit_from_operand(node) for node in self.graph.in_order(between.difference(self.steps)))

    def _admit_from_operand(self, node: fx.Node) -> bool:
        for value, operand in enumerate(operands_of(node)):
            rows = self.steps[operand].result if operand in self.steps else None
            if rows:
                return self._admit(node, value, rows)
        return False

    def _operands_agree(self) -> bool:
        return all(
            self._can_supply(operand, rows, node)
            for node, step in self.steps.items()
            for operand, rows in zip(operands_of(node), step.operands)
        )

    def _can_supply(self, operand: fx.Node, rows: Rows | None, reader: fx.Node) -> bool:
        if operand not in self.steps:
            computable = all(self.graph.symbols.can_compute(size) for size in shape_of(operand))
            return computable and not _has_several_results(operand) and storage_root(operand) not in self.graph.mutated
        made = self.steps[operand].result
        if made is None:  # a sum over the rows is complete only after the last tile of its pass
            return rows is None and reader in self.graph.backward and operand not in self.graph.backward
        return made == rows

    def _whole(self) -> set[fx.Node]:
        returned = self.wide & self.graph.returned
        whole = self.graph.upstream(returned, self.graph.span(self._members(backward=False)))
        other_results = (user for node in whole for user in node.users if is_getitem(user))
        return whole.union(other_results).intersection(self.steps)

    def _repeated(self, whole: set[fx.Node]) -> tuple[fx.Node, ...]:
        forward = self._members(backward=False)
        derived = self.graph.downstream(whole, forward)
        return tuple(node for node in forward if node in derived and self.steps[node].result)

    def _compares_floats(self, node: fx.Node) -> bool:
        """As the backward of `amax` does, to find the maximum again in a value that it expects to the last bit."""
        operands = zip(operands_of(node), self.steps[node].operands)
        floats = sum(bool(rows) and _dtype(operand).is_floating_point for operand, rows in operands)
        return _dtype(node) == torch.bool and floats > 1

    def _stage(self, backward: bool, whole: set[fx.Node]) -> Stage:
        nodes = tuple(node for node in self._members(backward) if node not in whole)
        with_rows = (node for node in nodes if self.steps[node].result)
        leaving = (node for node in with_rows if not self.steps.keys() >= set(self.graph.readers(node)))
        delayed = self.graph.downstream(nodes, self.graph.span(nodes)).difference(nodes)
        return Stage(nodes, backward, frozenset(leaving), frozenset(delayed))

    def _can_run(self, stage: Stage) -> bool:
        return (
            not any(map(_must_keep_its_place, stage.delayed))
            and not any(written_arguments(node) for node in self.graph.span(stage.nodes))
            and all(self._can_join(node) for node in stage.leaving)
        )

    def _can_join(self, node: fx.Node) -> bool:
        return node not in self.wide and not _has_several_results(node) and memory_order(node.meta["val"]) is not None

    def _bytes_leaving(self, stage: Stage) -> int:
        """Over the backward, the largest: its results are the gradients of the inputs, often several for each."""
        sizes = [self.graph.symbols.bytes(node) for node in stage.leaving]
        return max(sizes, default=0) if stage.backward else sum(sizes)

    def _edge(self, stages: list[Stage]) -> Iterator[fx.Node]:
        for stage in stages:
            yield from stage.leaving
        for node, step in self.steps.items():
            operands = zip(operands_of(node), step.operands)
            yield from (operand for operand, rows in operands if rows and operand not in self.steps)

    def _largest(self, nodes: Iterable[fx.Node]) -> int:
        return max(map(self.graph.symbols.bytes, nodes), default=0)

    def _axis(self) -> Axis | None:
        every = {rows for step in self.steps.values() for rows in (*step.operands, step.result) if rows}
        overhangs = [as_size(rows.start + rows.length - self.rows.length) for rows in every]
        if not all(isinstance(overhang, int) for overhang in overhangs):
            return None
        start, end = max(rows.start for rows in every), as_size(self.rows.length + min(overhangs))
        shared = as_size(end - start)
        # A symbolic length is known not to be negative only if some value has it.
        if not (shared > 0 if isinstance(shared, int) else any(rows.length == shared for rows in every)):
            return None
        return Axis(self.steps, start, end, self.rows.length)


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
        members = region.axes[0].steps.keys()
        moves = {node for stage in region.stages for node in stage.delayed}
        # Two stages that each wait for the other could not be put in any order.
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


def _dtype(node: fx.Node) -> torch.dtype:
    tensor = tensor_of(node)
    assert tensor is not None
    return tensor.dtype


def _must_keep_its_place(node: fx.Node) -> bool:
    """Random ops, collectives and effects depend on their order, and any op from outside torch might."""
    return is_random(node) or not (
        namespace(node) in TORCH_NAMESPACES or is_getitem(node) or is_scalar_expression(node)
    )
