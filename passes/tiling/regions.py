"""A region is a part of a joint graph that can run in tiles of rows. An obstacle says why a part cannot."""

import math
from collections.abc import KeysView
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from remat.passes.fx.nodes import storage_root
from remat.passes.fx.shapes import Size, Symbols
from remat.passes.tiling.rows import TiledOp
from remat.passes.tiling.rules import FROM_NOTHING

MOST_HALO = 4  # A halo is at most this many times as long as its tile, since smaller tiles only repeat more work.


@dataclass(frozen=True)
class Axis:
    """One way to cut a region. Every value covers the positions from `start` to `end`; some reach further."""

    ops: dict[fx.Node, TiledOp]
    start: int
    end: Size
    length: Size  # The axis has this length in the seed's result.
    halo: float = 0  # With its halo, the largest piece is as large as a tile with this many more positions.

    @cached_property
    def overlaps(self) -> bool:
        return any(op.halo for op in self.ops.values())

    def most_tiles(self, symbols: Symbols) -> int:
        """Return the most tiles that the axis can be cut into.

        A tile of symbolic length gets at least two positions, since tracing would take a length that happens to be 1
        for one that always is.
        """
        length = self.end - self.start
        if not isinstance(length, int):
            return symbols.planned(length) // 2
        return length // max(math.ceil(self.halo / MOST_HALO), 1)

    def least_share(self, symbols: Symbols) -> float:
        """Return how much of a wide value the smallest tile holds, with its halo."""
        return 1 / max(self.most_tiles(symbols), 1) + self.halo / max(symbols.planned(self.end), 1)


@dataclass(frozen=True)
class Loop:
    """Nodes of a region that run as one loop over the tiles. What needs a sum over all the rows is in a later loop."""

    nodes: tuple[fx.Node, ...]
    backward: bool
    # The loop runs in place of this node, which is the region's last in the forward, or in the backward.
    place: fx.Node
    leaving: frozenset[fx.Node]  # The tiles of these nodes are joined, for a reader that needs the whole value.
    delayed: frozenset[fx.Node]  # These untiled nodes lie among the loop's and need its results, so they move after it.


@dataclass(frozen=True)
class Obstacle:
    """The reason that a wide value stays whole."""

    seed: fx.Node
    nodes: tuple[fx.Node, ...]  # These ops stopped the seed's region. The first is the one to name to the user.
    reason: str  # In a message, these words follow the name of the first op.


@dataclass(frozen=True)
class Region:
    seed: fx.Node
    axes: tuple[Axis, ...]
    loops: tuple[Loop, ...]
    # These nodes are not tiled in the forward, because the graph returns a wide value that is made from them.
    whole: frozenset[fx.Node]
    inner_bytes: int  # This is the size of the largest value that exists only in tiles.
    edge_bytes: int  # This is the size of the largest narrow value that enters or leaves the region.
    rows: Size  # The seed's result has this many rows, over all its axes.
    remade: frozenset[fx.Node] = frozenset()  # Each tile computes its own piece of these values from outside.
    # These say why some wide values enter the region whole, or run between its loops.
    obstacles: tuple[Obstacle, ...] = ()
    # These values are narrow and costly, so the backward reads the forward's own.
    saved: frozenset[fx.Node] = frozenset()

    @cached_property
    def forward(self) -> frozenset[fx.Node]:
        return self.whole.union(*(loop.nodes for loop in self.loops if not loop.backward))

    @property
    def members(self) -> KeysView[fx.Node]:
        return self.axes[0].ops.keys()

    def least_bytes(self, symbols: Symbols) -> float:
        """Estimate the bytes of the region's largest value in the smallest tiles, plus the largest that stays whole."""
        read = (source for node in self.members for source in node.all_input_nodes if source not in self.members)
        computed = (storage_root(node) for node in read if node not in self.remade and node.target not in FROM_NOTHING)
        whole = max((symbols.bytes(node) for node in computed if node.op != "placeholder"), default=0)
        return self.inner_bytes * min(axis.least_share(symbols) for axis in self.axes) + max(whole, self.edge_bytes)
