"""The torch.compile backend. It traces a graph once, and compiles the functions that all its plans call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx

from remat.adapter import aot, dynamo, rng
from remat.adapter.cpp_kernels import built_together
from remat.adapter.ops import is_fake
from remat.adapter.recorder import close_recorder, not_recorded
from remat.capture import capturing
from remat.compiler import cuda_graphs
from remat.compiler.passes import DYNAMO_PASSES, DynamoContext, run_passes
from remat.compiler.program import Program, partition_region
from remat.compiler.setting import Setting
from remat.options import parse_options
from remat.passes.analysis.legality import Replay
from remat.passes.codegen.signatures import signatures
from remat.passes.dynamo.lazy_outputs import WideOutput, leave_out, wide_outputs
from remat.passes.fx.clean import results
from remat.passes.fx.editing import copy_of, pass_meta
from remat.passes.fx.libraries import parameter_positions
from remat.passes.joint.writes import written_inputs
from remat.reporting import latest
from remat.reporting.messages import near_the_limit, own_checkpointing
from remat.runtime.lazy.graphs import RecordedGraphs
from remat.runtime.lazy.outputs import with_lazy_outputs
from remat.runtime.overlaps import guard_overlaps
from remat.step.calls import Runner, backward_for_compiled_autograd, values_reader
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.model_call import current_call
from remat.step.observe.frame import Scope, compiled_model, has_own_checkpointing, observe_frame
from remat.util.garbage import collecting_seldom
from remat.util.stack import with_stack_space

_coordinators: dict[str, Coordinator] = {}  # Graphs that are compiled with equal options share a budget.


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `torch.compile(backend="remat")` calls this."""
    with dynamo.errors_unwrapped():
        return Compilation(coordinator_for({"mode": mode, **(options or {})}), module, inputs).run()


def coordinator_for(options: Mapping[str, Any]) -> Coordinator:
    parsed = parse_options(options)
    if repr(parsed) not in _coordinators:
        _coordinators[repr(parsed)] = capturing(Coordinator(parsed))
    return _coordinators[repr(parsed)]


