"""A suite's rows are saved as JSON, with the code, the machine and the versions that measured them."""

import hashlib
import json
import platform
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]

MIB, GIB = 2**20, 2**30
ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "bench" / "results"
PRODUCT = ("remat", "passes")
# Two results belong in one page only if they agree on these. A commit that changes only docs or tests parts nothing.
CONDITIONS = ("source_hash", "machine", "versions", "small", "compiler")


@dataclass(frozen=True)
class Settings:
    """These are the command's flags, as a suite needs them."""

    folder: Path  # A suite may leave a picture here, beside its results.
    device: str = "cpu"
    small: bool = False
    compiler: str = "inductor"
    measurements: Path | None = None


@dataclass(frozen=True)
class Suite:
    """A suite measures some rows, and makes a Markdown table of them."""

    about: str
    measure: Callable[[Settings], list[Row]]
    table: Callable[[Sequence[Row]], str]
    device: str = "cpu"  # `all` runs the suite on this device.
    needs_measurements: bool = False


@contextmanager
def recording(name: str, rows: list[Row]) -> Iterator[Row]:
    """Add a row to fill in. A failure goes into the row, so that it does not cost the rest of a long run."""
    print(time.strftime("%X"), name, file=sys.stderr, flush=True)
    row: Row = {"name": name}
    rows.append(row)
    try:
        yield row
    except Exception as error:
        traceback.print_exc()
        row["error"] = f"{type(error).__name__}: {error}".splitlines()[0]
    else:
        if "budget_bytes" in row and row["peak_bytes"] > row["budget_bytes"]:
            row["error"] = "over the budget"


def has_errors(result: Row) -> bool:
    return any("error" in row for row in result["rows"])


def conditions(result: Row) -> list[Any]:
    return [result[key] for key in CONDITIONS]


def save(path: Path, result: Row) -> None:
    """Replace the file whole, so that it never holds rows of two runs or half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(result, indent=1) + "\n")
    partial.replace(path)


def load(folder: Path) -> dict[str, Row]:
    """Return each suite's saved result, by the suite's name."""
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def origin(settings: Settings) -> Row:
    """Return what a result records about where it comes from."""
    return {
        "commit": _commit(),
        "source_hash": _source_hash(),
        "machine": _machine(settings.device),
        "versions": _versions(),
        "small": settings.small,
        "compiler": settings.compiler,
    }


def _commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = git("status", "--porcelain", "--", *PRODUCT, "bench", ":!bench/results")
        return git("rev-parse", "--short", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _source_hash() -> str:
    paths = sorted(path for folder in PRODUCT for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def _machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"one thread of an {model[1] if model else platform.machine()}"


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in ("torch", "transformers", "trl"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
