"""Offers the planner a joint graph in ever smaller tiles.

Tiling runs the ops around a wide value, such as a language model's logits, on a few rows at a time, so that only one
tile of it has to exist at once. It changes the order in which sums over rows are taken, and nothing else.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from remat.adapter.tracing import FloorDiv
from remat.passes.nodes import module_path
from remat.passes.tiling.regions import Axis, Region, find_regions
from remat.passes.tiling.rewrite import Tiles, rewrite
from remat.passes.tiling.sizes import Size, Symbols, as_size, product, shape_of

MAX_TILES = 64  # tiles are unrolled, so compile time grows with their number, while each doubling saves half as much
MIN_ROWS_PER_TILE = 16  # each tile reads the whole weight, so with fewer rows a product mostly waits for memory


@dataclass(frozen=True)
class Tiling:
    joint: fx.GraphModule
    descriptions: tuple[str, ...]  # one for each tiled region, as in "lm_head: 2048 rows in 16 tiles"


def tilings(
    joint: fx.GraphModule,
    num_fwd_outputs: int,
    size_of: Callable[[int | torch.SymInt], int],
    frozen: Callable[[fx.Node], bool],
    may_recompute: Callable[[fx.Node], bool],
) -> Iterator[Tiling]:
    """Tiled copies of `joint`. In each, the largest inner value of a tile is half that in the one before.

    `size_of` gives the number to plan with for a size that may be symbolic. Nodes that are `frozen` are not tiled.
    Of a node that `may_recompute` refuses, the backward reads the forward's own result.
    """
    symbols = Symbols(joint.graph, size_of)
    regions = find_regions(joint.graph, num_fwd_outputs, symbols, frozen)
    limits = [_most_useful_tiles(region, symbols) for region in regions]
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
            yield Tiling(rewrite(joint, tiled, symbols, may_recompute), descriptions)


def _most_useful_tiles(region: Region, symbols: Symbols) -> int:
    """Tiles smaller than the values that enter and leave whole save little, and tiles of few rows run slowly."""
    positions = max(symbols.planned(axis.end - axis.start) for axis in region.axes)
    most = max(min(MAX_TILES, positions, _row_count(region, symbols) // MIN_ROWS_PER_TILE), 1)
    return min(1 << (most.bit_length() - 1), _power_above(region.inner_bytes / max(region.edge_bytes, 1)))


def _power_above(ratio: float) -> int:
    """Counts are powers of two, which divide the usual sizes evenly: equal tiles can share their kernels."""
    power = 1
    while power < ratio:
        power *= 2
    return power


def _row_count(region: Region, symbols: Symbols) -> int:
    return symbols.planned(product(shape_of(region.product)[:-1]))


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
    name = module_path(tiles.region.product) or tiles.region.product.name
    return f"{name}: {_row_count(tiles.region, symbols)} rows in {tiles.count} tiles"
