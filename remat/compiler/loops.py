"""Costs and compiles a loop over a given number of tiles.

The loop's bodies are planned like any other graph, and the loop takes the time and the memory that they take.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import fx

from remat.adapter.aot import Boxed
from remat.compiler.functions import Functions
from remat.compiler.lowered import SIZES_KEPT, Conditions, FusedGraph, LoweredGraph, LoweredLoop
from remat.passes.analysis.legality import Legality
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import REPEATS
from remat.passes.fx.sizes import Sizes
from remat.passes.lowering import Facts
from remat.passes.tiling.tiles import Template
from remat.passes.tiling.writer import STORED, Tile
from remat.plan.cost.seconds import work_of
from remat.plan.graph import Graph, Op, Plan, Work
from remat.plan.search.frontier import Frontier
from remat.runtime.loops import TileLoop, TilePosition, positions_of
from remat.util.recent import Recent


class _BodyKernels(NamedTuple):
    works: tuple[Work, ...]
    heaviest: str  # This is the target of the op that does the most work.

    @property
    def flops(self) -> int:
        return sum(work.runs * work.flops for work in self.works)


class _BodyCost(NamedTuple):
    workspace: int
    own: _BodyKernels
    repeated: _BodyKernels  # These are the kernels of the forward that a loop of the backward runs again.


class _PlannedBody:
    def __init__(self, module: fx.GraphModule, around: Facts, functions: Functions) -> None:
        stored = {node: node.meta[STORED] for node in module.graph.nodes if node.meta.get(STORED) is not None}
        count = len(results(module.graph))
        facts = Facts(count, Legality(stored=stored), {}, around.workspaces, around.device, around.device_type)
        self._lowered = LoweredGraph(FusedGraph(module, facts, functions), "")
        self.repeated = {node.name for node in module.graph.nodes if REPEATS in node.meta}

    def at(self, sizes: Sizes) -> tuple[Graph, Plan]:
        graph = self._lowered.fused.at(sizes)
        return graph, Frontier(graph).baseline

    def compiled(self, sizes: Sizes) -> Boxed:
        forward = self._lowered.schedule(self.at(sizes)[1], Conditions(sizes)).forward
        return lambda inputs: forward(inputs)[0]


class TiledLoop(LoweredLoop):
    def __init__(self, template: Template, layout: TileLoop, count: int, around: Facts, functions: Functions) -> None:
        self._template, self._layout, self._facts = template, replace(layout, count=count), around
        self._functions = functions
        self._planned: dict[Tile, _PlannedBody] = {}
        self._costs: Recent[object, _BodyCost] = Recent(SIZES_KEPT)
        self._runners: dict[str, tuple[TiledLoop, TileLoop]] = {}  # Each is found by the strides of the loop's inputs.

    def _bodies(self, divides: bool = False) -> Mapping[TilePosition, _PlannedBody]:
        """Return the body for each position of a tile, and trace any that is new.

        A body takes long to trace at symbolic sizes, and most numbers of tiles are only costed, so none is traced
        early.
        """
        tiles, on_cpu = self._template.tiles(self._layout.count, divides), self._facts.device.type == "cpu"
        for tile in tiles.values():
            if tile not in self._planned:
                self._planned[tile] = _PlannedBody(self._template.written(tile, on_cpu), self._facts, self._functions)
        return {position: self._planned[tile] for position, tile in tiles.items()}

    def costed(self, op: Op, sizes: Sizes) -> Op:
        key = sizes, self._facts.workspaces.affordable, len(self._runners)
        workspace, own, repeated = self._costs.get(key, partial(self._cost, sizes))
        if op.target == "remat.loop":
            return replace(op, workspace=workspace, flops=own.flops, body=own.works)
        return replace(op, flops=repeated.flops, body=repeated.works, target=repeated.heaviest)

    def _cost(self, sizes: Sizes) -> _BodyCost:
        length, count = sizes(self._template.length), self._layout.count
        bodies = self._bodies(divides=length % count == 0)
        runs = Counter(bodies[position] for position in positions_of(length, count))
        planned = {body: body.at(sizes) for body in dict.fromkeys(bodies.values())}

        def kernels(repeated: bool) -> _BodyKernels:
            found = [
                (op, work_of(graph, op)._replace(runs=runs[body]))
                for body, (graph, _) in planned.items()
                for op in graph.ops[: graph.boundary]
                if runs[body] and (op.name in body.repeated) == repeated
            ]
            heaviest = max(((work.flops, work.bytes, op.target) for op, work in found), default=("",))[-1]
            return _BodyKernels(tuple(work for _, work in found) or (Work(runs=0),), heaviest)

        others = (loop._cost(sizes).workspace for loop, _ in self._runners.values() if loop is not self)
        return _BodyCost(
            max([*(plan.peak_bytes for _, plan in planned.values()), *others]), kernels(False), kernels(True)
        )

    def runner(self, sizes: Sizes, inputs: list[Any]) -> TileLoop:
        """Return the loop, compiled for the strides of these inputs.

        They may differ from the traced strides, as when one broadcast zero stands in for a gradient.
        """
        inputs = inputs[: len(self._layout.inputs)]
        if (key := str([tensor.stride() for tensor in inputs])) not in self._runners:
            template, loop = self._template.for_inputs(inputs), self
            if template is not self._template:
                loop = TiledLoop(template, self._layout, self._layout.count, self._facts, self._functions)
            bodies = loop._bodies()
            compiled = {body: body.compiled(sizes) for body in dict.fromkeys(bodies.values())}
            self._runners[key] = loop, replace(self._layout, bodies={at: compiled[body] for at, body in bodies.items()})
        return self._runners[key][1]
