"""A report's figures as plain records, and as JSON."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from remat.plan.graph import Graph, Plan
from remat.reporting import breakdown
from remat.reporting.explain import Explanation, explain
from remat.reporting.model import GraphReport, StepReport, flops_run
from remat.reporting.timeline import live_at_peak

JSON_VERSION = 1
BOUND_POINTS = 12


@dataclass
class Point:
    """One plan of a frontier."""

    peak_bytes: int
    extra_time: float
    extra_flops: float
    tiled: bool
    chosen: bool = False


def frontier(report: GraphReport, accumulated: int = 0) -> list[Point]:
    """Return a graph's plans from the fastest down to the lowest peak, with tiles wherever they are faster."""
    points: list[Point] = []
    found = [(plan, variant) for variant in report.variants() for plan in variant.frontier.plans()]
    for plan, variant in [found[0], *sorted(found, key=lambda pair: (pair[0].seconds, pair[0].peak_bytes))]:
        if not points or plan.peak_bytes < points[-1].peak_bytes:
            points.append(_point(report, variant.graph, plan, bool(variant.tiles)))
    chosen = _point(report, report.graph, report.plan, bool(report.tiles))
    chosen.chosen = True
    points = [chosen, *(p for p in points if p.peak_bytes != chosen.peak_bytes)]
    return sorted((replace(p, peak_bytes=p.peak_bytes + accumulated) for p in points), key=lambda p: -p.peak_bytes)


def step_frontier(report: StepReport) -> list[Point]:
    """Return the frontier of the whole step. A live step of several calls has none."""
    if report.is_one_call:
        return frontier(report.graphs[0], report.accumulated_bytes)
    if not report.analysis.frontier:
        return []
    tiled = any(graph.tiles for graph in report.plans)
    points = {each.peak_bytes: Point(**asdict(each), tiled=has_tiles) for each, has_tiles in report.analysis.frontier()}
    points[report.peak_bytes] = Point(report.peak_bytes, extra_time(report), report.extra_flops, tiled, chosen=True)
    kept: list[Point] = []
    for point in sorted(points.values(), key=lambda point: point.peak_bytes):
        if point.chosen or not kept or point.extra_time < kept[-1].extra_time:
            kept.append(point)
    return kept[::-1]


def bound(report: GraphReport, points: list[Point], accumulated: int = 0) -> list[tuple[int, float]]:
    """Return some of a frontier's peaks, each with the extra time that no plan of that peak can go below."""
    peaks = [point.peak_bytes for point in points[:: math.ceil(len(points) / BOUND_POINTS)]]
    once = report.baseline.seconds
    least = {peak: report.least_seconds(peak - accumulated) for peak in (*peaks, points[-1].peak_bytes)}
    return [(peak, share(seconds - once, once)) for peak, seconds in least.items()]


def accumulated_beside_graph(report: StepReport) -> int:
    """Return the bytes of accumulated gradients to show in a graph's tables and charts.

    They are shown only if the graph is the whole step, so that its figures agree with the report's first sentence.
    """
    return report.accumulated_bytes if report.is_one_call else 0


def _point(report: GraphReport, graph: Graph, plan: Plan, tiled: bool) -> Point:
    extra_time = share(plan.seconds - report.baseline.seconds, report.baseline.seconds)
    return Point(plan.peak_bytes, extra_time, share(flops_run(graph, plan) - report.flops, report.flops), tiled)


def share(part: float, whole: float) -> float:
    return max(part, 0) / whole if whole else 0.0


def extra_time(report: StepReport) -> float:
    """Return the time that the plans add, as a share of the step's predicted time with nothing recomputed."""
    before = sum(graph.baseline.seconds * graph.calls for graph in report.plans)
    return share(sum(graph.plan.seconds * graph.calls for graph in report.plans) - before, before)


def tokens_per_second(report: StepReport) -> float | None:
    analysis = report.analysis
    return analysis.batch * analysis.seq / report.step_seconds if analysis.seq else None


def within_budget(report: StepReport) -> bool:
    return report.budget_bytes is None or max(report.peak_bytes, report.measured_peak_bytes or 0) <= report.budget_bytes


def fits(report: StepReport) -> bool:
    device = report.analysis.device_memory
    return within_budget(report) and (device is None or device.fits)


def explanations(report: StepReport) -> list[Explanation]:
    pattern = report.analysis.explain
    return [row for graph in report.graphs for row in explain(graph, pattern)] if pattern is not None else []


def to_json(report: StepReport) -> str:
    analysis, device = report.analysis, report.analysis.device_memory
    document = {
        "version": JSON_VERSION,
        "fits": fits(report),
        "budget_bytes": report.budget_bytes,
        "peak_bytes": report.peak_bytes,
        "measured_peak_bytes": report.measured_peak_bytes,
        "baseline_peak_bytes": report.baseline_peak_bytes,
        "accumulated_bytes": report.accumulated_bytes,
        "extra_flops": report.extra_flops,
        "extra_time": extra_time(report),
        "least_extra_time": report.least_extra_time,
        "step_seconds": report.step_seconds,
        "tokens_per_second": tokens_per_second(report),
        "checkpointing": report.checkpointing and asdict(report.checkpointing),
        "device": report.graphs[0].device,
        "device_memory": device and asdict(device) | {"total_bytes": device.total_bytes},
        "max_batch": analysis.max_batch,
        "fastest_batch": analysis.fastest_batch and asdict(analysis.fastest_batch),
        "max_seq": analysis.max_seq,
        "changes": [asdict(change) for change in analysis.changes],
        "pytorch": [asdict(plan) for plan in analysis.pytorch],
        "explained": [asdict(row) for row in explanations(report)],
        "notes": report.notes,
        "graphs": [_graph_document(graph) for graph in report.graphs],
    }
    return json.dumps(document, indent=1)


def _graph_document(graph: GraphReport) -> dict[str, Any]:
    tables: dict[str, list[Any]] = {
        "frontier": frontier(graph),
        "live_at_peak": live_at_peak(graph),
        "modules": breakdown.by_module(graph),
        "not_recomputable": breakdown.reasons(graph),
        "regions": breakdown.regions(graph),
    }
    return {
        "name": graph.name,
        "calls": graph.calls,
        "budget_bytes": graph.budget_bytes,
        "peak_bytes": graph.peak_bytes,
        "baseline_peak_bytes": graph.baseline_peak_bytes,
        "extra_flops": share(graph.extra_flops, graph.flops),
        "flops": graph.flops,
        "seconds": graph.plan.seconds,
        "tiles": graph.tiles,
        "notes": graph.notes,
        **{name: [asdict(row) for row in rows] for name, rows in tables.items()},
    }
