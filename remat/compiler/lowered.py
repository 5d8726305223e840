"""A joint graph in one tiling: the planner's plain graph at any sizes, and the code for any of its plans."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import fx

from remat.adapter import aot
from remat.compiler.functions import Functions
from remat.compiler.linker import link
from remat.compiler.statements import Kernels
from remat.passes.fx.nodes import storage_root
from remat.passes.fx.sizes import Sizes
from remat.passes.joint.gradients import gradients_of
from remat.passes.lowering import Facts, Lowering
from remat.plan.candidates import Variant
from remat.plan.check import check_inlined
from remat.plan.cost.seconds import op_seconds, timed, with_offload_priced
from remat.plan.fuse import choose_kernels, fuse, unfused
from remat.plan.graph import Graph, Op, Plan
from remat.runtime.schedule import Schedule
from remat.runtime.transfers import HOST
from remat.util.recent import Recent

SIZES_KEPT = 8  # A graph is kept at this many sets of sizes. A large one takes tens of MiB with its plans.
SCHEDULES_KEPT = 128


class Conditions(NamedTuple):
    """What the memory of one call depends on, apart from its plan."""

    sizes: Sizes
    released: frozenset[int] = frozenset()  # The gradients of the arguments at these positions are freed as they leave.
    retained: bool = False  # The call's backward frees no saved value.
    # These are the names of the tangents whose outputs the loss does not use.
    absent_tangents: frozenset[str] = frozenset()
    is_alone: bool = False  # Nothing runs between its forward and its backward.


class FusedGraph:
    """A joint graph with its kernels chosen. Tilings that differ only in their numbers of tiles share one."""

    def __init__(self, joint: fx.GraphModule, facts: Facts, functions: Functions) -> None:
        self.lowering, self.functions = Lowering(joint, facts), functions
        ops = self.lowering.at(facts.workspaces.hints)
        self.kernels = choose_kernels(ops, facts.device) if facts.workspaces.inductor else unfused(ops)
        check_inlined(ops, (index for kernel in self.kernels if kernel.backward for index in kernel.inlined))
        self.structure = fuse(ops, self.kernels)  # Which op reads and writes which value here is the same at any sizes.
        self._code: dict[frozenset[str], Kernels] = {}
        self._graphs: Recent[object, Graph] = Recent(SIZES_KEPT)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}, "_graphs": Recent(SIZES_KEPT)}

    def has_code(self, absent_tangents: frozenset[str]) -> bool:
        return absent_tangents in self._code

    def code(self, sizes: Sizes, absent_tangents: frozenset[str] = frozenset()) -> Kernels:
        """Return the code of the graph's kernels. The first call compiles their functions, tuned for these sizes."""
        if absent_tangents not in self._code:
            kernels = Kernels(self.lowering, self.kernels, self.structure.ops, self.functions, absent_tangents)
            kernels.compile(sizes)
            self._code[absent_tangents] = kernels
        return self._code[absent_tangents]

    def at(self, sizes: Sizes, absent_tangents: frozenset[str] = frozenset()) -> Graph:
        """Return the planner's graph at these sizes.

        Until the functions are compiled, they are assumed to allocate nothing but their results.
        """
        facts, code = self.lowering.facts, self._code.get(absent_tangents)

        def lowered() -> Graph:
            graph = fuse(self.lowering.at(sizes, absent_tangents), self.kernels)
            ops = code.as_compiled(graph.ops, [value.bytes for value in graph.values], sizes) if code else graph.ops
            return timed(Graph(graph.values, tuple(ops)), facts.device)

        is_compiled = code is not None and self.functions.config is not None
        return self._graphs.get((sizes, absent_tangents, facts.workspaces.affordable, is_compiled), lowered)


class LoweredLoop:
    """The interface that a lowered graph needs from a loop over tiles."""

    def costed(self, op: Op, sizes: Sizes) -> Op:
        """Return `op` with its work and memory. It is the loop, or stands for the work that the loop repeats."""
        raise NotImplementedError

    def runner(self, sizes: Sizes, inputs: list[Any]) -> Any:
        """Compile the loop's bodies for inputs laid out like these, and return the `TileLoop` that runs them."""
        raise NotImplementedError


