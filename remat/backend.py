"""The torch.compile backend."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from remat.adapter import aot, autograd, dynamo
from remat.adapter.ops import is_fake
from remat.adapter.symbols import expression, guard_at_most
from remat.capture import Capture
from remat.compilers import Compiler, InductorCompiler
from remat.options import Options, parse_options
from remat.passes.autocast import stamp
from remat.passes.nodes import val
from remat.program import Program, Setting, partition_region
from remat.reporting import latest
from remat.stack import with_stack_space
from remat.step.compiled import CompiledGraph
from remat.step.ledger import Ledger
from remat.step.standing import meet
from remat.step.watch import Watch

_watches: dict[str, Watch] = {}  # one for each set of options


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    with dynamo.errors_unwrapped():
        parsed = parse_options({"mode": mode, **(options or {})})
        watch = _watches.setdefault(repr(parsed), watch_for(Ledger(parsed)))
        return compile_under(watch, module, inputs, InductorCompiler if parsed.compiler == "inductor" else Compiler)


def watch_for(ledger: Ledger) -> Watch:
    if ledger.options.capture is None:
        return Watch(ledger)
    capture = Capture(ledger.options.capture)
    return Watch(ledger, capture.graph, capture.step)


def _forget_everything() -> None:
    _watches.clear()
    latest.publish(None)


vars(compile_graph)["reset"] = _forget_everything  # torch._dynamo.reset() calls it


def compile_under(
    watch: Watch,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    make_compiler: Callable[[Options, CompiledGraph, Watch], Compiler],
) -> Callable[..., Any]:
    ledger = watch.ledger
    stamp(module)
    graph, unbacked = meet(module, inputs), dynamo.unbacked_inputs(module)
    while True:
        compiler = make_compiler(ledger.options, graph, watch)
        partition = _partition_fn(ledger, graph, compiler, inputs, unbacked)
        compiled = with_stack_space(compiler.compile, module, inputs, partition)
        if not graph.attempts:
            _warn_near_the_limit(graph)
            return compiled  # there is no backward, and nothing to plan
        if ledger.review(graph, compiler.audit()):
            break
    ledger.admit(graph)
    watch.on_graph(graph)
    _guard(graph, unbacked)
    _warn_near_the_limit(graph)
    return _watched(compiled, graph, watch, inputs)


def _partition_fn(
    ledger: Ledger,
    graph: CompiledGraph,
    compiler: Compiler,
    inputs: Sequence[Any],
    unbacked: Mapping[Any, dynamo.UnbackedInput],
) -> aot.PartitionFn:
    parameters = {place for place, value in enumerate(inputs) if isinstance(value, nn.Parameter)}
    setting = Setting(
        ledger.options,
        compiler.inductor,
        is_parameter=lambda node: aot.input_position(node) in parameters,
        replay=compiler.replay,
        spare_tangents=not ledger.place_of(graph).all_outputs_used,
        run_ops=compiler.run_ops,
        device=compiler.device,
        hidden_sizes={symbol: dimension.size for symbol, dimension in unbacked.items()},
    )

    def partition(joint: fx.GraphModule, _: Sequence[Any], *, num_fwd_outputs: int, **__: Any) -> Any:
        if aot.is_nested_region(joint):
            inner = replace(setting, is_parameter=lambda node: True, spare_tangents=False)
            return partition_region(joint, num_fwd_outputs, inner)
        ledger.decide(graph, Program(joint, num_fwd_outputs, setting))
        return graph.choice.emit(compiler.barriers)

    return partition


def _guard(graph: CompiledGraph, unbacked: Mapping[Any, dynamo.UnbackedInput]) -> None:
    backed = {symbol: bound for symbol, bound in graph.bounds.items() if symbol not in unbacked}
    guard_at_most([val(node) for node in graph.program.joint.graph.nodes], backed)
    for symbol in graph.bounds.keys() & unbacked.keys():
        unbacked[symbol].guard_at_most(graph.bounds[symbol])
    reference = weakref.ref(graph)  # Dynamo's guards can outlive a reset
    # A checkpoint that runs the graph again during the backward needs the plan that its forward had.
    dynamo.recompile_unless(
        lambda: not getattr(reference(), "stale", True) or autograd.in_backward(),
        "remat has learned the whole step, and plans this graph again",
    )


def _warn_near_the_limit(graph: CompiledGraph) -> None:
    if dynamo.compilations_left() <= 1:
        warnings.warn(
            f"Dynamo has nearly reached its limit of compilations for {graph.name}. Past it, new inputs run eagerly, "
            "with no budget. Declare sizes with torch._dynamo.mark_dynamic(tensor, dim, max=...), or raise "
            "torch._dynamo.config.recompile_limit.",
            stacklevel=2,
        )


def _watched(compiled: Callable[..., Any], graph: CompiledGraph, watch: Watch, inputs: Sequence[Any]) -> Any:
    sizes = {place: expression(value) for place, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
    symbols = {place: symbol for place, symbol in sizes.items() if symbol in graph.program.hints.values}
    spares_tangents = bool(graph.program.absent_tangents)

    def forward(*args: Any) -> Any:
        outputs = compiled(*args)
        # DDP tries each piece on fake tensors while it compiles the next.
        if not (dynamo.is_compiling() and any(map(is_fake, args))):
            watch.forward_called(graph, {symbol: args[place] for place, symbol in symbols.items()})
        if spares_tangents:
            autograd.pass_unused_gradients_as_none(outputs, graph)
        return outputs

    return dynamo.untraced(forward)
