"""A region grows from a *seed*: an op whose result has much longer rows than its inputs, as logits do.

The region takes in every op that makes or reads such a *wide* value, in the forward and in the backward. So it ends at
*narrow* values, which can exist whole at little cost.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import sympy
import torch
from torch import fx

from remat.adapter.ops import op_name, written_arguments
from remat.passes.analysis.drift import CASTS, SEEDED
from remat.passes.fx.nodes import (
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
from remat.passes.fx.shapes import Size, as_size, memory_order, product, shape_of, tensor_of
from remat.passes.tiling.decompose import is_replaceable
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.halos import coarsening, follow_with_halo, relation_of
from remat.passes.tiling.masks import mask_ops
from remat.passes.tiling.regions import Axis, Loop, Obstacle, Region
from remat.passes.tiling.rows import RESULT, Rows, TiledOp, factors, follow
from remat.passes.tiling.rules import (
    BY_LISTS,
    FILLS,
    FROM_NOTHING,
    GROUPED,
    RESHAPES,
    TORCH_NAMESPACES,
    WINDOWS,
    compares_floats,
    feature_dim,
    is_pointwise,
    operands_of,
    rule_of,
)
from remat.passes.tiling.scatters import sums_of_scatters
from remat.passes.tiling.spans import spans_of
from remat.runtime.embedding import ADD_ROWS

MIN_INNER_BYTES = 2**20  # Tiling a smaller value saves too little to pay for the extra kernels and compile time.
# A seed's result must be this many times as large as its input, and so must the wide values be beside what leaves the
# region. Tiles that leave are live beside their concatenation, so with less than twice there is little to gain.
MIN_WIDENING = 2
MOST_LOOPS = 4  # The forward and the backward may each have this many loops. Every loop computes the wide values again.
MOST_LOOPS_WITH_HALOS = 8  # Each norm among convolutions ends a loop, and nothing else can lower their peak.
NO_RULE = "is not known to work row by row"
MIXES_ROWS = "mixes the rows"
UNEVEN = "has rows that later ops slice unevenly"
MUST_NOT_MOVE = "has an effect, so tiles cannot be moved across it"


class _Stopped(Exception):
    def __init__(self, nodes: Iterable[fx.Node], reason: str = "") -> None:
        self.nodes, self.reason = list(nodes), reason


class Growth:
    """One attempt to grow a region from a seed, along one axis.

    Values of up to `narrow_elements` elements are narrow. `overlaps` allows tiles that also compute the positions
    beside them, as convolutions need.
    """

    def __init__(self, graph: Dependencies, seed: fx.Node, rows: Rows, narrow_elements: int, overlaps: bool) -> None:
        self._overlaps = overlaps
        self.needs_halos = False  # This is set if an op that stopped the growth could run on tiles that overlap.
        self.graph, self.seed, self.rows, self._narrow_elements = graph, seed, rows, narrow_elements
        self.ops: dict[fx.Node, TiledOp] = {}
        self.wide: set[fx.Node] = set()
        self._remade: dict[fx.Node, bool] = {}
        self.shorter_axes: list[Rows] = []  # If an op divides this axis, the caller tries these parts of it instead.

    def region(self) -> Region | Obstacle | None:
        """Return the region, or what stops it. None means that there is nothing to gain, or another attempt to make."""
        self._spread()
        if self.shorter_axes or self.needs_halos or self.seed not in self.ops:
            return None
        try:
            return self._region()
        except _Stopped as stopped:
            self.shorter_axes = self._blocks_of_slices()
            # An op that can be decomposed is seldom what stands in the way, so it is named last.
            nodes = tuple(sorted(self.graph.in_order({*map(producer, stopped.nodes)}), key=is_replaceable))
            return Obstacle(self.seed, nodes, stopped.reason or self._why_refused(nodes[0]))

    def _region(self) -> Region | None:
        if refused := [reader for node in self.wide for reader in self.graph.readers(node) if self._is_out(reader)]:
            raise _Stopped(refused)
        between = [node for backward in (False, True) for node in self._close_gaps(backward)]
        self._check_operands()
        whole = self._whole()
        loops = self._all_loops(whole)
        if not self._overlaps and (
            sums := {n: op for loop in loops for n, op in sums_of_scatters(loop, self.ops).items()}
        ):
            self.ops |= sums
            loops = self._all_loops(whole)
        inner_bytes = self._largest(node for node in self.wide - whole if not viewed(node))
        elements = self.graph.symbols.elements
        inner = max(map(elements, self.wide - whole), default=0)
        if inner_bytes < MIN_INNER_BYTES or any(self._elements_leaving(loop) * MIN_WIDENING > inner for loop in loops):
            return None
        if any(not loop.delayed.isdisjoint(other.nodes) for loop in loops for other in loops):
            return None
        remade = mask_ops(self.graph, self._entering(), self._narrow_elements)
        edge = {node for node, _ in self._entering()}.union(*(loop.leaving for loop in loops)) - remade
        made_whole = self.graph.in_order({producer(storage_root(node)) for node in edge if self._is_large(node)})
        return Region(
            self.seed,
            (self._axis(),),
            tuple(loops),
            frozenset(whole),
            inner_bytes,
            self._largest(node for node in edge if not self._is_large(node)),
            product(size for dim, size in enumerate(shape_of(self.seed)) if dim != feature_dim(self.seed)),
            remade,
            tuple(
                Obstacle(node, (node,), self._why_refused(node))
                for node in (*made_whole, *between)
                if has_no_rule(node) and not viewed(node)
            ),
        )

    def _blocks_of_slices(self) -> list[Rows]:
        """Return the axis on which a slice picks whole blocks, as when a batch holds several crops of each image."""
        slices = ((node, op) for node, op in self.ops.items() if op.shifts and not self._overlaps)
        uncut = ((node, op.operands[0]) for node, op in slices if node.target is torch.ops.aten.slice.Tensor)
        found = (factors(node, 0, rows) for node, rows in uncut if rows and rows.length == self.rows.length)
        return [self._within_seed(factor) for factor in next(filter(None, found), [])]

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
        return MIXES_ROWS if node in self.ops or not has_no_rule(node) else NO_RULE

    def _spread(self) -> None:
        # The backward of a gather or a sum reads no wide value, so nothing else may lead to the seed's gradient.
        pending = [(node, RESULT, self.rows) for node in (*self.graph.gradients_of(self.seed), self.seed)]
        while pending and not (self.shorter_axes or self.needs_halos):
            node, value, rows = pending.pop()
            if node not in self.ops and self._admit(node, value, rows):
                pending.extend(self._neighbours(node))

    def _admit(self, node: fx.Node, value: int, rows: Rows, is_narrow: bool = False) -> bool:
        if node.op != "call_function" or self.graph.frozen(node):
            return False
        if self._depends_on_data(node):
            return False
        is_upstream = value == RESULT and node is not self.seed and node not in self.graph.backward
        if is_upstream and not self.graph.mutated.isdisjoint(map(storage_root, operands_of(node))):
            return False  # An operand is written to, so this op runs whole, before the write.
        op = follow(node, value, rows, is_block=self.rows.outer != 1 and rows.length == self.rows.length)
        if (
            not is_narrow
            and self._calls_for_a_halo(node, op, rows)
            and (relation := relation_of(node, value, rows.dim))
        ):
            if not self._overlaps:
                self.needs_halos = True
            elif (factor := coarsening(relation, node, value, rows)) > 1:
                length = as_size(sympy.Rational(self.rows.length, factor))
                self.shorter_axes = [replace(self.rows, length=length, inner=self.rows.inner * factor)]
            else:
                self.ops[node] = follow_with_halo(relation, node, value, rows)
            return node in self.ops
        if op and op.counts_rows and node.target is not GROUPED and self._moves_many_rows(node, op):
            return False
        if op and self._overlaps and not op.fits_among_halos:
            return False
        if op is not None:
            self.ops[node] = op
        elif rows.length == self.rows.length:
            self.shorter_axes = [self._within_seed(factor) for factor in factors(node, value, rows)]
        return op is not None

    def _calls_for_a_halo(self, node: fx.Node, op: TiledOp | None, rows: Rows) -> bool:
        """Return whether this op should be tiled with a halo.

        A resize of a narrow value needs none, since each tile reads all of that value. A slice needs one only where
        tiles overlap, and otherwise just shifts the axis.
        """
        if rows.outer != 1 or not isinstance(rows.inner, int) or not _is_static(self.rows.length):
            return False
        if node.target in BY_LISTS:
            is_resize = next(iter(node.args[1])) is None  # type: ignore[arg-type]
            return is_resize and self._is_large(operands_of(node)[0])
        return self._overlaps if node.target in WINDOWS else op is None

    def _moves_many_rows(self, node: fx.Node, op: TiledOp) -> bool:
        """Return whether the op gathers or scatters a large value across tiles, which would have to exist whole."""
        return any(map(self._is_large, [*operands_of(node)[1:], *[node] * (op.result is None)]))

    def _depends_on_data(self, node: fx.Node) -> bool:
        symbols, numbers = self.graph.symbols, [n for n in node.all_input_nodes if tensor_of(n) is None]
        return not (all(map(symbols.can_compute, shape_of(node))) and all(map(symbols.can_compute_number, numbers)))

    def _within_seed(self, factor: Rows) -> Rows:
        outer, inner = product([self.rows.outer, factor.outer]), product([self.rows.inner, factor.inner])
        return replace(self.rows, length=factor.length, outer=outer, inner=inner)

    def _neighbours(self, node: fx.Node) -> Iterator[tuple[fx.Node, int, Rows]]:
        op = self.ops[node]
        for operand, rows in zip(operands_of(node), op.operands):
            if rows and self._is_large(operand) and not self._is_remade(operand) and not _is_random_mask(operand):
                yield operand, RESULT, rows
            # A sum of this operand would make it whole, so its narrow readers join the region too.
            elif rows and self._is_large(operand) and is_pointwise(operand):
                narrow = (reader for reader in self.graph.readers(operand) if not self._is_large(reader))
                yield from ((reader, operands_of(reader).index(operand), rows) for reader in narrow)
        if op.result and (self._is_large(node) or self._is_view_of_large(node)):
            self.wide.add(node)
            for reader in self.graph.readers(node):
                yield reader, operands_of(reader).index(node), op.result

    def _is_remade(self, node: fx.Node) -> bool:
        """Return whether each tile computes its own piece of this value, which then stays outside the region.

        That holds for a broadcast and for pointwise ops on broadcasts, so that their readers may cut them in different
        ways.
        """
        if node not in self._remade:
            operands, elements = operands_of(node), self.graph.symbols.elements
            is_broadcast = node.target in FROM_NOTHING and (
                node.target in FILLS or elements(operands[0]) < elements(node)
            )
            self._remade[node] = is_broadcast or (
                self.graph.may_remake(node)
                and is_pointwise(node)
                and all(map(self._is_remade, filter(self._is_large, operands)))
            )
        return self._remade[node]

    def _is_large(self, node: fx.Node) -> bool:
        """Return whether a value is too large to leave a region. A tuple of results is: only its `getitem`s can."""
        return _has_several_results(node) or self.graph.symbols.elements(node) > self._narrow_elements

    def _is_view_of_large(self, node: fx.Node) -> bool:
        return viewed(node) is not None and self._is_large(storage_root(node))

    def _members(self, backward: bool) -> tuple[fx.Node, ...]:
        return self.graph.in_order(node for node in self.ops if (node in self.graph.backward) == backward)

    def _close_gaps(self, backward: bool) -> list[fx.Node]:
        """Take in the narrow values that lead from the region back into it, such as a softmax's row maximum.

        Return those that do not work row by row, and so run between two loops.
        """
        members = self._members(backward)
        span = self.graph.span(members)
        between = self.graph.downstream(members, span) & self.graph.upstream(members, span)
        return [
            node for node in self.graph.in_order(between.difference(self.ops)) if not self._admit_from_operand(node)
        ]

    def _admit_from_operand(self, node: fx.Node) -> bool:
        for value, operand in enumerate(operands_of(node)):
            rows = self.ops[operand].result if operand in self.ops else None
            if rows:
                return self._admit(node, value, rows, is_narrow=True)
        return False

    def _check_operands(self) -> None:
        for node, op in self.ops.items():
            for operand, rows in zip(operands_of(node), op.operands):
                if not self._can_supply(operand, rows):
                    reason = MIXES_ROWS if operand in self.ops else "reads a value that cannot be cut"
                    raise _Stopped([node], reason)

    def _can_supply(self, operand: fx.Node, rows: Rows | None) -> bool:
        if operand not in self.ops:
            computable = all(self.graph.symbols.can_compute(size) for size in shape_of(operand))
            return computable and not _has_several_results(operand) and storage_root(operand) not in self.graph.mutated
        return self.ops[operand].result == rows or operand not in self.wide

    def _reads_tile_by_tile(self, reader: fx.Node, node: fx.Node) -> bool:
        """Return whether `reader` can read `node` a tile at a time. If not, it has to wait for the last tile."""
        made = self.ops[node].result
        if made is None or reader not in self.ops:
            return self.ops[node].is_term
        return all(
            rows == made for operand, rows in zip(operands_of(reader), self.ops[reader].operands) if operand is node
        )

    def _whole(self) -> set[fx.Node]:
        """Return the forward's nodes that lead to a wide value which the graph returns. They cannot run in tiles."""
        returned = self.wide & self.graph.returned
        whole = self.graph.upstream(returned, self.graph.span(self._members(backward=False)))
        other_results = (user for node in whole for user in node.users if is_getitem(user))
        return whole.union(other_results).intersection(self.ops)

    def _all_loops(self, whole: set[fx.Node]) -> list[Loop]:
        return [loop for backward in (False, True) for loop in self._loops(backward, whole)]

    def _loops(self, backward: bool, whole: set[fx.Node]) -> list[Loop]:
        nodes = tuple(node for node in self._members(backward) if node not in whole)
        own, span = set(nodes), self.graph.span(nodes)
        waits: dict[fx.Node, int] = {}  # This counts the loops that must finish before each node can run.
        for node in span:
            sources = [source for source in self.graph.inputs(node) if source in waits]
            if sources or node in own:
                later = (waits[s] + (s in own and not self._reads_tile_by_tile(node, s)) for s in sources)
                waits[node] = max(later, default=0)
        loops = []
        for number in sorted({waits[node] for node in nodes}):
            inside = tuple(node for node in nodes if waits[node] == number)
            with_rows = (node for node in inside if self.ops[node].result)
            leaving = (n for n in with_rows if not all(self._reads_tile_by_tile(r, n) for r in self.graph.readers(n)))
            delayed = (node for node, count in waits.items() if count == number + 1 and node not in own)
            loops.append(Loop(inside, backward, nodes[-1], frozenset(leaving), frozenset(delayed)))
        self._check_loops(loops, span)
        return loops

    def _check_loops(self, loops: list[Loop], span: list[fx.Node]) -> None:
        # A later loop computes its values again, so they may differ in their last bit from what it compares them with.
        compares = any(compares_floats(node) for loop in loops[1:] for node in loop.nodes)
        if compares or len(loops) > (MOST_LOOPS_WITH_HALOS if self._overlaps else MOST_LOOPS):
            raise _Stopped([n for n in loops[0].nodes if n in loops[0].leaving or not self.ops[n].result], MIXES_ROWS)
        delayed = (node for loop in loops for node in loop.delayed)
        if effects := [*filter(_must_not_move, delayed), *filter(written_arguments, span)]:
            raise _Stopped(effects, MUST_NOT_MOVE)
        for node in (node for loop in loops for node in loop.leaving):
            if node in self.wide or _has_several_results(node) or memory_order(val(node)) is None:
                raise _Stopped([node], "has a result whose tiles cannot be joined")

    def _elements_leaving(self, loop: Loop) -> int:
        """Return the number of elements that leave a loop.

        In the backward only the largest value counts, since it often gives several gradients of one input to add up.
        """
        sizes = list(map(self.graph.symbols.elements, loop.leaving))
        return max(sizes, default=0) if loop.backward else sum(sizes)

    def _entering(self) -> Iterator[tuple[fx.Node, Rows]]:
        for node, op in self.ops.items():
            operands = zip(operands_of(node), op.operands)
            yield from ((operand, rows) for operand, rows in operands if rows and operand not in self.ops)

    def _largest(self, nodes: Iterable[fx.Node]) -> int:
        return max(map(self.graph.symbols.bytes, nodes), default=0)

    def _axis(self) -> Axis:
        """Return the stretch of the axis that every value covers, though slices shift and shorten some."""
        every = {rows for op in self.ops.values() for rows in (*op.operands, op.result) if rows}
        if self._overlaps:
            return self._axis_with_halos(int(min(rows.length for rows in every)))
        overhangs = [as_size(rows.start + rows.length - self.rows.length) for rows in every]
        if not all(isinstance(overhang, int) for overhang in overhangs):
            raise _Stopped([self.seed], UNEVEN)
        start, end = max(rows.start for rows in every), as_size(self.rows.length + min(overhangs))
        shared = as_size(end - start)
        # A symbolic length is known not to be negative only if some value has it.
        if not (shared > 0 if isinstance(shared, int) else any(rows.length == shared for rows in every)):
            raise _Stopped([self.seed], UNEVEN)
        return Axis(self.ops, start, end, self.rows.length)

    def _axis_with_halos(self, end: int) -> Axis:
        if end < 1:
            raise _Stopped([self.seed], UNEVEN)
        _, wanted = spans_of([(node, self.ops[node]) for node in self.graph.in_order(self.ops)], (), end, False)
        elements = self.graph.symbols.elements
        halos = (
            float(span.high - span.low) * elements(node) for (node, _), span in wanted.items() if node in self.wide
        )
        return Axis(self.ops, 0, end, end, max(halos, default=0) / max(map(elements, self.wide)))


def _is_static(size: Size) -> bool:
    return isinstance(size, int | sympy.Rational)


def has_no_rule(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target not in RESHAPES and not rule_of(node)


def _has_several_results(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (tuple, list))


def _is_random_mask(node: fx.Node) -> bool:
    """Return whether `node` is dropout's mask.

    The random numbers are drawn whole, so that tiling does not change them. Only the mask is then held, and cut.
    """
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
    """Return whether an op's order may matter, as it does for a random op, a collective or any op outside torch."""
    return is_random(node) or not (
        namespace(node) in TORCH_NAMESPACES or node.target is ADD_ROWS or is_getitem(node) or is_scalar_expression(node)
    )
