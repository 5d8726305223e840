"""A part of a joint graph that can run in tiles of rows, or the reason that it cannot."""

from collections.abc import KeysView
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from remat.passes.fx.shapes import Size
from remat.passes.tiling.rows import TiledOp


@dataclass(frozen=True)
class Axis:
    """One way to cut a region. Every value covers the positions from `start` to `end`; some reach further."""

    ops: dict[fx.Node, TiledOp]
    start: int
    end: Size
    length: Size  # in the seed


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
    nodes: tuple[fx.Node, ...]  # that stopped its region, the first in the graph first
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
