"""These functions turn rows of results into Markdown tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bench.harness.results import GIB, MIB, Row

Format = Callable[[Any], str]
Columns = Mapping[str, tuple[str, Format]]  # Each key of a row has a heading and a format.

percent: Format = "{:.1%}".format
seconds: Format = "{:.1f}".format
ratio: Format = "{:.2f}".format
ratio_with_range: Format = "{median:.2f} ({low:.2f}-{high:.2f})".format_map


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / MIB:,.1f}"


def gibibytes(nbytes: int) -> str:
    return f"{nbytes / GIB:.2f}"


def rounding(error: float) -> str:
    return f"{error:.0e}" if error else "0"


def markdown(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    everything = [headings, ["---"] * len(headings), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |" for cells in everything)


def table_of(rows: Sequence[Row], title: str, columns: Columns) -> str:
    """Return a line for each row. A column that no row has is left out, and a failure is always shown."""
    everything: Columns = {"name": (title, str), **columns, "error": ("failure", str)}
    shown = {key: column for key, column in everything.items() if any(key in row for row in rows)}
    lines = ([render(row[key]) if key in row else "" for key, (_, render) in shown.items()] for row in rows)
    return markdown([heading for heading, _ in shown.values()], lines)
