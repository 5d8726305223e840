"""This module writes saved results into the docs, between `<!-- figures: NAME -->` and `<!-- end of figures -->`.

A name is a suite's, or one of `headline`, `plot` and `origin`. Several names may share one pair of markers.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from bench.catalog import SUITES
from bench.harness import tables
from bench.harness.results import Row, load
from bench.suites import analyze, trainers

PAGES = ("README.md", "docs/benchmarks.md")
MARKED = re.compile(r"(<!-- figures: ([\w ]+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
PLOTTED = ("llama", "bert", "resnet")
HEADLINE = {"smollm_long": trainers.LONG_ROWS, "smollm": trainers.SHORT_ROWS}
HEADLINE_KEYS = ("cpu_seconds", "time_vs_peer", "peak_bytes", "resident_bytes")


def filled(text: str, saved: Mapping[str, Row]) -> str:
    """Return the page with what the results give between its markers. A suite with no results gives nothing."""

    def fill(match: re.Match[str]) -> str:
        body = "\n\n".join(filter(None, (_figures(name, saved) for name in match[2].split())))
        return match[1] + (f"\n{body}\n\n" if body else "") + match[3]

    return MARKED.sub(fill, text)


def write(folder: Path, root: Path) -> None:
    """Write the tables and pictures of the results in a folder into the checkout at `root`."""
    saved, images = load(folder), root / "docs" / "img"
    for page in PAGES:
        (root / page).write_text(filled((root / page).read_text(), saved))
    images.mkdir(exist_ok=True)
    if plotted := {name: saved[name] for name in PLOTTED if name in saved}:
        from bench.harness.plot import draw  # Only plotting needs matplotlib.

        draw(plotted, images / "headline.png")
    if (folder / analyze.PICTURE).exists():
        shutil.copyfile(folder / analyze.PICTURE, images / analyze.PICTURE)


def _figures(name: str, saved: Mapping[str, Row]) -> str:
    if name == "headline":
        return _headline(saved)
    if name == "origin":
        return _origin(saved)
    if name == "plot":
        return "![Peak against step time](img/headline.png)" if any(each in saved for each in PLOTTED) else ""
    suite = SUITES[name]
    return suite.table(saved[name]["rows"]) if name in saved else ""


def _headline(saved: Mapping[str, Row]) -> str:
    rows = [
        row | {"name": "" if number else job.title, "run": row["name"]}
        for name, job in HEADLINE.items()
        if name in saved
        for number, row in enumerate(saved[name]["rows"])
    ]
    columns = {"run": ("", str), **{key: trainers.COLUMNS[key] for key in HEADLINE_KEYS}}
    return (
        tables.table_of(rows, "SmolLM2-135M with LoRA, measured on a CPU, compiling included", columns) if rows else ""
    )


def _origin(saved: Mapping[str, Row]) -> str:
    """Return a line for each commit and machine, so that results of different ones cannot pass for one run."""
    groups = defaultdict(list)
    for name, result in saved.items():
        versions = ", ".join(f"{package} {version}" for package, version in result["versions"].items())
        groups[f"`{result['commit']}`", result["machine"], versions].append(name)
    lines = [
        [
            *group,
            ", ".join(f"`{name}`" for name in names) if len(groups) > 1 else "all",
            f"{sum(saved[name]['cpu_seconds'] for name in names) / 60:.0f}",
        ]
        for group, names in groups.items()
    ]
    return tables.markdown(["commit", "machine", "versions", "suites", "CPU minutes"], lines) if lines else ""
