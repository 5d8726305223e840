"""The planner is offered a joint graph with more and more of its regions tiled, in ever smaller tiles.

Tiling runs the ops around a wide value, such as a language model's logits, on a few rows at a time, so that only one
tile of it has to exist at once. It changes the order in which sums over rows are taken, and nothing else.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.passes.analysis.legality import Legality
from remat.passes.analysis.overrides import Overrides
from remat.passes.dynamo.module_paths import module_path
from remat.passes.fx.editing import copy_of
from remat.passes.fx.nodes import HOISTED, source_line
from remat.passes.fx.shapes import Symbols
from remat.passes.tiling.bodies import Body, bodies_of
from remat.passes.tiling.comparisons import protect_comparisons, with_comparisons_in_the_forward
from remat.passes.tiling.decompose import can_decompose, decompose
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.hoisting import hoist
from remat.passes.tiling.regions import Axis, Region
from remat.passes.tiling.rewrite import Rewritten, rewrite
from remat.passes.tiling.seeds import Found, find_regions, unexplained
from remat.util.units import size_text

MOST_DECOMPOSITIONS = 8  # Ops are decomposed in at most this many rounds. Each may uncover the next op with no rule.
MIN_ROWS_PER_TILE = 16  # Each tile reads the whole weight, so with fewer rows a product mostly waits for memory.
LIVE_PER_TILE = 4  # About this many values of a tile's largest size exist at once.
# Each rewritten graph needs its own search for plans, so there are few, and the last takes all the regions left.
MOST_REWRITES = 3


@dataclass(frozen=True)
class Tiling:
    rewritten: Rewritten
    counts: Mapping[fx.Node, int]  # This maps each region's seed to its number of tiles.
    descriptions: tuple[str, ...]  # Each tiled region has one, such as "lm_head: 2048 rows in 16 tiles".


@dataclass(frozen=True)
class Scheme:
    """The tilings that share one rewritten graph. In each, the largest tile is half that in the one before."""

    bodies: Sequence[Body]
    counts: Sequence[Mapping[fx.Node, int]]  # For each tiling, this maps each region's seed to its number of tiles.

    def repeated(self) -> list[fx.Node]:
        """Return the ops of the forward that the backward's loops compute again, whatever the plan."""
        return [node for body in self.bodies for node, _ in body.ops if body.repeats(node)]


