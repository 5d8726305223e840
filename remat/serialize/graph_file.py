"""Reads and writes graph files, and converts between their records and the planner's graph."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from remat.errors import RematError
from remat.files import write_atomically
from remat.plan.graph import Graph, Kind, Op, Override, Unit, Value
from remat.serialize import schema
from remat.serialize.schema import Header, OpRecord, Record, TilingRecord, ValueRecord
from remat.units import size_text

STEP_FILE = "step.json"
ATTRIBUTES = {"wish": "override"}  # the planner's names for fields, where they differ from the file's
Model = TypeVar("Model", bound=BaseModel)


def graph_path(directory: Path, number: int) -> Path:
    return directory / f"graph-{number}.json"


def graphs_in(directory: Path) -> list[Path]:
    return sorted(directory.glob("graph-*.json"), key=lambda path: (len(path.name), path.name))


def files_in(directory: Path) -> list[Path]:
    """Those that a capture may replace, and an analysis may read."""
    return [directory / STEP_FILE, *graphs_in(directory)] if os.path.isdir(directory) else []


def write(path: Path, record: Record) -> None:
    write_atomically(path, record.model_dump_json(exclude_defaults=True) + "\n")


def read(path: Path, model: type[Model]) -> Model:
    try:
        if path.stat().st_size > schema.MOST_FILE_BYTES:
            raise RematError(f"{path} is over the limit of {size_text(schema.MOST_FILE_BYTES)} for a graph file.")
        if not path.is_file():
            raise RematError(f"{path} is not a regular file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RematError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise RematError(f"{path} is not a graph file: it is not UTF-8 text.") from None
    version = _parsed(path, text, Header).version
    if version > schema.VERSION:
        raise RematError(f"{path} is of version {version}, and this remat reads up to {schema.VERSION}. Upgrade remat.")
    return _parsed(path, text, model)


def _parsed(path: Path, text: str, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    if fault["type"] == "json_invalid":
        raise RematError(f"{path} is truncated, or is not JSON: {fault['ctx']['error']}.")
    place, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
    what = "is not a graph file, as the `capture` option writes them" if model is Header else "is damaged"
    raise RematError(f"{path} {what}: {place + ': ' if place else ''}{message}.")


def _fields(source: object, record: type[Record]) -> dict[str, Any]:
    return {name: getattr(source, ATTRIBUTES.get(name, name)) for name in record.model_fields}


def record_of(graph: Graph, tiles: tuple[str, ...]) -> TilingRecord:
    """A value that is computed inside its users takes no memory. Its entry is left blank, to keep the numbering."""
    blank = Value("", 0)
    stored = [
        v if i in graph.producer or v.kind is Kind.INPUT or v.offloadable else blank for i, v in enumerate(graph.values)
    ]
    return TilingRecord.model_construct(
        tiles=tiles,
        offload_seconds_per_byte=graph.offload_seconds_per_byte,
        values=[ValueRecord.model_construct(**_fields(value, ValueRecord)) for value in stored],
        ops=[OpRecord.model_construct(**_fields(op, OpRecord)) for op in graph.ops],
    )


def _value_of(record: ValueRecord) -> Value:
    override = Override(record.wish) if record.wish else None
    return Value(**record.model_dump(exclude={"kind", "wish"}), kind=Kind(record.kind), override=override)


def graph_of(record: TilingRecord) -> Graph:
    ops = (replace(Op(**vars(op)), unit=Unit(op.unit)) for op in record.ops)
    return Graph(tuple(map(_value_of, record.values)), tuple(ops), record.offload_seconds_per_byte)
