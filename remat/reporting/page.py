"""Renders a report as one HTML page that needs nothing else."""

import html
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from remat.reporting import charts, summary, tables
from remat.reporting.model import GraphReport, StepReport
from remat.reporting.timeline import KINDS
from remat.util.units import peak_text, size_text

NOTEBOOK_HEIGHT = 820  # The page's frame in a notebook is this many pixels high.


@cache
def _template() -> Template:
    loader = PackageLoader("remat.reporting")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(size=size_text, peak=peak_text)
    return environment.get_template("page.html")


def to_html(report: StepReport) -> str:
    device = report.analysis.device_memory
    return _template().render(
        report=report,
        fits=summary.fits(report),
        extra_time=summary.extra_time(report),
        verdict=f"{tables.largest_sentence(report)} {tables.verdict(report)}",
        remarks=tables.remarks(report),
        checkpointing_table=tables.checkpointing_table(report),
        step_frontier=None if report.is_one_call else _step_frontier(report),
        device_table=device and tables.device_table(device),
        changes_table=tables.changes_table(report),
        pytorch_table=tables.pytorch_table(report),
        explanations=[tables.explanation_lines(row) for row in summary.explanations(report)],
        sections=[_section(report, graph) for graph in report.graphs],
        notes=tables.all_notes(report),
        kinds=KINDS,
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )


def _step_frontier(report: StepReport) -> charts.Chart | None:
    points, others = summary.step_frontier(report), (report.analysis.pytorch, report.checkpointing)
    accumulated = report.accumulated_bytes
    bound = summary.bound(report.graphs[0], points, accumulated) if report.is_one_call else []
    return charts.frontier_chart(points, bound, *others, report.budget_bytes) if points else None


def _own_frontier(graph: GraphReport) -> charts.Chart:
    points = summary.frontier(graph)
    return charts.frontier_chart(points, summary.bound(graph, points))


def _section(report: StepReport, graph: GraphReport) -> dict[str, Any]:
    # The budget and the figures of other methods are the step's, and would mislead on the chart of a part of it.
    whole, accumulated = report.is_one_call, summary.accumulated_beside_graph(report)
    budget = report.budget_bytes if whole else None
    return {
        "heading": "" if whole else tables.graph_sentence(graph),
        "memory": charts.memory_charts(graph, budget, accumulated),
        "frontier": _step_frontier(report) if whole else _own_frontier(graph),
        "live": tables.live_table(graph, accumulated),
        "tables": [tables.module_table(graph), tables.reason_table(graph), tables.recomputation_table(graph)],
    }


def for_notebook(report: StepReport) -> str:
    """Return the page in a frame of its own, so that its styles and script do not touch the notebook's."""
    style = f"width: 100%; height: {NOTEBOOK_HEIGHT}px; border: 0"
    source = html.escape(to_html(report))
    return f'<iframe title="remat report" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'
