"""One joint graph after the passes, and the plans that it can have under any conditions."""

import math
import time
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import fx

from remat.adapter import aot, caches
from remat.adapter.ops import name_of_op, op_name, tree_leaves
from remat.adapter.symbols import Symbol, symbols_of
from remat.adapter.triton import is_triton_kernel
from remat.compiler.functions import Functions
from remat.compiler.hardware import profile_of, unknown_card
from remat.compiler.loops import TiledLoop
from remat.compiler.lowered import Conditions, FusedGraph, LoweredGraph
from remat.compiler.passes import JOINT_PASSES, JointContext, after_pass, run_passes
from remat.compiler.setting import Setting
from remat.passes.analysis.legality import Legality, find_legality, is_unknown
from remat.passes.analysis.overrides import Overrides, find_overrides, matching
from remat.passes.analysis.tangents import likely_unused, tangents_of
from remat.passes.codegen.emit import emit
from remat.passes.cost import work
from remat.passes.cost.workspace import Workspaces
from remat.passes.fx.counts import count_limits
from remat.passes.fx.libraries import PURE_OPS, called_op
from remat.passes.fx.nodes import CHECKPOINT_INPUT, LOOP_NAME, val
from remat.passes.fx.ranges import Ranges
from remat.passes.fx.sizes import Sizes
from remat.passes.joint.attention import masks_made_from
from remat.passes.joint.gradients import early_gradients, why_handed_over_at_the_end
from remat.passes.joint.layouts import inputs_read_through_copies
from remat.passes.lowering import Facts
from remat.passes.tiling.variants import Scheme, Tilings
from remat.plan.candidates import Candidates, Choice, Variant
from remat.plan.check import check
from remat.plan.graph import Kind, Override
from remat.plan.search import stored
from remat.runtime.embedding import ADD_ROWS
from remat.runtime.loops import LOOP
from remat.runtime.transfers import check_destination

WORTH_EXPLAINING = 1 / 8  # A report explains why a value is not tiled only if it takes at least this share of the peak.
# Calls whose activations differ in bytes by this factor get their own search and tilings. Closer ones may share them.
MAGNITUDE = 4

stored.find_store = caches.store


