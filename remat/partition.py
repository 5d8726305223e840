"""remat as a `partition_fn` for `functorch.compile`."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from remat.adapter.aot import PartitionFn
from remat.options import PLANNING_OPTIONS, parse_options
from remat.passes.autocast import stamp_traced
from remat.passes.nodes import is_tensor, val
from remat.program import Program, Setting
from remat.step.compiled import CompiledGraph, Standing
from remat.step.ledger import Ledger


def partitioner(**options: Any) -> PartitionFn:
    """A `partition_fn` for `aot_function` and `aot_module`. The budget holds for the two graphs run op by op."""
    parsed = parse_options(options, PLANNING_OPTIONS)

    def partition(
        joint: fx.GraphModule, joint_inputs: Sequence[Any], *, num_fwd_outputs: int, **context: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        stamp_traced(joint)
        primals = joint.graph.find_nodes(op="placeholder")
        static = {primals[place].name for place in context.get("static_lifetime_input_indices") or ()}
        traced = dict(zip((node.name for node in primals), _flat(joint_inputs)))

        def is_parameter(node: fx.Node) -> bool:
            return node.name in static or (is_tensor(node) and getattr(traced.get(node.name, val(node)), "requires_grad", False))

        ledger = Ledger(parsed)
        graph = CompiledGraph(object(), "graph", Standing.WHOLE)
        ledger.decide(graph, Program(joint, num_fwd_outputs, Setting(parsed, False, is_parameter)))
        ledger.review(graph, None)
        modules = graph.choice.emit(barriers=True)
        ledger.admit(graph)
        for message in ledger.unmet_wishes([graph]):
            warnings.warn(message, stacklevel=2)
        return modules

    return partition


def _flat(joint_inputs: Sequence[Any]) -> Sequence[Any]:
    return joint_inputs[0] if joint_inputs and isinstance(joint_inputs[0], list | tuple) else joint_inputs
