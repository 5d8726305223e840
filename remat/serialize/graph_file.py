"""Names and writes graph files, and converts between their records and the planner's graph."""

import os
from collections.abc import Iterable, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from remat.plan.graph import Graph, Kind, Op, Override, Unit, Value, Work
from remat.plan.memory.gradients import GradientUse
from remat.serialize.schema import KernelRecord, OpRecord, Record, TilingRecord, TrainedRecord, ValueRecord
from remat.util.files import write_atomically

STEP_FILE = "step.json"
ATTRIBUTES = {"wish": "override"}  # The planner has other names than the file for these fields.
USES_BY_NAME = {
    "kept": GradientUse.KEPT,
    "added": GradientUse.ADDED,
    "consumed": GradientUse.CONSUMED,
    "buffered": GradientUse.BUFFERED,
}


def graph_path(directory: Path, number: int) -> Path:
    return directory / f"graph-{number}.json"


def graphs_in(directory: Path) -> list[Path]:
    return sorted(directory.glob("graph-*.json"), key=lambda path: (len(path.name), path.name))


def files_in(directory: Path) -> list[Path]:
    """Return the paths in a folder that a capture may replace and an analysis may read."""
    return [directory / STEP_FILE, *graphs_in(directory)] if os.path.isdir(directory) else []


def write(path: Path, record: Record) -> None:
    write_atomically(path, record.model_dump_json(exclude_defaults=True) + "\n")


def _fields(source: object, record: type[Record]) -> dict[str, Any]:
    return {name: getattr(source, ATTRIBUTES.get(name, name)) for name in record.model_fields}


def names_of(uses: Set[GradientUse]) -> tuple[str, ...]:
    return tuple(name for name, use in USES_BY_NAME.items() if use in uses)


def uses_named(names: Iterable[str]) -> frozenset[GradientUse]:
    return frozenset(map(USES_BY_NAME.__getitem__, names))


def record_of(graph: Graph, tiles: tuple[str, ...], trained: list[TrainedRecord]) -> TilingRecord:
    """Return a graph as a graph file stores it.

    A value that is computed inside its users takes no memory. Its entry is left blank, to keep the numbering.
    """
    blank = Value("", 0)
    stored = [
        v if i in graph.producer or v.kind is Kind.INPUT or v.offloadable else blank for i, v in enumerate(graph.values)
    ]
    return TilingRecord.model_construct(
        tiles=tiles,
        offload_seconds_per_byte=graph.offload_seconds_per_byte,
        values=[ValueRecord.model_construct(**_fields(value, ValueRecord)) for value in stored],
        ops=[OpRecord.model_construct(**_fields(op, OpRecord)) for op in graph.ops],
        kernels=[
            KernelRecord.model_construct(op=index, **work._asdict())
            for index, op in enumerate(graph.ops)
            for work in op.body
        ],
        trained=trained,
    )


def _value_of(record: ValueRecord) -> Value:
    override = Override(record.wish) if record.wish else None
    return Value(**record.model_dump(exclude={"kind", "wish"}), kind=Kind(record.kind), override=override)


def graph_of(record: TilingRecord) -> Graph:
    bodies: list[list[Work]] = [[] for _ in record.ops]
    for kernel in record.kernels:
        bodies[kernel.op].append(Work(**kernel.model_dump(exclude={"op", "unit"}), unit=Unit(kernel.unit)))
    ops = (replace(Op(**vars(op)), unit=Unit(op.unit), body=tuple(body)) for op, body in zip(record.ops, bodies))
    return Graph(tuple(map(_value_of, record.values)), tuple(ops), record.offload_seconds_per_byte)
