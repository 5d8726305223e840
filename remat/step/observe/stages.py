"""Turns a running backward into stages: the calls and uncompiled ops among which a budget is shared."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed
from torch import nn

from remat.adapter import autograd
from remat.plan.allot import Cost, Stage
from remat.plan.graph import Kind
from remat.step import shapes
from remat.step.graph import CompiledGraph
from remat.step.observe.backward import SizedNode, leaves_of, sized_nodes
from remat.step.records import StepRecord

FSDP_NODE = "RegisterPostBackwardFunctionBackward"
# FSDP holds a unit's gathered parameters, the next unit's in two forms, and two buffers of gradients to reduce.
FSDP_COPIES = 5
ELEMENTWISE_TEMPORARIES = 2  # in a derivative such as that of x ** 2, which autograd works out op by op


@dataclass(frozen=True, eq=False)
class ObservedStep:
    graphs: list[CompiledGraph]  # in the order of their first calls
    calls: list[CompiledGraph]
    stages: list[Stage]
    headroom: dict[int, float]
    trained_bytes: int
    sharded: bool  # FSDP gathers parameters around each call
    is_freed: Callable[[], bool]  # whether its model has been

    def record(self) -> StepRecord:
        """For the policy, with its graphs as they are now."""
        return StepRecord([graph.record for graph in self.graphs], self.stages, self.headroom)


def observe_step(
    thread: int, called: Iterable[tuple[CompiledGraph, dict[Any, int]]], owner: object
) -> ObservedStep | None:
    """Of the backward that `thread` has started. Graphs with another `owner` count as uncompiled code.

    `called` has the sizes of recent calls, which may include some that this backward does not reach.
    """

    def graph_of(node: Any) -> CompiledGraph | None:
        compiled = autograd.compiled_backward_of(node)
        return compiled.remat_graph if getattr(compiled, "remat_coordinator", None) is owner else None

    backward = autograd.running_backward(thread)
    nodes = sized_nodes(backward, graph_of)
    calls = [node.graph for node in nodes if node.graph]
    if not (graphs := list(dict.fromkeys(calls))):
        return None
    headrooms: dict[CompiledGraph, float] = {}
    for graph, sizes in [*((graph, graph.latest_sizes) for graph in graphs), *called]:
        if sizes and graph in graphs:
            headroom = shapes.headroom(graph.program, graph.record.range.sizes, sizes)
            headrooms[graph] = min(headroom, headrooms.get(graph, headroom))
    parameters = [leaf for leaf in leaves_of(backward).values() if isinstance(leaf, nn.Parameter)]
    sharded = any(node.name() == FSDP_NODE for node in backward)
    return ObservedStep(
        graphs,
        calls,
        _stages(nodes, graphs, _scales(nodes, headrooms), sharded),
        {graphs.index(g): headroom for g, headroom in headrooms.items() if g.record.range.bounds and headroom > 1},
        sum(map(autograd.local_bytes, parameters)),
        sharded,
        _freed(parameters),
    )


def _freed(parameters: list[Any]) -> Callable[[], bool]:
    """Follows a storage, because a weak reference to a parameter would stop `Module.to` from swapping it."""
    strided = [parameter for parameter in parameters if parameter.layout is torch.strided]
    reference = weakref.ref(strided[0].untyped_storage()) if strided else None
    return lambda: reference is not None and reference() is None


def _stages(nodes: list[SizedNode], graphs: list[CompiledGraph], scales: list[float], sharded: bool) -> list[Stage]:
    returned, ranks = _returned(nodes), torch.distributed.get_world_size() if sharded else 1
    of_graph = {}  # its stage, and the bytes of the gradients that its backward takes
    for number, graph in enumerate(graphs):
        outputs = graph.choice.variant.bytes_of(Kind.OUTPUT)
        of_graph[graph] = Stage(number, output_bytes=outputs), graph.program.tangent_bytes(graph.sizes)
    stages, waiting = [], 0.0  # gradients that have been made, and whose nodes have yet to run
    for node, scale in zip(reversed(nodes), reversed(scales)):
        if node.graph:
            stage, taken = of_graph[node.graph]
        else:
            stage, taken = _uncompiled(node, scale, node is returned), int(node.result_bytes * scale)
        waiting = max(waiting - taken, 0)
        stages.append(replace(stage, gradient_bytes=node.parameter_bytes / ranks, waiting_bytes=waiting))
        waiting += node.input_gradient_bytes * scale
    inputs = _plain_input_bytes(graphs) if sum(bool(node.graph) for node in nodes) > 1 else 0
    inputs += 0 if nodes[-1].graph else 2 * nodes[-1].result_bytes  # the loss, and the gradient that starts from it
    gathered = _gathered_bytes(nodes) if sharded else 0
    # A stage that comes first is held from the start of the forward to the end of the backward.
    throughout = [Stage(None, Cost(inputs, inputs, inputs)), Stage(None, Cost(*[gathered] * 3), grows=False)]
    return [*throughout, *reversed(stages)]


def _returned(nodes: list[SizedNode]) -> SizedNode | None:
    """If the model goes on after its last graph, the caller is taken to hold the largest result, such as logits."""
    tail = nodes[max(index for index, node in enumerate(nodes) if node.graph) + 1 :]
    return max(tail, key=lambda node: node.result_bytes) if any(n.parameter_bytes for n in tail) else None


def _scales(nodes: list[SizedNode], headrooms: Mapping[CompiledGraph, float]) -> list[float]:
    """For each node, a factor from this step's sizes to those that the plans are made for.

    Code next to a graph with symbolic sizes grows with it, until the first of the step's guards fails.
    """
    scale, scales = min(headrooms.values(), default=1), [1.0] * len(nodes)
    calls = [index for index, node in enumerate(nodes) if node.graph]
    for before, index, after in zip([-1, *calls], calls, [*calls[1:], len(nodes)]):
        if nodes[index].graph in headrooms:
            scales[before + 1 : after] = [scale] * (after - before - 1)
    return scales


def _uncompiled(node: SizedNode, scale: float, returned: bool) -> Stage:
    result, inputs = node.result_bytes * scale, node.input_gradient_bytes * scale
    held = (result if node.held or returned else 0) + node.mask_bytes * scale
    temporaries = ELEMENTWISE_TEMPORARIES * result if node.saves_inputs and inputs == result else 0
    fixed = Cost(max(result, held) + inputs, held, held + result + inputs + temporaries + node.parameter_bytes)
    return Stage(None, fixed, output_bytes=result if returned else 0)


def _plain_input_bytes(graphs: list[CompiledGraph]) -> int:
    """Inputs such as masks, which uncompiled code may have made during the step and which autograd does not know.

    Those of one size in different graphs are taken to be the same tensor.
    """
    found: Counter[int] = Counter()
    for graph in graphs:
        found |= Counter(graph.program.plain_input_bytes(graph.sizes))
    return sum(found.elements())


def _gathered_bytes(nodes: list[SizedNode]) -> int:
    """What FSDP takes to gather parameters and reduce gradients. Units that it keeps whole need both throughout."""
    units = [node.graph.frame.parameter_bytes for node in nodes if node.graph]
    largest = max(units + [node.parameter_bytes for node in nodes])
    return FSDP_COPIES * largest + 2 * sum(node.resident_bytes for node in nodes)
