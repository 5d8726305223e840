"""The total peak of gradient accumulation, on a model with many parameters."""

import argparse
from collections.abc import Iterator

from bench.harness import methods
from bench.harness.lineups import FLOPS_REFERENCE, Contender
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS

MICRO_BATCHES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    workload = WORKLOADS["wide"](args.small, args.device)
    options = {"budget": "min", "compiler": args.compiler}
    rows: list[Row] = []
    for contender in (
        Contender(FLOPS_REFERENCE, methods.eager),
        Contender("blocks-eager", methods.eager_blocks),
        Contender("remat@min", methods.remat_model, options),
        Contender("remat-each-block@min", methods.remat_blocks, options),
        Contender("remat-each-block@min, recompute=*", methods.remat_blocks, {**options, "recompute": "*"}),
    ):
        with recording(contender.name, rows) as row:
            forget_compiled_code()
            trial = Trial.of(workload, contender.method, **contender.options)
            trial.micro_batches = MICRO_BATCHES
            trial.warm_up()
            row.update(trial.figures(rows[0].get("flops")))
    yield f"accumulation-{args.compiler}", rows
