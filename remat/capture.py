"""Carries out the `capture` option. It writes each graph once it is planned, and the step file once a step has run."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from remat.adapter import aot
from remat.compiler.lowered import LoweredGraph
from remat.passes.fx.nodes import val
from remat.plan.stages import Stage, stage_of
from remat.runtime.transfers import HOST
from remat.serialize.graph_file import names_of, record_of
from remat.serialize.schema import GradientsRecord, TilingRecord, TrainedRecord
from remat.serialize.writing import StoredGraph, StoredJob, StoredStep, write_step
from remat.step import reports
from remat.step.coordinator import Coordinator
from remat.step.events import order_of
from remat.step.graph import CompiledGraph, PlannedCall
from remat.step.history import KnownStep
from remat.step.observe.gradients import GradientHistory
from remat.step.planning import planning
from remat.step.running import Forecast

UsesByArgument = dict[
    int, tuple[str, ...]
    # For each trained argument's position, this names the gradient uses of all the parameters that were passed there.
]


def capturing(coordinator: Coordinator) -> Coordinator:
    """Return the coordinator, set to write out its graphs and steps if its options ask for that."""
    if coordinator.options.capture:
        coordinator.on_plans = _Capture(coordinator.options.capture, coordinator.job.gradients).write
    return coordinator


class _Capture:
    def __init__(self, directory: Path, gradients: GradientHistory) -> None:
        self.directory, self.gradients = directory, gradients
        self.written: object = None

    def write(self, forecast: Forecast, known: KnownStep | None) -> None:
        calls = {stage_of(number): call for number, call in enumerate(forecast.calls) if call}
        graphs = first_calls(forecast)
        uses = {number: uses_of(call.graph, self.gradients) for number, call in graphs.items()}
        plans = {index: (call.lowered.number, call.with_spare) for index, call in calls.items()}
        state = plans, uses, forecast.limit.bytes, forecast.peak_bytes, known, [c.conditions for c in graphs.values()]
        if state == self.written:
            return
        frames = [call.graph.frame for call in calls.values()]
        model = max(frames, key=lambda frame: frame.trained_bytes)
        resident = max(model.trained_bytes, sum(f.parameter_bytes for f in frames), *(f.resident_bytes for f in frames))
        job = forecast.limit.bytes, self.gradients.for_the_job, resident, model.trained_bytes, list(model.trained_sizes)
        with planning():
            stored = {number: _stored(call, uses[number]) for number, call in graphs.items()}
            stages, gradients = (
                (kept_stages(forecast, known), gradient_records(known)) if known else (forecast.stages, None)
            )
            order = order_of(forecast.events)
            write_step(
                self.directory,
                StoredStep(StoredJob(*job), stored, stages, order, plans, forecast.peak_bytes, gradients),
            )
        self.written = state


def first_calls(forecast: Forecast) -> dict[int, PlannedCall]:
    """Return the first call of each of a step's graphs, by the graph's number.

    A graph that is called at other sizes counts as another graph.
    """
    found: dict[int, PlannedCall] = {}
    for stage, call in zip(forecast.stages[1::2], forecast.calls):
        if call and stage.graph is not None:
            found.setdefault(stage.graph, call)
    return found


def _stored(call: PlannedCall, uses: UsesByArgument) -> StoredGraph:
    program, conditions = call.graph.program, call.conditions

    def record(lowered: LoweredGraph) -> TilingRecord:
        graph = lowered.at(conditions._replace(released=frozenset())).graph
        return record_of(graph, lowered.tiles, trained_records(call, lowered, uses))

    def tilings() -> list[TilingRecord]:
        return list(map(record, filter(None, takewhile(bool, map(program.variants(conditions).lowered, count())))))

    notes = reports.graph_notes(call)
    return StoredGraph(
        call.graph.frame.name, program.device.name, program.offload_to == HOST, conditions.retained, notes, tilings
    )


def uses_of(graph: CompiledGraph, gradients: GradientHistory) -> UsesByArgument:
    places = gradients.by_frame[graph.frame.key]
    return {
        position: names_of({use for history in places.get(number, ()) for use in history.uses})
        for number, position in enumerate(graph.frame.trained if graph.has_backward else ())
    }


def trained_records(call: PlannedCall, lowered: LoweredGraph, uses: UsesByArgument) -> list[TrainedRecord]:
    lowering, conditions = lowered.lowering, call.conditions
    return [
        TrainedRecord.model_construct(
            value=lowering.value_of[node],
            bytes=math.prod(conditions.sizes.shape(val(node))) * val(node).itemsize,
            fates=uses[position],
            released=position in conditions.released,
        )
        for node in lowering.joint.graph.find_nodes(op="placeholder")
        if (position := aot.input_position(node)) is not None and position in uses
    ]


def kept_stages(forecast: Forecast, known: KnownStep) -> Sequence[Stage]:
    """Return the stages as they would be if every gradient were kept until the backward ends."""
    if not (observed := known.observed):
        return forecast.stages
    return [replace(stage, gradient_bytes=observed.gradient_bytes.get(n, 0)) for n, stage in enumerate(forecast.stages)]


def gradient_records(known: KnownStep) -> list[GradientsRecord]:
    sizes: Counter[tuple[int, tuple[str, ...]]] = Counter()
    for stage, parameters in sorted(known.observed.parameters.items()) if known.observed else ():
        for history in parameters:
            sizes[stage, names_of(history.uses)] += history.bytes
    return [GradientsRecord.model_construct(stage=n, bytes=size, fates=uses) for (n, uses), size in sizes.items()]
