"""Offers the planner a joint graph in ever smaller tiles.

Tiling runs the ops around a wide value, such as a language model's logits, on a few rows at a time, so that only one
tile of it has to exist at once. It changes the order in which sums over rows are taken, and nothing else.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.adapter.tracing import FloorDiv
from remat.passes.module_paths import module_path
from remat.passes.nodes import HOISTED, source_line
from remat.passes.shapes import Size, Symbols, as_size
from remat.passes.tiling.builder import copy_of
from remat.passes.tiling.decompose import DECOMPOSED_FROM, can_decompose, decompose
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.hoisting import hoist
from remat.passes.tiling.regions import Axis, Region
from remat.passes.tiling.rewrite import Tiles, rewrite
from remat.passes.tiling.seeds import Found, find_regions
from remat.units import size_text

MOST_DECOMPOSITIONS = 4  # rounds: each may uncover the next op that has no rule
MAX_TILES = 64  # tiles are unrolled, so compile time grows with their number, while each doubling saves half as much
MIN_ROWS_PER_TILE = 16  # each tile reads the whole weight, so with fewer rows a product mostly waits for memory


@dataclass(frozen=True)
class Tiling:
    joint: fx.GraphModule
    descriptions: tuple[str, ...]  # one for each tiled region, as in "lm_head: 2048 rows in 16 tiles"


class Tilings:
    """Tiled copies of a joint graph. In each, the largest inner value of a tile is half that in the one before.

    `size_of` gives the number to plan with for a size that may be symbolic. Nodes that are `frozen` are not tiled.
    Of a node that `may_recompute` refuses, the backward reads the forward's own result. `may_hold_gradients` says that
    nothing but its own backward follows the graph's forward, so weights' gradients cost no more if they are made there.
    """

    def __init__(
        self,
        joint: fx.GraphModule,
        num_fwd_outputs: int,
        size_of: Callable[[int | torch.SymInt], int],
        frozen: Callable[[fx.Node], bool],
        may_recompute: Callable[[fx.Node], bool],
        may_hold_gradients: bool = False,
    ) -> None:
        self._outputs, self._size_of, self._frozen = num_fwd_outputs, size_of, frozen
        self._refused = {node.name for node in joint.graph.nodes if not may_recompute(node)}
        self._joint, self._graph, self._found = self._decomposed(joint)
        for name in [region.seed.name for region in self._found.regions]:
            self._hoist(name, may_hold_gradients)

    def _regions_of(self, joint: fx.GraphModule) -> tuple[Dependencies, Found]:
        graph = Dependencies(joint.graph, self._outputs, Symbols(joint.graph, self._size_of), self._frozen)
        return graph, find_regions(graph)

    def _decomposed(self, joint: fx.GraphModule) -> tuple[fx.GraphModule, Dependencies, Found]:
        """As far as that helps. An obstacle that stays is then named by the user's own op."""
        graph, found = self._regions_of(joint)
        best = joint, graph, found
        for _ in range(MOST_DECOMPOSITIONS):
            curable = [
                o.nodes for o in found.obstacles if all(can_decompose(n) and not self._frozen(n) for n in o.nodes)
            ]
            if not curable:
                break
            joint, copies = copy_of(joint)
            if not sum(decompose(copies[node]) for node in dict.fromkeys(itertools.chain(*curable))):
                break
            graph, found = self._regions_of(joint)
            best = (joint, graph, found) if found.is_better_than(best[2]) else best
        return best

    def _hoist(self, seed: str, may_hold_gradients: bool) -> None:
        """Unless a region would then be lost, or could not be cut as finely."""
        region = next(region for region in self._found.regions if region.seed.name == seed)
        totals = [node for node in region.loops[-1].nodes if region.axes[0].ops[node].result is None]
        is_cheap = may_hold_gradients or sum(map(self._graph.symbols.bytes, totals)) <= region.edge_bytes
        if is_cheap and (joint := hoist(self._joint, self._graph, region)):
            joint, graph, found = self._decomposed(joint)
            limits = _limits(graph, found)
            if all(limits.get(name, 0) >= limit for name, limit in _limits(self._graph, self._found).items()):
                self._joint, self._graph, self._found = joint, graph, found

    def _may_recompute(self, node: fx.Node) -> bool:
        return node.meta.get(DECOMPOSED_FROM, node.name) not in self._refused

    def __iter__(self) -> Iterator[Tiling]:
        regions, symbols = self._found.regions, self._graph.symbols
        limits = list(_limits(self._graph, self._found).values())
        tile_bytes = float(max((region.inner_bytes for region in regions), default=0))
        counts = [1] * len(regions)
        while counts != limits:
            tile_bytes /= 2
            previous = counts
            counts = [min(_power_above(each.inner_bytes / tile_bytes), limit) for each, limit in zip(regions, limits)]
            tiled = [_cut(region, count, symbols) for region, count in zip(regions, counts) if count > 1]
            tiled = [tiles for tiles in tiled if tiles.count > 1]
            if tiled and counts != previous:
                descriptions = tuple(_describe(tiles, symbols) for tiles in tiled)
                yield Tiling(rewrite(self._joint, tiled, symbols, self._may_recompute), descriptions)

    def obstacles(self, least_bytes: float) -> list[str]:
        """Why values of at least this size stay whole. Those of repeated layers are told of once."""
        found: dict[str, str] = {}
        for obstacle in self._found.obstacles:
            if (size := self._graph.symbols.bytes(obstacle.seed)) >= least_bytes:
                node = obstacle.nodes[0]
                op = "the graph" if node.op == "output" else op_name(node.target)
                why = " at ".join(filter(None, [op, source_line(node)])) + f" {obstacle.reason}"
                found.setdefault(why, f"{_name(obstacle.seed)} ({size_text(size)}) is not tiled: {why}.")
        return list(found.values())


