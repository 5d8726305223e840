"""These suites run remat and its peers on one workload each, and compare their peaks, FLOPs, times and gradients."""

import math
import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import remat
from bench.harness import tables
from bench.harness.lineups import CHECKPOINTS, INDUCTOR, UNCOMPILED, Contender, lineup, remat_contenders
from bench.harness.results import Row, Settings, Suite, recording
from bench.harness.trial import Trial, time_in_turn, time_ratio
from bench.workloads.models import WORKLOADS, Workload

ROUNDS = 3
# Every compiled contender is one more variant of the same code, and past its limit Dynamo would run them uncompiled.
RECOMPILE_LIMIT = 64
COLUMNS: tables.Columns = {
    "peak_bytes": ("peak, MiB", tables.mebibytes),
    "budget_bytes": ("budget, MiB", tables.mebibytes),
    "extra_flops": ("extra FLOPs", tables.percent),
    "time_vs_peer": ("time ratio", tables.ratio_with_range),
    "gradient_error": ("gradient error", tables.rounding),
}


def compare(workload: Workload, contenders: Sequence[Contender], rounds: int, deadline: float = math.inf) -> list[Row]:
    """Compile and measure each contender, and then time them all in turn."""
    rows: list[Row] = []
    trials: dict[str, Trial] = {}
    references: dict[str, Tensor] = {}
    with torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT):
        for contender in contenders:
            with recording(contender.name, rows) as row:
                if time.monotonic() > deadline:
                    raise TimeoutError("there was no time left to start it")
                trials[contender.name] = _enter(workload, contender, row, rows)
                row.update(_gradient_error(workload, contender, references))
        time_in_turn(list(trials.values()), rounds)
    for row in rows:
        if rounds and (trial := trials.get(row["name"])):
            row["step_seconds"] = statistics.median(trial.step_seconds)
            if peer := trials.get(CHECKPOINTS.name):
                row["time_vs_peer"] = time_ratio(trial.step_seconds, peer.step_seconds)
    return rows


def _enter(workload: Workload, contender: Contender, row: Row, rows: Sequence[Row]) -> Trial:
    """Compile and measure a contender into its row."""
    options = dict(contender.options)
    if contender.at_lowest_peak:
        options["budget"] = row["budget_bytes"] = min(other["peak_bytes"] for other in rows if "peak_bytes" in other)
    trial = Trial.of(workload, contender.method, **options)
    trial.warm_up()
    row.update(trial.figures())
    if "flops" in rows[0]:  # The uncompiled step may not fit on a GPU.
        row["extra_flops"] = row["flops"] / rows[0]["flops"] - 1
    if options.get("budget") == "min":
        row["budget_bytes"] = remat.report().peak_bytes
    return trial


def _gradient_error(workload: Workload, contender: Contender, references: dict[str, Tensor]) -> Row:
    """Compare the latest gradients with a reference's, or keep them if this contender is a reference.

    Inductor draws its own dropout, so it is the reference for compiled contenders. The error is a share of the largest
    of all gradients, since some are nothing but rounding.
    """
    weights = [weight for weight in workload.model.parameters() if weight.grad is not None]
    gradients = torch.cat([weight.grad.flatten().cpu() for weight in weights])
    if contender in (UNCOMPILED, INDUCTOR):
        references[contender.name] = gradients
        return {}
    name = INDUCTOR.name if contender.is_compiled and INDUCTOR.name in references else UNCOMPILED.name
    if name not in references:
        return {}
    return {"gradient_error": ((gradients - references[name]).abs().max() / references[name].abs().max()).item()}


def table(workload: str, rows: Sequence[Row]) -> str:
    return tables.table_of(rows, f"`{workload}`", COLUMNS)


def _beside_peers(workload: str, settings: Settings) -> list[Row]:
    return compare(WORKLOADS[workload](settings.small, settings.device), lineup(workload, settings.compiler), ROUNDS)


def _lowest(workload: str, settings: Settings) -> list[Row]:
    _, lowest = remat_contenders(compiler=settings.compiler)
    return compare(WORKLOADS[workload](settings.small, settings.device), [UNCOMPILED, CHECKPOINTS, lowest], rounds=0)


def peers_suite(workload: str, device: str = "cpu") -> Suite:
    return Suite("this model beside its peers", partial(_beside_peers, workload), partial(table, workload), device)


def lowest_suite(workload: str) -> Suite:
    return Suite('this model at "min" beside checkpoints', partial(_lowest, workload), partial(table, workload))
