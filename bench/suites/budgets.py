"""Whether budgets hold: measured and predicted peaks from "min" to the default, and the gradients at each."""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bench.harness import methods
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS, Workload

SEED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["llama"])
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--bf16", action="store_true", help="run under bf16 autocast")
    parser.add_argument("--between", type=int, default=5, help='budgets between "min" and the default (default: 5)')


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    for name in args.workloads:
        workload = WORKLOADS[name](args.small, args.device)
        if args.bf16:
            workload.autocast = torch.bfloat16
        title = f"budgets-{name}-{args.compiler}{'-bf16' if args.bf16 else ''}"
        yield title, sweep(workload, args.compiler, args.between)


def sweep(workload: Workload, compiler: str, between: int) -> list[Row]:
    """A row for the stock compiler, for the default, for "min", and for budgets evenly spaced between those two."""
    stock, reference = _stock(workload.clone(), compiler)
    rows = [stock]

    def add(name: str, budget: str | int) -> Row:
        with recording(name, rows) as row:
            if isinstance(budget, int):
                row["budget_bytes"] = budget
            forget_compiled_code()
            trial = Trial.of(workload, methods.remat_model, budget=budget, compiler=compiler)
            row.update(_seeded_figures(trial, stock["flops"]))
            row["gradient_error"] = ((_gradients(workload) - reference).abs().max() / reference.abs().max()).item()
        return row

    ends = [add("default", "auto"), add("min", "min")]
    if not any("error" in end for end in ends):
        highest, lowest = (end["predicted_bytes"] for end in ends)
        for index, budget in enumerate(np.linspace(lowest, highest, between + 2)[1:-1], start=1):
            add(f"{index}/{between + 1} of the way", int(budget))
    return rows


def _stock(workload: Workload, compiler: str) -> tuple[Row, Tensor]:
    # Inductor draws its own random numbers, so only aot_eager has the dropout masks of the eager compiler.
    backend = "inductor" if compiler == "inductor" else "aot_eager"
    forget_compiled_code()
    trial = Trial(workload, torch.compile(workload.model, backend=backend))
    return {"name": f"stock {backend}", **_seeded_figures(trial)}, _gradients(workload)


def _seeded_figures(trial: Trial, reference_flops: int | None = None) -> Row:
    trial.warm_up()
    torch.manual_seed(SEED)
    return trial.figures(reference_flops)


def _gradients(workload: Workload) -> Tensor:
    """All in one vector, so that errors are relative to the largest: some gradients are nothing but rounding."""
    return torch.cat([weight.grad.flatten() for weight in workload.model.parameters() if weight.grad is not None])
