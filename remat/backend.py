"""The torch.compile backend."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from remat.adapter import aot, autograd, dynamo
from remat.adapter.ops import is_fake
from remat.adapter.recorder import close_recorder, not_recorded
from remat.adapter.symbols import expression, guard_at_most
from remat.capture import capturing
from remat.compiler.program import Program, Setting, partition_region
from remat.compilers import Compiler
from remat.options import parse_options
from remat.passes.analysis.weights import stamp_no_grad
from remat.passes.dynamo.autocast import stamp
from remat.passes.dynamo.custom_functions import detach_repeated_results
from remat.passes.dynamo.lazy_outputs import leave_out, wide_outputs
from remat.passes.dynamo.module_paths import name_modules
from remat.passes.fx.clean import results
from remat.passes.fx.libraries import parameter_positions, split_4bit_products
from remat.passes.fx.nodes import val
from remat.reporting import latest
from remat.reporting.messages import near_the_limit, own_checkpointing
from remat.runtime.lazy_outputs import with_lazy_outputs
from remat.runtime.overlaps import guard_overlaps
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.model_call import current_call
from remat.step.observe import compiled_model, has_own_checkpointing, observe_frame
from remat.util.garbage import collecting_seldom
from remat.util.stack import with_stack_space

_coordinators: dict[str, Coordinator] = {}  # graphs that are compiled with equal options share a budget


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    with dynamo.errors_unwrapped():
        coordinator = coordinator_for({"mode": mode, **(options or {})})
        if coordinator.options.compiler != "inductor":
            return compile_under(coordinator, module, inputs, Compiler)
        from remat.graph_cache import CachingCompiler  # which imports Inductor

        return compile_under(coordinator, module, inputs, CachingCompiler)


def coordinator_for(options: Mapping[str, Any]) -> Coordinator:
    parsed = parse_options(options)
    if repr(parsed) not in _coordinators:
        _coordinators[repr(parsed)] = capturing(Coordinator(parsed))
    return _coordinators[repr(parsed)]


def _forget_everything() -> None:
    close_recorder()
    while _coordinators:
        _coordinators.popitem()[1].job.close()
    latest.publish(None)


vars(compile_graph)["reset"] = _forget_everything  # torch._dynamo.reset() calls it


@not_recorded()
def compile_under(
    coordinator: Coordinator,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    make_compiler: Callable[[CompiledGraph, Coordinator], Compiler],
) -> Callable[..., Any]:
    detach_repeated_results(module)
    stamp(module)
    stamp_no_grad(module)
    split_4bit_products(module)
    callers, call = dynamo.calling_modules(), current_call.get()
    if (model := compiled_model(callers, call)) is not None:
        owner = dynamo.frame_module()
        name_modules(module, model, callers if owner is None else [*callers, owner])
    if has_own_checkpointing(callers):
        coordinator.warn_once([own_checkpointing()])
    frame, strategy = observe_frame(module, inputs, callers, call), call.strategy if call else None
    graph = CompiledGraph(frame, dynamo.retirement(), wide_outputs=wide_outputs(module), strategy=strategy)
    count = len(results(module.graph))
    lazy = leave_out(module, graph.wide_outputs) if coordinator.options.lazy_outputs else []
    with coordinator.progress.compiling(graph.frame.name), collecting_seldom():
        compiled = _compile(coordinator, graph, module, inputs, make_compiler)
    return with_lazy_outputs(compiled, lazy, count) if lazy else compiled


def _compile(
    coordinator: Coordinator,
    graph: CompiledGraph,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    make_compiler: Callable[[CompiledGraph, Coordinator], Compiler],
) -> Callable[..., Any]:
    """Compiles until the coordinator accepts the code. In each attempt, the partition function asks for a plan."""
    unbacked, parameters = dynamo.unbacked_inputs(module), parameter_positions(module, inputs)
    while True:
        compiler, coordinator.progress.phase = make_compiler(graph, coordinator), "tracing"
        partition = _partition_fn(coordinator, graph, compiler, partial(compiler.setting, parameters, unbacked))
        compiled = with_stack_space(compiler.compile, module, inputs, partition)
        if not graph.attempts:
            _warn_near_the_limit(graph, coordinator)
            # There is no backward, so it is no call of a step.
            return guard_overlaps(compiled, module, inputs, compiler.written_inputs)
        graph.audit = compiler.audit
        if coordinator.accept(graph):
            break
    _guard(graph, unbacked)
    _warn_near_the_limit(graph, coordinator)
    forward = _reporting_calls(compiler.for_autograd(compiled), graph, coordinator, inputs)
    return guard_overlaps(forward, module, inputs, compiler.written_inputs)


def _partition_fn(
    coordinator: Coordinator, graph: CompiledGraph, compiler: Compiler, setting: Callable[[], Setting]
) -> aot.PartitionFn:
    def partition(joint: fx.GraphModule, _: Sequence[Any], *, num_fwd_outputs: int, **__: Any) -> Any:
        if aot.is_nested_region(joint):
            inner = replace(
                setting(), is_parameter=lambda node: True, spare_tangents=False, why_at_the_end="it is a region"
            )
            return partition_region(joint, num_fwd_outputs, inner)
        coordinator.progress.phase = "planning"
        coordinator.plan(graph, Program(joint, num_fwd_outputs, setting()))
        coordinator.progress.phase = "compiling"
        return graph.program.emit(graph.choice, compiler.barriers)

    return partition


def _guard(graph: CompiledGraph, unbacked: Mapping[Any, dynamo.UnbackedInput]) -> None:
    bounds = graph.record.range.bounds
    backed = {symbol: bound for symbol, bound in bounds.items() if symbol not in unbacked}
    guard_at_most([val(node) for node in graph.program.joint.graph.nodes], backed)
    for symbol in bounds.keys() & unbacked.keys():
        unbacked[symbol].guard_at_most(bounds[symbol])
    reference = weakref.ref(graph)  # Dynamo's guards can outlive a reset

    def is_current() -> bool:
        return (alive := reference()) is not None and alive.serves()

    dynamo.recompile_unless(is_current, "remat has learned the whole step, and plans this graph again")


def _warn_near_the_limit(graph: CompiledGraph, coordinator: Coordinator) -> None:
    if dynamo.compilations_left() <= 1:
        coordinator.warn_once([near_the_limit(graph.frame.name)])


def _reporting_calls(
    compiled: Callable[..., Any], graph: CompiledGraph, coordinator: Coordinator, inputs: Sequence[Any]
) -> Any:
    sizes = {index: expression(value) for index, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
    symbols = {index: symbol for index, symbol in sizes.items() if symbol in graph.program.hints.values}
    spares_tangents = bool(graph.program.absent_tangents)

    def forward(*args: Any) -> Any:
        # DDP tries each piece on fake tensors while it compiles the next.
        if dynamo.is_compiling() and any(map(is_fake, args)):
            return compiled(*args)
        outputs = coordinator.forward_call(graph, {s: args[index] for index, s in symbols.items()}, compiled, args)
        if spares_tangents:
            autograd.pass_unused_gradients_as_none(outputs, graph)
        return outputs

    return dynamo.untraced(forward)
