"""Plot the saved results of `compare`: peak against step time and against FLOPs."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from bench.harness.results import MIB, Row
from bench.workloads.models import WORKLOADS

HEADLINE_WORKLOADS = ("llama", "bert", "resnet", "llama_1b")
PANEL_INCHES = (4.4, 3.6)


class Series(NamedTuple):
    """How a kind of contender is drawn."""

    label: str
    colour: str
    marker: str
    filled: bool = True


SERIES = {
    "remat": Series("remat", "#0072B2", "o"),
    "remat-lazy": Series("remat, with lazy outputs", "#0072B2", "P"),
    "remat-loss": Series("remat, returning only the loss", "#0072B2", "*"),
    "remat-offload": Series("remat with offload", "#56B4E9", "o", filled=False),
    "inductor": Series("Inductor, by activation_memory_budget", "#D55E00", "s"),
    "blocks": Series("checkpointed blocks, compiled", "#009E73", "^"),
    "blocks-eager": Series("checkpointed blocks, eager", "#009E73", "^", filled=False),
    "selective": Series("selective checkpointing", "#CC79A7", "D"),
    "chunked": Series("blocks and a loss chunked by hand", "#E69F00", "v"),
    "eager": Series("eager", "#555555", "X"),
}


def plot_all(results: Path, images: Path) -> Iterator[Path]:
    """Write a plot for each workload of each device, and a headline plot for each device. Yields their paths."""
    for device in ("cpu", "cuda"):
        paths = {name: results / device / f"{name}.json" for name in WORKLOADS}
        saved = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
        suffix = "" if device == "cpu" else f"-{device}"
        for name in saved:
            yield _draw([(name, _time), (name, _flops)], saved, images / f"{name}{suffix}.png")
        if headline := [(name, _time) for name in HEADLINE_WORKLOADS if name in saved]:
            yield _draw(headline, saved, images / f"headline{suffix}.png")


def _draw(panels: Sequence[tuple[str, Callable[..., None]]], saved: dict[str, Row], path: Path) -> Path:
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * max(len(panels), 2), height + 1), layout="constrained")
    for axes, (name, draw_series) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
        _panel(axes, name, saved[name]["rows"], draw_series)
    handles = {label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=3, frameon=False)
    setting = saved[panels[0][0]]
    caption = f"Lower left is better. {setting['machine']}; torch {setting['versions']['torch']}"
    figure.suptitle(caption, fontsize="medium", color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    return path


def _panel(axes: Axes, title: str, rows: Sequence[Row], draw_series: Callable[..., None]) -> None:
    for kind, series in SERIES.items():
        points = [row for row in rows if row.get("kind") == kind and "time_vs_inductor" in row]
        if points:
            # Stock budgets stay in the order of their setting, which shows where a tighter one raises the peak.
            ordered = points if kind == "inductor" else sorted(points, key=lambda row: row["peak_bytes"])
            draw_series(axes, [row["peak_bytes"] / MIB for row in ordered], ordered, _style(series))
    axes.set(title=title, xlabel="measured peak, MiB", xlim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _style(series: Series) -> dict[str, object]:
    face = series.colour if series.filled else "white"
    return {"label": series.label, "color": series.colour, "marker": series.marker, "mfc": face, "markersize": 7}


def _time(axes: Axes, peaks: Sequence[float], rows: Sequence[Row], style: dict[str, object]) -> None:
    median, low, high = ([row["time_vs_inductor"][key] for row in rows] for key in ("median", "low", "high"))
    axes.vlines(peaks, low, high, color=style["color"], alpha=0.3)
    axes.plot(peaks, median, **style)
    axes.set_ylabel("step time / stock Inductor's")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.2f}"))


def _flops(axes: Axes, peaks: Sequence[float], rows: Sequence[Row], style: dict[str, object]) -> None:
    axes.plot(peaks, [row.get("extra_flops", 0) for row in rows], **style)
    axes.set_ylabel("FLOPs on top of eager's")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
