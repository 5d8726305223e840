"""Keeps traces on disk, so that a second question about the same model and sizes does not trace again."""

import gzip
import hashlib
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from remat.adapter.caches import cache_directory, settings_of_torch
from remat.offline.step import Tiling
from remat.offline.trace import Obstacles, Outline, Trace
from remat.plan.devices import Device
from remat.plan.graph import Op
from remat.plan.select import Variant, are_alike

LIBRARIES_VARIABLES = ("TORCH", "PYTORCH", "TRANSFORMERS", "HF_", "USE_", "BNB_")  # how their names start
LARGEST_ENTRY = 2**30  # bytes of JSON, far more than a model with a hundred layers has


class _Finer(NamedTuple):
    """A tiling that differs from the one before only in the numbers of its tiles."""

    tiles: tuple[str, ...]
    loops: dict[int, Op]  # by their indices among the ops


class _Entry(NamedTuple):
    outline: Outline
    tilings: list[list[tuple[Tiling, list[_Finer]]]]  # for each graph
    obstacles: list[Obstacles]


_ENTRY = TypeAdapter(_Entry)


def cached(question: str, device: Device, trace: Callable[[], Trace]) -> Trace:
    """`question` names the model and all else that the graphs depend on. `trace` runs only if none is kept."""
    if (directory := cache_directory()) is None:
        return trace()
    key = hashlib.sha256(repr((question, _surroundings())).encode()).hexdigest()
    path = directory / "remat" / f"trace-{key}.json.gz"
    if not (entry := _read(path, key.encode())):
        _write(path, key.encode(), entry := _entry_of(trace()))
    tilings = [dict(enumerate(_unpacked(packed))) for packed in entry.tilings]
    return Trace(entry.outline, device, lambda graph, number: tilings[graph].get(number), entry.obstacles.__getitem__)


def _surroundings() -> object:
    from remat.adapter.inductor import SOURCE_DIGEST

    variables = sorted(item for item in os.environ.items() if item[0].startswith(LIBRARIES_VARIABLES))
    return SOURCE_DIGEST, sys.version, _installed(), variables, settings_of_torch()


@cache
def _installed() -> list[tuple[str, str]]:
    """All packages, since transformers chooses its kernels by which are there."""
    return sorted({(str(found["Name"]), str(found["Version"])) for found in (d.metadata for d in distributions())})


def _read(path: Path, key: bytes) -> _Entry | None:
    """A file starts with its key, so a foreign one is noticed. gzip's checksum notices one damaged or half written."""
    with suppress(OSError, EOFError, zlib.error, ValueError), gzip.open(path) as file:
        if file.read(len(key)) == key and len(text := file.read(LARGEST_ENTRY)) < LARGEST_ENTRY:
            return _ENTRY.validate_json(text)
    return None


def _write(path: Path, key: bytes, entry: _Entry) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(key + _ENTRY.dump_json(entry, exclude_defaults=True), compresslevel=1))
    except OSError as error:
        warnings.warn(f"The trace cannot be kept in {path.parent} for later questions: {error.strerror}.", stacklevel=1)


def _entry_of(trace: Trace) -> _Entry:
    graphs = trace.step(None).graphs
    return _Entry(trace.outline, [_packed(g.tilings()) for g in graphs.values()], list(map(trace.obstacles, graphs)))


def _packed(tilings: Sequence[Tiling]) -> list[tuple[Tiling, list[_Finer]]]:
    packed: list[tuple[Tiling, list[_Finer]]] = []
    for tiling in tilings:
        graph = tiling.kept.graph
        if packed and are_alike(packed[-1][0].kept.graph, graph):
            packed[-1][1].append(_Finer(tiling.kept.tiles, {n: op for n, op in enumerate(graph.ops) if op.body}))
        else:
            packed.append((tiling, []))
    return packed


def _unpacked(packed: Sequence[tuple[Tiling, list[_Finer]]]) -> Iterator[Tiling]:
    for first, others in packed:
        yield first
        graph = first.kept.graph
        for number, (tiles, loops) in enumerate(others, first.kept.number + 1):
            ops = tuple(loops.get(index, op) for index, op in enumerate(graph.ops))
            yield first._replace(kept=Variant(replace(graph, ops=ops), tiles, number))