class Tilings:
    """Tiled copies of a joint graph. The first has only the regions with the largest values.

    `size_of` gives the number to plan with for a size that may be symbolic. Nodes that are `frozen` are not tiled.
    `restrictions` gives what may and what must be recomputed in a graph. `may_hold_gradients` says that nothing but its
    own backward follows the graph's forward, so weights' gradients cost no more if they are made there.
    """

    def __init__(
        self,
        joint: fx.GraphModule,
        num_fwd_outputs: int,
        size_of: Callable[[int | torch.SymInt], int],
        frozen: Callable[[fx.Node], bool],
        restrictions: Callable[[fx.GraphModule], tuple[Legality, Overrides]],
        may_hold_gradients: bool = False,
    ) -> None:
        self._outputs, self._size_of, self._frozen, self._restrictions = num_fwd_outputs, size_of, frozen, restrictions
        self._joint, self._graph, self._found = self._decomposed(joint)
        if moved := with_comparisons_in_the_forward(self._joint, self._graph, self._found.regions):
            graph, found = self._regions_of(moved)
            if _limits(graph, found).keys() >= _limits(self._graph, self._found).keys():
                self._joint, self._graph, self._found = moved, graph, found
        for name in [region.seed.name for region in self._found.regions]:
            self._hoist(name, may_hold_gradients)

    def _regions_of(self, joint: fx.GraphModule) -> tuple[Dependencies, Found]:
        graph = Dependencies(joint.graph, self._outputs, Symbols(joint.graph, self._size_of), self._frozen)
        return graph, find_regions(graph)

    def _decomposed(self, joint: fx.GraphModule) -> tuple[fx.GraphModule, Dependencies, Found]:
        """Return the graph with the ops that stop its regions decomposed, with its dependencies and its regions.

        A decomposition is kept only if it helps, so that an obstacle that stays is named by the user's own op.
        """
        graph, found = self._regions_of(joint)
        best = joint, graph, found
        for _ in range(MOST_DECOMPOSITIONS):
            if not (curable := self._curable(graph, found)):
                break
            joint, copies = copy_of(joint)
            if not sum(decompose(copies[node]) for node in curable):
                break
            graph, found = self._regions_of(joint)
            best = (joint, graph, found) if found.is_better_than(best[2]) else best
        return best

    def _curable(self, graph: Dependencies, found: Found) -> list[fx.Node]:
        """Return the ops to decompose. Equal ops of no smaller size go with them, or each layer would take a round."""

        def is_curable(node: fx.Node) -> bool:
            return can_decompose(node) and not self._frozen(node)

        def size(node: fx.Node) -> int:
            return max(map(graph.symbols.elements, [node, *node.all_input_nodes]))

        nodes = [node for o in (*found.obstacles, *found.limits) if all(map(is_curable, o.nodes)) for node in o.nodes]
        least = {node.target: size(node) for node in sorted(nodes, key=size, reverse=True)}
        return [n for n in graph.nodes if n.target in least and size(n) >= least[n.target] and is_curable(n)]

    def _hoist(self, seed: str, may_hold_gradients: bool) -> None:
        """Move this region's backward into the forward, unless a region would then be lost, or be cut less finely."""
        region = next(region for region in self._found.regions if region.seed.name == seed)
        totals = [node for node in region.loops[-1].nodes if region.axes[0].ops[node].is_total]
        is_cheap = may_hold_gradients or sum(map(self._graph.symbols.bytes, totals)) <= region.edge_bytes
        if is_cheap and (joint := hoist(self._joint, self._graph, region)):
            joint, graph, found = self._decomposed(joint)
            limits = _limits(graph, found)
            is_one_loop = all(len(each.loops) == 1 for each in found.regions if each.seed.name == seed)
            if is_one_loop and all(
                limits.get(name, 0) >= limit for name, limit in _limits(self._graph, self._found).items()
            ):
                self._joint, self._graph, self._found = joint, graph, found

    @cached_property
    def _restricted(self) -> tuple[Legality, Overrides]:
        legality, overrides = self._restrictions(self._joint)
        protect_comparisons(self._joint.graph, legality)
        return legality, overrides

    @cached_property
    def schemes(self) -> list[Scheme]:
        """Return the schemes, each with more regions than the one before."""
        symbols, limits = self._graph.symbols, _limits(self._graph, self._found)
        regions = [region for region in self._found.regions if limits[region.seed.name] > 1]
        sizes, schemes = sorted({region.inner_bytes for region in regions}, reverse=True), []
        for least in [*sizes[:-1][: MOST_REWRITES - 1], *sizes[-1:]]:
            tiled = [region for region in regions if region.inner_bytes >= least]
            most, may_recompute = [limits[region.seed.name] for region in tiled], self._restricted[0].may_recompute
            bodies = [body for r, n in zip(tiled, most) for body in bodies_of(r, _axis(r, n, symbols), may_recompute)]
            halving = _halving([region.inner_bytes for region in tiled], most)
            schemes.append(Scheme(bodies, [{r.seed: n for r, n in zip(tiled, counts)} for counts in halving]))
        return schemes

    def of(self, scheme: Scheme) -> list[Tiling]:
        symbols, (legality, overrides) = self._graph.symbols, self._restricted
        rewritten = rewrite(self._joint, scheme.bodies, symbols, legality, overrides.of)
        regions = [region for region in self._found.regions if region.seed in scheme.counts[0]]
        return [
            Tiling(rewritten, counts, tuple(_describe(region, counts[region.seed], symbols) for region in regions))
            for counts in scheme.counts
        ]

    def obstacles(self, least_bytes: float) -> list[str]:
        """Return messages that say why values of at least this size stay whole. Repeated layers get one message."""
        found: dict[str, str] = {}
        size_of = self._graph.symbols.bytes
        for obstacle in (*self._found.obstacles, *unexplained(self._graph, self._found)):
            if (size := size_of(obstacle.seed)) >= least_bytes:
                node = obstacle.nodes[0]
                op = "the graph" if node.op == "output" else op_name(node.target)
                why = " at ".join(filter(None, [op, source_line(node)])) + f" {obstacle.reason}"
                found.setdefault(why, f"{_name(obstacle.seed)} ({size_text(size)}) is not tiled: {why}.")
        return list(found.values())


def _limits(graph: Dependencies, found: Found) -> dict[str, int]:
    return {r.seed.name: _most_useful_tiles(r, graph.symbols, bool(graph.backward)) for r in found.regions}


def _most_useful_tiles(region: Region, symbols: Symbols, has_backward: bool) -> int:
    """Return the largest number of tiles that is worth offering for a region.

    Tiles of few rows run slowly, and those smaller than the values that enter and leave whole save little.

    Without a backward, nothing is recomputed, so a tile may hold many values of its largest size at once.
    """
    positions = max(axis.most_tiles(symbols) for axis in region.axes)
    most = max(min(positions, symbols.planned(region.rows) // MIN_ROWS_PER_TILE), 1)
    ratio = LIVE_PER_TILE * region.inner_bytes / max(region.edge_bytes, 1) if has_backward else most
    return min(1 << (most.bit_length() - 1), _power_above(ratio))


def _halving(sizes: list[int], limits: list[int]) -> Iterator[list[int]]:
    tile_bytes, counts = float(min(sizes)), list[int]()
    while counts != limits:
        tile_bytes /= 2
        yield (counts := [min(_power_above(size / tile_bytes), limit) for size, limit in zip(sizes, limits)])


def _power_above(ratio: float) -> int:
    """Round up to a power of two. Such a count divides the usual sizes evenly, and equal tiles share one body."""
    power = 1
    while power < ratio:
        power *= 2
    return power


def _axis(region: Region, count: int, symbols: Symbols) -> Axis:
    """Return the outermost axis that `count` divides evenly, whose tiles are contiguous, or else the longest."""
    axes = [axis for axis in region.axes if axis.most_tiles(symbols) >= count]
    even = [axis for axis in axes if isinstance(axis.length, int) and axis.length % count == 0]
    return even[0] if even else max(axes, key=lambda axis: symbols.planned(axis.length))


def _describe(region: Region, count: int, symbols: Symbols) -> str:
    is_hoisted = any(node.meta.get(HOISTED) for node in region.members)
    text = f"{_name(region.seed)}: {symbols.planned(region.rows)} rows in {count} tiles"
    return text + " that overlap" * region.axes[0].overlaps + ", with their gradients in the forward" * is_hoisted


def _name(seed: fx.Node) -> str:
    return module_path(seed) or seed.name
