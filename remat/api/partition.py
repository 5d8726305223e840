"""Offers remat as a `partition_fn` for `functorch.compile`.

Autocast in the backward is left to AOTAutograd. A recomputed node's autocast state is unknown, since only Dynamo sees
where autocast is entered.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from remat.adapter.aot import PartitionFn
from remat.compiler.lowered import Conditions
from remat.compiler.program import Program, unmet_overrides
from remat.compiler.setting import Setting
from remat.options import PLANNING_OPTIONS, parse_options
from remat.plan.budget import limit_of
from remat.plan.stages import Stage
from remat.plan.step import SizedGraph, StepModel, plan_step
from remat.reporting import latest
from remat.reporting.messages import refusal
from remat.reporting.model import GraphReport, variant_notes
from remat.reporting.report import Report
from remat.step.device_usage import DeviceUsage


def partitioner(**options: Any) -> PartitionFn:
    """Return a `partition_fn` for `aot_function` and `aot_module`.

    The budget holds if the two graphs that it returns are run op by op.
    """
    parsed = parse_options(options, PLANNING_OPTIONS)
    budget = parsed.budget

    def partition(
        joint: fx.GraphModule, _: Sequence[Any], *, num_fwd_outputs: int, **__: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        # AOTAutograd does not say which inputs are parameters, so any of them may be edited before the backward.
        program = Program(joint, num_fwd_outputs, Setting(parsed, inductor=False, is_parameter=lambda node: False))
        conditions = Conditions(program.hints, is_alone=True)
        capacity = DeviceUsage(budget, program.torch_device, 0).capacity if budget.is_of_a_device else None
        while True:
            candidates = program.candidates(conditions)
            model = StepModel({0: SizedGraph(candidates)}, [Stage(0)])
            found = plan_step(model, limit_of(budget, model.baseline_peak, capacity))
            if not program.measure_within(found.peak_bytes, conditions.sizes):
                break
        (variant, plan), limit = found.choices[0], found.limit
        obstacles = tuple(program.variants(conditions).left_whole(plan.peak_bytes))
        notes = (*variant_notes(variant), *obstacles, *program.notes(conditions))
        graphs = variant.graph, plan, candidates.baseline, candidates.untiled.graph, candidates.variants
        graph = GraphReport(
            "graph", *graphs, plan.peak_bytes, limit.bytes, program.device.name, 1, notes, variant.tiles
        )
        if not found.fits:
            peaks = plan.peak_bytes, model.baseline_peak
            raise refusal(limit.bytes or 0, *peaks, graph.live_at_peak(), limit.capacity, obstacles)
        latest.publish(lambda: Report((graph,), plan.peak_bytes, model.baseline_peak, limit.bytes))
        for message in unmet_overrides([program]):
            warnings.warn(message, stacklevel=2)
        return program.emit(found.choices[0], conditions)

    return partition
