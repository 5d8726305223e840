"""The geometry of the page's charts, in the units of their SVG."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from remat.reporting.model import GraphReport, Outcome, PyTorchPlan
from remat.reporting.summary import Point
from remat.reporting.timeline import KINDS, MemoryByKind, memory_by_kind
from remat.util.units import UNITS, peak_text, seconds_text, size_text

WIDTH, HEIGHT = 460, 200  # This is the size of the area inside the axes.
HEADROOM = 1.1  # An axis ends this far over the highest point, to leave room for that point's label.
RIGHT_MARGIN = 1.04  # This keeps the last point of the frontier off the edge.
# An axis is at least this many intervals long. Ticks are as sparse as that allows, so that labels do not collide.
LEAST_INTERVALS = 2.5
# Axes are at least this long, so that nothing divides by 0 when there is nothing to show.
LEAST_SECONDS, LEAST_EXTRA_TIME = 1e-9, 0.01
FAR_ABOVE = 1.5  # A budget beyond this many times the highest peak is not drawn, as it would flatten the chart.


class ChartPoint(NamedTuple):
    x: float
    y: float
    label: str
    style: str = ""


@dataclass
class Chart:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    # Each area is a kind of memory and its polygon. They are drawn in order.
    areas: list[tuple[str, str]] = field(default_factory=list)
    line: str = ""
    bound: str = ""  # This is the line of the lower bound on the extra time.
    marks: list[ChartPoint] = field(default_factory=list)
    budget: ChartPoint | None = None
    backward_x: float = 0  # The backward begins here.


def _round_values(top: float) -> list[float]:
    power = 10 ** math.floor(math.log10(top / LEAST_INTERVALS))
    interval = next(factor * power for factor in (5, 2, 1) if factor * power <= top / LEAST_INTERVALS or factor == 1)
    return [interval * count for count in range(int(top / interval) + 1)]


def _size_ticks(top: float) -> list[tuple[float, str]]:
    """Return each tick of an axis of sizes as a share of `top`, with its label."""
    unit, scale = next((found for found in UNITS if top >= 2 * found[1]), ("B", 1))
    return [(value * scale / top, f"{value:g} {unit}" if value else "0") for value in _round_values(top / scale)]


def _points(xs: np.ndarray | list[float], ys: np.ndarray | list[float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys))


def _shown_budget(budget: int | None, highest: int) -> int:
    """Return the budget if it is to be drawn, or else 0."""
    return budget if budget and budget <= FAR_ABOVE * highest else 0


def memory_charts(report: GraphReport, budget: int | None, accumulated: int) -> list[Chart]:
    """Return charts of the memory with nothing recomputed and with the plan, on the same axes."""
    plans = {
        "Nothing recomputed": (report.baseline_graph, report.baseline, report.baseline_playback),
        "With the plan": (report.graph, report.plan, report.playback),
    }
    usages = {title: memory_by_kind(*found, accumulated) for title, found in plans.items()}
    highest = max(report.baseline.peak_bytes, report.plan.peak_bytes, 1) + accumulated
    budget = _shown_budget(budget, highest)
    seconds = max(*(float(found.ends[-1]) for found in usages.values()), LEAST_SECONDS)
    return [
        _memory_chart(title, found, seconds, max(highest, budget) * HEADROOM, budget) for title, found in usages.items()
    ]


def _memory_chart(title: str, usage: MemoryByKind, seconds: float, top: float, budget: int) -> Chart:
    chart = Chart(
        title,
        [(value / seconds * WIDTH, seconds_text(value) if value else "0") for value in _round_values(seconds)],
        [(HEIGHT * (1 - share), label) for share, label in _size_ticks(top)],
        budget=ChartPoint(0, HEIGHT * (1 - budget / top), f"budget {size_text(budget)}") if budget else None,
        backward_x=usage.ends[usage.backward_start] / seconds * WIDTH,
    )
    edges = np.concatenate([[0], usage.ends / seconds * WIDTH])
    total = usage.memory.sum(axis=0)
    # Of the instructions that start in one pixel, the highest is drawn, so that no peak is lost.
    firsts = np.unique(edges[:-1].astype(int), return_index=True)[1]
    drawn = [first + int(group.argmax()) for first, group in zip(firsts, np.split(total, firsts[1:]))]
    xs = np.repeat(np.append(edges[firsts], edges[-1]), 2)
    for kind, stack in reversed(list(zip(KINDS, usage.memory[:, drawn].cumsum(axis=0)))):
        chart.areas.append((kind, _points(xs, [HEIGHT, *np.repeat(HEIGHT * (1 - stack / top), 2), HEIGHT])))
    peak = int(total.argmax())
    chart.marks = [ChartPoint(edges[peak], HEIGHT * (1 - total[peak] / top), f"peak {peak_text(total[peak])}")]
    return chart


def frontier_chart(
    points: list[Point],
    bound: list[tuple[int, float]],
    pytorch: tuple[PyTorchPlan, ...] = (),
    checkpointing: Outcome | None = None,
    budget: int | None = None,
) -> Chart:
    """Return the chart of extra time against the peak."""
    everyone: list[Point | PyTorchPlan | Outcome] = [*points, *pytorch, *filter(None, [checkpointing])]
    highest = max(1, *(plan.peak_bytes for plan in everyone))
    budget = _shown_budget(budget, highest)
    right = max(highest, budget) * RIGHT_MARGIN
    top = max(LEAST_EXTRA_TIME, *(plan.extra_time for plan in everyone)) * HEADROOM

    def mark(plan: Point | PyTorchPlan | Outcome, style: str, prefix: str = "") -> ChartPoint:
        label = f"{prefix}{peak_text(plan.peak_bytes)}, +{plan.extra_time:.1%} time"
        return ChartPoint(plan.peak_bytes / right * WIDTH, HEIGHT * (1 - plan.extra_time / top), label, style)

    ours = [mark(point, "chosen" if point.chosen else "tiled" if point.tiled else "plan") for point in points]
    theirs = [mark(plan, "pytorch", f"PyTorch at {plan.activation_memory_budget:g}: ") for plan in pytorch]
    theirs += [mark(checkpointing, "checkpointing", "checkpointing: ")] if checkpointing else []
    return Chart(
        "The frontier: extra time for each peak",
        [(share * WIDTH, label) for share, label in _size_ticks(right)],
        [(HEIGHT * (1 - value / top), f"{100 * value:g}%") for value in _round_values(top)],
        line=_points([point.x for point in ours], [point.y for point in ours]),
        bound=_points([peak / right * WIDTH for peak, _ in bound], [HEIGHT * (1 - time / top) for _, time in bound]),
        marks=sorted([*ours, *theirs], key=lambda point: point.style == "chosen"),
        budget=ChartPoint(budget / right * WIDTH, 0, "budget") if budget else None,
    )
