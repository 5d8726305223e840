"""Writes the Python statements that run one kernel: a call of a library's op, or of a compiled function.

The value numbered 5 is in the variable `v5`. If it is returned or written to, the tensor that the caller knows is also
in `o5`, since `v5` may come to hold a copy. The generator's state for the op numbered 5 is in `r5`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from remat.adapter import inductor_calls, triton
from remat.adapter.ops import op_name, written_arguments
from remat.adapter.rng import run_and_save_rng_state, run_with_rng_state
from remat.adapter.symbols import symbols_of
from remat.compiler.functions import Function, Functions
from remat.errors import RematError
from remat.passes.analysis.drift import SEEDED
from remat.passes.analysis.generated import is_generated
from remat.passes.analysis.storages import addresses_storage
from remat.passes.analysis.tangents import as_broadcast_zeros
from remat.passes.analysis.weights import CHECKED, checked_weights
from remat.passes.codegen.dtypes import DtypeChecker, annotation
from remat.passes.codegen.functions import Operand, function_graph
from remat.passes.codegen.printing import Printer, symbols_in
from remat.passes.codegen.rng import gpu_of
from remat.passes.cost import work
from remat.passes.fx.nodes import bodies_of, is_collective, is_getitem, is_tensor, namespace, storage_root, val, viewed
from remat.passes.fx.sizes import Sizes
from remat.passes.lowering import Lowering
from remat.plan.fuse import Kernel
from remat.plan.graph import Fusion, Op
from remat.runtime.layouts import with_strides
from remat.runtime.loops import LOOP


class Statements(NamedTuple):
    lines: list[str]
    binds: frozenset[sympy.Symbol]  # These statements assign these sizes.
    needs: frozenset[sympy.Symbol]  # Earlier statements must have assigned these sizes.


class _CompiledKernel(NamedTuple):
    function: Function
    operands: list[Operand]
    writes_last: bool


class Kernels:
    """The code for the kernels of one graph, each written when a schedule first needs it."""

    def __init__(
        self,
        lowering: Lowering,
        kernels: Sequence[Kernel],
        ops: Sequence[Op],
        functions: Functions,
        absent_tangents: Collection[str],
    ) -> None:
        """`ops` has the planner's op for each kernel, and may be at any sizes."""
        self.lowering, self._kernels, self.ops, self._functions = lowering, kernels, ops, functions
        self.given = as_broadcast_zeros(lowering.joint.graph, set(absent_tangents))
        self.check_dtypes = cache(self._check_dtypes)
        self.printer, self._dtypes = Printer(lowering.target_of), DtypeChecker(lowering.joint)
        self.inputs = lowering.joint.graph.find_nodes(op="placeholder")
        self.input_sizes: dict[sympy.Symbol, str] = {}
        for node in sorted(filter(lowering.value_of.__contains__, self.inputs), key=is_tensor):
            if node not in lowering.tangents:
                self.input_sizes |= symbols_in(f"v{lowering.value_of[node]}", val(node), self.input_sizes)
        self.printer.symbols = set(self.input_sizes)
        marked = (node for node in self.inputs if node.meta.get(CHECKED) is not None)
        self.marked_weights = {node.meta[CHECKED]: f"v{lowering.value_of[node]}" for node in marked}
        self.statements, self.weights = cache(self._statements), cache(self._weights)

    def root(self, index: int) -> fx.Node | None:
        """Return the kernel's last node, or None for the two ops that stand for autograd's own work."""
        return self.lowering.op_nodes[self._kernels[index].members[-1]]

    def _members(self, index: int) -> list[fx.Node]:
        return list(filter(None, map(self.lowering.op_nodes.__getitem__, self._kernels[index].members)))

    @cached_property
    def _compiled(self) -> dict[int, _CompiledKernel]:
        if (config := self._functions.config) is None:
            return {}
        from remat.adapter.inductor import tunes_products

        found, tunes, nodes = {}, tunes_products(config), self.lowering.value_nodes
        for index, op in enumerate(self.ops):
            if not (root := self.root(index)):
                continue
            bodies = bodies_of(root, self.lowering.joint)
            if op.outputs and is_generated(root, tunes):
                writes_last = bool(op.overwrites) and op.fusion is Fusion.INLINE
                in_memory = {nodes[value] for value in (*op.inputs, *op.mutates)}
                graph = function_graph([nodes[value] for value in op.outputs], in_memory, self.given, writes_last)
                function = self._functions.of(graph, owns_outputs=not (bodies or op.mutates))
                found[index] = _CompiledKernel(function, graph.operands, writes_last)
            elif any(op_name(node.target) in SEEDED for body in bodies for node in body.graph.nodes):
                raise RematError(
                    f"remat cannot compile {root.name}, which both draws numbers and finds a size from data."
                )
        return found

    def compile(self, sizes: Sizes) -> None:
        for function, *_ in self._compiled.values():
            function.at(sizes)

    def overwrites(self, index: int) -> tuple[int, ...]:
        """Return the inputs that the kernel's result may be written over, as far as its code has shown."""
        op = self.ops[index]
        if not (compiled := self._compiled.get(index)) or not compiled.writes_last:
            return op.overwrites
        safe = {
            compiled.operands[n].node for n in compiled.function.may_be_written_over & {*range(len(compiled.operands))}
        }
        return tuple(value for value in op.overwrites if self.lowering.value_nodes[value] in safe)

    def as_compiled(self, ops: Sequence[Op], output_bytes: Sequence[int], sizes: Sizes) -> Iterator[Op]:
        """Give each op the workspace that its function really takes. `output_bytes` has the size of each value."""
        facts, peaks = self.lowering.facts, dict[int, int]()

        def allocation(size: int, device_type: str) -> int:
            return facts.device.allocation(size) if device_type == facts.device_type else 0

        for index, op in enumerate(ops):
            if not (compiled := self._compiled.get(index)):
                yield op
                continue
            function, _, writes_last = compiled
            if id(function) not in peaks:
                peaks[id(function)] = function.peak_bytes(sizes, allocation)
            made = sum(output_bytes[value] for value in op.outputs[: len(op.outputs) - writes_last])
            calls = self._members(index) if function.at(sizes).allocations.calls_a_library else []
            usages = (
                facts.workspaces.usage(node, sizes, is_called=True)
                for node in calls
                if work.fusion(node) is not Fusion.INLINE
            )
            library = facts.device.allocation(max((usage.workspace for usage in usages), default=0))
            is_opaque = op.fusion is Fusion.OPAQUE or bool(calls)
            workspace = max(peaks[id(function)] - made, 0) + max(library, op.workspace * is_opaque)
            yield replace(op, workspace=workspace, overwrites=self.overwrites(index))

    def _weights(self, index: int) -> set[int]:
        """Return the weights whose fingerprints are needed if this kernel runs in the backward."""
        nodes = (self.lowering.value_nodes[value] for value in self.ops[index].inputs)
        return checked_weights(self._members(index), set(nodes))

    def _check_dtypes(self, index: int, in_backward: bool) -> None:
        for node in self._members(index):
            if note := annotation(node, in_backward):
                self._dtypes.check(node, note)

    def _statements(self, index: int, in_backward: bool, keeps_state: bool, dying: tuple[int, ...]) -> Statements:
        """Return the statements that run a kernel, which may write over the `dying` inputs.

        With `keeps_state`, a random op saves its generator's state, or replays it.
        """
        op, root, nodes = self.ops[index], self.root(index), self.lowering.value_nodes
        assert root
        variables = {nodes[value]: f"v{value}" for value in op.inputs} | {nodes[v]: f"o{v}" for v in op.mutates}
        is_rerun = in_backward and not op.backward
        kept = self.lowering.facts.legality.kept if is_rerun else ()
        results = {nodes[value]: "_" if nodes[value] in kept else f"v{value}" for value in op.outputs}
        needs: set[sympy.Symbol] = set()
        found: dict[sympy.Symbol, str] = {}
        if compiled := self._compiled.get(index):
            for node, position in compiled.operands:
                if position is None:
                    found |= symbols_in(self.printer.expression(node, variables), val(node), self.printer.symbols)
            needs = {*compiled.function.symbols} - self.printer.symbols - found.keys()
            lines = [*_assignments(found), *self._function_call(compiled, variables, results, dying)]
        else:
            lines = self._library_call(index, root, variables, results, dying, keeps_state, is_rerun)
        for node, name in results.items():
            sizes = symbols_in(name, val(node), self.printer.symbols)
            lines += _assignments(sizes)
            found |= sizes
        written = {nodes[op.outputs[-1]]} if compiled and compiled.writes_last else ()
        for node, name in results.items():
            lines += self._conformed(root, node, name, found.keys()) if node not in written and name != "_" else []
        return Statements(lines + ["del _"] * ("_" in results.values()), frozenset(found), frozenset(needs))

    def _function_call(
        self,
        compiled: _CompiledKernel,
        variables: Mapping[fx.Node, str],
        results: dict[fx.Node, str],
        dying: tuple[int, ...],
    ) -> list[str]:
        printer, (function, operands, writes_last) = self.printer, compiled
        symbols = "".join(f"{symbol}, " for symbol in function.symbols)
        arguments = [printer.expression(n, variables) + ("" if i is None else f"[{i}:{i + 1}]") for n, i in operands]
        names, lines = list(results.values()), []
        if writes_last:
            result = val(next(reversed(results)))
            layout = f"{printer.sizes(result.shape)}, {printer.sizes(result.stride())}"
            if dying:
                memory = f"{printer.constant(inductor_calls.reinterpret)}(v{dying[0]}, {layout}, 0)"
            else:
                allocate = printer.constant(inductor_calls.allocator(result.device))
                memory = f"{allocate}({layout}, {printer.constant(result.dtype)})"
            arguments.append(target := names.pop())
            lines.append(f"{target} = {memory}")
        call = f"{printer.constant(function)}[{symbols or '()'}]([{symbols}{', '.join(arguments)}])"
        return [*lines, f"[{', '.join(names)}] = {call}" if names else call]

    def _library_call(
        self,
        index: int,
        root: fx.Node,
        variables: Mapping[fx.Node, str],
        results: Mapping[fx.Node, str],
        dying: tuple[int, ...],
        keeps_state: bool,
        is_rerun: bool,
    ) -> list[str]:
        printer, target = self.printer, results.get(root, "result")
        if keeps_state:
            wrapper = printer.constant(run_with_rng_state if is_rerun else run_and_save_rng_state)
            state = f"r{index}, " * is_rerun
            arguments = f"{printer.constant(root.target)}, {printer.arguments(root, variables)}, gpu={gpu_of(root)}"
            call = f"{wrapper}({state}{arguments})"
            lines = [f"{target} = {call}" if is_rerun else f"r{index}, {target} = {call}"]
        elif root.target is LOOP:
            arguments = ", ".join(printer.expression(argument, variables) for argument in root.args[1:])
            lines = [f"{target} = loop_{index}({arguments})"]
        elif triton.is_triton_kernel(root):
            names: Any = root.kwargs["tensors_to_clone"]
            written = zip(names, triton.written_tensors(root))
            in_place = {name for name, node in written if self.lowering.value_of.get(storage_root(node)) in dying}
            launch = printer.constant(triton.launch)
            lines = [f"{target} = {launch}({sorted(in_place)}, {printer.arguments(root, variables)})"]
        else:
            lines = [f"{target} = {printer.expression(root, {**variables, **self._views(root, variables)})}"]
        if root in results:
            return lines
        return [*lines, *(f"{name} = result{_path(node)}" for node, name in results.items()), "del result"]

    def _views(self, call: fx.Node, variables: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
        """Return code that makes each of a call's operands that is a view with a single quick call.

        Under Inductor each value has its traced strides, so that call can stand for a whole chain of views.
        """
        if self._functions.config is None or written_arguments(call):
            return {}
        found, printer = {}, self.printer
        for node in filter(is_tensor, call.all_input_nodes):
            chain = [node]
            while base := viewed(chain[-1]):
                chain.append(base)
            view, whole = val(node), val(root := chain.pop())
            if not chain or root not in variables or root in self.given or any(map(addresses_storage, chain)):
                continue
            is_plain = view.layout is whole.layout is torch.strided and view.dtype == whole.dtype
            if is_plain and not any(tensor.is_conj() or tensor.is_neg() for tensor in (view, whole)):
                offset = view.storage_offset() - whole.storage_offset()
                if all(type(size) is int or printer.knows(size) for size in (*view.shape, *view.stride(), offset)):
                    layout = f"{printer.sizes(view.shape)}, {printer.sizes(view.stride())}, {printer.size(offset)}"
                    found[node] = f"{printer.constant(inductor_calls.reinterpret)}({variables[root]}, {layout})"
        return found

    def _conformed(self, root: fx.Node, node: fx.Node, name: str, found: Collection[sympy.Symbol]) -> list[str]:
        """Return the statement, if one is needed, that gives a result its traced strides.

        Compiled functions rely on those strides, and some kernels return others.
        """
        tensor = val(node)
        if (
            self._functions.config is None
            or not is_tensor(node)
            or tensor.layout is not torch.strided
            or not tensor.ndim
        ):
            return []
        is_in_flight = is_collective(root) and not op_name(root.target).endswith(".wait_tensor")
        is_known = (
            op_name(root.target) in work.MATMULS and tensor.ndim < 3 and op_name(root.target) != "aten._grouped_mm"
        )
        if is_in_flight or is_known or written_arguments(root) or namespace(root) == "remat":
            return []
        if not {symbol.expr for symbol in symbols_of([tensor])} <= {*self.printer.symbols, *found}:
            return []
        strides = self.printer.sizes(tensor.stride())
        return [f"if {name}.stride() != {strides}: {name} = {self.printer.constant(with_strides)}({name}, {strides})"]


def _assignments(sizes: Mapping[sympy.Symbol, str]) -> list[str]:
    return [f"{symbol} = {code}" for symbol, code in sizes.items()]


def _path(node: Any) -> str:
    return f"{_path(node.args[0])}[{node.args[1]!r}]" if is_getitem(node) else ""
