"""One joint graph on its way to a plan: the passes in order, and the plans that it can have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import fx

from remat.adapter import aot, caches
from remat.adapter.ops import name_of_op, op_name, tree_leaves
from remat.adapter.symbols import Symbol, symbols_of
from remat.adapter.triton import is_triton_kernel
from remat.compiler.hardware import profile_of, unknown_card
from remat.compiler.lowered import FusedGraph, LoweredGraph
from remat.options import Options
from remat.passes.analysis.default_dtype import pin_default_dtype
from remat.passes.analysis.legality import Legality, Replay, find_legality, is_unknown
from remat.passes.analysis.overrides import Overrides, find_overrides, matching
from remat.passes.analysis.tangents import likely_unused, tangents_of
from remat.passes.codegen.emit import emit
from remat.passes.cost import work
from remat.passes.cost.scatters import mark_scatters_left_to_aten
from remat.passes.cost.workspace import Workspaces
from remat.passes.fx.clean import clean, remove_dead_nodes
from remat.passes.fx.counts import count_limits
from remat.passes.fx.libraries import PURE_OPS, called_op
from remat.passes.fx.nodes import LOOP_NAME, val
from remat.passes.fx.ranges import Ranges
from remat.passes.fx.sizes import Sizes
from remat.passes.joint.attention import masks_made_from, simplify_masks
from remat.passes.joint.embedding import add_rows_in_place
from remat.passes.joint.gradients import early_gradients, lay_out_like_parameters, why_handed_over_at_the_end
from remat.passes.joint.layouts import copy_to_channels_last
from remat.passes.joint.padding import pad_products
from remat.passes.joint.unused_outputs import mask_unused_outputs
from remat.passes.joint.writes import remove_copies_for_writes
from remat.passes.lowering import Facts
from remat.passes.tiling.loops import TILED_LOOP, TiledLoop, bind_loops, op_by_op
from remat.passes.tiling.variants import Scheme, Tilings
from remat.plan.check import check
from remat.plan.cost.devices import Device
from remat.plan.fusion_groups import assign_fusion_groups
from remat.plan.graph import Override
from remat.plan.memory.gradients import segments_of
from remat.plan.search import stored
from remat.plan.search.timeline import replanned_for
from remat.plan.select import Candidates, Choice, Variant
from remat.runtime.embedding import ADD_ROWS
from remat.runtime.loops import LOOP
from remat.runtime.transfers import HOST, check_destination

WORTH_EXPLAINING = 1 / 8  # of the peak, for a value that is not tiled

stored.find_store = caches.store


@dataclass(frozen=True)
class Setting:
    """What planning needs to know beyond the joint graph."""

    options: Options
    inductor: bool
    is_parameter: Callable[[fx.Node], bool] = field(repr=False)
    replay: Callable[[torch.device], Replay] = field(default=lambda device: Replay(), repr=False)
    shared_inputs: tuple[int, ...] = ()  # the positions of arguments that many calls get, and that none should copy
    spare_tangents: bool = False  # plan as if outputs beside a loss, such as logits, get no gradient
    retained: bool = False  # plan for a backward that frees no saved value
    whole_step: bool = False  # nothing runs between its forward and its backward
    # Why no gradient can be handed over before the backward ends, whatever the graph is.
    why_at_the_end: str | None = "it is not compiled by remat's backend"
    run_ops: bool = True  # to measure their workspaces
    device: Device | None = None  # to plan for, if not the one that the tensors are on
    hidden_sizes: Mapping[Any, int] = field(default_factory=dict)  # of this call's inputs, where a symbol has no hint


class Program:
    """A joint graph after the passes. Its sizes may be symbolic, and `candidates` fixes them."""

    def __init__(self, joint: fx.GraphModule, num_fwd_outputs: int, setting: Setting) -> None:
        pin_default_dtype(joint)
        clean(joint, num_fwd_outputs)
        simplify_masks(joint.graph, setting.device, setting.inductor)
        mask_unused_outputs(joint, setting.inductor)
        remove_dead_nodes(joint)
        remove_copies_for_writes(joint, setting.inductor)
        self.why_at_the_end = setting.why_at_the_end or why_handed_over_at_the_end(joint, num_fwd_outputs)
        if not self.why_at_the_end:
            lay_out_like_parameters(joint, num_fwd_outputs, setting.is_parameter)
        self.released: frozenset[int] = frozenset()  # the arguments whose gradients are, by their positions
        self.segments: list[list[int]] = []  # of the latest plan emitted: the positions of its gradients
        self.copied_inputs = copy_to_channels_last(joint) if setting.inductor else set()
        self.joint, self.num_fwd_outputs, self.setting = joint, num_fwd_outputs, setting
        graphs = [module.graph for module in joint.modules() if isinstance(module, fx.GraphModule)]  # with `cond`'s
        values = [val(node) for graph in graphs for node in graph.nodes]
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        self.torch_device = next(
            (t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu")
        )
        self.device = setting.device or profile_of(self.torch_device)
        self.offload_to = str(setting.options.offload or "")
        self._check_destination()
        self.symbols = [
            replace(symbol, hint=setting.hidden_sizes.get(symbol.expr, symbol.hint)) if symbol.upper is None else symbol
            for symbol in symbols_of(values)
        ]
        self.ranges = Ranges(self.symbols, tensors, count_limits(graphs))
        self.hints = self.ranges.hints  # the sizes of this call
        self.pure = {name_of_op(name) for name in setting.options.pure}
        if add_rows_in_place(joint, self.hints):
            self.pure.add(op_name(ADD_ROWS))  # it needs no order among effects, and its workspace is known
        mark_scatters_left_to_aten(joint, self.device)
        if setting.inductor and "shape_padding" not in setting.options.inductor:
            pad_products(joint, self.hints, self.device, self.torch_device.type)
        self.custom_ops = {called_op(node) for node in joint.graph.nodes if is_unknown(node, ())}
        self.triton_kernels = {called_op(node) for node in joint.graph.nodes if is_triton_kernel(node)}
        self.absent_tangents = likely_unused(joint, self.hints) if setting.spare_tangents else set()
        pure, for_a_gpu = self.pure | {op_name(LOOP)}, setting.device is not None and self.device.type == "cuda"
        self.workspaces = Workspaces(self.hints, pure, setting.inductor, setting.run_ops, for_a_gpu)
        self._legality, self.overrides = self._find_restrictions(joint)
        self.untiled = LoweredGraph(self._fused(joint, self._legality, self.overrides.of))
        self._tilings: Tilings | None = None  # until a budget calls for tiles
        self.lowered = [self.untiled]  # by the numbers of their variants; tilings are added as they are asked for

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"setting": None}  # its functions belong to one compilation

    def resume(self, setting: Setting) -> bool:
        """For one from the cache, which was made in an equal setting. Returns whether it holds on this machine."""
        self.setting = setting
        self._check_destination()
        return self.device == (setting.device or profile_of(self.torch_device)) and self.workspaces.are_unchanged()

    def _check_destination(self) -> None:
        if self.offload_to and self.setting.run_ops:
            check_destination(self.offload_to, self.torch_device.type)

    @property
    def sizes_change(self) -> bool:
        return any(symbol.is_size for symbol in self.symbols)

    def tangent_bytes(self, sizes: Sizes, absent_only: bool = False) -> int:
        """Of the gradients of its outputs, or only of those that it expects not to be given."""
        tangents = [
            node for node in tangents_of(self.joint.graph) if not absent_only or node.name in self.absent_tangents
        ]
        return sum(sizes.span_bytes(val(node)) for node in tangents)

    def _find_restrictions(self, joint: fx.GraphModule) -> tuple[Legality, Overrides]:
        setting, inputs = self.setting, joint.graph.find_nodes(op="placeholder")
        shared = {node for node in inputs if aot.input_position(node) in setting.shared_inputs}
        readable = {node for node in inputs if setting.is_parameter(node) or node.name in self.copied_inputs}
        replay = setting.replay(self.torch_device)
        legality = find_legality(joint, self.num_fwd_outputs, readable, self.pure, replay, shared)
        keep, recompute = setting.options.keep, setting.options.recompute
        overrides = find_overrides(joint.graph, keep, recompute, bool(self.offload_to), legality)
        masks = filter(legality.may_recompute, masks_made_from(joint.graph, shared))
        overrides.of = dict.fromkeys(masks, Override.RECOMPUTE) | overrides.of
        return legality, overrides

    def _fused(self, joint: fx.GraphModule, legality: Legality, overrides: dict[fx.Node, Override]) -> FusedGraph:
        facts = Facts(
            self.num_fwd_outputs,
            legality,
            overrides,
            self.absent_tangents,
            self.workspaces,
            self.device,
            self.torch_device.type,
            offload=bool(self.offload_to),
            early={}
            if self.why_at_the_end
            else early_gradients(joint, self.num_fwd_outputs, self.setting.is_parameter),
        )
        return FusedGraph(joint, facts, self.setting.retained, self.offload_to == HOST)

    def _is_frozen(self, node: fx.Node) -> bool:
        return bool(matching(node, self.setting.options.keep))

    def _restrictions(self, joint: fx.GraphModule) -> tuple[Legality, Overrides]:
        return (self._legality, self.overrides) if joint is self.joint else self._find_restrictions(joint)

    def _scheme_of(self, number: int) -> Scheme | None:
        """That a tiled variant belongs to; None past the last."""
        if self.setting.options.tile and not self._tilings:
            count, whole_step = self.num_fwd_outputs, self.setting.whole_step
            self._tilings = Tilings(self.joint, count, self.hints, self._is_frozen, self._restrictions, whole_step)
        schemes = self._tilings.schemes if self._tilings else ()
        return next(islice((scheme for scheme in schemes for _ in scheme.counts), number - 1, None), None)

    def _lower_more(self) -> bool:
        """Adds the tilings of the next scheme, if there is one."""
        if not (scheme := self._scheme_of(len(self.lowered))) or not self._tilings:
            return False
        tilings = self._tilings.of(scheme)
        graph = tilings[0].rewritten
        fused = self._fused(graph.joint, graph.legality, graph.overrides)
        loop_of = cache(partial(TiledLoop, around=fused.lowering.facts))
        alike = []
        for number, tiling in enumerate(tilings, len(self.lowered)):
            loops = {
                node.name: loop_of(call.template, call.layout, tiling.counts[call.region.seed])
                for call in graph.calls
                for node in filter(None, (call.node, call.repeat))
            }
            alike.append(LoweredGraph(fused, number, tiling.descriptions, loops))
        for coarser in alike[:-1]:
            coarser.finest = alike[-1]
        self.lowered += alike
        return True

    def _added_seconds(self, sizes: Sizes, number: int) -> float:
        """A tiled variant takes no less than this beyond the baseline: its repeated products, at the nominal rate."""
        scheme = self._scheme_of(number)
        return sum(work.least_seconds(node, sizes, self.device) for node in scheme.repeated()) if scheme else 0.0

    def left_whole(self, peak: int) -> list[str]:
        """What keeps the values that weigh on this peak from being tiled, if a budget has called for tiles."""
        return self._tilings.obstacles(peak * WORTH_EXPLAINING) if self._tilings else []

    def every_tiling(self) -> list[LoweredGraph]:
        while self._lower_more():
            pass
        return self.lowered

    def candidates(self, sizes: Sizes, released: frozenset[int] | None = None) -> Candidates:
        variant = partial(self._variant, sizes, self.released if released is None else released)
        return Candidates(variant, partial(self._added_seconds, sizes))

    def replanned(self, choice: Choice, sizes: Sizes) -> Choice:
        """The same schedule, with the figures that it has at these sizes and with the gradients now released."""
        variant = self.lowered[choice.variant.number].at(sizes, self.released, choice.plan)
        return Choice(variant, replanned_for(variant.graph, choice.plan))

    def _variant(self, sizes: Sizes, released: frozenset[int], number: int) -> Variant | None:
        while len(self.lowered) <= number and self._lower_more():
            pass
        return self.lowered[number].at(sizes, released) if number < len(self.lowered) else None

    def measure_within(self, size: int) -> bool:
        """Measures the ops that were too large to run so far and fit in `size`. Returns whether any plan may change."""
        if not self.workspaces.allow(size):
            return False
        changed = [lowered.update_workspaces() for lowered in reversed(self.lowered)]  # the finest first
        return any(changed)

    def emit(self, choice: Choice, barriers: bool) -> tuple[fx.GraphModule, fx.GraphModule]:
        """The forward and the backward graph."""
        lowered, graph, plan = self.lowered[choice.variant.number], choice.variant.graph, choice.plan
        playback = check(graph, plan)
        segments = segments_of(graph, plan, playback, within_peak=barriers)
        self.segments = [lowered.positions_of(gradients) for gradients in segments]
        groups = assign_fusion_groups(graph, plan, playback) if barriers else [0] * len(plan.schedule)
        modules = emit(lowered.lowering, lowered.fused.kernels, graph, plan, groups, self.offload_to)
        registered = cache(lambda loop: loop.registered(self.hints, op_by_op))
        for module in modules if lowered.tiles else ():
            for node in module.graph.find_nodes(op="call_function", target=LOOP):
                node.meta[TILED_LOOP] = lowered.loops[node.meta[LOOP_NAME]]
            bind_loops(module, registered)  # a compiler may then put its own code in their bodies' place
        return modules

    def notes(self) -> list[str]:
        notes = [_assumption(symbol, self.ranges) for symbol in self.symbols if symbol.hint is None and symbol.is_size]
        if unknown := sorted(self.custom_ops - self.pure):
            notes.append(f"Memory that these ops use inside themselves is not counted: {', '.join(unknown)}.")
        if not self.setting.device and (card := unknown_card(self.torch_device)):
            notes.append(f"There is no profile of {card}; times are those of {self.device.name}.")
        if failed := sorted(self.workspaces.out_of_memory):
            notes.append(f"There was no memory to measure the workspace of {', '.join(failed)}, so it is estimated.")
        if self.released and self.why_at_the_end:
            notes.append(f"Its gradients all leave as its backward ends, because {self.why_at_the_end}.")
        return notes + list(self.overrides.overruled)


def partition_region(joint: fx.GraphModule, num_fwd_outputs: int, setting: Setting) -> tuple[fx.GraphModule, ...]:
    """The body of a nested region saves what is fastest. The graph around it decides whether to run it again."""
    assert aot.is_nested_region(joint)
    program = Program(joint, num_fwd_outputs, setting)
    candidates = program.candidates(program.hints)
    program.measure_within(candidates.baseline.peak_bytes)
    return program.emit(candidates.fastest(), barriers=False)


def unmet_overrides(programs: list[Program]) -> list[str]:
    """Warnings of what the options ask for, and none of a step's graphs does."""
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


def _assumption(symbol: Symbol, ranges: Ranges) -> str:
    is_bounded = symbol.upper is not None or symbol.expr in ranges.limits
    basis = "is planned at its bound," if is_bounded else "has no known bound, and is assumed to be at most"
    return f"The data-dependent size {symbol.source} {basis} {ranges.hints.values[symbol.expr]}."
