"""The lowest peak against a checkpoint around each block, on models whose memory is not in dense products."""

import argparse
from collections.abc import Iterator

from bench.harness import methods
from bench.harness.lineups import FLOPS_REFERENCE
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["moe", "gat", "unet_3d", "vae_decoder"])


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    contenders = {
        FLOPS_REFERENCE: (methods.eager, {}),
        "blocks-eager": (methods.eager_blocks, {}),
        "remat@min": (methods.remat_model, {"budget": "min", "compiler": args.compiler}),
    }
    for name in args.workloads:
        workload, rows = WORKLOADS[name](args.small, args.device), []
        for contender, (method, options) in contenders.items():
            with recording(contender, rows) as row:
                forget_compiled_code()
                trial = Trial.of(workload, method, **options)
                trial.warm_up()
                row.update(trial.figures(rows[0].get("flops")))
        yield f"lowest-{name}-{args.compiler}", rows
