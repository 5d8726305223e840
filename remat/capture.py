"""The `capture` option: writes each graph as it is compiled, and how a step calls them once one has run."""

import math
from collections.abc import Hashable
from pathlib import Path
from weakref import WeakValueDictionary

from remat.plan.allot import Stage
from remat.runtime.transfers import HOST
from remat.serialize.graph_file import STEP_FILE, graph_path, record_of, write
from remat.serialize.schema import GraphFile, PlanRecord, StageRecord, StepFile
from remat.step.compiled import CompiledGraph
from remat.step.sharing import KnownStep


class Capture:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.places: list[Hashable] = []  # a graph that is compiled again keeps its number
        self.written: WeakValueDictionary[int, CompiledGraph] = WeakValueDictionary()

    def graph(self, graph: CompiledGraph) -> None:
        if graph.place not in self.places:
            self.places.append(graph.place)
        self._write(self.places.index(graph.place), graph)

    def step(self, step: KnownStep) -> None:
        graphs = step.graphs
        self.places = [graph.place for graph in graphs]
        for number, graph in enumerate(graphs):
            self._write(number, graph)
        numbers: dict[Hashable, int] = {graph: number for number, graph in enumerate(graphs)}
        trained = max(graph.trained_bytes for graph in graphs)
        parameters = sum(graph.parameter_bytes for graph in step.calls)
        record = StepFile(
            format="remat-step",
            version=1,
            budget_bytes=graphs[0].budget,
            peak_bytes=step.peak(),
            resident_bytes=max(trained, parameters, *(graph.resident_bytes for graph in graphs)),
            trained_bytes=trained,
            stages=[_stage_record(stage, numbers.get(stage.graph)) for stage in step.stages],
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
    variants = list(dict.fromkeys([*program.variants(choice.sizes), choice.variant]))
    steps = [(action.value, subject) for action, subject in choice.plan.schedule]
    return GraphFile.model_construct(
        format="remat-graph",
        version=1,
        name=graph.name,
        device=program.device.name,
        budget_bytes=graph.budget,
        resident_bytes=graph.resident_bytes,
        trained_bytes=graph.trained_bytes,
        offload_to_host=program.offload_to == HOST,
        notes=tuple(note for note in graph.report(at_latest_sizes=False).notes if not note.startswith("Tiled ")),
        plan=PlanRecord.model_construct(
            tiling=variants.index(choice.variant), peak_bytes=graph.footprint.peak_bytes, steps=steps
        ),
        tilings=[record_of(variant.graph(choice.sizes), variant.tiles) for variant in variants],
    )


def _stage_record(stage: Stage, number: int | None) -> StageRecord:
    forward, held, backward = map(math.ceil, stage.fixed[:3])
    return StageRecord(
        graph=number,
        forward_peak_bytes=forward,
        held_bytes=held,
        backward_peak_bytes=backward,
        left_bytes=math.ceil(stage.output_bytes + stage.gradient_bytes),
        waiting_bytes=math.ceil(stage.waiting_bytes),
    )
