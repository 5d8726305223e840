"""This suite trains a six-layer Llama whose lengths change at every micro-batch, under a tight total.

Each contender has a new process and an empty cache. It goes through the same 40 micro-batches three times: for its
waits, for its time, and for its FLOPs. A wait is the CPU time by which a micro-batch's first run exceeds its second.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import remat
from bench.harness import methods, tables
from bench.harness.lineups import CHECKPOINTS
from bench.harness.processes import cpu_seconds, with_cache
from bench.harness.results import Row, Settings, Suite, recording
from bench.harness.stock import graphs_compiled
from bench.workloads.models import Workload, causal_lm

MICRO_BATCHES, ACCUMULATED, ROWS, LONGEST, SHORT = 40, 2, 4, 512, 64
SHARE = 0.35  # The total is four times the parameters, and this share of eager's peak at the longest length.
COLUMNS: tables.Columns = {
    "traces": ("traces", str),
    "first_waits_seconds": ("first two waits, s", tables.seconds),
    "later_waits_seconds": ("later waits, s", tables.seconds),
    "extra_flops": ("extra FLOPs", tables.percent),
    "short_extra_flops": (f"at {SHORT} tokens", tables.percent),
    "time_vs_peer": ("time ratio", tables.ratio),
}


def measure(settings: Settings) -> list[Row]:
    rows: list[Row] = []
    workload = _llama(settings.small)
    eager = [remat.measure(partial(_micro_batch, workload, workload.model, batch)) for batch in _batches(workload)]
    parameters = sum(parameter.nbytes for parameter in workload.model.parameters())
    total = int(4 * parameters + SHARE * max(found.peak_bytes for found in eager))
    ours = {"budget": f"{total}B total", "compiler": settings.compiler}
    for name, options in ((CHECKPOINTS.name, None), ("remat", ours)):
        with recording(name, rows) as row:
            row.update(with_cache(None, _job, settings.small, options))
            flops = row.pop("flops")
            row["extra_flops"] = sum(flops) / sum(found.flops for found in eager) - 1
            row["short_extra_flops"] = flops[-1] / eager[-1].flops - 1
            row["time_vs_peer"] = row["cpu_seconds"] / rows[0]["cpu_seconds"]
    return rows


def table(rows: Sequence[Row]) -> str:
    return tables.table_of(rows, "", COLUMNS)


def _llama(small: bool) -> Workload:
    torch.manual_seed(0)
    workload = causal_lm(2 if small else 6, 64 if small else 256, vocabulary=512, rows=ROWS, length=LONGEST)
    workload.model.train()
    return workload


def _batches(workload: Workload) -> list[dict[str, torch.Tensor]]:
    draws, tokens = random.Random(0), workload.batch["input_ids"]
    lengths = [min(LONGEST, int(draws.lognormvariate(4.5, 0.7)) + 8) for _ in range(MICRO_BATCHES - 2)]
    batches = []
    for length in (*lengths, LONGEST, SHORT):
        ids, mask = tokens[:, :length].clone(), torch.ones(ROWS, length, dtype=torch.long)
        mask[-1, length * 3 // 4 :] = 0
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return batches


def _micro_batch(workload: Workload, forward: Callable[..., Any], batch: dict[str, torch.Tensor]) -> None:
    workload.batch = batch
    workload.accumulate(forward)


def _job(small: bool, options: dict[str, Any] | None) -> Row:
    workload = _llama(small)
    batches, optimizer = _batches(workload), torch.optim.AdamW(workload.model.parameters(), fused=True)
    forward = methods.remat_model(workload, **options) if options else methods.eager_blocks(workload)

    def each(observe: Callable[[Callable[[], None]], Any]) -> list[Any]:
        found = []
        for number, batch in enumerate(batches, 1):
            found.append(observe(partial(_micro_batch, workload, forward, batch)))
            if number % ACCUMULATED == 0:
                optimizer.step()
                optimizer.zero_grad()
        return found

    def timed(step: Callable[[], None]) -> float:
        start = cpu_seconds()
        step()
        return cpu_seconds() - start

    first, again, measured = each(timed), each(timed), each(remat.measure)
    waits = [cold - warm for cold, warm in zip(first, again)]
    compiling = {
        "traces": graphs_compiled(),
        "first_waits_seconds": sum(waits[:2]),
        "later_waits_seconds": sum(waits[2:]),
    }
    return {"cpu_seconds": sum(again), "flops": [found.flops for found in measured], **(compiling if options else {})}


SUITE = Suite("a job whose lengths change at every micro-batch", measure, table)
