"""The sentences and tables that the terminal and the page have in common."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remat.reporting import breakdown, summary
from remat.reporting.explain import Explanation
from remat.reporting.model import TEXT_ALONE, DeviceMemory, GraphReport, StepReport
from remat.reporting.timeline import live_at_peak
from remat.util.units import peak_text, seconds_text, size_text


class Number(NamedTuple):
    value: float  # The page sorts a column by this.
    text: str


@dataclass
class Table:
    name: str
    title: str
    headings: Sequence[str]
    rows: list[list[str | Number]]

    @property
    def numeric(self) -> list[bool]:
        return [isinstance(cell, Number) for cell in self.rows[0]]


def _size(size: int) -> Number:
    return Number(size, size_text(size) if size else "-")


def _peak(size: int) -> Number:
    return Number(size, peak_text(size))


def _share(share: float) -> Number:
    return Number(share, f"{share:.1%}")


def _count(count: int) -> Number:
    return Number(count, f"{count:,}" if count else "-")


def _seconds(seconds: float) -> Number:
    return Number(seconds, seconds_text(seconds) if seconds else "-")


def verdict(report: StepReport) -> str:
    budget, device, peak = report.budget_bytes, report.analysis.device_memory, peak_text(report.peak_bytes)
    cost = f"{summary.extra_time(report):.1%} more time and {report.extra_flops:.1%} more FLOPs"
    end = f"{peak} ({peak_text(report.baseline_peak_bytes)} with nothing recomputed), for {cost}."
    if summary.extra_time(report) and (report.is_one_call or report.least_extra_time):
        end += f" No plan can cost less than {math.floor(report.least_extra_time * 1000) / 1000:.1%} more time."
    if device and device.capacity_bytes and not device.fits:
        which = "peak" if summary.within_budget(report) else "lowest peak"
        return f"Does not fit: training needs {_share_of_the_card(report)}. The step's {which} is {end}"
    if report.analysis.card and report.analysis.is_budget_the_cards and summary.fits(report):
        return f"Fits: training takes {_share_of_the_card(report)}. The step's peak is {end}"
    if budget is not None and (report.measured_peak_bytes or 0) > budget:
        measured = f"a step was measured at {peak_text(report.measured_peak_bytes or 0)}"
        return f"Does not fit a budget of {size_text(budget)}: {measured}. The planned peak is {end}"
    if report.measured_peak_bytes is not None:
        end += f" A step was measured at {peak_text(report.measured_peak_bytes)}."
    if budget is None:
        return f"The lowest peak is {end}"
    if report.peak_bytes > budget:
        return f"Does not fit a budget of {size_text(budget)}: the lowest peak is {end}"
    return f"Fits a budget of {_limit_text(budget, report.peak_bytes)}: the peak is {end}"


def _share_of_the_card(report: StepReport) -> str:
    device = report.analysis.device_memory
    assert device and device.capacity_bytes
    capacity = _limit_text(device.capacity_bytes, device.total_bytes)
    return f"{peak_text(device.total_bytes)} of the {report.analysis.card}'s {capacity}"


def remarks(report: StepReport) -> list[str]:
    """Return the sentences that follow the verdict."""
    analysis, found = report.analysis, [TEXT_ALONE] * any(note.startswith(TEXT_ALONE) for note in report.notes)
    if analysis.card and not analysis.is_budget_the_cards and summary.fits(report):
        found.append(f"Training takes {_share_of_the_card(report)}.")
    speed = f"A forward and backward is predicted to take {_speed(report, analysis.batch, report.step_seconds)}."
    if report.step_seconds > report.device_seconds:
        speed += f" That is the host's time for launching kernels, which take {seconds_text(report.device_seconds)}."
    found.append(speed)
    if fastest := analysis.fastest_batch:
        found.append(f"The fastest batch is {fastest.batch}: {_speed(report, fastest.batch, fastest.step_seconds)}.")
    return found


def _speed(report: StepReport, batch: int, seconds: float) -> str:
    count, unit = (batch * seq, "tokens") if (seq := report.analysis.seq) else (batch, "rows")
    rate = f", or {float(f'{count / seconds:.3g}'):,.10g} {unit} a second" if count and seconds else ""
    return seconds_text(seconds) + rate


def checkpointing_table(report: StepReport) -> Table:
    rows: list[list[str | Number]] = []
    if other := report.checkpointing:
        ways = {
            "remat": (report.peak_bytes, summary.extra_time(report), report.extra_flops),
            "a checkpoint around each block": (other.peak_bytes, other.extra_time, other.extra_flops),
            "nothing recomputed": (report.baseline_peak_bytes, 0, 0),
        }
        for way, (peak, time, flops) in ways.items():
            is_over = report.budget_bytes is not None and peak > report.budget_bytes
            rows.append([way, _peak(peak), _share(time), _share(flops), "does not fit" * is_over])
    return Table(
        "checkpointing", "Beside checkpointing", ["with", "step's peak", "extra time", "extra FLOPs", ""], rows
    )


def _limit_text(limit: int, peak: int) -> str:
    """Return a limit as text, rounded so that it never reads as less than a peak that is within it."""
    return size_text(limit, round_up=peak <= limit and peak_text(peak) == peak_text(limit))


def largest_sentence(report: StepReport) -> str:
    batch, seq = report.analysis.max_batch, report.analysis.max_seq
    if batch is not None:
        return (
            f"The largest batch that fits is {batch}."
            if batch
            else "No batch fits. These figures are for a batch of 1."
        )
    if seq is not None:
        return (
            f"The longest row that fits has {seq:,} tokens." if seq else "No row fits. These figures are for 1 token."
        )
    return ""


def changes_table(report: StepReport) -> Table:
    headings = ["with", "step's peak", "job's peak", "total", "extra time", "extra FLOPs", "other costs"]
    rows: list[list[str | Number]] = [
        [
            change.flags,
            *map(_peak, (change.peak_bytes, change.job_bytes, change.total_bytes)),
            *map(_share, (change.extra_time, change.extra_flops)),
            change.other_costs,
        ]
        for change in report.analysis.changes
    ]
    return Table("changes", "What would make it fit", headings, rows)


def device_table(device: DeviceMemory) -> Table:
    step = "a micro-batch's own peak" if device.accumulated_bytes else "the step's peak"
    if device.gradient_bytes > device.accumulated_bytes:
        step += f" (with {size_text(device.gradient_bytes)} of gradients by its end)"
    update, capacity = size_text(device.optimizer_step_bytes), device.capacity_bytes or 0
    parts = {
        "parameters, buffers and inputs": _size(device.resident_bytes),
        f"optimizer state ({device.optimizer})": _size(device.optimizer_bytes),
        "accumulated gradients": _size(device.accumulated_bytes),
        step: _peak(device.peak_bytes - device.accumulated_bytes),
        f"more for the optimizer's own step ({update} in all)": _size(device.temporary_bytes),
        "the job's peak": _peak(device.job_bytes if device.slack_bytes else 0),
        "slack and libraries": _size(device.slack_bytes),
        "total": _peak(device.total_bytes),
        "the device has": Number(capacity, _limit_text(capacity, device.total_bytes)),
    }
    return Table("device", "Memory on the device", ["use", "size"], [[use, n] for use, n in parts.items() if n.value])


def frontier_table(points: list[summary.Point]) -> Table:
    rows: list[list[str | Number]] = []
    for point in points:
        remarks = ", ".join(["tiled"] * point.tiled + ["chosen"] * point.chosen)
        rows.append([_peak(point.peak_bytes), _share(point.extra_time), _share(point.extra_flops), remarks])
    return Table("frontier", "The frontier", ["peak", "extra time", "extra FLOPs", ""], rows)


def pytorch_table(report: StepReport) -> Table:
    headings = ["activation_memory_budget", "peak", "extra time", "extra FLOPs"]
    rows: list[list[str | Number]] = [
        [Number(setting, f"{setting:g}"), _peak(plan.peak_bytes), _share(plan.extra_time), _share(plan.extra_flops)]
        for plan in report.analysis.pytorch
        for setting in [plan.activation_memory_budget]
    ]
    return Table("pytorch", "PyTorch's own partitioner, estimated on the same graph", headings, rows)


def live_table(graph: GraphReport, accumulated: int) -> Table:
    rows: list[list[str | Number]] = [
        [row.module, row.source, row.kind, _count(row.values), _size(row.bytes)]
        for row in live_at_peak(graph, accumulated)
    ]
    return Table("live", "Live at the peak", ["module", "source", "kind", "values", "size"], rows)


def module_table(graph: GraphReport) -> Table:
    found = breakdown.by_module(graph)
    columns = {
        "module": [row.module for row in found],
        "copies": [_count(row.count) for row in found],
        "saved before": [_size(row.baseline_saved_bytes) for row in found],
        "saved": [_size(row.saved_bytes) for row in found],
        "recomputed": [_size(row.recomputed_bytes) for row in found],
        "offloaded": [_size(row.offloaded_bytes) for row in found],
        "extra FLOPs": [_share(summary.share(row.extra_flops, graph.flops)) for row in found],
    }
    if not any(row.offloaded_bytes for row in found):
        del columns["offloaded"]
    return Table("modules", "By module", list(columns), [list(row) for row in zip(*columns.values())])


def reason_table(graph: GraphReport) -> Table:
    rows: list[list[str | Number]] = [
        [row.reason, ", ".join(row.modules), _count(row.values), _size(row.bytes)] for row in breakdown.reasons(graph)
    ]
    return Table("reasons", "Saved because it may not be recomputed", ["reason", "modules", "values", "size"], rows)


def recomputation_table(graph: GraphReport) -> Table:
    rows: list[list[str | Number]] = [
        [_count(number), _span(row.modules), row.before, _count(row.ops), _size(row.bytes), _seconds(row.seconds)]
        for number, row in enumerate(breakdown.regions(graph), 1)
    ]
    headings = ["region", "recomputes", "for the backward of", "ops", "size", "time"]
    return Table("regions", "Recompute regions", headings, rows)


def _span(modules: list[str]) -> str:
    shared = os.path.commonprefix([modules[0], modules[-1]]).rfind(".") + 1  # noqa: RUF071 (not file paths)
    return modules[0] if len(modules) == 1 else f"{modules[0]} to {modules[-1][shared:]}"


def explanation_lines(row: Explanation) -> tuple[str, str, str]:
    """Return three lines that say where a value is made, what it is, and what the plan does with it and why."""
    tensor = f"{row.dtype}[{', '.join(map(str, row.shape))}], {size_text(row.bytes)}"
    cost = f"{seconds_text(row.seconds)} and {row.flops:.3g} matrix FLOPs to make"
    where = f"{row.name} = {row.op} in {row.module}" + f" ({row.source})" * bool(row.source)
    return where, f"{tensor}; {cost}; autocast {row.autocast or 'off'}", f"{row.fate}: {row.reason}"


def graph_sentence(graph: GraphReport) -> str:
    calls = f", called {graph.calls} times" * (graph.calls > 1)
    budget = "" if graph.budget_bytes is None else f" in the step's budget of {size_text(graph.budget_bytes)}"
    return (
        f"{graph.name}{calls}: peak {peak_text(graph.peak_bytes)}{budget} ({peak_text(graph.baseline_peak_bytes)} "
        f"with nothing recomputed), {summary.share(graph.extra_flops, graph.flops):.1%} more FLOPs"
    )


def all_notes(report: StepReport) -> list[str]:
    several = len(report.graphs) > 1
    own = [f"{graph.name}: " * several + note for graph in report.graphs for note in graph.notes]
    return list(dict.fromkeys([*own, *report.notes]))
