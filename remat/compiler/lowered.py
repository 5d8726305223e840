"""A joint graph in one tiling, as the planner's plain graph at any sizes."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from torch import fx

from remat.adapter import aot
from remat.passes.fx.nodes import storage_root
from remat.passes.fx.sizes import Sizes
from remat.passes.joint.gradients import gradients_of
from remat.passes.lowering import Facts, Lowering
from remat.passes.tiling.loops import TiledLoop
from remat.plan.check import check_inlined
from remat.plan.cost.seconds import op_seconds, timed, with_offload_priced
from remat.plan.fuse import choose_kernels, fuse, unfused
from remat.plan.graph import Graph, Op, Plan
from remat.plan.select import Variant


class FusedGraph:
    """A joint graph with its kernels chosen. Tilings that differ only in their numbers of tiles share one."""

    def __init__(self, joint: fx.GraphModule, facts: Facts, retained: bool, offload_to_host: bool) -> None:
        self.lowering, self._retained, self._to_host = Lowering(joint, facts), retained, offload_to_host
        workspaces = facts.workspaces
        ops = self.lowering.at(workspaces.hints)
        self.kernels = choose_kernels(ops, facts.device) if workspaces.inductor else unfused(ops)
        check_inlined(ops, (index for kernel in self.kernels if kernel.backward for index in kernel.members[:-1]))
        self._timed = {(workspaces.hints, workspaces.affordable): timed(fuse(ops, self.kernels), facts.device)}

    def at(self, sizes: Sizes, loops: Mapping[str, TiledLoop]) -> Graph:
        facts = self.lowering.facts
        if (key := (sizes, facts.workspaces.affordable)) not in self._timed:
            self._timed[key] = timed(fuse(self.lowering.at(sizes), self.kernels), facts.device)
        shared = self._timed[key]

        def in_tiles(op: Op) -> Op:
            op = loops[op.name].costed(op, sizes)
            return replace(op, seconds=op_seconds(shared, op, facts.device))

        graph = Graph(shared.values, tuple(in_tiles(op) if op.name in loops else op for op in shared.ops))
        return replace(with_offload_priced(graph, facts.device, self._to_host), retained=self._retained)


@dataclass(eq=False)
class LoweredGraph:
    fused: FusedGraph
    number: int = 0  # of its variants
    tiles: tuple[str, ...] = ()
    loops: Mapping[str, TiledLoop] = field(default_factory=dict)  # by the names of their ops
    finest: "LoweredGraph | None" = None  # of those that share its `fused`, if that is another
    _variants: dict[Sizes, Variant] = field(default_factory=dict)

    @property
    def lowering(self) -> Lowering:
        return self.fused.lowering

    def _kept(self, sizes: Sizes) -> Variant:
        if sizes not in self._variants:
            finest = self.finest._kept(sizes) if self.finest else None
            self._variants[sizes] = Variant(self.fused.at(sizes, self.loops), self.tiles, self.number, finest)
        return self._variants[sizes]

    def at(self, sizes: Sizes, released: frozenset[int] = frozenset(), plan: Plan | None = None) -> Variant:
        """With the gradients of the arguments at the `released` positions released, as far as `plan` allows."""
        return self._kept(sizes).releasing(self._values_of(released), plan)

    def _values_of(self, positions: frozenset[int]) -> frozenset[int]:
        inputs = self.lowering.joint.graph.find_nodes(op="placeholder") if positions else ()
        return frozenset(self.lowering.value_of[node] for node in inputs if aot.input_position(node) in positions)

    def positions_of(self, gradients: Container[int]) -> list[int]:
        """Among the backward's results, of these values."""
        found = gradients_of(self.lowering.joint, self.lowering.facts.num_fwd_outputs).items()
        return [position for position, (_, n) in found if self.lowering.value_of.get(storage_root(n)) in gradients]

    def update_workspaces(self) -> bool:
        """Returns whether any that is now measured differs from its estimate. Other variants keep their searches."""
        before, self._variants = self._variants, {}
        same = {sizes: old for sizes, old in before.items() if old.has_the_graphs_of(self._kept(sizes))}
        self._variants |= same
        return len(same) < len(before)
