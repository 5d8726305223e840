"""A loop in a given number of tiles: its bodies are planned as any graph is, and it takes what they take."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from remat.adapter import aot
from remat.adapter.aot import Boxed
from remat.passes.analysis.legality import Legality
from remat.passes.codegen.emit import emit
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import LOOP_WORKSPACE, REPEATS, val
from remat.passes.fx.sizes import Sizes
from remat.passes.lowering import Facts, Lowering
from remat.passes.tiling.tiles import STORED, Template, Tile
from remat.plan.check import check
from remat.plan.cost.seconds import work_of
from remat.plan.fuse import choose_kernels, fuse, unfused
from remat.plan.fusion_groups import assign_fusion_groups
from remat.plan.graph import Graph, Op, Plan, Work
from remat.plan.search.frontier import Frontier
from remat.runtime.loops import LOOP, Position, TileLoop, positions_of

TILED_LOOP = "remat_tiled_loop"  # in the meta of an emitted loop


class CompiledBody(NamedTuple):
    run: Boxed
    code: str  # all that tells it from another
    peak_bytes: int = 0  # where that can differ from its plan's


class _Kernels(NamedTuple):
    works: tuple[Work, ...]
    heaviest: str  # the target of one

    @property
    def flops(self) -> int:
        return sum(work.runs * work.flops for work in self.works)


class _Cost(NamedTuple):
    workspace: int
    own: _Kernels
    repeated: _Kernels  # of the forward, in a loop of the backward


class _PlannedBody:
    def __init__(self, module: fx.GraphModule, around: Facts) -> None:
        stored = {node: node.meta[STORED] for node in module.graph.nodes if node.meta.get(STORED) is not None}
        count = len(results(module.graph))
        facts = Facts(count, Legality(stored=stored), {}, set(), around.workspaces, around.device, around.device_type)
        self._lowering = Lowering(module, facts)
        ops = self._lowering.at(around.workspaces.hints)
        self._kernels = choose_kernels(ops, around.device) if around.workspaces.inductor else unfused(ops)
        self.repeated = {node.name for node in module.graph.nodes if REPEATS in node.meta}

    def at(self, sizes: Sizes) -> tuple[Graph, Plan]:
        graph = fuse(self._lowering.at(sizes), self._kernels)
        return graph, Frontier(graph).baseline

    def emitted(self, sizes: Sizes) -> fx.GraphModule:
        graph, plan = self.at(sizes)
        groups = assign_fusion_groups(graph, plan, check(graph, plan))
        return emit(self._lowering, self._kernels, graph, plan, groups, "")[0]


class TiledLoop:
    def __init__(self, template: Template, layout: TileLoop, count: int, around: Facts) -> None:
        self._template, self._layout, self._facts = template, replace(layout, count=count), around
        self._planned: dict[Tile, _PlannedBody] = {}
        self._costs: dict[tuple[Sizes, int | None], _Cost] = {}

    def _bodies(self, divides: bool = False) -> Mapping[Position, _PlannedBody]:
        """Each takes long to trace at symbolic sizes, and most numbers of tiles are only costed."""
        tiles, on_cpu = self._template.tiles(self._layout.count, divides), self._facts.device.type == "cpu"
        for tile in tiles.values():
            if tile not in self._planned:
                self._planned[tile] = _PlannedBody(self._template.written(tile, on_cpu), self._facts)
        return {position: self._planned[tile] for position, tile in tiles.items()}

    def costed(self, op: Op, sizes: Sizes) -> Op:
        """The loop's op, or the one that stands for what it computes again, with the work and the memory of that."""
        key = sizes, self._facts.workspaces.affordable
        if key not in self._costs:
            self._costs[key] = self._cost(sizes)
        workspace, own, repeated = self._costs[key]
        if op.target == "remat.loop":
            return replace(op, workspace=workspace, flops=own.flops, body=own.works)
        return replace(op, flops=repeated.flops, body=repeated.works, target=repeated.heaviest)

    def _cost(self, sizes: Sizes) -> _Cost:
        length, count = sizes(self._template.length), self._layout.count
        bodies = self._bodies(divides=length % count == 0)
        runs = Counter(bodies[position] for position in positions_of(length, count))
        planned = {body: body.at(sizes) for body in dict.fromkeys(bodies.values())}

        def kernels(repeated: bool) -> _Kernels:
            found = [
                (op, work_of(graph, op)._replace(runs=runs[body]))
                for body, (graph, _) in planned.items()
                for op in graph.ops[: graph.boundary]
                if runs[body] and (op.name in body.repeated) == repeated
            ]
            heaviest = max(((work.flops, work.bytes, op.target) for op, work in found), default=("",))[-1]
            return _Kernels(tuple(work for _, work in found) or (Work(runs=0),), heaviest)

        return _Cost(max(plan.peak_bytes for _, plan in planned.values()), kernels(False), kernels(True))

    def for_call(self, call: fx.Node) -> "TiledLoop":
        """Its inputs may have other strides than were traced, as when zeros stand in for a gradient."""
        inputs: Any = call.args[1]
        template = self._template.for_inputs(list(map(val, inputs[: len(self._layout.inputs)])))
        if template is self._template:
            return self
        return TiledLoop(template, self._layout, self._layout.count, self._facts)

    def registered(self, sizes: Sizes, compile_: Callable[[fx.GraphModule], CompiledBody]) -> tuple[str, int]:
        """Its key, and the most that its compiled bodies take."""
        bodies = self._bodies()
        compiled = {body: compile_(body.emitted(sizes)) for body in dict.fromkeys(bodies.values())}
        code = repr([(position, compiled[body].code) for position, body in bodies.items()])
        key = self._layout.registered({position: compiled[body].run for position, body in bodies.items()}, code)
        return key, max(body.peak_bytes for body in compiled.values())


def bind_loops(module: fx.GraphModule, registered: Callable[[TiledLoop], tuple[str, int]]) -> None:
    """Has an emitted graph call its loops' compiled bodies."""
    for node in module.graph.find_nodes(op="call_function", target=LOOP):
        key, node.meta[LOOP_WORKSPACE] = registered(node.meta[TILED_LOOP].for_call(node))
        node.update_arg(0, key)
        aot.require_traced_strides(node, fx.map_arg(node.args, val))
    module.recompile()


def op_by_op(body: fx.GraphModule) -> CompiledBody:
    for node in body.graph.nodes:
        node.meta = {}  # a loop is registered for good, and must not keep what tracing left
    return CompiledBody(aot.op_by_op(body), body.code)
