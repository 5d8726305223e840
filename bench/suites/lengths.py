"""A six-layer Llama whose lengths change at every micro-batch, under a tight total: its waits, FLOPs and time.

Each contender has a new process and an empty cache. It goes through the same 40 micro-batches three times: for its
waits, for its time, and for its FLOPs. A wait is the CPU time by which a micro-batch's first run exceeds its second.
"""

import argparse
import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import remat
from bench.harness import methods
from bench.harness.results import Row, recording
from bench.suites.first_step import in_a_fresh_process
from bench.suites.smollm import cpu_seconds
from bench.workloads.models import Workload, causal_lm
from remat.adapter.profiling import graphs_compiled

MICRO_BATCHES, ACCUMULATED, ROWS, LONGEST, SHORT = 40, 2, 4, 512, 64
SHARE = 0.35  # The total is four times the parameters, and this share of eager's peak at the longest length.
PEER = "checkpointing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="remat's")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    rows: list[Row] = []
    workload = _llama(args.small)
    eager = [remat.measure(partial(_micro_batch, workload, workload.model, batch)) for batch in _batches(workload)]
    parameters = sum(parameter.nbytes for parameter in workload.model.parameters())
    total = int(4 * parameters + SHARE * max(found.peak_bytes for found in eager))
    with mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):
        for name in (PEER, "remat"):
            with recording(name, rows) as row:
                options = None if name == PEER else {"budget": f"{total}B total", "compiler": args.compiler}
                row.update(in_a_fresh_process(_job, args.small, options))
                flops = row.pop("flops")
                row["extra_flops"] = sum(flops) / sum(found.flops for found in eager) - 1
                row["short_extra_flops"] = flops[-1] / eager[-1].flops - 1
                row["cpu_time_vs_peer"] = row["cpu_seconds"] / rows[0]["cpu_seconds"]
    yield f"lengths-{args.compiler}", rows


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
    torch.set_num_threads(1)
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
    return {
        "compilations": graphs_compiled(),
        "first_waits_seconds": sum(waits[:2]),
        "later_waits_seconds": sum(waits[2:]),
        "waits": [round(wait, 2) for wait in waits],
        "cpu_seconds": sum(again),
        "peak_bytes": max(found.peak_bytes for found in measured),
        "flops": [found.flops for found in measured],
    }
