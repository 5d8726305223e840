"""A template joins a loop's body with the layouts of its inputs, and gives the graph that runs on each tile."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.tracing import FloorDiv, faking
from remat.passes.fx.nodes import val
from remat.passes.fx.shapes import Symbols, as_size, shape_of, tensor_of
from remat.passes.tiling.bodies import Body
from remat.passes.tiling.overlapping import OverlappingWriter
from remat.passes.tiling.writer import Tile, Writer
from remat.runtime.loops import TilePosition, positions_of

EVERY_POSITION = [
    *(TilePosition(is_long, is_first, False) for is_long in (False, True) for is_first in (False, True)),
    TilePosition(False, False, True),
]


class Template:
    """A body with its inputs' layouts. Those of repeated layers are equal, so one is written and compiled for all."""

    def __init__(
        self, body: Body, examples: Sequence[torch.Tensor], symbols: Symbols, stored: Callable[[fx.Node], bool | None]
    ) -> None:
        self.body, self.examples, self.symbols, self.stored = body, examples, symbols, stored
        self.length = as_size(body.axis.end - body.axis.start)

    def signature(self) -> Hashable:
        body, numbers = self.body, dict[fx.Node, int]()

        def number(node: fx.Node) -> str:
            return str(val(node)) if tensor_of(node) is None else f"%{numbers.setdefault(node, len(numbers))}"

        inputs = [
            (number(node), rows, _layout(e), e.storage_offset()) for (node, rows), e in zip(body.inputs, self.examples)
        ]
        ops = [
            (
                number(n),
                n.target,
                fx.map_arg((n.args, n.kwargs), number),
                op,
                shape_of(n),
                self.stored(n),
                body.repeats(n),
            )
            for n, op in body.ops
        ]
        results = [(number(node), _layout(tensor_of(node))) for node in body.results]
        return repr((inputs, ops, results, body.axis.start, body.axis.end))

    def for_inputs(self, examples: Sequence[torch.Tensor]) -> "Template":
        is_same = str(list(map(_layout, examples))) == str(list(map(_layout, self.examples)))
        return self if is_same else Template(self.body, examples, self.symbols, self.stored)

    def tiles(self, count: int, divides: bool = False) -> dict[TilePosition, Tile]:
        """Return the tile at each kind of position, in a loop of `count` tiles.

        `divides` says that `count` divides the length. All tiles are then as long as the longest, so fewer differ.
        """
        positions = positions_of(self.length, count) if isinstance(self.length, int) else EVERY_POSITION
        return {p: self._tile_at(p._replace(is_long=p.is_long or divides), count) for p in dict.fromkeys(positions)}

    def _tile_at(self, position: TilePosition, count: int) -> Tile:
        """Return the tile at `position`. The first tile is the longest, whether or not there is a remainder."""
        axis = self.body.axis
        every = [rows for _, op in self.body.ops for rows in (*op.operands, op.result) if rows]
        length = self.length + (count - 1) * (position.is_long or position.is_first)
        return Tile(
            length // count if isinstance(length, int) else as_size(FloorDiv(length, count)),
            position.is_first and any(rows.start != axis.start for rows in every),
            position.is_last and any(as_size(rows.start + rows.length) != axis.end for rows in every),
        )

    def written(self, tile: Tile, on_cpu: bool = True) -> fx.GraphModule:
        """Return the graph that runs the body on `tile`.

        `on_cpu` describes the device that is planned for, since offline a GPU's tensors are fake ones on the CPU.
        """
        with faking(tensor_of(self.body.region.seed)):
            writer = (OverlappingWriter if self.body.axis.overlaps else Writer)(
                self.body, tile, self.symbols, self.stored
            )
            return aot.module_of(torch.nn.Module(), writer.graph(self.examples, on_cpu))


def _layout(tensor: Any) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()
