"""Keeps traces on disk, so that a second question about the same model and sizes does not trace again.

A tiling is stored as the same record as in a graph file, but an entry is not a folder of graph files. Those hold the
plans and notes for one budget and loop, while a trace has no plan and serves any budget, loop and number of cards. An
entry is also one file, so that one key and one checksum cover all of it.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from remat.adapter.caches import settings_of_torch, store
from remat.offline.step import TracedTiling
from remat.offline.trace import Obstacles, Outline, Trace
from remat.plan.candidates import Variant, are_alike
from remat.plan.cost.devices import Device
from remat.plan.graph import Op
from remat.serialize.graph_file import graph_of, record_of
from remat.serialize.schema import TilingRecord

# Environment variables that start with one of these can change what the libraries trace.
LIBRARIES_VARIABLES = ("TORCH", "PYTORCH", "TRANSFORMERS", "HF_", "USE_", "BNB_")
TRACED_LIBRARIES = ("transformers", "peft", "bitsandbytes")


class _Finer(NamedTuple):
    """A tiling that differs from the one before only in the numbers of its tiles."""

    tiles: tuple[str, ...]
    loops: dict[int, Op]  # Each loop replaces the op with this index.


class _Alike(NamedTuple):
    """A run of tilings that differ only in the numbers of their tiles. Only the first is stored whole."""

    first: TilingRecord
    retained: bool
    others: list[_Finer]


class _Entry(NamedTuple):
    outline: Outline
    tilings: list[list[_Alike]]  # Each graph has one list.
    obstacles: list[Obstacles]


_ENTRY = TypeAdapter(_Entry)


def cached(question: str, device: Device, trace: Callable[[], Trace]) -> Trace:
    """Return the trace that is kept for a question, or else call `trace` and keep its result.

    `question` names the model and all else that the graphs depend on.
    """
    if not (kept := store()):
        return trace()
    dump, question = partial(_ENTRY.dump_json, exclude_defaults=True), repr((question, _surroundings()))
    entry = kept.result("trace", question, lambda: _entry_of(trace()), dump, _ENTRY.validate_json)
    tilings = [dict(enumerate(_unpacked(packed))) for packed in entry.tilings]
    return Trace(entry.outline, device, lambda graph, number: tilings[graph].get(number), entry.obstacles.__getitem__)


def _surroundings() -> object:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(LIBRARIES_VARIABLES))
    return sys.version, _installed(), list(map(_edits_of, TRACED_LIBRARIES)), variables, settings_of_torch()


@cache
def _installed() -> list[tuple[str, str]]:
    """Return every package with its version, since transformers chooses its kernels by which are installed."""
    return sorted({(str(found["Name"]), str(found["Version"])) for found in (d.metadata for d in distributions())})


def _edits_of(library: str) -> list[tuple[str, int, int]]:
    """Return each of a library's files with its size and when it was last written.

    An edit to a checkout leaves the library's version as it was.
    """
    spec = find_spec(library)
    folders = spec.submodule_search_locations if spec else None
    files = (file for folder in folders or () for file in Path(folder).rglob("*.py"))
    return sorted((str(file), status.st_size, status.st_mtime_ns) for file in files for status in [file.stat()])


def _entry_of(trace: Trace) -> _Entry:
    graphs = trace.step(None).graphs
    return _Entry(trace.outline, [_packed(g.tilings()) for g in graphs.values()], list(map(trace.obstacles, graphs)))


def _packed(tilings: Sequence[TracedTiling]) -> list[_Alike]:
    packed: list[_Alike] = []
    for before, (kept, trained) in zip([None, *tilings], tilings):
        if before and are_alike(before.kept.graph, kept.graph):
            packed[-1].others.append(_Finer(kept.tiles, {n: op for n, op in enumerate(kept.graph.ops) if op.body}))
        else:
            packed.append(_Alike(record_of(kept.graph, kept.tiles, list(trained)), kept.graph.retained, []))
    return packed


def _unpacked(packed: Sequence[_Alike]) -> Iterator[TracedTiling]:
    numbers = count()
    for first, retained, others in packed:
        graph = replace(graph_of(first), retained=retained)
        for tiles, loops in (_Finer(first.tiles, {}), *others):
            ops = tuple(loops.get(index, op) for index, op in enumerate(graph.ops))
            yield TracedTiling(Variant(replace(graph, ops=ops), tiles, next(numbers)), first.trained)
