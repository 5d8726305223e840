"""A part of a joint graph that can run in tiles of rows, or the reason that it cannot."""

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
    length: Size  # in the seed
    halo: float = 0  # The largest piece takes as much more room than its tile as this many positions do.

    @cached_property
    def overlaps(self) -> bool:
        return any(op.halo for op in self.ops.values())

    def most_tiles(self, symbols: Symbols) -> int:
        """Tracing would take a symbolic length that happens to be 1 for one that always is."""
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
    place: fx.Node  # it runs where this was: the last of the region's nodes in the forward, or in the backward
    leaving: frozenset[fx.Node]  # those whose tiles are joined for a reader outside the region
    delayed: frozenset[fx.Node]  # untiled nodes between them that need their results, and so move after the loop


@dataclass(frozen=True)
class Obstacle:
    """Why a wide value stays whole."""

    seed: fx.Node
    nodes: tuple[fx.Node, ...]  # that stopped its region, the one to name first
    reason: str  # to follow the name of that first op


@dataclass(frozen=True)
class Region:
    seed: fx.Node
    axes: tuple[Axis, ...]
    loops: tuple[Loop, ...]
    whole: frozenset[fx.Node]  # not tiled in the forward, because the graph returns a wide value made from them
    inner_bytes: int  # of the largest value that exists only in tiles
    edge_bytes: int  # of the largest narrow value that enters or leaves
    rows: Size  # of the seed, along all its axes
    remade: frozenset[fx.Node] = frozenset()  # values from outside, of which each tile computes its own piece
    obstacles: tuple[Obstacle, ...] = ()  # to the wide values that enter it whole
    saved: frozenset[fx.Node] = frozenset()  # narrow and costly, so the backward reads the forward's own

    @cached_property
    def forward(self) -> frozenset[fx.Node]:
        return self.whole.union(*(loop.nodes for loop in self.loops if not loop.backward))

    @property
    def members(self) -> KeysView[fx.Node]:
        return self.axes[0].ops.keys()

    def least_bytes(self, symbols: Symbols) -> float:
        """Return about how large its largest value is in the smallest tiles, with the largest that it needs whole."""
        read = (source for node in self.members for source in node.all_input_nodes if source not in self.members)
        computed = (storage_root(node) for node in read if node not in self.remade and node.target not in FROM_NOTHING)
        whole = max((symbols.bytes(node) for node in computed if node.op != "placeholder"), default=0)
        return self.inner_bytes * min(axis.least_share(symbols) for axis in self.axes) + max(whole, self.edge_bytes)
