"""Rows of results, as a table on the terminal and as JSON that says where they were measured."""

import json
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Row = dict[str, Any]

MIB = 2**20
RESULTS = Path(__file__).parents[1] / "results"
TABLE_WIDTH = 200  # Wide enough that a log file gets whole cells.


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / MIB:,.1f}"


def _ratio(ratio: dict[str, float]) -> str:
    return "{median:.2f} ({low:.2f}-{high:.2f})".format(**ratio)


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("", str),
    "budget_bytes": ("budget\nMiB", _mebibytes),
    "peak_bytes": ("peak\nMiB", _mebibytes),
    "predicted_bytes": ("predicted\nMiB", _mebibytes),
    "offline_bytes": ("offline\nMiB", _mebibytes),
    "same_plan": ("captured graph\ngives its plan", str),
    "resident_bytes": ("resident memory\ngrows, MiB", _mebibytes),
    "extra_flops": ("extra\nFLOPs", "{:.1%}".format),
    "short_extra_flops": ("extra FLOPs\nof a short row", "{:.1%}".format),
    "gradient_error": ("gradient\nerror", "{:.1e}".format),
    "loss_error": ("loss\nerror", "{:.1e}".format),
    "compilations": ("compilations", str),
    "first_step_seconds": ("first\nstep, s", "{:.1f}".format),
    "first_waits_seconds": ("first two\nwaits, s", "{:.1f}".format),
    "later_waits_seconds": ("later\nwaits, s", "{:.1f}".format),
    "step_seconds": ("step, s", "{:.3f}".format),
    "cpu_seconds": ("CPU time, s", "{:.1f}".format),
    "cpu_time_vs_peer": ("CPU time /\npeer's", "{:.2f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "time_vs_inductor": ("time /\ninductor's", _ratio),
    "time_vs_peer": ("time /\npeer's", _ratio),
    "peer": ("peer", str),
    "error": ("error", str),
}


@contextmanager
def recording(name: str, rows: list[Row]) -> Iterator[Row]:
    """Add a row to fill in. A failure goes into the row, so that it does not cost the rest of a long run."""
    progress = Console(stderr=True, log_path=False)
    progress.log(Text(name))
    row: Row = {"name": name}
    rows.append(row)
    try:
        yield row
    except Exception as error:
        progress.print_exception(max_frames=6)
        row["error"] = f"{type(error).__name__}: {error}".splitlines()[0]
    else:
        if "budget_bytes" in row and row["peak_bytes"] > row["budget_bytes"]:
            row["error"] = "over the budget"


def show(title: str, rows: Sequence[Row]) -> None:
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in rows)}
    table = Table(title=title, box=box.SIMPLE_HEAD)
    for key, (heading, _) in columns.items():
        table.add_column(heading, justify="left" if key in ("name", "peer", "error") else "right")
    for row in rows:
        table.add_row(*(Text(render(row[key]) if key in row else "") for key, (_, render) in columns.items()))
    Console(width=TABLE_WIDTH).print(table)


def save(path: Path, rows: Sequence[Row], device: str) -> None:
    """Merge rows by name into the file's, unless those come from another machine or other versions."""
    here = setting(device)
    earlier = json.loads(path.read_text()) if path.exists() else {}
    kept = earlier["rows"] if here.items() <= earlier.items() else []
    merged = {row["name"]: row for row in (*kept, *rows)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**here, "rows": list(merged.values())}, indent=1) + "\n")


def setting(device: str) -> Row:
    return {"machine": _machine(device), "versions": _versions()}


def _machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, one thread"


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in ("torch", "transformers")}}
