"""Renders a report for the terminal: the answer first, then the frontier, then where the memory goes."""

import io
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from remat.reporting import summary, tables
from remat.reporting.model import GraphReport, StepReport

WIDTH = 120  # Text has this many columns where there is no terminal to ask.
MOST_ROWS = 12


def plain(text: str, style: str = "") -> Text:
    """Return text in which neither markup nor a control character can act, since names come from models and files."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style)


def to_text(report: StepReport) -> str:
    """Return the report as text. It leaves out the frontier, which a plan with room to spare never had to search."""
    buffer = io.StringIO()
    show(report, Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False), with_frontier=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(report: StepReport, console: Console, with_frontier: bool) -> None:
    for part in _parts(report, with_frontier):
        console.print(part, soft_wrap=isinstance(part, Text))


def _parts(report: StepReport, with_frontier: bool) -> Iterator[RenderableType]:
    analysis = report.analysis
    if sentence := tables.largest_sentence(report):
        yield plain(sentence, "bold")
    yield plain(tables.verdict(report), "bold green" if summary.fits(report) else "bold red")
    yield from map(plain, tables.remarks(report))
    if analysis.subject:
        yield plain(analysis.subject)
    yield from _table(tables.checkpointing_table(report))
    yield from _table(tables.changes_table(report))
    if analysis.device_memory:
        yield from _table(tables.device_table(analysis.device_memory))
    if with_frontier:
        yield from _table(tables.frontier_table(_thinned(summary.step_frontier(report))))
    for graph in report.graphs:
        if not report.is_one_call:
            yield Text()
            yield plain(tables.graph_sentence(graph), "bold underline")
        yield from _graph_parts(graph, summary.accumulated_beside_graph(report))
    yield from _table(tables.pytorch_table(report))
    for row in summary.explanations(report):
        where, what, decision = tables.explanation_lines(row)
        yield from (Text(), plain(where, "bold"), plain(f"  {what}"), plain(f"  {decision}"))
    if notes := tables.all_notes(report):
        yield from (Text(), Text("Notes", "bold"), *(plain(f"- {note}") for note in notes))


def _graph_parts(graph: GraphReport, accumulated: int) -> Iterator[RenderableType]:
    for table in (tables.live_table(graph, accumulated), tables.module_table(graph), tables.reason_table(graph)):
        yield from _table(table)


def _thinned(points: list[summary.Point]) -> list[summary.Point]:
    """Return few enough points for a table. They are evenly spaced, and include both ends and the chosen one."""
    places = {round(step * (len(points) - 1) / (MOST_ROWS - 2)) for step in range(MOST_ROWS - 1)}
    return [point for place, point in enumerate(points) if place in places or point.chosen]


def _table(table: tables.Table) -> Iterator[RenderableType]:
    if not table.rows:
        return
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", collapse_padding=True)
    for heading, numeric in zip(table.headings, table.numeric):
        shown.add_column(heading, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in table.rows[:MOST_ROWS]:
        shown.add_row(*(plain(cell if isinstance(cell, str) else cell.text) for cell in row))
    yield from (Text(), Text(table.title, "bold"), shown)
    if len(table.rows) > MOST_ROWS:
        yield Text(f" and {len(table.rows) - MOST_ROWS} smaller, which the page and the JSON list", "dim")
