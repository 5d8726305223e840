"""This module plots each contender's peak against its step time."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness.results import MIB, Row

BLUE, GREEN, ORANGE, GREY = "#0072B2", "#009E73", "#D55E00", "#555555"
# A contender takes the label, colour and marker of the first entry that its name starts with.
STYLES = {
    "remat": ("remat", BLUE, "o"),
    "checkpoints": ("checkpoints", GREEN, "^"),
    "every second": ("checkpoints on every second layer", GREEN, "v"),
    "attention": ("checkpoints, attention saved", GREEN, "D"),
    "Inductor, checkpoints": ("Inductor with checkpoints", ORANGE, "^"),
    "Inductor at": ("Inductor with activation_memory_budget", ORANGE, "P"),
    "Inductor": ("Inductor", ORANGE, "s"),
    "uncompiled": ("uncompiled", GREY, "X"),
}


def draw(saved: Mapping[str, Row], path: Path) -> None:
    """Draw a panel for each workload's result."""
    figure = Figure(figsize=(4.4 * max(len(saved), 2), 4.6), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(1, len(saved), squeeze=False)[0], saved.items()):
        for row in result["rows"]:
            if "time_vs_peer" in row:
                label, colour, marker = next(style for start, style in STYLES.items() if row["name"].startswith(start))
                peak, ratios = row["peak_bytes"] / MIB, row["time_vs_peer"]
                axes.vlines(peak, ratios["low"], ratios["high"], color=colour, alpha=0.3)
                axes.plot(peak, ratios["median"], marker, color=colour, label=label, markersize=8)
        axes.set(title=name, xlabel="measured peak, MiB", ylabel="step time / checkpointing's", xlim=(0, None))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles = {label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Lower left is better. Measured on {result['machine']}.", fontsize="medium", color=GREY)
    figure.savefig(path, dpi=130)
