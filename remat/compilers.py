"""The two ways to run a plan: op by op, and through Inductor."""

import copy
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import fx

from remat.adapter import aot, autograd, dynamo, rng
from remat.adapter.aot import Boxed, PartitionFn
from remat.adapter.ops import op_name
from remat.adapter.symbols import Symbolic
from remat.compiler.program import Setting
from remat.inference import compile_within_budget
from remat.passes.analysis.donation import may_be_donated
from remat.passes.analysis.legality import Replay
from remat.passes.analysis.tangents import signature_of, tangents_of, without_tangents, zero_makers
from remat.passes.analysis.weights import checked_weights
from remat.passes.codegen.overlapping_views import copy_overlapping_targets
from remat.passes.codegen.rng import mark_draws
from remat.passes.codegen.yielding import yield_gradients
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import storage_root, val
from remat.passes.joint.gradients import gradients_of
from remat.passes.joint.layouts import restore_layouts
from remat.passes.joint.unused_outputs import outputs_behind_gradients
from remat.passes.joint.writes import written_inputs
from remat.passes.lowering import is_held
from remat.passes.tiling.loops import CompiledBody, TiledLoop, bind_loops
from remat.plan.cost.devices import Device
from remat.plan.graph import Action
from remat.plan.memory.audit import Footprint, Handover, Requests, audit, audit_forward, unshared_outputs
from remat.plan.memory.gradients import SMALLEST_SEGMENT, Segment
from remat.plan.select import Variant
from remat.runtime import gates
from remat.runtime.calls import HookedCall, without_unused_gradients
from remat.runtime.loops import LOOPS, TileLoop
from remat.runtime.tangents import either_backward
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.records import Scope

# With a limit this far above the fastest plan's peak, Inductor is left to itself. If its own order of kernels does take
# more, the audit finds that, and the next attempt has barriers.
SPARE_ENOUGH = 1.25


