"""Finds and reads a Hugging Face model's config on this machine. This needs no torch."""

import json
import re
from pathlib import Path
from typing import Any

from remat.errors import RematError
from remat.serialize.graph_file import files_in

CONFIG_FILE = "config.json"
# Only this much of a file is read. That covers any config, while a graph file may be a hundred times as large.
HEAD_BYTES = 2**22


def config_file(path: Path) -> Path:
    return path / CONFIG_FILE if path.is_dir() else path


def is_config(path: Path) -> bool:
    """Tell a config, even one with a syntax error, from a graph file, and a model's folder from a folder of graphs."""
    if not (file := config_file(path)).is_file() or any(graph.exists() for graph in files_in(path)):
        return False
    head = _bytes_of(file)
    return bool(re.search(r"""["']model_type["']\s*:""", head.decode(json.detect_encoding(head), "replace")))


def read_config(path: Path) -> dict[str, Any]:
    file = config_file(path)
    try:
        settings = json.loads(_bytes_of(file))
    except json.JSONDecodeError as error:
        raise RematError(f"{file} is not JSON, at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except UnicodeDecodeError:
        raise RematError(f"{file} is not a config: it is not text in UTF-8 or UTF-16.") from None
    if not isinstance(settings, dict) or "model_type" not in settings:
        raise RematError(f'{file} is not a model\'s config: it has no "model_type".')
    return settings


def _bytes_of(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(HEAD_BYTES)
    except OSError as error:
        raise RematError(f"cannot read {file}: {error.strerror}.") from None
