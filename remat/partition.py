"""remat as a `partition_fn` for `functorch.compile`."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from remat.adapter.aot import PartitionFn
from remat.options import PLANNING_OPTIONS, parse_options
from remat.passes.autocast import stamp_traced
from remat.program import Program, Setting
from remat.step.compiled import CompiledGraph, Standing
from remat.step.ledger import Ledger


def partitioner(**options: Any) -> PartitionFn:
    """A `partition_fn` for `aot_function` and `aot_module`. The budget holds for the two graphs run op by op."""
    parsed = parse_options(options, PLANNING_OPTIONS)

    def partition(
        joint: fx.GraphModule, _: Sequence[Any], *, num_fwd_outputs: int, **__: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        stamp_traced(joint)
        # AOTAutograd does not say which inputs are parameters, so any of them may be edited before the backward.
        setting = Setting(parsed, inductor=False, is_parameter=lambda node: False)
        ledger = Ledger(parsed)
        graph = CompiledGraph(object(), "graph", Standing.WHOLE)
        ledger.decide(graph, Program(joint, num_fwd_outputs, setting))
        ledger.review(graph, None)
        modules = graph.choice.emit(barriers=True)
        ledger.admit(graph)
        for message in ledger.unmet_overrides([graph]):
            warnings.warn(message, stacklevel=2)
        return modules

    return partition
