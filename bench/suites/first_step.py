"""This suite times the first two steps of a deep Llama beside stock Inductor's, from a cold and a warm cache."""

import statistics
import tempfile
from collections.abc import Sequence

from bench.harness import methods, tables
from bench.harness.processes import cpu_seconds, with_cache
from bench.harness.results import Row, Settings, Suite, recording
from bench.harness.trial import Trial, time_ratio
from bench.workloads.models import causal_lm

LAYERS, WARM_ROUNDS, BUDGET = 32, 2, "50%"
COLUMNS: tables.Columns = {
    "stock_seconds": ("Inductor, s", tables.seconds),
    "remat_seconds": ("remat, s", tables.seconds),
    "time_vs_peer": ("time ratio", lambda ratios: tables.ratio(ratios["median"])),
}


def _two_steps_seconds(settings: Settings, with_remat: bool) -> float:
    layers, hidden = (2, 32) if settings.small else (LAYERS, 256)
    workload = causal_lm(layers, hidden, vocabulary=512, rows=2, length=256)
    start = cpu_seconds()  # The clock starts here, since stock imports Inductor before its first step.
    if with_remat:
        trial = Trial(workload, methods.remat_model(workload, budget=BUDGET, compiler=settings.compiler))
    else:
        trial = Trial(workload, (methods.inductor if settings.compiler == "inductor" else methods.eager)(workload))
    trial.time_step()
    trial.time_step()
    return cpu_seconds() - start


def measure(settings: Settings) -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        for name, rounds in (("cold", 1), ("warm", 1 if settings.small else WARM_ROUNDS)):
            with recording(name, rows) as row:
                stock, remat = [], []
                for _ in range(rounds):
                    stock.append(with_cache(theirs, _two_steps_seconds, settings, False))
                    remat.append(with_cache(ours, _two_steps_seconds, settings, True))
                row.update(stock_seconds=statistics.median(stock), remat_seconds=statistics.median(remat))
                row["time_vs_peer"] = time_ratio(remat, stock)
    return rows


def table(rows: Sequence[Row]) -> str:
    return tables.table_of(rows, "cache", COLUMNS)


SUITE = Suite("the first two steps beside stock Inductor's, cold and warm", measure, table)
