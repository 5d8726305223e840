"""Writes a traced step and its plans as graph files, as the `capture` option does in a live run."""

from functools import partial
from pathlib import Path

from remat.offline.planning import Planning
from remat.offline.step import GradientPolicy, PlainGraph
from remat.serialize.graph_file import names_of, record_of
from remat.serialize.schema import TilingRecord
from remat.serialize.writing import StoredGraph, StoredJob, StoredStep, write_step


def save(planning: Planning, directory: Path, offload_to_host: bool) -> None:
    step, policy, (choices, _, limit) = planning.step, planning.policy, planning.selected
    trained = [(parameter.elements, parameter.itemsize) for parameter in step.trained]
    job = StoredJob(limit.bytes, policy.for_the_job, step.resident_bytes, planning.occupancy.trained_bytes, trained)
    graphs = {}
    for number, graph in step.graphs.items():
        choice = next(choice for index, choice in choices.items() if step.kept_stages[index].graph == number)
        notes, retained = graph.notes(choice, policy, wants_tiles=True)[0], choice.variant.graph.retained
        tilings = partial(_tiling_records, graph, policy)
        graphs[number] = StoredGraph(graph.name, graph.device.name, offload_to_host, retained, notes, tilings)
    plans = {index: (variant.number, plan) for index, (variant, plan) in choices.items()}
    gradients = [record.model_copy(update={"fates": names_of(policy.uses(record.fates))}) for record in step.gradients]
    write_step(directory, StoredStep(job, graphs, step.kept_stages, step.order, plans, planning.peaks()[0], gradients))


def _tiling_records(graph: PlainGraph, policy: GradientPolicy) -> list[TilingRecord]:
    records = []
    for tiling in graph.tilings():
        trained = [
            each.model_copy(
                update={"fates": names_of(policy.uses(each.fates)), "released": policy.releases(each.fates)}
            )
            for each in tiling.trained
        ]
        records.append(record_of(tiling.kept.graph, tiling.kept.tiles, trained))
    return records
