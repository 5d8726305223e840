"""remat and its peers on the same workload: peak, extra FLOPs and step time."""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence

import torch
from pydantic import ByteSize, TypeAdapter

from bench.harness.lineups import (
    FLOPS_REFERENCE,
    PEERS_PEAK,
    TIME_REFERENCE,
    Contender,
    add_contenders_argument,
    lineup,
    select,
)
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code, time_in_turn, time_ratio
from bench.workloads.models import WORKLOADS, Workload

DEFAULT_WORKLOADS = {"cpu": ["llama", "bert", "resnet", "lm", "t5", "unet", "lora"], "cuda": ["llama_1b"]}
# Leaves time for the last compilation and the timed rounds within eight minutes.
DEFAULT_MINUTES = {"cpu": math.inf, "cuda": 6}
# Every compiled contender is one more variant of the same code, and past its limit Dynamo would run them eagerly.
RECOMPILE_LIMIT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: seven on the CPU, llama_1b on CUDA")
    add_contenders_argument(parser)
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each contender (default: 3)")
    parser.add_argument("--minutes", type=float, help="start no contender after this long (default: 6 on CUDA)")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    deadline = time.monotonic() + 60 * (args.minutes or DEFAULT_MINUTES[args.device])
    on_cpu = args.device == "cpu"
    for name in args.workloads or DEFAULT_WORKLOADS[args.device]:
        forget_compiled_code()
        with tempfile.TemporaryDirectory() as directory, torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT):
            everyone = lineup(name, fixed_budgets=on_cpu and not args.small, offload=directory if on_cpu else "host")
            contenders = select(everyone, args.contenders)
            if not contenders:
                raise SystemExit(f"No contender matches. Those of {name}: {' '.join(c.name for c in everyone)}")
            rows = compare(WORKLOADS[name](args.small, args.device), contenders, args.rounds, deadline)
        yield name, rows


def compare(workload: Workload, contenders: Sequence[Contender], rounds: int, deadline: float = math.inf) -> list[Row]:
    """Compile and measure each contender, then time them all in turn."""
    rows: list[Row] = []
    trials: dict[str, Trial] = {}
    for contender in contenders:
        with recording(contender.name, rows) as row:
            if time.monotonic() > deadline:
                raise TimeoutError("not started; raise --minutes")
            trials[contender.name] = _enter(workload, contender, row, rows)
    time_in_turn(list(trials.values()), rounds)
    for row in rows:
        if row["name"] in trials and rounds > 0:
            row.update(_times(trials, row["name"], row.get("peer")))
    return rows


def _enter(workload: Workload, contender: Contender, row: Row, rows: Sequence[Row]) -> Trial:
    """Compile and measure a contender into its row."""
    measured = {other["name"]: other for other in rows if "peak_bytes" in other}
    row["kind"] = contender.kind
    options = dict(contender.options)
    if contender.is_remat:
        peer = min((measured[name] for name in contender.peers), key=lambda peer: peer["peak_bytes"])
        row["peer"] = peer["name"]
        if options.get("budget") == PEERS_PEAK:
            options["budget"] = peer["peak_bytes"]
    if options.get("budget", "min") != "min":
        row["budget_bytes"] = int(TypeAdapter(ByteSize).validate_python(options["budget"]))

    trial = Trial.of(workload, contender.method, **options)
    row["first_step_seconds"] = trial.warm_up()
    row.update(trial.figures(measured.get(FLOPS_REFERENCE, {}).get("flops")))
    return trial


def _times(trials: dict[str, Trial], name: str, peer: str | None) -> Row:
    trial = trials[name]
    times: Row = {"rounds": len(trial.step_seconds), "step_seconds": statistics.median(trial.step_seconds)}
    for key, other in (("time_vs_inductor", TIME_REFERENCE), ("time_vs_peer", peer)):
        if other in trials:
            times[key] = time_ratio(trial, trials[other])
    if trial.workload.device.type == "cuda" and trial.workload.tokens:
        times["tokens_per_second"] = trial.workload.tokens / times["step_seconds"]
    return times