def _limits(graph: Dependencies, found: Found) -> dict[str, int]:
    return {r.seed.name: _most_useful_tiles(r, graph.symbols, bool(graph.backward)) for r in found.regions}


def _most_useful_tiles(region: Region, symbols: Symbols, has_backward: bool) -> int:
    """Tiles of few rows run slowly, and those smaller than the values that enter and leave whole save little.

    Without a backward, nothing is recomputed, so a tile may hold many values of its largest size at once.
    """
    positions = max(symbols.planned(axis.end - axis.start) for axis in region.axes)
    most = max(min(MAX_TILES, positions, symbols.planned(region.rows) // MIN_ROWS_PER_TILE), 1)
    ratio = region.inner_bytes / max(region.edge_bytes, 1) if has_backward else most
    return min(1 << (most.bit_length() - 1), _power_above(ratio))


def _power_above(ratio: float) -> int:
    """Counts are powers of two, which divide the usual sizes evenly: equal tiles can share their kernels."""
    power = 1
    while power < ratio:
        power *= 2
    return power


def _cut(region: Region, count: int, symbols: Symbols) -> Tiles:
    """Cuts the outermost axis that divides evenly, whose tiles are contiguous; failing that, the longest."""
    even = [axis for axis in region.axes if isinstance(axis.length, int) and axis.length % count == 0]
    axis = even[0] if even else max(region.axes, key=lambda axis: symbols.planned(axis.length))
    return Tiles(region, axis, _cuts(axis, count))


def _cuts(axis: Axis, count: int) -> list[Size]:
    if isinstance(axis.length, int):
        cuts = {axis.length * tile // count for tile in range(1, count)}
        return sorted(cut for cut in cuts if axis.start < cut < axis.end)
    lengths = _symbolic_lengths(axis.end - axis.start, count)
    return [as_size(axis.start + cut) for cut in itertools.accumulate(lengths[:-1])]


def _symbolic_lengths(total: Size, count: int) -> list[Size]:
    """Lengths that add up to `total` and differ by at most one, whatever it turns out to be, so they need no guard.

    Each distinct expression costs tracing time and kernels of its own. Sharing out the remainder by its binary digits
    keeps them few: `group` tiles are each one longer if the remainder has the digit that is worth `group`.
    """
    shortest = FloorDiv(total, count)
    lengths = [shortest]
    for group in (2**digit for digit in range(count.bit_length() - 1)):
        lengths += [shortest + FloorDiv(total, group) - 2 * FloorDiv(total, 2 * group)] * group
    return lengths[::-1]


def _describe(tiles: Tiles, symbols: Symbols) -> str:
    is_hoisted = any(node.meta.get(HOISTED) for node in tiles.region.members)
    text = f"{_name(tiles.region.seed)}: {symbols.planned(tiles.region.rows)} rows in {tiles.count} tiles"
    return text + ", with their gradients in the forward" * is_hoisted


def _name(seed: fx.Node) -> str:
    return module_path(seed) or seed.name