@dataclass(eq=False)
class LoweredGraph:
    """One variant of a program, untiled or with given numbers of tiles, and the code for its plans."""

    fused: FusedGraph
    offload_to: str
    number: int = 0  # This numbers it among its program's variants, of which 0 is the untiled one.
    tiles: tuple[str, ...] = ()
    loops: Mapping[str, LoweredLoop] = field(default_factory=dict)  # Each loop is found by the name of its op.
    # This is the variant with the most tiles among those that share its `fused`, or None if it is that variant itself.
    finest: "LoweredGraph | None" = None
    _variants: Recent[object, Variant] = field(default_factory=lambda: Recent(SIZES_KEPT))
    # For a graph that is retained and one that is not, these are the variants whose search serves the other sizes.
    _searched: dict[bool, tuple[Sizes, Variant]] = field(default_factory=dict)
    # This has the groups in which gradients leave the backward, for each schedule.
    segments: Recent[object, Any] = field(default_factory=lambda: Recent(SCHEDULES_KEPT))
    _runners: dict[frozenset[str], dict[str, Any]] = field(default_factory=dict)
    _schedules: Recent[object, Schedule] = field(default_factory=lambda: Recent(SCHEDULES_KEPT))

    @property
    def lowering(self) -> Lowering:
        return self.fused.lowering

    def at(self, conditions: Conditions, plan: Plan | None = None) -> Variant:
        """Return the planner's variant, with the gradients released that the conditions name, if `plan` allows."""
        return self._kept(conditions).releasing(self.values_of(conditions.released), plan)

    def _kept(self, conditions: Conditions) -> Variant:
        sizes, _, retained, absent, _ = conditions

        def variant() -> Variant:
            shared, device = self.fused.at(sizes, absent), self.lowering.facts.device

            def in_tiles(op: Op) -> Op:
                op = self.loops[op.name].costed(op, sizes)
                return replace(op, seconds=op_seconds(shared, op, device))

            graph = Graph(shared.values, tuple(in_tiles(op) if op.name in self.loops else op for op in shared.ops))
            graph = replace(with_offload_priced(graph, device, self.offload_to == HOST), retained=retained)
            if self.finest:
                return Variant(graph, self.tiles, self.number, self.finest._kept(conditions))
            _, nearby = self._searched.get(retained, (None, None))
            made = Variant(graph, self.tiles, self.number, nearby=nearby)
            self._searched.setdefault(retained, (sizes, made))
            return made

        return self._variants.get((sizes, retained, absent), variant)

    def forget_costs(self, search_again_at: Sizes | None = None) -> None:
        """Drop the costs, since workspaces have changed. Only a search made at `search_again_at` is repeated."""
        self._variants.clear()
        self._searched = {key: found for key, found in self._searched.items() if found[0] != search_again_at}

    def forget_searches(self) -> None:
        self._variants.clear()
        self._searched.clear()

    def values_of(self, positions: Container[int]) -> frozenset[int]:
        inputs = self.lowering.joint.graph.find_nodes(op="placeholder") if positions else ()
        return frozenset(self.lowering.value_of[node] for node in inputs if aot.input_position(node) in positions)

    def positions_of(self, gradients: Container[int]) -> list[int]:
        """Return the positions of these gradient values among the backward's results."""
        found = gradients_of(self.lowering.joint, self.lowering.facts.num_fwd_outputs).items()
        return [position for position, (_, n) in found if self.lowering.value_of.get(storage_root(n)) in gradients]

    def compile(self, conditions: Conditions) -> bool:
        """Compile the functions that its plans call. Return whether any was new, which may change the plans' memory."""
        sizes, absent = conditions.sizes, conditions.absent_tangents
        if absent in self._runners:
            return False
        is_new = bool(self.loops) or not self.fused.has_code(absent)
        code, runners = self.fused.code(sizes, absent), {}
        for index, op in enumerate(code.ops):
            if op.target == "remat.loop" and (call := code.root(index)):
                examples = [code.given.get(node, node.meta["val"]) for node in call.args[1]]  # type: ignore[union-attr,arg-type]
                runners[f"loop_{index}"] = self.loops[op.name].runner(sizes, examples).run
        self._runners[absent] = runners
        return is_new and self.fused.functions.config is not None

    def schedule(self, plan: Plan, conditions: Conditions) -> Schedule:
        self.compile(conditions)
        absent = conditions.absent_tangents
        code, runners = self.fused.code(conditions.sizes, absent), self._runners[absent]
        return self._schedules.get(
            (plan.schedule, absent), lambda: link(code, self.fused.structure, plan.schedule, runners, self.offload_to)
        )