class Compiler:
    """One attempt to compile one graph. This class runs it op by op."""

    inductor = False
    run_ops = True  # to measure their workspaces
    device: Device | None = None  # to plan for, if not the one that the tensors are on

    def __init__(self, graph: CompiledGraph, coordinator: Coordinator) -> None:
        self.graph, self.coordinator = graph, coordinator
        self.config: dict[str, Any] = {}  # Inductor's
        self.checked_weights: list[int] = []  # the arguments that the backward recomputes from, and eager's never reads
        self.written_without_backward: set[int] = set()  # the arguments that a graph with no backward writes to

    def setting(self, parameters: Set[int], unbacked: Mapping[Any, dynamo.UnbackedInput]) -> Setting:
        """`parameters` are positions among the inputs of Dynamo's graph."""
        history = self.coordinator.history(self.graph.frame)
        return Setting(
            self.coordinator.options,
            self.inductor,
            is_parameter=lambda node: aot.input_position(node) in parameters,
            shared_inputs=tuple(sorted(self.graph.frame.shared_inputs)),
            replay=self.replay,
            spare_tangents=not history.all_outputs_used,
            retained=history.retained,
            whole_step=history.scope(self.graph.frame.scope) is Scope.WHOLE,
            why_at_the_end=self.why_at_the_end,
            run_ops=self.run_ops,
            device=self.device,
            hidden_sizes={symbol: dimension.size for symbol, dimension in unbacked.items()},
        )

    @property
    def written_inputs(self) -> set[int]:
        return written_inputs(self.graph.program.joint) if self.graph.attempts else self.written_without_backward

    @property
    def _uses_cuda_graphs(self) -> bool:
        if not self.inductor:
            return False
        from remat.adapter import inductor

        return inductor.uses_cuda_graphs(self.config)

    def replay(self, device: torch.device) -> Replay:
        # Rewinding a generator is a call on the host, which a CUDA graph cannot capture.
        return Replay(not self._uses_cuda_graphs, rng.draws_repeat(device, self.config)) if self.inductor else Replay()

    @property
    def why_at_the_end(self) -> str | None:
        return "a CUDA graph cannot pause" if self._uses_cuda_graphs else None

    def for_autograd(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the compiled graph with all that autograd runs around its backward: its hooks, and its gates."""
        joint, count = self.graph.program.joint, self.graph.program.num_fwd_outputs
        inputs = aot.inputs_of_gradients(joint, count) if aot.has_subclasses(joint) else None
        behind = outputs_behind_gradients(joint, count)
        return HookedCall(self._gated(compiled), self.graph, self.checked_weights, behind, inputs)

    def _gated(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        program, compiled = self.graph.program, dynamo.without_wrapper(compiled)
        if not program.segments:
            return compiled
        found = gradients_of(program.joint, program.num_fwd_outputs).items()
        rest: dict[int, Any] = {position: aot.input_position(primal) for position, (primal, _) in found}
        segments = [{position: rest.pop(position) for position in positions} for positions in program.segments]
        gated = gates.gated(compiled, [*segments, rest] if rest else segments)
        if sum(autograd.local_bytes(val(primal)) for n, (primal, _) in found if n not in rest) >= SMALLEST_SEGMENT:
            return gated
        trained = self.graph.frame.trained

        def gated_if_needed(*args: Any) -> Any:
            """Gates take longer than so small a backward, and save nothing unless gradients are or may be freed."""
            has_hooks = any(map(autograd.hooks_of, map(args.__getitem__, trained)))
            return (gated if program.released or has_hooks else compiled)(*args)

        return gated_if_needed

    def _segments(self, backward: fx.GraphModule) -> list[Segment]:
        lowering, inputs = self.graph.lowering, self._saved_primals(backward)
        gradients = gradients_of(lowering.joint, lowering.facts.num_fwd_outputs)
        segments = []
        for positions in self.graph.program.segments:
            primals = (node for n in positions for node in lowering.facts.early[storage_root(gradients[n][1])])
            segments.append(Segment(tuple(positions), tuple(n for node in primals for n in inputs.get(node.name, ()))))
        return segments

    def _saved_primals(self, backward: fx.GraphModule) -> dict[str, list[int]]:
        """By a primal's name, the backward's inputs that share its memory."""
        return {node.name: [index] for index, node in enumerate(backward.graph.find_nodes(op="placeholder"))}

    @property
    def barriers(self) -> bool:
        return True

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], partition: PartitionFn) -> Callable[..., Any]:
        def backward(graph: fx.GraphModule) -> Boxed:
            examples = [val(node) for node in graph.graph.find_nodes(op="placeholder")]
            self.checked_weights = checked_weights(graph)
            return self._backward(graph, lambda absent: op_by_op(without_tangents(graph, examples, absent)[0]))

        def op_by_op(graph: fx.GraphModule) -> Boxed:
            return aot.op_by_op(graph, yield_gradients(graph, self._segments(graph)))

        def inference(graph: fx.GraphModule) -> Boxed:
            return self._within_budget(graph, lambda _, planned: (aot.op_by_op(planned), None)) or aot.op_by_op(graph)

        return aot.compile_with(module, inputs, partition, aot.op_by_op, backward, inference)

    def _within_budget(
        self, module: fx.GraphModule, compile_: Callable[[Self, fx.GraphModule], tuple[Boxed, Footprint | None]]
    ) -> Boxed | None:
        """For a graph with no backward. Its record is apart from `self.graph`, since it is no call of a step."""
        self.written_without_backward = written_inputs(module)

        def compile_plan(graph: CompiledGraph) -> tuple[Boxed, Footprint | None]:
            compiler = type(self)(graph, self.coordinator)
            forward, _ = graph.program.emit(graph.choice, compiler.barriers)
            forward.graph.output_node().meta.update(module.graph.output_node().meta)
            return compile_(compiler, forward)

        setting = Setting(self.coordinator.options, self.inductor, is_parameter=lambda node: False, replay=self.replay)
        graph = CompiledGraph(self.graph.frame, wide_outputs=self.graph.wide_outputs, strategy=self.graph.strategy)
        return compile_within_budget(module, graph, self.coordinator, setting, compile_plan)

    def audit(self, variant: Variant) -> tuple[Footprint, Requests] | None:
        """What the compiled code takes, where that can differ from the plan. `variant` says what is released."""
        return None

    def _backward(self, module: fx.GraphModule, compile_: Callable[[Set[str]], Boxed]) -> Boxed:
        """`compile_` leaves out the tangents that it is given. Of `module`, only the inputs and outputs are read."""
        graph, coordinator = self.graph, self.coordinator
        compiled = compile_(absent := graph.program.absent_tangents)
        if absent:
            inputs = enumerate(module.graph.find_nodes(op="placeholder"))
            unused = {index: val(node) for index, node in inputs if node.name in absent}
            on_used = partial(coordinator.outputs_used, graph)
            compiled = either_backward(compiled, cache(lambda: compile_(set())), unused, zero_makers(module), on_used)

        count = len(results(module.graph))

        def backward(inputs: list[Any]) -> Any:
            return coordinator.backward_call(graph, without_unused_gradients(compiled), inputs, count)

        vars(backward).update(remat_graph=graph, remat_coordinator=coordinator)  # to know it in an autograd graph
        return aot.boxed(backward)


def _must_not_be_copied(output: object) -> bool:
    """A copy of an input would be made as the forward starts, and one of an offloaded value before it has arrived."""
    return isinstance(output, fx.Node) and (output.op == "placeholder" or op_name(output.target) == "remat.wait_store")


class Code(NamedTuple):
    """What Inductor made of a plan."""

    forward: Boxed
    backward: Boxed  # the usual one
    loops: dict[str, TileLoop]
    segments: list[list[int]]
    donatable: list[bool]
    checked_weights: list[int]
    signature: fx.GraphModule  # the backward without its ops
    examples: Sequence[Any]  # of its inputs


class InductorCompiler(Compiler):
    inductor = True

    def __init__(self, graph: CompiledGraph, coordinator: Coordinator) -> None:
        from remat.adapter import inductor

        super().__init__(graph, coordinator)
        self.config = inductor.config_of(coordinator.options.mode, coordinator.options.inductor)
        self.with_an_entry = False  # of AOTAutograd's cache
        self.compiled: list[Boxed] = []  # the forward, and each backward
        self.traces: list[Any] = []
        self.handover: Handover | None = None
        self.backward_inputs: tuple[fx.GraphModule, Sequence[Any]]  # a graph of them alone, and examples
        self.loops: dict[TiledLoop, tuple[str, int]] = {}  # that have been compiled, with their keys and peaks
        self.donatable: list[bool] = []  # for each of the forward's outputs

    @property
    def barriers(self) -> bool:
        (variant, plan), limit = self.graph.choice, self.graph.decision.limit
        has_spare = limit is not None and plan.peak_bytes * SPARE_ENOUGH <= limit and self.graph.attempts == 1
        return not has_spare or bool(plan.extra_seconds or variant.tiles)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], partition: PartitionFn) -> Callable[..., Any]:
        from remat.adapter import inductor, scheduler

        def forward(graph: fx.GraphModule, examples: Sequence[Any], lower: inductor.Lower) -> Boxed:
            outputs, seen_by_the_user = results(graph.graph), inductor.visible_outputs(graph)
            inductor.keep_traced_strides(graph, [index for index, n in enumerate(outputs) if _must_not_be_copied(n)])
            self.donatable = list(map(may_be_donated, outputs))
            restore_layouts(graph, seen_by_the_user)
            return self._lower(lower, graph, examples)

        def backward(graph: fx.GraphModule, examples: Sequence[Any], lower: inductor.Lower) -> Boxed:
            self.backward_inputs, self.checked_weights = (signature_of(graph), examples), checked_weights(graph)
            return self._any_backward(lower, lambda: graph)

        def inference(graph: fx.GraphModule, examples: Sequence[Any], lower: inductor.Lower) -> Boxed:
            def compile_plan(compiler: InductorCompiler, planned: fx.GraphModule) -> tuple[Boxed, Footprint | None]:
                restore_layouts(planned, inductor.visible_outputs(planned))
                compiled = compiler._lower(lower, planned, examples)
                return compiled, compiler.traces[0] and audit_forward(compiler.traces[0])

            if compiled := self._within_budget(graph, compile_plan):
                return compiled
            # A reentrant checkpoint runs a block without gradients and then with, and both must draw the same numbers.
            mark_draws(graph)
            return lower(graph, examples, scheduler.config_for(None, barriers=False))

        # Inductor rewrites the graph that it is given, and there may be another attempt.
        attempt = copy.copy(module)
        attempt.graph = copy.deepcopy(module.graph)
        return inductor.compile_with(
            attempt, inputs, self.config, partition, forward, backward, inference, self.with_an_entry
        )

    def code(self) -> Code:
        loops = {key: LOOPS[key] for key, _ in self.loops.values()}
        forward, backward = self.compiled[:2]
        facts = self.graph.program.segments, self.donatable, self.checked_weights
        return Code(forward, backward, loops, *facts, *self.backward_inputs)

    def resume(self, code: Code) -> tuple[Boxed, Boxed, Callable[[], fx.GraphModule]]:
        """Takes the place of `compile`. Returns the forward, the backward, and what writes the backward's graph."""
        from remat.adapter import allocations, inductor

        LOOPS.update(code.loops)
        program, choice, barriers = self.graph.program, self.graph.choice, self.barriers
        program.segments, self.donatable, self.checked_weights = code.segments, code.donatable, code.checked_weights
        self.backward_inputs = code.signature, code.examples
        self.traces = [allocations.recorded_trace(compiled) for compiled in (code.forward, code.backward)]

        def emitted() -> fx.GraphModule:
            backward, program.segments = program.emit(choice, barriers)[1], code.segments
            inductor.keep_traced_strides(backward, inductor.visible_outputs(code.signature))
            return backward

        lower = inductor.lowering(self.config, is_backward=True)
        return code.forward, self._any_backward(lower, emitted, code.backward), emitted

    def _any_backward(self, lower: Any, module: Callable[[], fx.GraphModule], usual: Boxed | None = None) -> Boxed:
        """The usual backward writes over saved values. The first to retain its graph compiles one that does not."""
        (signature, examples), expected = self.backward_inputs, self.graph.program.absent_tangents
        self.handover = handover = self._handover(signature)
        unshared = unshared_outputs(self.traces[0]) if self.traces[0] and not handover.retained else set()
        donated = [index for index, saved in handover.saved.items() if saved in unshared and self.donatable[saved]]

        def compile_(absent: Set[str]) -> Boxed:
            def lowered(donated: Sequence[int]) -> Boxed:
                return self._lower(lower, *without_tangents(module(), examples, absent), donated)

            donating = usual if usual and absent == expected else lowered(donated)
            if not donated:
                return donating
            retaining = cache(partial(lowered, ()))
            return lambda inputs: (retaining() if autograd.graph_is_retained() else donating)(inputs)

        return self._backward(signature, compile_)

    def _lower(self, lower: Any, module: fx.GraphModule, examples: Sequence[Any], donated: Sequence[int] = ()) -> Boxed:
        from remat.adapter import allocations
        from remat.outlined import compile_outlined

        def registered(loop: TiledLoop) -> tuple[str, int]:
            if loop not in self.loops:
                self.loops[loop] = loop.registered(self.graph.sizes, partial(self._lower_body, lower))
            return self.loops[loop]

        def lower_function(function: fx.GraphModule, examples: Sequence[Any], donated: Sequence[int]) -> Boxed:
            return lower(function, examples, self._prepare(function, donated), donated, is_inner=True)

        bind_loops(module, registered)
        segments = self._segments(module) if self.handover else ()
        compiled: Boxed | None = None
        if self.barriers and not self._uses_cuda_graphs:
            compiled = compile_outlined(module, examples, donated, segments, lower_function)
        if compiled is None:
            config = self._prepare(module, donated, segments)
            if any(action is Action.STORE for action, _ in self.graph.choice.plan.schedule):
                config["graph_partition"] = False  # a transfer must not be captured, nor run beside a graph's replay
            compiled = lower(module, examples, config, donated)
        self.compiled.append(compiled)
        self.traces.append(allocations.recorded_trace(compiled))
        return compiled

    def _lower_body(self, lower: Any, body: fx.GraphModule) -> CompiledBody:
        from remat.adapter import allocations

        examples, code = [val(node) for node in body.graph.find_nodes(op="placeholder")], body.code
        compiled = lower(body, examples, self._prepare(body), is_inner=True)
        trace = allocations.recorded_trace(compiled)
        return (
            CompiledBody(compiled, compiled.source_code, audit_forward(trace).peak_bytes)
            if trace
            else CompiledBody(compiled, code)
        )

    def _prepare(
        self, module: fx.GraphModule, donated: Sequence[int] = (), segments: Sequence[Segment] = ()
    ) -> dict[str, Any]:
        """Edits a graph so that Inductor keeps its plan, and gives the changes to Inductor's config for that."""
        from remat.adapter import allocations, scheduler
        from remat.passes.codegen.barriers import add_barriers, hold_values_computed_once

        sizes, lowering = self.graph.sizes, self.graph.lowering
        workspaces, device = lowering.facts.workspaces, lowering.facts.device
        sizing = allocations.Sizing(
            f"{sizes.key} {workspaces.key} {device.allocator} {donated}",
            sizes,
            lowering.allocation,
            lambda node, layouts: device.allocation(workspaces.usage(node, sizes, layouts).workspace),
        )
        mark_draws(module)
        copy_overlapping_targets(module)
        if self.barriers:
            add_barriers(module)
        hold_values_computed_once(module)
        return scheduler.config_for(sizing, self.barriers, segments)

    def _saved_primals(self, backward: fx.GraphModule) -> dict[str, list[int]]:
        """Inductor may save a primal where the graph saves a copy of it."""
        assert self.handover
        found, forward = super()._saved_primals(backward), self.traces[0]
        for index, output in self.handover.saved.items() if forward else ():
            found.setdefault(forward.outputs[output], []).append(index)
        return found

    def _handover(self, backward: fx.GraphModule) -> Handover:
        """The forward returns its results, saved tensors and then sizes; the backward takes the sizes first."""
        sizes, lowering = self.graph.sizes, self.graph.lowering
        inputs = backward.graph.find_nodes(op="placeholder")
        saved = [index for index, node in enumerate(inputs) if not aot.is_backward_input(node)]
        tensors = [index for index in saved if not isinstance(val(inputs[index]), Symbolic)]
        first = len(self.donatable) - len(saved)
        tangents = {inputs.index(node): node for node in tangents_of(backward.graph)}

        def size(node: fx.Node) -> int:
            absent = node.name in self.graph.program.absent_tangents
            return lowering.allocation(val(node).itemsize if absent else sizes.span_bytes(val(node)), val(node).device)

        return Handover(
            first,
            {index: first + number for number, index in enumerate(tensors)},
            {index: size(node) for index, node in tangents.items()},
            frozenset(index for index, node in tangents.items() if is_held(node)),
            lowering.delivery_bytes(sizes),
            self.graph.program.setting.retained,
        )

    def audit(self, variant: Variant) -> tuple[Footprint, Requests] | None:
        forward, backward = self.traces[:2]
        values = {index for index, value in enumerate(variant.graph.values) if value.released}
        released = self.graph.program.lowered[variant.number].positions_of(values)
        return audit(forward, backward, self.handover, released) if forward and backward and self.handover else None