class Program:
    """A joint graph after the passes. Its sizes may be symbolic, and `candidates` gives its plans at real ones."""

    def __init__(self, joint: fx.GraphModule, num_fwd_outputs: int, setting: Setting) -> None:
        self.joint, self.num_fwd_outputs, self.setting = joint, num_fwd_outputs, setting
        self._find_symbols()
        self.device = setting.device or profile_of(self.torch_device)
        context = JointContext(num_fwd_outputs, setting, self.hints, self.device, self.torch_device.type)
        run_passes(JOINT_PASSES, joint, context)
        self._find_symbols()  # The passes have removed dead nodes, whose sizes must not count.
        self.why_at_the_end = setting.why_at_the_end or why_handed_over_at_the_end(joint, num_fwd_outputs)
        self.offload_to = str(setting.options.offload or "")
        self._check_destination()
        self.pure = {name_of_op(name) for name in setting.options.pure}
        if joint.graph.find_nodes(op="call_function", target=ADD_ROWS):
            self.pure.add(op_name(ADD_ROWS))  # This op needs no order among effects, and its workspace is known.
        self.custom_ops = {called_op(node) for node in joint.graph.nodes if is_unknown(node, ())}
        self.triton_kernels = {called_op(node) for node in joint.graph.nodes if is_triton_kernel(node)}
        self.likely_unused = frozenset(likely_unused(joint, self.hints))  # These are the names of tangents.
        pure, for_a_gpu = self.pure | {op_name(LOOP)}, setting.device is not None and self.device.type == "cuda"
        self.workspaces = Workspaces(self.hints, pure, setting.inductor, setting.run_ops, for_a_gpu)
        self._legality, self.overrides = self._find_restrictions(joint)
        self.functions = Functions(setting.config)
        self.untiled = self.fused(joint, self._legality, self.overrides.of)
        self._untiled: dict[int, LoweredGraph] = {}  # Each magnitude of sizes has its own.
        self._variants: dict[tuple[int, bool], Variants] = {}

    def _find_symbols(self) -> None:
        graphs = [module.graph for module in self.joint.modules() if isinstance(module, fx.GraphModule)]
        values = [val(node) for graph in graphs for node in graph.nodes]
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        self.torch_device = next(
            (t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu")
        )
        hidden = self.setting.hidden_sizes
        self.symbols = [replace(symbol, hint=hidden.get(symbol.expr, symbol.hint)) for symbol in symbols_of(values)]
        self.ranges = Ranges(self.symbols, tensors, count_limits(graphs))
        self.hints = self.ranges.hints  # These are the sizes of the call that was traced.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"setting": None, "_untiled": {}, "_variants": {}}

    def resume(self, setting: Setting) -> bool:
        """Give a cached program a setting equal to its first one. Return whether it is valid on this machine."""
        self.setting, self.functions.config = setting, setting.config
        self._check_destination()
        return self.device == (setting.device or profile_of(self.torch_device)) and self.workspaces.are_unchanged()

    def _check_destination(self) -> None:
        if self.offload_to and self.setting.run_ops:
            check_destination(self.offload_to, self.torch_device.type)

    @property
    def sizes_change(self) -> bool:
        return any(symbol.is_size for symbol in self.symbols)

    def tangent_bytes(self, sizes: Sizes, names: frozenset[str] | None = None) -> int:
        """Return the bytes of the gradients of the graph's outputs, or only of the named tangents."""
        tangents = (node for node in tangents_of(self.joint.graph) if names is None or node.name in names)
        return sum(sizes.span_bytes(val(node)) for node in tangents)

    def _find_restrictions(self, joint: fx.GraphModule) -> tuple[Legality, Overrides]:
        setting, inputs = self.setting, joint.graph.find_nodes(op="placeholder")
        shared = {node for node in inputs if aot.input_position(node) in setting.shared_inputs}
        for node in inputs:
            if aot.input_position(node) in setting.checkpoint_inputs:
                node.meta[CHECKPOINT_INPUT] = True
        readable = set(filter(setting.is_parameter, inputs)) | inputs_read_through_copies(joint.graph)
        replay = setting.replay(self.torch_device)
        legality = find_legality(joint, self.num_fwd_outputs, readable, self.pure, replay, shared)
        keep, recompute = setting.options.keep, setting.options.recompute
        overrides = find_overrides(joint.graph, keep, recompute, bool(self.offload_to), legality)
        masks = filter(legality.may_recompute, masks_made_from(joint.graph, shared))
        overrides.of = dict.fromkeys(masks, Override.RECOMPUTE) | overrides.of
        return legality, overrides

    def restrictions(self, joint: fx.GraphModule) -> tuple[Legality, Overrides]:
        return (self._legality, self.overrides) if joint is self.joint else self._find_restrictions(joint)

    def fused(self, joint: fx.GraphModule, legality: Legality, overrides: dict[fx.Node, Override]) -> FusedGraph:
        count, device_type = self.num_fwd_outputs, self.torch_device.type
        early = {} if self.why_at_the_end else early_gradients(joint, count, self.setting.is_parameter)
        facts = Facts(
            count, legality, overrides, self.workspaces, self.device, device_type, bool(self.offload_to), early
        )
        return FusedGraph(joint, facts, self.functions)

    def variants(self, conditions: Conditions) -> "Variants":
        values = self.untiled.at(conditions.sizes, conditions.absent_tangents).values
        magnitude = int(math.log(1 + sum(value.bytes for value in values if value.kind is Kind.ACTIVATION), MAGNITUDE))
        if (key := (magnitude, conditions.is_alone)) not in self._variants:
            untiled = self._untiled.setdefault(magnitude, LoweredGraph(self.untiled, self.offload_to))
            self._variants[key] = Variants(self, untiled, conditions)
        return self._variants[key]

    def candidates(self, conditions: Conditions) -> Candidates:
        return self.variants(conditions).candidates(conditions)

    def lowered(self, conditions: Conditions, number: int) -> LoweredGraph:
        lowered = self.variants(conditions).lowered(number)
        assert lowered
        return lowered

    def _forget_costs(self, search_again_at: Sizes | None = None) -> None:
        for variants in self._variants.values():
            for lowered in variants.so_far:
                lowered.forget_costs(search_again_at)

    def measure_within(self, size: int, sizes: Sizes) -> bool:
        """Measure the ops that were too large to run so far and fit in `size`. Return whether a plan may change."""
        if is_new := self.workspaces.allow(size):
            self._forget_costs(sizes)
        return is_new

    def compile(self, lowered: LoweredGraph, conditions: Conditions) -> bool:
        """Compile the functions of one variant. Return whether what they allocate may change a plan."""
        if is_new := lowered.compile(conditions):
            self._forget_costs()
            lowered.forget_costs()
        return is_new

    def search_at(self, conditions: Conditions) -> bool:
        """Drop the tilings and the schedules that were found at other sizes. Return whether there were any."""
        variants = self.variants(conditions)
        if variants.sizes == conditions.sizes:
            return False
        variants.so_far[0].forget_searches()
        self._variants = {key: others for key, others in self._variants.items() if others is not variants}
        return True

    def emit(self, choice: Choice, conditions: Conditions) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Return the forward and the backward graph of one plan."""
        lowered = self.lowered(conditions, choice.variant.number)
        check(choice.variant.graph, choice.plan)
        modules = emit(lowered.lowering, lowered.fused.kernels, choice.variant.graph, choice.plan)
        for module in modules if lowered.tiles else ():
            for node in module.graph.find_nodes(op="call_function", target=LOOP):
                inputs: Any = node.args[1]
                node.update_arg(
                    0, lowered.loops[node.meta[LOOP_NAME]].runner(self.hints, list(map(val, inputs))).registered()
                )
            module.recompile()
        return modules

    def notes(self, conditions: Conditions) -> list[str]:
        guessed = (symbol for symbol in self.symbols if symbol.hint is None and symbol.is_size)
        notes = [_assumption(symbol, self.ranges, conditions.sizes) for symbol in guessed]
        if unknown := sorted(self.custom_ops - self.pure):
            notes.append(f"Memory that these ops use inside themselves is not counted: {', '.join(unknown)}.")
        if not self.setting.device and (card := unknown_card(self.torch_device)):
            notes.append(f"There is no profile of {card}; times are those of {self.device.name}.")
        if failed := sorted(self.workspaces.out_of_memory):
            notes.append(f"There was no memory to measure the workspace of {', '.join(failed)}, so it is estimated.")
        if conditions.released and self.why_at_the_end:
            notes.append(f"Its gradients all leave as its backward ends, because {self.why_at_the_end}.")
        return notes + list(self.overrides.overruled)


class Variants:
    """A program untiled and in each of its tilings, for sizes of one magnitude. Each is made when it is asked for."""

    def __init__(self, program: Program, untiled: LoweredGraph, conditions: Conditions) -> None:
        self._program, self.sizes, self._is_alone = program, conditions.sizes, conditions.is_alone
        self.so_far = [untiled]  # A variant's number is its index here.
        self._tilings: Tilings | None = None

    def _scheme_of(self, number: int) -> Scheme | None:
        """Return the tiling scheme of the variant with this number, or None if there is no such variant."""
        program = self._program
        if program.setting.options.tile and not self._tilings:
            keep, count = program.setting.options.keep, program.num_fwd_outputs
            self._tilings = Tilings(
                program.joint,
                count,
                self.sizes,
                lambda node: bool(matching(node, keep)),
                program.restrictions,
                self._is_alone,
            )
        schemes = self._tilings.schemes if self._tilings else ()
        return next(islice((scheme for scheme in schemes for _ in scheme.counts), number - 1, None), None)

    def _lower_more(self) -> bool:
        """Add a variant for each tiling of the next scheme, and return whether there was one."""
        start, program = time.perf_counter(), self._program
        if not (scheme := self._scheme_of(len(self.so_far))) or not self._tilings:
            return False
        tilings = self._tilings.of(scheme)
        graph = tilings[0].rewritten
        after_pass("tiling", graph.joint, start)
        fused = program.fused(graph.joint, graph.legality, graph.overrides)
        loop_of = cache(partial(TiledLoop, around=fused.lowering.facts, functions=program.functions))
        alike = []
        for number, tiling in enumerate(tilings, len(self.so_far)):
            loops = {
                node.name: loop_of(call.template, call.layout, tiling.counts[call.region.seed])
                for call in graph.calls
                for node in filter(None, (call.node, call.repeat))
            }
            alike.append(LoweredGraph(fused, program.offload_to, number, tiling.descriptions, loops))
        for coarser in alike[:-1]:
            coarser.finest = alike[-1]
        self.so_far += alike
        return True

    def lowered(self, number: int) -> LoweredGraph | None:
        while len(self.so_far) <= number and self._lower_more():
            pass
        return self.so_far[number] if number < len(self.so_far) else None

    def candidates(self, conditions: Conditions) -> Candidates:
        def variant(number: int) -> Variant | None:
            return lowered.at(conditions) if (lowered := self.lowered(number)) else None

        return Candidates(variant, partial(self._added_seconds, conditions.sizes), self._program.device)

    def _added_seconds(self, sizes: Sizes, number: int) -> float:
        """Return a lower bound on the time that a tiled variant adds: its repeated products, at the nominal rate."""
        scheme, device = self._scheme_of(number), self._program.device
        return sum(work.least_seconds(node, sizes, device) for node in scheme.repeated()) if scheme else 0.0

    def left_whole(self, peak: int) -> list[str]:
        """Return the reasons why values that are large beside this peak are not tiled, if tiles were looked for."""
        return self._tilings.obstacles(peak * WORTH_EXPLAINING) if self._tilings else []


def partition_region(joint: fx.GraphModule, num_fwd_outputs: int, setting: Setting) -> tuple[fx.GraphModule, ...]:
    """Return the forward and the backward of a nested region's body, under the fastest plan.

    The graph around the region decides whether to run it again.
    """
    assert aot.is_nested_region(joint)
    program = Program(joint, num_fwd_outputs, replace(setting, config=None))
    conditions = Conditions(program.hints)
    return program.emit(program.candidates(conditions).fastest(), conditions)


def unmet_overrides(programs: list[Program]) -> list[str]:
    """Return a warning for each `keep`, `recompute` or `pure` option that a step's graphs do not honour."""
    overrides = [program.overrides for program in programs]
    matched = set().union(*(found.matched for found in overrides))
    unmatched = [
        f"The {option} pattern {pattern!r} matches no op or module."
        for option in ("keep", "recompute")
        for pattern in getattr(programs[0].setting.options, option)
        if pattern not in matched
    ]
    called = set().union(*(program.custom_ops | program.triton_kernels for program in programs))
    unmatched += [f"The pure op {name!r} is never called." for name in sorted(programs[0].pure - called - PURE_OPS)]
    return unmatched + list({message: None for found in overrides for message in found.overruled})


def _assumption(symbol: Symbol, ranges: Ranges, sizes: Sizes) -> str:
    is_bounded = symbol.upper is not None or symbol.expr in ranges.limits
    basis = "is planned at its bound," if is_bounded else "has no known bound, and is assumed to be at most"
    return f"The data-dependent size {symbol.source} {basis} {sizes.values[symbol.expr]}."
