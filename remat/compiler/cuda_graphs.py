"""Runs the forward and the backward of a schedule as CUDA graphs."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from remat.adapter import aot
from remat.adapter.ops import has_tag, written_arguments
from remat.adapter.symbols import depends_on_data
from remat.compiler.lowered import Conditions, LoweredGraph
from remat.compiler.program import Program
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import bodies_of, is_tensor, storage_root, tensors_of, val
from remat.plan.graph import Action, Plan
from remat.runtime.schedule import Schedule

NOT_CAPTURED = "It does not run as a CUDA graph, because {}."


def why_not_captured(program: Program) -> str | None:
    """Return the reason why a program cannot run as a CUDA graph, or None if it can.

    A scalar on the CPU is no obstacle if it is an input, or is made from one, since it can be moved to the GPU.
    """
    graph, device = program.joint.graph, program.torch_device
    if device.type != "cuda":
        return "it is not on a GPU"
    returned = {node for node in results(graph) if is_tensor(node)}
    for node in graph.nodes:
        if any(t.device != device and (t.ndim or t.device.type != "cpu" or node in returned) for t in tensors_of(node)):
            return "a part of it runs on another device"
        is_branch = bodies_of(node, program.joint) and node.target in (
            torch.ops.higher_order.cond,
            torch.ops.higher_order.while_loop,
        )
        if node.op == "call_function" and (
            node.meta.get("unbacked_bindings") or depends_on_data(val(node)) or is_branch
        ):
            return "the host reads a value from the GPU"
        if has_tag(node.target, torch.Tag.cudagraph_unsafe) or any(
            val(t).device != device for t in written_arguments(node)
        ):
            return f"{node.name} cannot be captured"
    return None


def linker(program: Program, static: Container[int]) -> Callable[[LoweredGraph, Plan, Conditions], Schedule]:
    """Return a function that turns a plan of the program into a schedule that runs as CUDA graphs.

    A plan that offloads runs uncaptured, since a transfer must not be captured. The arguments at the `static` positions
    keep their addresses from call to call.
    """
    captured: dict[object, Schedule] = {}

    def link(lowered: LoweredGraph, plan: Plan, conditions: Conditions) -> Schedule:
        schedule = lowered.schedule(plan, conditions)
        if any(action is Action.STORE for action, _ in plan.schedule):
            return schedule
        if (key := (lowered, plan.schedule, conditions.absent_tangents)) not in captured:
            captured[key] = _captured(schedule, program, static)
        return captured[key]

    return link


def _captured(schedule: Schedule, program: Program, positions: Container[int]) -> Schedule:
    from remat.adapter.inductor import as_cuda_graph

    graph, device, count = program.joint.graph, program.torch_device, program.num_fwd_outputs
    primals = [node for node in graph.find_nodes(op="placeholder") if not aot.is_backward_input(node)]
    scalars = [n for n, node in enumerate(primals) if is_tensor(node) and val(node).device != device]
    static = [n for n, node in enumerate(primals) if n not in scalars and aot.input_position(node) in positions]
    written = {storage_root(target) for node in graph.nodes for target in written_arguments(node)}
    mutated = [n for n, node in enumerate(primals) if node in written]
    has_backward = len(primals) < len(graph.find_nodes(op="placeholder"))
    flat = as_cuda_graph(
        lambda inputs: [value for part in schedule.forward(inputs) for value in part],
        static, mutated, device, "forward" if has_backward else "inference",
    )  # fmt: skip
    weights = {f"v{program.untiled.lowering.value_of.get(primals[n])}" for n in static}

    def forward(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        for position in scalars:
            inputs[position] = inputs[position].to(device, non_blocking=True)
        values = flat(inputs)
        return list(values[:count]), list(values[count:])

    @cache
    def backward(retains: bool, _: bool) -> Callable[[list[Any], list[Any]], Any]:
        plain, saved = schedule.backward(retains, False), len(schedule.saved)

        def run(inputs: list[Any]) -> Any:
            parts = inputs[:saved], inputs[saved:]
            inputs.clear()
            return plain(*parts)

        replay = as_cuda_graph(
            run, [n for n, name in enumerate(schedule.saved) if name in weights], (), device, "backward"
        )

        def call(values: list[Any], tangents: list[Any]) -> Any:
            inputs = [*values, *tangents]
            values.clear()
            tangents.clear()
            return replay(inputs)

        return call

    return replace(schedule, forward=forward, backward=backward)
