"""Runs the calls of one compiled graph: it asks for each call's plan, and runs that plan's forward and backward."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import fx

from remat.adapter import aot, autograd, dynamo
from remat.adapter.ops import is_fake
from remat.passes.analysis.tangents import tangents_of
from remat.passes.codegen.printing import symbols_in
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import val
from remat.passes.joint.gradients import gradients_of
from remat.passes.joint.unused_outputs import outputs_behind_gradients
from remat.plan.memory.gradients import SMALLEST_SEGMENT
from remat.plan.memory.measured import RecordedSpan
from remat.runtime import gates
from remat.runtime.calls import NodeHooks, without_unused_gradients
from remat.runtime.schedule import FREED, SavedValues
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph, Segments
from remat.step.model_call import current_call
from remat.step.running import Call, Ticket

_numbers = itertools.count(2)  # Compiled autograd takes 0 and 1 for constants.
# Compiled autograd passes a `Ticket` as a plain integer, so the ticket's call is looked up here by that number.
_calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()


class _CallState(threading.local):
    """Carries a call, on its own thread, from `Runner.call` through AOTAutograd's code to `Runner.forward`."""

    call: Call | None = None


_this_thread = _CallState()


@fx.node.has_side_effect  # The call has to stay in compiled autograd's graph even if no input gets a gradient.
@dynamo.untraced
def backward_for_compiled_autograd(ticket: int, *tangents: Any) -> list[Any]:
    call = _calls[int(ticket)]
    assert call.runner
    return call.runner.backward_without_gates(call, list(tangents))  # type: ignore[no-any-return]


