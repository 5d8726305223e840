"""This module rewrites a joint graph so that each loop of its regions is one op."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.tracing import empty_graph_like, faking
from remat.passes.analysis.legality import Legality
from remat.passes.fx.clean import remove_dead_nodes
from remat.passes.fx.nodes import LOOP_NAME, REPEATS, computes, storage_root, val
from remat.passes.fx.shapes import Symbols, as_size, shape_of, tensor_of
from remat.passes.tiling.bodies import Body
from remat.passes.tiling.builder import Builder
from remat.passes.tiling.joins import join_for, unflattened
from remat.passes.tiling.regions import Loop, Region
from remat.passes.tiling.rules import aten
from remat.passes.tiling.tiles import Template
from remat.plan.graph import Override
from remat.runtime.loops import LOOP, Cut, TileLoop

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class LoopCall:
    node: fx.Node
    # This node stands in the forward for what the loop computes again, so that a plan counts that as a recomputation.
    repeat: fx.Node | None
    region: Region
    template: Template
    layout: TileLoop


@dataclass(frozen=True)
class Rewritten:
    """A joint graph with its loops.

    Its legality and overrides are carried over from the original graph, since no pass could find them inside a loop.
    """

    joint: fx.GraphModule
    calls: list[LoopCall]
    legality: Legality
    overrides: dict[fx.Node, Override]


def rewrite(
    joint: fx.GraphModule,
    bodies: Sequence[Body],
    symbols: Symbols,
    legality: Legality,
    overrides: Mapping[fx.Node, Override],
) -> Rewritten:
    """Return `joint` with one op for each body. The result serves for any number of tiles."""
    builder, calls = Builder(empty_graph_like(joint.graph), symbols), []
    templates: dict[Hashable, Template] = {}
    of_loop, bans = {body.loop: body for body in bodies}, {}
    with faking(tensor_of(bodies[0].region.seed)):
        for item in _schedule(joint.graph, list({loop: None for body in bodies for loop in body.region.loops})):
            if isinstance(item, fx.Node):
                builder.copy(item)
            elif body := of_loop.get(item):
                calls.append(_call(builder, body, symbols, legality, templates))
                if reason := next(
                    filter(None, (legality.bans.get(n) or legality.kept.get(n) for n in item.nodes)), None
                ):
                    bans[calls[-1].node] = f"of an op in its tiles, {reason}"
    module = aot.module_of(joint, builder.finish())
    module.meta.update(joint.meta)
    remove_dead_nodes(module)
    whole = {old: new for old, new in builder.whole.items() if isinstance(new, fx.Node)}

    def carried(facts: Mapping[fx.Node, Fact]) -> dict[fx.Node, Fact]:
        return {storage_root(whole[old]): fact for old, fact in facts.items() if old in whole and not _is_a_view(old)}

    joined = [node for body in bodies for node in body.results if storage_root(node) in legality.volatile]
    read_again = {storage_root(node) for body in bodies if body.loop.backward for node, _ in body.inputs}
    copied = legality.volatile - (legality.teachers & read_again)
    volatile = {storage_root(whole[old]) for old in (*copied, *joined) if old in whole}
    carried_legality = Legality(
        carried(legality.bans) | bans, carried(legality.kept), carried(legality.stored), volatile
    )
    possible = {
        node: override
        for node, override in carried(overrides).items()
        if override is Override.OFFLOAD or carried_legality.may_recompute(node)
    }
    repeats = {call.repeat: Override.RECOMPUTE for call in calls if call.repeat}
    return Rewritten(module, calls, carried_legality, possible | repeats)


def _is_a_view(node: fx.Node) -> bool:
    return storage_root(node) is not node


def _call(
    builder: Builder, body: Body, symbols: Symbols, legality: Legality, templates: dict[Hashable, Template]
) -> LoopCall:
    seed, backward, axis = body.region.seed, body.loop.backward, body.axis
    repeat, inputs, cuts = None, [], list[Cut | None]()
    if any(body.repeats(node) and computes(node) for node, _ in body.ops):
        with builder.on_behalf_of(seed, "tiles", backward=False):
            repeat = builder.call(aten.empty.memory_format, [0], device=_device(seed))
            repeat.meta[REPEATS] = seed.name
    joins = {node: join_for(node, axis.ops[node], axis.start) for node in body.results}
    parts = [part for join in joins.values() for part in join.parts]
    with builder.on_behalf_of(seed, "tiles", backward):
        for node, rows in body.inputs:
            shape, dim = unflattened(shape_of(node), rows, rows.length, axis.overlaps) if rows else ((), 0)
            inputs.append(builder.reshape(builder.whole[node], shape) if rows else builder.whole[node])
            cuts.append(Cut(dim, axis.start - rows.start) if rows and not axis.overlaps else None)
        if body.counts_rows:
            iota = {"start": 0, "step": 1, "dtype": torch.int64, "device": _device(seed), "requires_grad": False}
            inputs.append(builder.call(torch.ops.prims.iota.default, as_size(axis.end - axis.start), **iota))
            cuts.append(Cut(0, 0))
        template = Template(body, list(map(val, inputs)), symbols, legality.stored.get)
        template = templates.setdefault(template.signature(), template)
        layout = TileLoop(tuple(cuts), tuple(part.result for part in parts))
        variables = [builder.whole[node] for node in symbols.variables]
        shapes = [size for part in parts for size in part.shape]
        arguments = [*inputs, *filter(None, [repeat])], variables, template.length, shapes
        call = builder.call(LOOP, layout.registered(), *arguments)
        call.meta[LOOP_NAME] = call.name
        results = iter(builder.unpack(call))
    for node, join in joins.items():
        with builder.on_behalf_of(node, "joined", backward):
            builder.whole[node] = join.whole(builder, [next(results) for _ in join.parts])
    return LoopCall(call, repeat, body.region, template, layout)


def _device(node: fx.Node) -> torch.device:
    tensor: Any = tensor_of(node)
    return tensor.device


def _schedule(graph: fx.Graph, loops: list[Loop]) -> list[fx.Node | Loop]:
    """Return the nodes in their original order, with each loop in its place, followed by the nodes that it delays."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    times: dict[fx.Node | Loop, tuple[int, int, int]] = {node: (index, 0, 0) for node, index in position.items()}
    for number, loop in enumerate(loops):
        times[loop] = (position[loop.place], number, -1)
        for node in loop.nodes:
            del times[node]
        for node in loop.delayed:
            times[node] = max(times[node], (position[loop.place], number, position[node]))
    return sorted(times, key=times.__getitem__)
