"""The `capture` option: writes each graph as it is compiled, and how a step calls them once one has run."""

import math
from collections.abc import Hashable
from pathlib import Path
from weakref import WeakValueDictionary

from remat.plan.allot import Stage
from remat.runtime.transfers import HOST
from remat.serialize.graph_file import STEP_FILE, graph_path, record_of, write
from remat.serialize.schema import GraphFile, PlanRecord, StageRecord, StepFile
from remat.step import reports
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.observe import ObservedStep

RETAINED = "The captured step retained its graph. These plans are for one that does not, and peak lower."


def capturing(coordinator: Coordinator) -> Coordinator:
    """Has a coordinator's graphs and steps written out, if its options ask for that."""
    if coordinator.options.capture:
        capture = _Capture(coordinator.options.capture)
        coordinator.on_graph, coordinator.on_step = capture.graph, capture.step
    return coordinator


class _Capture:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.frames: list[Hashable] = []  # a graph that is compiled again keeps its frame's number
        self.written: WeakValueDictionary[int, CompiledGraph] = WeakValueDictionary()

    def graph(self, graph: CompiledGraph) -> None:
        if graph.frame.key not in self.frames:
            self.frames.append(graph.frame.key)
        self._write(self.frames.index(graph.frame.key), graph)

    def step(self, step: ObservedStep) -> None:
        frames = [graph.frame for graph in step.graphs]
        self.frames = [frame.key for frame in frames]
        for number, graph in enumerate(step.graphs):
            self._write(number, graph)
        trained = max(frame.trained_bytes for frame in frames)
        parameters = sum(graph.frame.parameter_bytes for graph in step.calls)
        record = StepFile(
            format="remat-step",
            version=1,
            budget_bytes=step.graphs[0].record.budget.bytes,
            peak_bytes=step.record().peak,
            resident_bytes=max(trained, parameters, *(frame.resident_bytes for frame in frames)),
            trained_bytes=trained,
            stages=list(map(_stage_record, step.stages)),
        )
        write(self.directory / STEP_FILE, record)

    def _write(self, number: int, graph: CompiledGraph) -> None:
        if self.written.get(number) is not graph:
            write(graph_path(self.directory, number), _graph_file(graph))
            (self.directory / STEP_FILE).unlink(missing_ok=True)  # it told of the graphs that were here before
            self.written[number] = graph


def _graph_file(graph: CompiledGraph) -> GraphFile:
    """With every tiling, since another budget may call for another."""
    program, choice = graph.program, graph.choice
    variants = list(dict.fromkeys([*graph.record.range.candidates.variants(), choice.variant]))
    steps = [(action.value, subject) for action, subject in choice.plan.schedule]
    return GraphFile.model_construct(
        format="remat-graph",
        version=1,
        name=graph.frame.name,
        device=program.device.name,
        budget_bytes=graph.record.budget.bytes,
        resident_bytes=graph.frame.resident_bytes,
        trained_bytes=graph.frame.trained_bytes,
        offload_to_host=program.offload_to == HOST,
        notes=(*reports.graph_notes(graph), *[RETAINED] * program.setting.retained),
        plan=PlanRecord.model_construct(
            tiling=variants.index(choice.variant), peak_bytes=graph.record.footprint.peak_bytes, steps=steps
        ),
        tilings=[record_of(variant.graph, variant.tiles) for variant in variants],
    )


def _stage_record(stage: Stage) -> StageRecord:
    forward, held, backward = map(math.ceil, stage.fixed[:3])
    return StageRecord(
        graph=stage.graph,
        forward_peak_bytes=forward,
        held_bytes=held,
        backward_peak_bytes=backward,
        left_bytes=math.ceil(stage.output_bytes + stage.gradient_bytes),
    )
