"""remat as a `partition_fn` for `functorch.compile`."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from remat.adapter.aot import PartitionFn
from remat.compiler.program import Program, Setting
from remat.options import PLANNING_OPTIONS, parse_options
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.records import Frame, Scope


def partitioner(**options: Any) -> PartitionFn:
    """A `partition_fn` for `aot_function` and `aot_module`. The budget holds for the two graphs run op by op."""
    parsed = parse_options(options, PLANNING_OPTIONS)

    def partition(
        joint: fx.GraphModule, _: Sequence[Any], *, num_fwd_outputs: int, **__: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        # AOTAutograd does not say which inputs are parameters, so any of them may be edited before the backward.
        setting = Setting(parsed, inductor=False, is_parameter=lambda node: False)
        coordinator, graph = Coordinator(parsed), CompiledGraph(Frame(None, "graph", Scope.WHOLE))
        coordinator.plan(graph, Program(joint, num_fwd_outputs, setting))
        coordinator.accept(graph)  # op by op, the code takes just what the plan says
        for message in coordinator.unmet_overrides([graph]):
            warnings.warn(message, stacklevel=2)
        return graph.program.emit(graph.choice, barriers=True)

    return partition
