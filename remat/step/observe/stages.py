"""Turns a running backward into stages: the calls among which a budget is shared, and the code between them."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch.distributed
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.plan.allot import Stage
from remat.plan.graph import Kind
from remat.plan.memory.gradients import Fate
from remat.plan.memory.measured import Recording, measured
from remat.runtime.gates import is_gate, look_through
from remat.step import shapes
from remat.step.graph import CompiledGraph
from remat.step.model_call import Strategy
from remat.step.observe.gradients import GradientHistory, ParameterHistory
from remat.step.records import StepRecord

FSDP_NODE = "RegisterPostBackwardFunctionBackward"


@dataclass(eq=False)
class ObservedStep:
    graphs: list[CompiledGraph]  # in the order of their first calls
    calls: list[CompiledGraph]
    stages: list[Stage]  # calls at the odd indices; the fixed costs are 0 until it is measured
    headroom: dict[int, float]
    growth: float  # the factor by which its inputs can grow before the first guard fails
    retains: bool  # its backward keeps saved values that a plan expects it to free
    gradients: GradientHistory
    parameters: list[list[ParameterHistory]]  # for each stage, those to which it is the first to give a gradient
    buffered: list[ParameterHistory]  # those that get several
    is_freed: Callable[[], bool]  # whether its model has been
    measured_peak: int | None = None  # with the accumulated gradients
    measurements: int = 0  # of it, and of its calls with earlier plans
    is_typical: bool = True  # the measured run: not the first of an optimizer in hooks, nor a first micro-batch
    review_again: bool = False
    wants_measuring: bool = False  # it has not been, or took more than was planned in what may be an untypical run

    def record(self) -> StepRecord:
        """For the policy, with its graphs as they are now."""
        released = (sum(p.bytes for p in found if self.gradients.is_released(p)) for found in self.parameters)
        stages = [replace(s, gradient_bytes=max(s.gradient_bytes - size, 0)) for s, size in zip(self.stages, released)]
        return StepRecord([graph.record for graph in self.graphs], stages, self.headroom, self.retains)

    @property
    def peak(self) -> int:
        return self.record().peak

    @cached_property
    def all_parameters(self) -> list[ParameterHistory]:
        return [parameter for found in self.parameters for parameter in found]

    @property
    def accumulated_bytes(self) -> int:
        """Of the gradients that are there before a micro-batch, if the budget counts them."""
        return self.gradients.accumulated_bytes(self.all_parameters)

    @property
    def strategies_by_blocks(self) -> set[Strategy]:
        """These belong to those of its models that could still be compiled whole."""
        return {graph.strategy for graph in self.graphs if graph.strategy and not graph.strategy.is_whole}

    def note_buffered(self) -> None:
        for parameter in self.buffered:
            self.gradients.note(parameter, Fate.BUFFERED)

    def inherit(self, earlier: "ObservedStep | None") -> None:
        """Until it is measured, it is taken to need what the same calls did before, in proportion to its sizes."""
        if earlier and not earlier.is_freed() and _frames(earlier) == _frames(self):
            growth = _size(self) / _size(earlier)
            pairs = zip(self.stages, earlier.stages)
            self.stages = [replace(stage, fixed=before.grown(growth).fixed) for stage, before in pairs]
            self.measurements = earlier.measurements

    def add(self, recording: Recording) -> None:
        peak, stages = measured(recording, self.record().stages, self.growth)
        self.stages = [replace(stage, fixed=found.fixed) for stage, found in zip(self.stages, stages)]
        self.measured_peak = peak + self.accumulated_bytes if recording.is_real else None
        self.measurements += 1
        makes_state = self.measurements == 1 and any(graph.frame.with_hooks for graph in self.graphs)
        self.is_typical = not (makes_state or (self.accumulated_bytes and not recording.adds_to_gradients))


def _frames(step: ObservedStep) -> list[object]:
    return [graph.frame.key for graph in step.calls]


def _size(step: ObservedStep) -> int:
    return max(sum(graph.record.range.candidates.baseline.forward_peak_bytes for graph in step.calls), 1)


def observe_step(
    nodes: list[Node], called: Iterable[tuple[CompiledGraph, dict[Any, int]]], owner: object, gradients: GradientHistory
) -> ObservedStep | None:
    """`called` has the sizes of recent calls, which may include some that this backward does not reach."""
    calls = [graph for node in nodes if (graph := autograd.graph_of(node, owner))]
    if not (graphs := list(dict.fromkeys(calls))):
        return None
    headrooms: dict[CompiledGraph, float] = {}
    for graph, sizes in [*((graph, graph.latest_sizes) for graph in graphs), *called]:
        if sizes and graph in graphs:
            headroom = shapes.headroom(graph.program, graph.record.range.sizes, sizes)
            headrooms[graph] = min(headroom, headrooms.get(graph, headroom))
    parameters = [leaf for leaf in map(autograd.leaf_of, nodes) if isinstance(leaf, nn.Parameter)]
    sharded, retained = any(node.name() == FSDP_NODE for node in nodes), autograd.graph_is_retained()
    shards = torch.distributed.get_world_size() if sharded else 1
    leaves, buffered = _leaves_by_stage(nodes, owner, len(calls), gradients)
    stages = [Stage(None, gradient_bytes=sum(map(autograd.local_bytes, found)) / shards) for found in leaves]
    for index, graph in enumerate(calls):
        stays = retained or graph.program.setting.retained  # and its outputs are among what stays
        outputs = 0 if stays else graph.choice.variant.bytes_of(Kind.OUTPUT)
        stage = stages[2 * index + 1]
        stages[2 * index + 1] = replace(stage, graph=graphs.index(graph), output_bytes=outputs, retained=stays)
    return ObservedStep(
        graphs,
        calls,
        stages,
        {graphs.index(g): headroom for g, headroom in headrooms.items() if g.record.range.bounds and headroom > 1},
        min(headrooms.values(), default=1),
        retained and not all(graph.program.setting.retained for graph in graphs),
        gradients,
        [list(filter(None, map(gradients.of, found))) for found in leaves],
        buffered,
        _freed(parameters),
    )


def _leaves_by_stage(
    nodes: list[Node], owner: object, calls: int, gradients: GradientHistory
) -> tuple[list[list[torch.Tensor]], list[ParameterHistory]]:
    """Those to which each stage is the first to give a gradient. Also those to which others give one, since autograd
    buffers the first until then.
    """
    leaves: list[list[torch.Tensor]] = [[] for _ in range(2 * calls + 1)]
    stage, seen, buffered = 2 * calls, set(), []
    for node in reversed(nodes):
        is_call = autograd.graph_of(node, owner) is not None
        for source in () if is_gate(node) else look_through(node)[0]:
            if (leaf := autograd.leaf_of(source)) is None:
                continue
            history = gradients.add(leaf) if is_call else gradients.of(leaf)
            if source not in seen:
                leaves[stage - is_call].append(leaf)
            elif history:
                buffered.append(history)
            seen.add(source)
        stage -= 2 * is_call
    return leaves, buffered


def _freed(parameters: list[Any]) -> Callable[[], bool]:
    """Follows a storage, because a weak reference to a parameter would stop `Module.to` from swapping it."""
    strided = [parameter for parameter in parameters if parameter.layout is torch.strided]
    reference = weakref.ref(strided[0].untyped_storage()) if strided else None
    return lambda: reference is not None and reference() is None
