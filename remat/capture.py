"""The `capture` option: writes each graph as it is compiled, and how a step calls them once one has run."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from remat.adapter import aot
from remat.compiler.lowered import LoweredGraph
from remat.passes.fx.nodes import val
from remat.plan.allot import Stage
from remat.runtime.transfers import HOST
from remat.serialize.graph_file import STEP_FILE, graph_path, names_of, record_of, write
from remat.serialize.schema import (
    VERSION,
    GradientsRecord,
    GraphFile,
    PlanRecord,
    StageRecord,
    StepFile,
    TrainedRecord,
)
from remat.step import reports
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.observe import GradientHistory, ObservedStep
from remat.step.observe.gradients import ParameterHistory


def capturing(coordinator: Coordinator) -> Coordinator:
    """Has a coordinator's graphs and steps written out, if its options ask for that."""
    if coordinator.options.capture:
        capture = _Capture(coordinator.options.capture, coordinator.job.gradients)
        coordinator.on_graph, coordinator.on_step = capture.graph, capture.step
    return coordinator


class _Capture:
    def __init__(self, directory: Path, gradients: GradientHistory) -> None:
        self.directory, self.gradients = directory, gradients
        self.frames: list[Hashable] = []  # a graph that is compiled again keeps its frame's number
        # What can change with no compilation, as it was when each was written.
        self.graphs: WeakKeyDictionary[CompiledGraph, tuple[int, object]] = WeakKeyDictionary()
        self.steps: WeakKeyDictionary[ObservedStep, object] = WeakKeyDictionary()

    def graph(self, graph: CompiledGraph) -> None:
        if graph.frame.key not in self.frames:
            self.frames.append(graph.frame.key)
        self._write(self.frames.index(graph.frame.key), graph)

    def step(self, step: ObservedStep) -> None:
        if self.steps.get(step) == (state := list(map(self._state, step.graphs))):
            return
        frames = [graph.frame for graph in step.graphs]
        self.frames = [frame.key for frame in frames]
        for number, graph in enumerate(step.graphs):
            self._write(number, graph)
        model = max(frames, key=lambda frame: frame.trained_bytes)
        parameters = sum(graph.frame.parameter_bytes for graph in step.calls)
        record = StepFile(
            format="remat-step",
            version=VERSION,
            budget_bytes=step.graphs[0].record.budget.bytes,
            for_the_job=self.gradients.for_the_job,
            peak_bytes=step.record().peak,
            resident_bytes=max(model.trained_bytes, parameters, *(frame.resident_bytes for frame in frames)),
            trained_bytes=model.trained_bytes,
            trained_sizes=list(model.trained_sizes),
            stages=list(map(stage_record, step.stages)),
            gradients=[record for stage in enumerate(step.parameters) for record in gradient_records(*stage)],
        )
        write(self.directory / STEP_FILE, record)
        self.steps[step] = state

    def _state(self, graph: CompiledGraph) -> object:
        return graph.program.released, graph.record.budget.bytes, fates_of(graph, self.gradients)

    def _write(self, number: int, graph: CompiledGraph) -> None:
        if self.graphs.get(graph) != (state := (number, self._state(graph))):
            write(graph_path(self.directory, number), self._graph_file(graph))
            (self.directory / STEP_FILE).unlink(missing_ok=True)  # it told of the graphs that were here before
            others = {other: written for other, written in self.graphs.items() if written[0] != number}
            self.graphs = WeakKeyDictionary({**others, graph: state})

    def _graph_file(self, graph: CompiledGraph) -> GraphFile:
        program, choice, fates = graph.program, graph.choice, fates_of(graph, self.gradients)
        steps = [(action.value, subject) for action, subject in choice.plan.schedule]
        return GraphFile.model_construct(
            format="remat-graph",
            version=VERSION,
            name=graph.frame.name,
            device=program.device.name,
            budget_bytes=graph.record.budget.bytes,
            for_the_job=self.gradients.for_the_job,
            resident_bytes=graph.frame.resident_bytes,
            trained_bytes=graph.frame.trained_bytes,
            trained_sizes=list(graph.frame.trained_sizes),
            offload_to_host=program.offload_to == HOST,
            retained=program.setting.retained,
            notes=tuple(reports.graph_notes(graph)),
            plan=PlanRecord.model_construct(
                tiling=choice.variant.number, peak_bytes=graph.record.footprint.peak_bytes, steps=steps
            ),
            tilings=[
                record_of(lowered.at(graph.sizes).graph, lowered.tiles, trained_records(graph, lowered, fates))
                for lowered in program.every_tiling()
            ],
        )


def fates_of(graph: CompiledGraph, gradients: GradientHistory) -> dict[int, tuple[str, ...]]:
    """By the position of each trained argument, those of all the parameters that were passed there."""
    places = gradients.by_frame[graph.frame.key]
    return {
        position: names_of({fate for history in places.get(number, ()) for fate in history.fates})
        for number, position in enumerate(graph.frame.trained)
    }


def trained_records(
    graph: CompiledGraph, lowered: LoweredGraph, fates: dict[int, tuple[str, ...]]
) -> list[TrainedRecord]:
    lowering, sizes = lowered.lowering, graph.sizes
    return [
        TrainedRecord.model_construct(
            value=lowering.value_of[node],
            bytes=math.prod(sizes.shape(val(node))) * val(node).itemsize,
            fates=fates[position],
            released=position in graph.program.released,
        )
        for node in lowering.joint.graph.find_nodes(op="placeholder")
        if (position := aot.input_position(node)) is not None and position in fates
    ]


def gradient_records(stage: int, parameters: Iterable[ParameterHistory]) -> list[GradientsRecord]:
    sizes: Counter[tuple[str, ...]] = Counter()
    for history in parameters:
        sizes[names_of(history.fates)] += history.bytes
    return [GradientsRecord.model_construct(stage=stage, bytes=size, fates=fates) for fates, size in sizes.items()]


def stage_record(stage: Stage) -> StageRecord:
    forward, held, backward = map(math.ceil, stage.fixed[:3])
    return StageRecord(
        graph=stage.graph,
        forward_peak_bytes=forward,
        held_bytes=held,
        backward_peak_bytes=backward,
        left_bytes=math.ceil(stage.output_bytes + stage.gradient_bytes),
        retained=stage.retained,
    )
