"""Writes a traced step and its plans as graph files, as the `capture` option does in a live run."""

from pathlib import Path

from remat.capture import stage_record
from remat.offline.planning import Planning
from remat.offline.step import Fates, Tiling
from remat.serialize.graph_file import STEP_FILE, graph_path, names_of, record_of, write
from remat.serialize.schema import VERSION, GraphFile, PlanRecord, StepFile, TilingRecord


def save(planning: Planning, directory: Path, offload_to_host: bool) -> None:
    step, fates, (choices, budget), (peak, own) = planning.step, planning.fates, planning.selected, planning.peaks()
    job = {
        "version": VERSION,
        "budget_bytes": budget.bytes,
        "for_the_job": fates.for_the_job,
        "resident_bytes": step.resident_bytes,
        "trained_bytes": planning.occupancy.trained_bytes,
        "trained_sizes": [tuple(parameter) for parameter in step.trained],
    }
    for number, graph in step.graphs.items():
        variant, plan = choice = choices[number]
        steps = [(action.value, subject) for action, subject in plan.schedule]
        record = GraphFile.model_construct(
            format="remat-graph",
            name=graph.name,
            device=graph.device.name,
            offload_to_host=offload_to_host,
            retained=variant.graph.retained,
            notes=tuple(graph.notes(choice, fates, wants_tiles=True)[0]),
            plan=PlanRecord.model_construct(tiling=variant.number, peak_bytes=own[number], steps=steps),
            tilings=[_tiling_record(tiling, fates) for tiling in graph.tilings()],
            **job,  # type: ignore[arg-type]
        )
        write(graph_path(directory, number), record)
    gradients = [record.model_copy(update={"fates": names_of(fates.of(record.fates))}) for record in step.gradients]
    stages = list(map(stage_record, step.kept_stages))
    whole = StepFile(format="remat-step", peak_bytes=peak, stages=stages, gradients=gradients, **job)  # type: ignore[arg-type]
    write(directory / STEP_FILE, whole)


def _tiling_record(tiling: Tiling, fates: Fates) -> TilingRecord:
    trained = [
        record.model_copy(update={"fates": names_of(fates.of(record.fates)), "released": fates.release(record.fates)})
        for record in tiling.trained
    ]
    return record_of(tiling.kept.graph, tiling.kept.tiles, trained)
