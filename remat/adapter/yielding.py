"""Makes Inductor's code for a backward into a generator, which yields each segment's gradients when they may leave.

The gradients stay outputs of the graph, so Inductor schedules, fuses and lays out all as it would otherwise. The places
of the yields are read from its final order of kernels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from networkx.utils import UnionFind
from torch._inductor.codegen.wrapper import WrapperLine

from remat.plan.memory.gradients import Segment


@dataclass
class YieldLine(WrapperLine):
    expressions: dict[int, str]  # of the gradients, by their positions among the outputs
    variables: list[str]  # all that refer to their memory

    def codegen(self, code: Any) -> None:
        code.writeline(f"handed = {{{', '.join(f'{key}: {value}' for key, value in self.expressions.items())}}}")
        code.writeline(" = ".join([*self.variables, "None"]))
        code.writeline("yield handed")


def yield_gradients(graph: Any, segments: Sequence[Segment]) -> None:
    scheduler, wrapper = graph.scheduler, graph.wrapper_code
    enter_context, get_output_refs = scheduler.enter_context, wrapper.get_output_refs
    yields: dict[Any, tuple[list[int], list[str]]] | None = None
    handed: set[int] = set()

    def yield_then_enter(node: Any) -> None:
        nonlocal yields
        yields = _yields(graph, segments) if yields is None else yields
        if node in yields:
            positions, variables = yields[node]
            scheduler.flush()
            wrapper.writeline(YieldLine({n: graph.graph_outputs[n].codegen_reference() for n in positions}, variables))
            handed.update(positions)
        enter_context(node)

    scheduler.enter_context = yield_then_enter
    wrapper.get_output_refs = lambda: ["None" if n in handed else ref for n, ref in enumerate(get_output_refs())]


def _yields(graph: Any, segments: Sequence[Segment]) -> dict[Any, tuple[list[int], list[str]]]:
    """By the kernel that each comes before: the positions of its gradients, and their variables."""
    scheduler, inputs = graph.scheduler, list(graph.graph_input_names)
    storages = UnionFind()
    for name, buffer in scheduler.name_to_buf.items():
        storages.union(name, *buffer.get_aliases(), *buffer.get_mutations())
    last_use = {
        storages[name]: index for index, node in enumerate(scheduler.nodes) for name in node.used_buffer_names()
    }
    outputs = [name and storages[name] for name in (output.maybe_get_name() for output in graph.graph_outputs)]
    # Inductor may give two gradients one storage, or make one of an input. Such a storage leaves with the later.
    number = {position: index for index, segment in enumerate(segments) for position in segment.positions}
    leaves_with: dict[Any, float] = {storages[name]: math.inf for name in (*inputs, *graph.constants)} | {
        None: math.inf
    }
    for position, storage in enumerate(outputs):
        leaves_with[storage] = max(leaves_with.get(storage, 0), number.get(position, math.inf))
    variables = {storages[next(iter(names))]: sorted(names) for names in storages.to_sets()}
    yields: dict[Any, tuple[list[int], list[str]]] = {}
    due = 0
    for index, segment in enumerate(segments):
        own = [
            *(outputs[position] for position in segment.positions),
            *(storages[inputs[n]] for n in segment.parameters),
        ]
        due = max(due, *(last_use.get(storage, -1) + 1 for storage in own))
        positions = [position for position in number if leaves_with[outputs[position]] == index]
        if positions and due < len(scheduler.nodes):
            found = yields.setdefault(scheduler.nodes[due], ([], []))
            found[0].extend(positions)
            found[1].extend(name for storage in {outputs[n]: None for n in positions} for name in variables[storage])
    return yields
