"""One joint graph on its way to a plan: the passes in order, and the plans that it can have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import tree_leaves
from remat.adapter.symbols import Symbol, symbols_of
from remat.adapter.triton import is_triton_kernel
from remat.hardware import profile_of, unknown_card
from remat.options import Options
from remat.passes.clean import clean, remove_dead_nodes
from remat.passes.emit import emit
from remat.passes.layouts import copy_to_channels_last
from remat.passes.legality import Replay, called_op, find_legality, is_unknown
from remat.passes.lowering import Facts, Lowering
from remat.passes.nodes import in_backward, is_tensor, val
from remat.passes.overrides import find_overrides, matching
from remat.passes.sizes import Sizes
from remat.passes.tangents import likely_unused
from remat.passes.tiling.variants import tilings
from remat.passes.workspace import Workspaces
from remat.plan.check import check
from remat.plan.cost import priced
from remat.plan.devices import Device
from remat.plan.fuse import choose_kernels, fuse, unfused
from remat.plan.fusion_groups import assign_fusion_groups
from remat.plan.graph import Graph, Plan
from remat.plan.search import Frontier
from remat.runtime.transfers import HOST, check_place

WORTH_TILING = 0.97  # smaller tiles must bring the lowest peak down to this share of what it was


@dataclass(frozen=True)
class Setting:
    """What the graph alone does not say."""

    options: Options
    inductor: bool
    is_parameter: Callable[[fx.Node], bool]
    replay: Callable[[torch.device], Replay] = lambda device: Replay()
    spare_tangents: bool = False
    run_ops: bool = True  # to measure their workspaces
    device: Device | None = None  # to plan for, if not the one that the tensors are on
    hidden_sizes: Mapping[Any, int] = field(default_factory=dict)  # of this call's inputs, where a symbol has no hint


class Program:
    def __init__(self, joint: fx.GraphModule, num_fwd_outputs: int, setting: Setting) -> None:
        clean(joint, num_fwd_outputs)
        self.copied_inputs = copy_to_channels_last(joint) if setting.inductor else set()
        self.joint, self.num_fwd_outputs, self.setting = joint, num_fwd_outputs, setting
        values = [val(node) for node in joint.graph.nodes]
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        self.torch_device = next(
            (t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu")
        )
        self.device = setting.device or profile_of(self.torch_device)
        self.offload_to = str(setting.options.offload or "")
        if self.offload_to and setting.run_ops:
            check_place(self.offload_to, self.torch_device.type)
        self.symbols = [
            replace(symbol, hint=setting.hidden_sizes.get(symbol.expr, symbol.hint)) if symbol.upper is None else symbol
            for symbol in symbols_of(values)
        ]
        self.hints = self._hints(tensors)
        self.pure = {".".join(name.replace("::", ".").split(".")[:2]) for name in setting.options.pure}
        self.custom_ops = {called_op(node) for node in joint.graph.nodes if is_unknown(node, ())}
        self.triton_kernels = {called_op(node) for node in joint.graph.nodes if is_triton_kernel(node)}
        self.absent_tangents = likely_unused(joint, self.hints) if setting.spare_tangents else set()
        self.workspaces = Workspaces(self.hints, self.pure, setting.inductor, setting.run_ops)
        self.untiled = Variant(self, joint, ())
        self._tiled: list[Variant] = []

    def _hints(self, tensors: list[torch.Tensor]) -> Sizes:
        """The sizes of this call. One that depends on data has its bound, or else the largest known dimension."""
        known = Sizes({symbol.expr: symbol.hint for symbol in self.symbols if symbol.hint is not None})
        unknown = [symbol for symbol in self.symbols if symbol.hint is None]
        largest = max((size for tensor in tensors for size in known.shape(tensor)), default=1) if unknown else 0
        return Sizes(known.values | {s.expr: largest if s.upper is None else s.upper for s in unknown})

    @property
    def inputs(self) -> list[fx.Node]:
        return [n for n in self.joint.graph.find_nodes(op="placeholder") if is_tensor(n) and not in_backward(n)]

    @cached_property
    def _tilings(self) -> Iterator["Variant"]:
        keep = self.setting.options.keep
        found = tilings(self.joint, self.num_fwd_outputs, self.hints, lambda node: bool(matching(node, keep)))
        for tiling in found if self.setting.options.tile else ():
            remove_dead_nodes(tiling.joint)
            yield Variant(self, tiling.joint, tiling.descriptions)

    def variants(self, sizes: Sizes) -> Iterator["Variant"]:
        """Untiled, and then in ever smaller tiles for as long as that lowers the floor."""
        yield self.untiled
        floor, failures, place = self.untiled.frontier(sizes).lowest.peak_bytes, 0, 0
        while failures < 2:
            if place == len(self._tiled):
                if (variant := next(self._tilings, None)) is None:
                    return
                self._tiled.append(variant)
            variant, place = self._tiled[place], place + 1
            lowest = variant.frontier(sizes).lowest.peak_bytes
            failures = 0 if lowest <= floor * WORTH_TILING else failures + 1
            if not failures:
                floor = lowest
                yield variant

    def measure_within(self, size: int) -> bool:
        """Measures the ops that were too large to run so far and fit in `size`. Returns whether any plan may change."""
        if not self.workspaces.allow(size):
            return False
        changed = [variant.lower_again() for variant in (self.untiled, *self._tiled)]
        return any(changed)

    def fastest(self, sizes: Sizes) -> "Choice":
        return Choice(self.untiled, self.untiled.frontier(sizes).fastest, sizes)

    def baseline(self, sizes: Sizes) -> Plan:
        return self.untiled.frontier(sizes).baseline

    def within(self, budget: int, sizes: Sizes) -> "Choice | None":
        plans = ((variant, variant.frontier(sizes).within(budget)) for variant in self.variants(sizes))
        return next((Choice(variant, plan, sizes) for variant, plan in plans if plan), None)

    def lowest(self, sizes: Sizes) -> "Choice":
        *_, variant = self.variants(sizes)
        return Choice(variant, variant.frontier(sizes).lowest, sizes)

    def choices(self, sizes: Sizes, tiled: bool) -> list["Choice"]:
        """For a graph that is a part of a step, where what it holds for its backward matters as much as its peak."""
        variants = self.variants(sizes) if tiled else [self.untiled]
        frontiers = [(variant, variant.frontier(sizes, in_step)) for variant in variants for in_step in (False, True)]
        return [Choice(variant, plan, sizes) for variant, frontier in frontiers for plan in frontier.plans()]

    def notes(self) -> list[str]:
        notes = [_assumption(symbol, self.hints) for symbol in self.symbols if symbol.hint is None and symbol.is_size]
        if unknown := sorted(self.custom_ops - self.pure):
            notes.append(f"Memory that these ops use inside themselves is not counted: {', '.join(unknown)}.")
        if not self.setting.device and (card := unknown_card(self.torch_device)):
            notes.append(f"There is no profile of {card}; times are those of {self.device.name}.")
        if failed := sorted(self.workspaces.out_of_memory):
            notes.append(f"There was no memory to measure the workspace of {', '.join(failed)}, so it is estimated.")
        return notes + list(self.untiled.overrides.overruled)


class Variant:
    """The graph in one tiling, with its kernels chosen."""

    def __init__(self, program: Program, joint: fx.GraphModule, tiles: tuple[str, ...]) -> None:
        setting, options, count = program.setting, program.setting.options, program.num_fwd_outputs
        self.tiles, self.device, self.offload_to = tiles, program.device, program.offload_to
        inputs = joint.graph.find_nodes(op="placeholder")
        readable = {node for node in inputs if setting.is_parameter(node) or node.name in program.copied_inputs}
        legality = find_legality(joint, count, readable, program.pure, setting.replay(program.torch_device))
        self.overrides = find_overrides(joint.graph, options.keep, options.recompute, bool(self.offload_to), legality)
        facts = Facts(
            count,
            legality,
            self.overrides.of,
            program.absent_tangents,
            program.workspaces,
            self.device,
            program.torch_device.type,
            offload=bool(self.offload_to),
        )
        self.lowering = Lowering(joint, facts)
        ops = self.lowering.at(program.hints)
        self.kernels = choose_kernels(ops, self.device) if setting.inductor else unfused(ops)
        self._graphs = {program.hints: self._fused(ops)}
        self._frontiers: dict[tuple[Sizes, bool], Frontier] = {}

    def _fused(self, ops: Graph) -> Graph:
        return priced(fuse(ops, self.kernels), self.device, self.offload_to == HOST)

    def graph(self, sizes: Sizes) -> Graph:
        if sizes not in self._graphs:
            self._graphs[sizes] = self._fused(self.lowering.at(sizes))
        return self._graphs[sizes]

    def lower_again(self) -> bool:
        """After more workspaces were measured. Returns whether any differs from its estimate."""
        before, self._graphs = self._graphs, {}
        changed = {sizes for sizes, graph in before.items() if self.graph(sizes) != graph}
        self._frontiers = {key: frontier for key, frontier in self._frontiers.items() if key[0] not in changed}
        return bool(changed)

    def frontier(self, sizes: Sizes, in_step: bool = False) -> Frontier:
        if (sizes, in_step) not in self._frontiers:
            gap = self.frontier(sizes).baseline.peak_bytes if in_step else 0
            self._frontiers[sizes, in_step] = Frontier(self.graph(sizes), gap)
        return self._frontiers[sizes, in_step]


@dataclass(frozen=True)
class Choice:
    variant: Variant
    plan: Plan
    sizes: Sizes

    def emit(self, barriers: bool) -> tuple[fx.GraphModule, fx.GraphModule]:
        variant, graph = self.variant, self.variant.graph(self.sizes)
        playback = check(graph, self.plan)
        epochs = assign_fusion_groups(graph, self.plan, playback) if barriers else [0] * len(self.plan.schedule)
        return emit(variant.lowering, variant.kernels, graph, self.plan, epochs, variant.offload_to)


def partition_region(joint: fx.GraphModule, num_fwd_outputs: int, setting: Setting) -> tuple[fx.GraphModule, ...]:
    """The body of a nested region saves what is fastest. The graph around it decides whether to run it again."""
    assert aot.is_nested_region(joint)
    program = Program(joint, num_fwd_outputs, setting)
    program.measure_within(program.baseline(program.hints).peak_bytes)
    return program.fastest(program.hints).emit(barriers=False)


def _assumption(symbol: Symbol, hints: Sizes) -> str:
    basis = "has no known bound, and is assumed to be at most" if symbol.upper is None else "is planned at its bound,"
    return f"The data-dependent size {symbol.source} {basis} {hints.values[symbol.expr]}."
