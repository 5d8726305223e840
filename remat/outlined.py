"""Compiles a graph with Inductor a function at a time, and each of its equal functions once."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from remat.adapter import allocations, inductor
from remat.adapter.aot import Boxed
from remat.passes.codegen.outlining import described, module_of, outline
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import val
from remat.plan.linking import Linker
from remat.plan.memory.audit import Trace
from remat.plan.memory.gradients import Segment
from remat.runtime.linked import Linked

log = logging.getLogger("remat")

LowerFunction = Callable[[fx.GraphModule, Sequence[Any], Sequence[int]], Boxed]  # with examples, and the donated


def compile_outlined(
    module: fx.GraphModule,
    examples: Sequence[Any],
    donated: Sequence[int],
    segments: Sequence[Segment],
    lower: LowerFunction,
) -> Linked | None:
    """None if the graph is to be compiled whole."""
    if not (found := outline(module, segments)):
        return None
    inputs, returned = module.graph.find_nodes(op="placeholder"), list[Any](results(module.graph))
    linker = Linker([node.name for node in inputs], donated, [f.call for f in found.functions], found.results)
    laid_out = dict(zip(inputs, examples))  # a result that was traced with gaps may come without them
    known: dict[Hashable, tuple[int, Trace]] = {}
    compiled: list[Boxed] = []
    with inductor.kernels_built_in_the_background():
        for function in found.functions:
            traced = map(val, function.graph.find_nodes(op="placeholder"))
            arguments = [laid_out[node] if node else like for (_, node), like in zip(function.arguments, traced)]
            overwritable = linker.donated()
            if (key := (function.signature, *map(described, arguments), overwritable)) not in known:
                compiled.append(lower(module_of(function, module), arguments, overwritable))
                trace = allocations.recorded_trace(compiled[-1])
                assert trace, "a function has at least one op"
                known[key] = len(compiled) - 1, trace
            linker.add(*known[key])
            made = inductor.with_output_strides(compiled[known[key][0]], list(map(val, function.outputs)))
            laid_out |= zip(function.outputs, made)
    log.debug("%d calls of %d functions take the place of one graph", len(found.functions), len(compiled))
    inductor.report_output_strides([laid_out.get(node) for node in returned], examples)
    source, trace = linker.finish(segments)
    return Linked(f"{source}\n{allocations.record_of(trace)}\n", compiled)