class Runner:
    """Runs each call of one compiled graph on the plan that the coordinator gives it.

    AOTAutograd's code runs between `call` and `forward`, and calls `backward` from the graph's autograd node.
    """

    def __init__(
        self, graph: CompiledGraph, coordinator: Coordinator, values_of: Callable[[Sequence[Any]], Any]
    ) -> None:
        self.graph, self.coordinator, self.values_of = graph, coordinator, values_of
        joint, count = graph.program.joint, graph.program.num_fwd_outputs
        inputs = joint.graph.find_nodes(op="placeholder")
        self.primals = [node for node in inputs if not aot.is_backward_input(node)]
        self.backward_inputs = [node for node in inputs if aot.is_backward_input(node)]
        self.tangents = {self.backward_inputs.index(node): node for node in tangents_of(joint.graph)}
        self.unused = [position for position, node in self.tangents.items() if node.name in graph.program.likely_unused]
        self.count = len(results(joint.graph)) - count
        # The two orders are set only if AOTAutograd's graphs order their inputs differently from the joint graph.
        self.forward_order: list[int] | None = None
        self.backward_order: list[int] | None = None
        self.traced: Callable[..., Any]  # This is the function that AOTAutograd has compiled.
        self.gated: dict[Segments, Callable[..., Any]] = {}
        if graph.has_backward:
            parts = aot.inputs_of_gradients(joint, count) if aot.has_subclasses(joint) else None
            self.hooks = NodeHooks(outputs_behind_gradients(joint, count), parts)
            gradients = gradients_of(joint, count).items()
            self.gradients: dict[int, Any] = {
                position: aot.input_position(primal) for position, (primal, _) in gradients
            }
            early = {primal for found in graph.program.untiled.lowering.facts.early.values() for primal in found}
            self.has_large_gradients = sum(autograd.local_bytes(val(primal)) for primal in early) >= SMALLEST_SEGMENT

    def follow(self, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
        """Take the order of the inputs from the graphs that AOTAutograd is given."""
        self.forward_order = _order(self.primals, forward)
        self.backward_order = _order(self.backward_inputs, backward, skipped=1)

    def call(self, *args: Any) -> Any:
        # DDP tries each piece on fake tensors while it compiles the next.
        if dynamo.is_compiling() and any(map(is_fake, args)):
            return self.traced(*args)
        graph = self.graph
        if model_call := current_call.get():
            model_call.compiled_calls += graph.has_backward
        call = self.coordinator.call_starts(graph, self.values_of(args), args)
        measurement = call.step and call.step.measurement
        if not measurement:
            return self._run(call, args)
        with measurement.recorder.span(RecordedSpan.FORWARD, call.number):
            return self._run(call, args)

    def _run(self, call: Call, args: Sequence[Any]) -> Any:
        planned, _this_thread.call = call.planned, call
        schedule, start = planned.schedule, autograd.next_sequence_number()
        if not self.graph.has_backward:
            outputs = self.traced(*args)
            self._note_sizes(call)
            return outputs
        fingerprints = self.hooks.fingerprints(args, schedule.weights) if schedule.weights else []
        outputs = self._through_gates(call, args)(*args)
        names = (*schedule.saved, *schedule.spare) if planned.spare_bytes else schedule.saved
        for_autograd = schedule.tensors if planned.shares_plan else schedule.shared
        call.saved = SavedValues(names, call.values, for_autograd, has_hooks=planned.shares_plan)
        if node := autograd.node_since(start, itertools.chain(outputs, args), call.is_its_node):
            self.hooks.add_to(node, fingerprints)
            if self.unused:
                node.materialize_grads = False  # type: ignore[attr-defined]
        if schedule.found_sizes:
            self._note_sizes(call)
        return outputs

    def _note_sizes(self, call: Call) -> None:
        assumed = call.planned.conditions.sizes.values
        found = {symbol: call.values[position] for symbol, position in call.planned.schedule.found_sizes.items()}
        if larger := {symbol: size for symbol, size in found.items() if size > assumed.get(symbol, size)}:
            self.coordinator.sizes_found(call, larger)

    def _through_gates(self, call: Call, args: Sequence[Any]) -> Callable[..., Any]:
        """Return the function to call, with gates if they are worth having.

        Gates are autograd nodes through which gradients leave before the backward ends. They take longer than a small
        backward, and save nothing unless its gradients are freed or may be.
        """
        planned = call.planned
        is_needed = self.has_large_gradients or planned.conditions.released
        if not (is_needed or any(map(autograd.hooks_of, map(args.__getitem__, self.graph.frame.trained)))):
            return self.traced
        if (segments := planned.segments) not in self.gated:
            rest = dict(self.gradients)
            inputs = [{position: rest.pop(position) for position in positions} for positions in segments]
            self.gated[segments] = (
                gates.gated(self.traced, [*inputs, rest] if rest else inputs) if inputs else self.traced
            )
        return self.gated[segments]

    def forward(self, inputs: list[Any]) -> list[Any]:
        call, _this_thread.call = _this_thread.call, None
        assert call, "a compiled graph has been called around remat's wrapper"
        if self.forward_order:
            inputs[:] = map(inputs.__getitem__, self.forward_order)
        planned = call.planned
        schedule = planned.schedule
        spare = [torch.ops.remat.snapshot(inputs[n]) for n in schedule.spare.values()] if planned.spare_bytes else ()
        outputs, saved = schedule.forward(inputs)
        call.values, call.runner = saved, self
        if not self.graph.has_backward:
            return outputs
        saved += spare
        ticket = Ticket(next(_numbers))
        ticket.call = call
        _calls[int(ticket)] = call
        outputs.append(ticket)
        return outputs

    def backward(self, inputs: list[Any]) -> list[Any]:
        call, coordinator = inputs.pop(0).call, self.coordinator
        if call.saved.are_freed:
            raise RuntimeError(FREED)
        conditions = self._conditions(call, inputs, autograd.graph_is_retained())
        coordinator.backward_starts(call, conditions)
        sources, through = gates.look_through(autograd.running_node())
        handed = coordinator.job.gradients.call_starts(self.graph.frame.key, sources)
        measurement = call.step and call.step.measurement

        def run() -> gates.Backward:
            with measurement.recorder.span(RecordedSpan.BACKWARD, call.number) if measurement else nullcontext():
                backward = without_unused_gradients(self._ready(call, inputs, conditions.retained, through is not None))
                yield {}  # The first yield only tells the caller that the backward has begun.
                result = backward(inputs)
                result = (yield from result) if isinstance(result, GeneratorType) else result
            coordinator.job.gradients.call_ends(handed)
            return result

        return gates.through_gates(run(), through, self.count)

    def backward_without_gates(self, call: Call, inputs: list[Any]) -> list[Any]:
        conditions = self._conditions(call, inputs, autograd.in_backward() and autograd.graph_is_retained())
        call.planned = self.coordinator.planner.under(call.planned, conditions)
        with aot.autocast_off(), torch.no_grad():
            return self._ready(call, inputs, conditions.retained, False)(inputs)  # type: ignore[no-any-return]

    def _conditions(self, call: Call, inputs: list[Any], retains: bool) -> Any:
        if self.backward_order:
            inputs[:] = map(inputs.__getitem__, self.backward_order)
        conditions = call.planned.conditions
        if conditions.absent_tangents and any(inputs[position] is not None for position in self.unused):
            conditions = conditions._replace(absent_tangents=frozenset())
        return conditions if retains == conditions.retained else conditions._replace(retained=retains)

    def _ready(self, call: Call, inputs: list[Any], retains: bool, yields: bool) -> aot.Boxed:
        """Return the backward with its saved values, and fill in the tangents that autograd has left out."""
        assert call.saved
        planned = call.planned
        for position, node in self.tangents.items() if self.unused else ():
            if inputs[position] is None:
                traced = val(node)
                shape, options = (
                    planned.conditions.sizes.shape(traced),
                    {"dtype": traced.dtype, "device": traced.device},
                )
                if node.name in planned.conditions.absent_tangents:
                    inputs[position] = torch.zeros((), **options).expand(shape)
                else:
                    strides = list(map(planned.conditions.sizes, traced.stride()))
                    inputs[position] = torch.empty_strided(shape, strides, **options).zero_()
        schedule = planned.schedule
        return partial(schedule.backward(retains, yields), call.saved.take(schedule.saved, retains))


def _order(nodes: Sequence[fx.Node], module: fx.GraphModule, skipped: int = 0) -> list[int] | None:
    """Return the position of each of these inputs among a graph's inputs, or None if the order is the same."""
    names = [node.name for node in module.graph.find_nodes(op="placeholder")[skipped:]]
    order = [names.index(node.name) for node in nodes]
    return None if order == list(range(len(names))) else order


def values_reader(examples: Sequence[Any], symbols: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Return the symbols that arguments like these give values to, and a function that reads those values."""
    found: dict[Any, str] = {}
    for position, example in sorted(enumerate(examples), key=lambda pair: isinstance(pair[1], torch.Tensor)):
        found |= symbols_in(f"args[{position}]", example, found)
    known = [symbol for symbol in symbols if symbol in found]
    return known, eval(f"lambda args: ({''.join(f'{found[symbol]}, ' for symbol in known)})")
