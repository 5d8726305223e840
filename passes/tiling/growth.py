"""Grows a region from a *seed*: an op whose result has much longer rows than its inputs, as logits do.

The region takes in every op that makes or reads such a *wide* value, in the forward and in the backward. So it ends at
*narrow* values, which can exist whole at little cost.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import fx

from remat.adapter.ops import op_name, written_arguments
from remat.passes.drift import CASTS, SEEDED
from remat.passes.nodes import (
    is_getitem,
    is_random,
    is_scalar_expression,
    is_tensor,
    namespace,
    producer,
    storage_root,
    val,
    viewed,
)
from remat.passes.shapes import as_size, memory_order, product, shape_of, tensor_of
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.masks import mask_ops
from remat.passes.tiling.regions import Axis, Loop, Obstacle, Region
from remat.passes.tiling.rows import RESULT, Rows, TiledOp, factors, follow
from remat.passes.tiling.rules import FROM_NOTHING, RESHAPES, TORCH_NAMESPACES, operands_of, rule_of
from remat.runtime.embedding import ADD_ROWS

MIN_INNER_BYTES = 2**20  # tiling a smaller value saves too little to pay for the extra kernels and compile time
# How much larger a seed's result must be than its input, and the wide values than what leaves the region. Tiles that
# leave are live beside their concatenation, so with less than twice there is little to gain.
MIN_WIDENING = 2
MIXES_ROWS = "mixes the rows"
UNEVEN = "has rows that later ops slice unevenly"
MUST_NOT_MOVE = "has an effect, so tiles cannot be moved across it"


class _Stopped(Exception):
    def __init__(self, nodes: Iterable[fx.Node], reason: str = "") -> None:
        self.nodes, self.reason = list(nodes), reason


class Growth:
    """One attempt, along one axis. Values of up to `narrow_elements` are narrow."""

    def __init__(self, graph: Dependencies, seed: fx.Node, rows: Rows, narrow_elements: int) -> None:
        self.graph, self.seed, self.rows, self._narrow_elements = graph, seed, rows, narrow_elements
        self.ops: dict[fx.Node, TiledOp] = {}
        self.wide: set[fx.Node] = set()
        self.shorter_axes: list[Rows] = []  # to try instead, if a reshape split this one

    def region(self) -> Region | Obstacle | None:
        """None if there is nothing to gain."""
        self._spread()
        if self.shorter_axes or not self.ops:
            return None
        try:
            return self._region()
        except _Stopped as stopped:
            nodes = self.graph.in_order({*map(producer, stopped.nodes)})
            return Obstacle(self.seed, nodes, stopped.reason or self._why_refused(nodes[0]))

    def _region(self) -> Region | None:
        if refused := [reader for node in self.wide for reader in self.graph.readers(node) if self._is_out(reader)]:
            raise _Stopped(refused)
        for backward in (False, True):
            self._close_gaps(backward)
        self._check_operands()
        whole = self._whole()
        loops = [self._loop(backward, whole) for backward in (False, True)]
        for loop in loops:
            self._check_order(loop)
        inner_bytes = self._largest(node for node in self.wide - whole if not viewed(node))
        elements = self.graph.symbols.elements
        inner = max(map(elements, self.wide - whole), default=0)
        if inner_bytes < MIN_INNER_BYTES or any(self._elements_leaving(loop) * MIN_WIDENING > inner for loop in loops):
            return None
        if not loops[1].delayed.isdisjoint(loops[0].nodes) or not loops[0].delayed.isdisjoint(loops[1].nodes):
            return None
        used = tuple(loop for loop in loops if loop.nodes)
        remade = mask_ops(self.graph, self._entering())
        edge = {node for node, _ in self._entering()}.union(*(loop.leaving for loop in loops)) - remade
        made_whole = self.graph.in_order({producer(storage_root(node)) for node in edge if self._is_large(node)})
        return Region(
            self.seed,
            (self._axis(),),
            used,
            frozenset(whole),
            inner_bytes,
            self._largest(node for node in edge if not self._is_large(node)),
            product(shape_of(self.seed)[:-1]),
            remade,
            tuple(Obstacle(node, (node,), self._why_refused(node)) for node in made_whole if _has_no_rule(node)),
        )

    def _is_out(self, node: fx.Node) -> bool:
        if node.op == "output":
            return not self.graph.returned.issuperset(self.wide.intersection(node.all_input_nodes))
        return node not in self.ops

    def _why_refused(self, node: fx.Node) -> str:
        if node.op == "output":
            return "returns its gradient"
        if self.graph.frozen(node):
            return "matches a `keep` pattern"
        if is_random(node):
            return "draws random numbers"
        if self._depends_on_data(node):
            return "has a size or a number that depends on data"
        return MIXES_ROWS if node in self.ops or not _has_no_rule(node) else "is not known to work row by row"

    def _spread(self) -> None:
        pending = [(self.seed, RESULT, self.rows)]
        while pending and not self.shorter_axes:
            node, value, rows = pending.pop()
            if node not in self.ops and self._admit(node, value, rows):
                pending.extend(self._neighbours(node))

    def _admit(self, node: fx.Node, value: int, rows: Rows) -> bool:
        if node.op != "call_function" or self.graph.frozen(node):
            return False
        if self._depends_on_data(node):
            return False
        op = follow(node, value, rows)
        if op is not None:
            self.ops[node] = op
        elif rows.length == self.rows.length:
            self.shorter_axes = [self._within_seed(factor) for factor in factors(node, value, rows)]
        return op is not None

    def _depends_on_data(self, node: fx.Node) -> bool:
        symbols, numbers = self.graph.symbols, [n for n in node.all_input_nodes if tensor_of(n) is None]
        return not (all(map(symbols.can_compute, shape_of(node))) and all(map(symbols.can_compute_number, numbers)))

    def _within_seed(self, factor: Rows) -> Rows:
        outer, inner = product([self.rows.outer, factor.outer]), product([self.rows.inner, factor.inner])
        return replace(self.rows, length=factor.length, outer=outer, inner=inner)

    def _neighbours(self, node: fx.Node) -> Iterator[tuple[fx.Node, int, Rows]]:
        op = self.ops[node]
        for operand, rows in zip(operands_of(node), op.operands):
            if rows and self._is_large(operand) and operand.target not in FROM_NOTHING and not _is_random_mask(operand):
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

    def _close_gaps(self, backward: bool) -> None:
        """Takes in the narrow values that lead from the region back into it, such as a softmax's row maximum."""
        members = self._members(backward)
        span = self.graph.span(members)
        between = self.graph.downstream(members, span) & self.graph.upstream(members, span)
        gap = self.graph.in_order(between.difference(self.ops))
        for node in gap:
            if not self._admit_from_operand(node):
                totals = [operand for operand in operands_of(node) if self._is_total(operand)]
                raise _Stopped(totals or [node, *filter(_has_no_rule, gap)])

    def _is_total(self, node: fx.Node) -> bool:
        return node in self.ops and self.ops[node].result is None

    def _admit_from_operand(self, node: fx.Node) -> bool:
        for value, operand in enumerate(operands_of(node)):
            rows = self.ops[operand].result if operand in self.ops else None
            if rows:
                return self._admit(node, value, rows)
        return False

    def _check_operands(self) -> None:
        for node, op in self.ops.items():
            for operand, rows in zip(operands_of(node), op.operands):
                if not self._can_supply(operand, rows, node):
                    reason = MIXES_ROWS if operand in self.ops else "reads a value that cannot be cut"
                    raise _Stopped([operand if self._is_total(operand) else node], reason)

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

    def _loop(self, backward: bool, whole: set[fx.Node]) -> Loop:
        nodes = tuple(node for node in self._members(backward) if node not in whole)
        with_rows = (node for node in nodes if self.ops[node].result)
        leaving = (node for node in with_rows if not self.ops.keys() >= set(self.graph.readers(node)))
        delayed = self.graph.downstream(nodes, self.graph.span(nodes)).difference(nodes)
        return Loop(nodes, backward, frozenset(leaving), frozenset(delayed))

    def _check_order(self, loop: Loop) -> None:
        if effects := [*filter(_must_not_move, loop.delayed), *filter(written_arguments, self.graph.span(loop.nodes))]:
            raise _Stopped(effects, MUST_NOT_MOVE)
        for node in loop.leaving:
            if node in self.wide or _has_several_results(node) or memory_order(val(node)) is None:
                raise _Stopped([node], "has a result whose tiles cannot be joined")

    def _elements_leaving(self, loop: Loop) -> int:
        """For the backward only the largest counts, since it often gives several gradients of one input to add up."""
        sizes = list(map(self.graph.symbols.elements, loop.leaving))
        return max(sizes, default=0) if loop.backward else sum(sizes)

    def _entering(self) -> Iterator[tuple[fx.Node, Rows]]:
        for node, op in self.ops.items():
            operands = zip(operands_of(node), op.operands)
            yield from ((operand, rows) for operand, rows in operands if rows and operand not in self.ops)

    def _largest(self, nodes: Iterable[fx.Node]) -> int:
        return max(map(self.graph.symbols.bytes, nodes), default=0)

    def _axis(self) -> Axis:
        """The stretch of the axis that every value covers, though slices shift and shorten some."""
        every = {rows for op in self.ops.values() for rows in (*op.operands, op.result) if rows}
        overhangs = [as_size(rows.start + rows.length - self.rows.length) for rows in every]
        if not all(isinstance(overhang, int) for overhang in overhangs):
            raise _Stopped([self.seed], UNEVEN)
        start, end = max(rows.start for rows in every), as_size(self.rows.length + min(overhangs))
        shared = as_size(end - start)
        # A symbolic length is known not to be negative only if some value has it.
        if not (shared > 0 if isinstance(shared, int) else any(rows.length == shared for rows in every)):
            raise _Stopped([self.seed], UNEVEN)
        return Axis(self.ops, start, end, self.rows.length)


def _has_no_rule(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target not in RESHAPES and not rule_of(node)


def _has_several_results(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (tuple, list))


def _is_random_mask(node: fx.Node) -> bool:
    """Dropout's numbers are drawn whole, to be the same. Of them, only the mask is then held, and cut."""
    operands = operands_of(node)
    return (
        is_tensor(node)
        and val(node).dtype is torch.bool
        and len(operands) == 1
        and op_name(_uncast(operands[0]).target) in SEEDED
    )


def _uncast(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if op_name(node.target) in CASTS else node


def _must_not_move(node: fx.Node) -> bool:
    """Random ops, collectives and effects depend on their order, and any op from outside torch might."""
    return is_random(node) or not (
        namespace(node) in TORCH_NAMESPACES or node.target is ADD_ROWS or is_getitem(node) or is_scalar_expression(node)
    )