@cache
def _recorded_graphs(coordinator: Coordinator) -> RecordedGraphs:
    """Return the graphs of the ops that callers apply to lazy outputs. They share this coordinator's budget."""

    def compile_recorded(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with dynamo.errors_unwrapped():
            return _RecordedCompilation(coordinator, module, inputs).run()

    return RecordedGraphs(compile_recorded)


def _forget_everything() -> None:
    close_recorder()
    _recorded_graphs.cache_clear()
    while _coordinators:
        _coordinators.popitem()[1].job.close()
    latest.publish(None)


vars(compile_graph)["reset"] = _forget_everything  # torch._dynamo.reset() calls a backend's `reset`.


class Compilation:
    """Turns one of Dynamo's graphs into a function that chooses a plan at each call."""

    keeps_traces = True

    def __init__(self, coordinator: Coordinator, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.coordinator, self.options, self.module, self.inputs = coordinator, coordinator.options, module, inputs
        self.config: dict[str, Any] | None = None  # This is Inductor's config, or None under `compiler="eager"`.
        self.uses_cuda_graphs = False
        if self.options.compiler == "inductor":
            from remat.adapter import inductor

            self.config = inductor.config_of(self.options.mode, self.options.inductor)
            self.uses_cuda_graphs = inductor.uses_cuda_graphs(self.config)
        self.runner: Runner

    @not_recorded()
    def run(self) -> Callable[..., Any]:
        module, misses = self.module, self.coordinator.misses
        callers, self.model_call = dynamo.calling_modules(), current_call.get()
        owners = [*callers, *filter(None, [dynamo.frame_module()])]
        may_tile = self.options.tile or self.options.lazy_outputs
        context = DynamoContext(compiled_model(callers, self.model_call), owners, may_tile)
        run_passes(DYNAMO_PASSES, module, context)
        if has_own_checkpointing(callers):
            misses.warn_once([own_checkpointing()])
        self.frame = observe_frame(module, self.inputs, callers, self.model_call)
        self.wide_outputs = self.find_wide_outputs()
        if dynamo.compilations_left() <= 1:
            misses.warn_once([near_the_limit(self.frame.name)])
        count = len(results(module.graph))
        lazy = leave_out(module, self.wide_outputs) if self.options.lazy_outputs else []
        if lazy and not all(output.is_read_inside or output.why_not_lazy for output in self.wide_outputs):
            # The head will run later, in the graph of the caller's own loss, so a refusal could not yet name a budget
            # that holds.
            self.frame = replace(self.frame, scope=Scope.PART, returns_logits=False)
        self.examples = [
            node.meta.get("example_value", node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder")
        ]
        with self.coordinator.progress.compiling(self.frame.name, "tracing"), collecting_seldom():
            traced = with_stack_space(self._trace, self.setting())
            self.coordinator.progress.phase, program = "compiling", self.runner.graph.program
            with built_together():
                absent = frozenset() if self.runner.graph.history.uses_all_outputs else program.likely_unused
                with_stack_space(program.untiled.code, program.hints, absent)
        self.runner.traced = dynamo.without_wrapper(traced)
        compiled = guard_overlaps(dynamo.untraced(self.runner.call), module, self.inputs, written_inputs(program.joint))
        del self.inputs, self.examples, self.model_call  # AOTAutograd keeps this object, which must keep no model.
        if not lazy:
            return compiled
        run, make_room = _recorded_graphs(self.coordinator).run, self.coordinator.output_is_read
        return with_lazy_outputs(compiled, lazy, count, run, make_room)

    def find_wide_outputs(self) -> list[WideOutput]:
        # An analysis has no real tensors to record ops on. DDP compiles its pieces on fake ones, but runs real ones.
        is_live = dynamo.ddp_piece() is not None or not any(map(is_fake, self.inputs))
        return wide_outputs(self.module, is_followed=is_live and dynamo.returns_to_the_caller())

    def setting(self) -> Setting:
        parameters, config = parameter_positions(self.module, self.inputs), self.config

        def replay(device: torch.device) -> Replay:
            # Rewinding a generator is a call on the host, which a CUDA graph cannot capture.
            return Replay() if config is None else Replay(not self.uses_cuda_graphs, rng.draws_repeat(device, config))

        return Setting(
            self.options,
            inductor=config is not None,
            is_parameter=lambda node: aot.input_position(node) in parameters,
            replay=replay,
            config=config,
            shared_inputs=tuple(sorted(self.frame.shared_inputs)),
            checkpoint_inputs=self.frame.checkpoint_inputs,
            why_at_the_end="a CUDA graph cannot pause" if self.uses_cuda_graphs else None,
            hidden_sizes=dynamo.hidden_sizes(self.module),
        )

    def _trace(self, setting: Setting) -> Callable[..., Any]:
        def partition(joint: fx.GraphModule, _: Sequence[Any], *, num_fwd_outputs: int, **context: Any) -> Any:
            if aot.is_nested_region(joint):
                inner = replace(setting, is_parameter=lambda node: True, why_at_the_end="it is a region")
                inner = replace(inner, shared_inputs=(), checkpoint_inputs=())  # Those number the call's inputs.
                return partition_region(joint, num_fwd_outputs, inner)
            self.on_joint(joint, {"num_fwd_outputs": num_fwd_outputs, **context})
            return self._start(Program(joint, num_fwd_outputs, setting))

        def inference(graph: fx.GraphModule) -> aot.Boxed:
            forward, _ = copy_of(graph)
            for node in forward.graph.nodes:
                node.meta |= pass_meta(backward=False)  # Tracing marks no pass here, or the wrong one for a write.
            self._add_runner(Program(forward, len(results(graph.graph)), setting), has_backward=False)
            return self._forward()

        stages = aot.Stages(partition, lambda _: self._forward(), lambda _: self._backward(), inference)
        if self.config is None:
            return aot.trace_with(self.module, self.inputs, stages)
        from remat.adapter import aot_cache, inductor
        from remat.compiler.cache import TraceCache

        cache = TraceCache(self.module, self.inputs, setting, self.frame.name) if self.keeps_traces else None
        if cache and (kept := cache.read()):
            _, backward = self._start(kept[0])
            return aot_cache.compiled_from(kept[1], self.inputs, self._forward(), self._backward(), lambda: backward)
        traced = inductor.trace_with(self.module, self.inputs, self.config, stages, bool(cache and cache.is_on))
        if cache and self.runner.graph.has_backward:
            cache.write(self.runner.graph.program, traced)
        return traced

    def on_joint(self, joint: fx.GraphModule, context: dict[str, Any]) -> None:
        """A subclass may look at the joint graph before the passes, with the keywords of a partition function."""

    def _start(self, program: Program) -> tuple[fx.GraphModule, fx.GraphModule]:
        self._add_runner(program, has_backward=True)
        graphs = signatures(program.joint, program.num_fwd_outputs, backward_for_compiled_autograd)
        self.runner.follow(*graphs)
        return graphs

    def _add_runner(self, program: Program, has_backward: bool) -> None:
        symbols, values_of = values_reader(self.examples, [s.expr for s in program.symbols if s.hint is not None])
        graph = CompiledGraph(
            self.frame, self.coordinator.frames[self.frame.key, has_backward], program, has_backward, symbols
        )
        graph.wide_outputs, graph.strategy = self.wide_outputs, self.model_call.strategy if self.model_call else None
        self.link(graph)
        self.runner = Runner(graph, self.coordinator, values_of)

    def link(self, graph: CompiledGraph) -> None:
        """Have the graph's plans run as CUDA graphs if the options ask for that, or else note why they cannot."""
        if self.uses_cuda_graphs and graph.program.torch_device.type == "cuda":
            if reason := cuda_graphs.why_not_captured(graph.program):
                graph.notes = [cuda_graphs.NOT_CAPTURED.format(reason)]
            else:
                graph.link, graph.is_captured = (
                    cuda_graphs.linker(graph.program, aot.static_positions(self.module)),
                    True,
                )

    def _forward(self) -> aot.Boxed:
        forward = self.runner.forward
        return aot.boxed(lambda inputs: forward(inputs))

    def _backward(self) -> aot.Boxed:
        backward = self.runner.backward
        return aot.boxed(lambda inputs: backward(inputs))


class _RecordedCompilation(Compilation):
    """Compiles a head together with the ops that a caller has applied to its lazy output."""

    def find_wide_outputs(self) -> list[WideOutput]:
        """Return no outputs to make lazy, since the caller is waiting for the elements of this graph's results."""
        return []
