"""Reads what Inductor's code for a graph allocates and frees.

The record is written into that code as a comment, so it comes back with the code from any cache.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.codegen import wrapper as lines

from remat.adapter.ops import op_name, tree_leaves
from remat.adapter.yielding import YieldLine
from remat.plan.memory.audit import Event, Trace, handed_over, handing_over

MARK = "# remat allocations: "
Layout = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Sizing:
    """How to put numbers on a graph's buffers."""

    key: str  # identifies the functions below in Inductor's cache keys
    evaluate: Callable[[Any], int]  # a symbolic size
    allocation: Callable[[int, torch.device], int]  # the bytes that the allocator takes for a request
    # The workspace of a library call, given the sizes and strides that its tensor arguments really have.
    workspace: Callable[[fx.Node, list[Layout]], int]


def recorded_trace(compiled: object) -> Trace | None:
    """None for a graph without ops, which Inductor does not compile."""
    if not hasattr(compiled, "source_code"):
        return None
    match = re.search(re.escape(MARK) + "(.*)", compiled.source_code)
    assert match, "Inductor's code lacks remat's record of its allocations"
    inputs, events, outputs = json.loads(match[1])
    return Trace(inputs, [Event(*event) for event in events], outputs)


def record_of(trace: Trace) -> str:
    return MARK + json.dumps((trace.inputs, trace.events, trace.outputs))


class Recorder:
    """Follows Inductor as it writes a graph's wrapper: the Python code that allocates buffers and calls kernels.

    That is one function, unless CUDA graphs are on. Then each part that can be captured, a *partition*, has its own.
    """

    def __init__(self, graph: Any, sizing: Sizing) -> None:
        self.graph, self.sizing, self.main = graph, sizing, graph.wrapper_code
        # For each function, its calls of libraries and of partitions, by the number of the line that follows them.
        self.calls: dict[Any, dict[int, list[Any]]] = {}
        self.partitions: dict[Any, list[Event]] = {}

    def install(self) -> None:
        scheduler, seen = self.graph.scheduler, set()
        free_buffers = scheduler.free_buffers

        def note_call_then_free() -> None:
            node, function = scheduler.current_node, self.graph.wrapper_code
            if function not in self.calls:
                self._follow(function)
                self._note_call(self.main, function)
            if node is not None and node.is_extern() and node not in seen:
                seen.add(node)
                self._note_call(function, node.node)
            free_buffers()

        self._follow(self.main)
        scheduler.free_buffers = note_call_then_free

    def _note_call(self, function: Any, call: Any) -> None:
        self.calls[function].setdefault(len(function.lines), []).append(call)

    def _follow(self, function: Any) -> None:
        self.calls[function], plan_memory = {}, function.run_wrapper_ir_passes

        def plan_then_record(*args: Any, **kwargs: Any) -> None:
            plan_memory(*args, **kwargs)
            events = self._events(function)
            if function is self.main:
                outputs = [self._real_name(output.maybe_get_name()) for output in self.graph.graph_outputs]
                handed = {event.name for event in events if event.kind == "hand over"}
                outputs = [handed_over(n) if handed_over(n) in handed else name for n, name in enumerate(outputs)]
                function.writeline(record_of(Trace(list(self.graph.graph_input_names), events, outputs)))
            else:
                self.partitions[function] = events + self._frees_on_return(function.partition_signatures, events)

        function.run_wrapper_ir_passes = plan_then_record

    def _events(self, function: Any) -> list[Event]:
        code, calls = function.lines, self.calls[function]
        events: list[Event] = []
        for number in range(max([len(code), *calls]) + 1):
            for call in calls.get(number, ()):
                events += self.partitions[call] if isinstance(call, type(self.main)) else self._call_events(call)
            events += self._line_events(code[number]) if number < len(code) else []
        return events

    def _frees_on_return(self, signature: Any, events: list[Event]) -> list[Event]:
        names = [event.name for event in events if event.kind in ("allocate", "alias")]
        names += [name for name, is_given_away in signature.input_deallocation.items() if is_given_away]
        returned = {self._real_name(node.get_name()) for node in signature.output_nodes}
        return [Event("free", name) for name in names if name not in returned]

    def _real_name(self, name: str | None) -> str | None:
        return self.graph.scheduler.mutation_real_name.get(name, name)

    def _line_events(self, line: Any) -> list[Event]:
        if isinstance(line, lines.AllocateLine):
            return [Event("allocate", line.node.get_name(), self._bytes(line.node))]
        if isinstance(line, lines.ReuseLine):
            old = line.node.get_name()
            return [Event("alias", line.reused_as.get_name(), 0, [old]), *[Event("free", old)] * line.delete_old]
        if isinstance(line, lines.FreeLine | lines.FreeIfNotReusedLine) and not getattr(line, "is_reused", False):
            return [Event("free", line.node.get_name())]
        if isinstance(line, YieldLine):
            names = {n: self._real_name(self.graph.graph_outputs[n].get_name()) for n in line.expressions}
            return handing_over(names, line.variables)
        if type(line).__name__ == "ReinterpretLine":
            return [Event("alias", line.reused_as.get_name(), 0, [line.node.get_name()])]
        return []

    def _call_events(self, call: Any) -> list[Event]:
        if isinstance(call, ir.MultiOutput):
            return [] if call.should_allocate() else [Event("alias", call.get_name(), 0, [f"{call.get_name()}'"])]
        if not isinstance(call, ir.ExternKernel) or isinstance(call, ir.UserDefinedTritonKernel):
            return []
        name = call.get_name()
        aliases = [self._real_name(alias) for alias in call.get_inputs_that_alias_output()]
        events = []
        if isinstance(call.layout, ir.MultiOutputLayout):
            # The call's tuple holds every result, read or not, until it is freed itself. Its reference to the result
            # `buf1` is named `buf1'`.
            results = [out for out in tree_leaves(getattr(call, "outputs", None)) if isinstance(out, ir.MultiOutput)]
            parts = [f"{result.get_name()}'" for result in results]
            for part, result in zip(parts, results):
                size = 0 if op_name(call.op_overload) == "remat.store" else self._bytes(result)
                events.append(Event("alias", part, 0, aliases) if aliases else Event("allocate", part, size))
            events += [Event("alias", name, 0, parts), *(Event("free", part) for part in parts)]
        elif aliases:
            events.append(Event("alias", name, 0, aliases))
        elif isinstance(call.layout, ir.Layout) and not call.should_allocate():
            events.append(Event("allocate", name, self._bytes(call)))
        if isinstance(getattr(call, "fx_node", None), fx.Node):
            layouts = [self._layout(argument) for argument in tree_leaves(call.inputs) if argument.has_tensor_output()]
            events.append(Event("workspace", name, self.sizing.workspace(call.fx_node, layouts)))
        return events

    def _bytes(self, buffer: Any) -> int:
        is_workspace = not isinstance(buffer, ir.IRNode)
        elements = buffer.count if is_workspace else self.graph.get_allocation_storage_size(buffer)
        size = max(self._evaluate(elements), 0) * buffer.get_dtype().itemsize
        return self.sizing.allocation(size, buffer.get_device())

    def _layout(self, node: Any) -> Layout:
        evaluate = self._evaluate
        return tuple(map(evaluate, node.get_size())), tuple(map(evaluate, node.maybe_get_stride() or ()))

    def _evaluate(self, size: Any) -> int:
        """A buffer may be sized by a symbol that tracing later replaced with an equal one, and that the plan lacks."""
        return self.sizing.evaluate(self.graph.sizevars.shape_env.replace(sympy.sympify(size)))
