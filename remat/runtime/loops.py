"""The op that runs a tiled part of a graph, its *body*, on one tile after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch


class Cut(NamedTuple):
    """Where the tiles lie along one dimension of a tensor.

    The first tile also takes the `lead` elements before it, and the last tile takes all that come after it.
    """

    dim: int
    lead: int
    step: int = 1  # The dimension has this many elements for each position along the tiled axis.


class Result(NamedTuple):
    """Describes one tensor that a loop over tiles returns."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # This is the order of its dimensions in memory.
    cut: Cut | None  # This is None for a sum over the tiles, which the body takes as an input and adds to in place.
    start: float = 0  # Such a sum, or a maximum or a minimum over the tiles, starts from this value.


class TilePosition(NamedTuple):
    """The facts about a tile's place that decide its sizes, and so which body it runs."""

    is_long: bool  # The length does not divide evenly, and this tile is one position longer than the short ones.
    is_first: bool
    is_last: bool


def positions_of(length: int, count: int) -> list[TilePosition]:
    return [TilePosition(index < length % count, index == 0, index == count - 1) for index in range(count)]


@dataclass(frozen=True)
class TileLoop:
    """A loop over tiles, with a body for each kind of tile.

    A body takes the graph's symbols, the inputs and the sums, and gives its part of each result.
    """

    inputs: tuple[Cut | None, ...]  # An input that every tile reads whole has None.
    results: tuple[Result, ...]
    count: int = 0
    bodies: Mapping[TilePosition, Callable[[list[Any]], Sequence[torch.Tensor]]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def registered(self) -> str:
        """Register the loop, and return the key by which an FX graph calls it. A schedule calls `run` directly."""
        key = f"{self} {id(self.bodies) if self.bodies else ''}"
        LOOPS[key] = self
        return key

    def allocate(self, shapes: Sequence[Any]) -> list[torch.Tensor]:
        sizes = iter(shapes)
        return [
            torch.empty_permuted(list(islice(sizes, len(order))), order, dtype=dtype, device=device)
            for dtype, device, order, *_ in self.results
        ]

    def run(self, inputs: list[torch.Tensor], symbols: list[int], length: int, shapes: list[int]) -> list[torch.Tensor]:
        results, end = self.allocate(shapes), 0
        sums = [tensor.fill_(result.start) for tensor, result in zip(results, self.results) if not result.cut]
        cuts = [*zip(inputs, self.inputs), *((tensor, result.cut) for tensor, result in zip(results, self.results))]
        # A short input leaves some tiles empty. The last still runs if a value reaches further than the others.
        reaches_further = any(cut and tensor.size(cut.dim) > cut.lead + length for tensor, cut in cuts)
        for position in positions_of(length, self.count):
            start, end = end, end + length // self.count + position.is_long
            if end > start or position.is_first or (position.is_last and reaches_further):
                tile = partial(_tile, position, start, end)
                self._store(self.bodies[position]([*symbols, *map(tile, inputs, self.inputs), *sums]), results, tile)
        return results

    def _store(
        self, parts: Sequence[torch.Tensor], results: list[torch.Tensor], tile: Callable[..., torch.Tensor]
    ) -> None:
        for part, whole, result in zip(parts, results, self.results):
            if result.cut:
                tile(whole, result.cut).copy_(part)


def _tile(position: TilePosition, start: int, end: int, tensor: torch.Tensor, cut: Cut | None) -> torch.Tensor:
    if cut is None:
        return tensor
    low = 0 if position.is_first else cut.lead + start * cut.step
    high = tensor.size(cut.dim) if position.is_last else cut.lead + end * cut.step
    return tensor.narrow(cut.dim, low, high - low)


# This is never emptied, since the graphs that `remat.partitioner` returns can outlive all that made them.
LOOPS: dict[str, TileLoop] = {}

_library = torch.library.Library("remat", "FRAGMENT")
_library.define(
    "loop(str key, Tensor[] inputs, SymInt[] symbols, SymInt length, SymInt[] shapes) -> Tensor[]",
    tags=[torch.Tag.needs_exact_strides],
)
_library.impl("loop", lambda key, *arguments: LOOPS[key].run(*arguments), "CompositeExplicitAutograd")
torch.library.register_fake("remat::loop", lambda key, *arguments: LOOPS[key].allocate(arguments[-1]), lib=_library)
LOOP = torch.ops.remat.loop.default
