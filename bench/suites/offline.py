"""`remat.analyze` against what the backend then measures, and a captured graph against the live plan."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import remat
from bench.harness import methods
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS
from remat.offline.replay import analyze_files

BUDGETS = {"llama": "200MiB", "bert": "250MiB", "resnet": "160MiB", "lm": "400MiB"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    rows: list[Row] = []
    for name in args.workloads:
        options = {"budget": "70%" if args.small else BUDGETS[name], "compiler": args.compiler}
        with recording(name, rows) as row, tempfile.TemporaryDirectory() as directory:
            forget_compiled_code()
            workload = WORKLOADS[name](args.small, args.device)
            row["offline_bytes"] = remat.analyze(workload.model, workload.batch, **options).peak_bytes
            trial = Trial.of(workload, methods.remat_model, capture=directory, **options)
            trial.warm_up()
            row.update(trial.figures(), budget_bytes=remat.report().budget_bytes)
            # Without the stored plan, so that the search has to find it again.
            (captured,) = analyze_files(Path(directory), None, None).graphs
            searched = (variant.frontier.within(row["budget_bytes"]) for variant in captured.variants())
            row["same_plan"] = next(filter(None, searched)).schedule == remat.report().graphs[0].plan.schedule
    yield f"offline-{args.compiler}", rows
