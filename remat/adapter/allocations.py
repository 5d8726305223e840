"""Reads what Inductor's code for a function allocates and frees.

Inductor does not report that, so this module reads its private list of the lines that it is about to write. The record
is written into the code as a comment, so it comes back with the code from any cache.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch._inductor import ir
from torch._inductor.codegen.wrapper import WrapperLine

from remat.adapter.ops import tree_leaves
from remat.adapter.symbols import python_code
from remat.errors import RematError

MARK = "# remat allocations: "
FREEING = ("FreeLine", "FreeIfNotReusedLine")
RENAMING = ("ReuseLine", "ReinterpretLine")
LIBRARY_CALLS = ("ExternKernelOutLine", "ExternKernelMultiOutLine", "IndexPutFallbackLine", "ScatterFallbackLine")
# These kinds of line are known to leave memory as it is. What the body of a `cond` takes is estimated from its graph.
HARMLESS = re.compile(
    "(Record|Null|Comment|KernelCall|KernelDefinition|SymbolicCallArg|DynamicScalar|UnbackedSymbolDefs|Conditional"
    "|Switch|MultiOutput|(Grouped)?AssertSizeStride|AssertDivByZero"
    "|(Enter|Exit)(Subgraph|DeviceContextManager(WithStreamInfo)?|CudaStreamContext))Line"
)


class Allocations(NamedTuple):
    """What one compiled function does with memory."""

    # Each event is the number of a buffer, the type of its device, and its bytes, or None where it is freed. The bytes
    # are Python code over the list `inputs` of the function.
    events: list[tuple[int, str, str | None]]
    calls_a_library: bool
    may_be_written_over: list[int]  # The function's result may be written over the inputs at these positions.
    borrowed_outputs: list[int]  # The outputs at these positions have no memory of their own.


def allocations_of(compiled: object) -> Allocations:
    """Return the record that `RecordLine` wrote into a compiled function's code."""
    if not (match := re.search(re.escape(MARK) + "(.*)", getattr(compiled, "source_code", ""))):
        raise RematError("Inductor's code for a function has no record of its allocations, so no budget could hold.")
    return Allocations(*json.loads(match[1]))


@dataclass
class RecordLine(WrapperLine):
    """A line of Inductor's Python wrapper that writes out the record of the wrapper's allocations.

    Inductor asks a line for its code only once it has planned the memory of all the others.
    """

    graph: Any
    may_be_written_over: list[int]

    def codegen(self, code: Any) -> None:
        reader = _WrapperReader(self.graph)
        for line in self.graph.wrapper_code.lines:
            if isinstance(line, WrapperLine):
                reader.read(line)
        real_name = self.graph.scheduler.mutation_real_name
        names = (output.maybe_get_name() for output in self.graph.graph_outputs)
        owners = [reader.numbers.get(real_name.get(name, name)) for name in names]
        borrowed = [position for position, owner in enumerate(owners) if owner is None or owner in owners[:position]]
        found = Allocations(reader.events, reader.calls_a_library, self.may_be_written_over, borrowed)
        code.writeline(MARK + json.dumps(found))


class _WrapperReader:
    def __init__(self, graph: Any) -> None:
        self.graph, self.calls_a_library = graph, False
        self.events: list[tuple[int, str, str | None]] = []
        self.numbers: dict[str, int] = {}  # This maps each variable to the number of the buffer that it refers to.
        # A symbol is named by its first place among the inputs, which is before any operand.
        inputs = reversed(list(enumerate(map(graph.graph_inputs.get, graph.graph_input_names))))
        self.names = {size: f"inputs[{position}]" for position, size in inputs if isinstance(size, sympy.Symbol)}

    def read(self, line: Any) -> None:
        kind = type(line).__name__
        if kind == "AllocateLine":
            self._allocate(line.node)
        elif kind == "ExternKernelAllocLine":
            self.calls_a_library = True
            results = tree_leaves(getattr(line.node, "outputs", None) or line.node)
            for result in (r for r in results if isinstance(r, ir.Buffer) and isinstance(r.layout, ir.Layout)):
                self._allocate(result)
        elif kind in RENAMING:
            if (number := self.numbers.get(line.node.get_name())) is not None:
                self.numbers[line.reused_as.get_name()] = number
        elif kind in FREEING:
            if not getattr(line, "is_reused", False) and line.node.get_name() in self.numbers:
                self.events.append((self.numbers[line.node.get_name()], "", None))
        elif kind in LIBRARY_CALLS:
            self.calls_a_library = True
        elif not HARMLESS.fullmatch(kind):
            raise RematError(f"remat cannot tell what memory Inductor's {kind} takes, so no budget could hold.")

    def _allocate(self, buffer: Any) -> None:
        elements = self.graph.get_allocation_storage_size(buffer) if isinstance(buffer, ir.IRNode) else buffer.count
        size = self.graph.sizevars.shape_env.replace(sympy.sympify(elements * buffer.get_dtype().itemsize))
        number = self.numbers[buffer.get_name()] = len(self.events)
        if size.free_symbols <= self.names.keys():  # A result whose size depends on data is planned with its op.
            self.events.append((number, buffer.get_device().type, python_code(size, self.names)))
        else:
            self.events.append((number, "", "0"))
