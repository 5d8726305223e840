"""TRL's trainers with LoRA: their own checkpointing against `RematCallback`.

The peak and the FLOPs are those of the third `training_step`, with TRL's head, its reference model and generation.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PrinterCallback

import remat
from bench.harness.results import Row, recording
from bench.harness.trial import forget_compiled_code
from remat.adapter.profiling import graphs_compiled

JOBS = ("sft", "dpo", "grpo", "qlora")
STEPS = 3  # the first two may compile
PLAIN, PEER = "eager", "checkpointing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="remat's")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rows", type=int, help="of 256 tokens, in a step. With few, TRL's head takes most memory")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    from bench.workloads.trl_jobs import SMALL, Size  # Only this command needs TRL.

    size = SMALL if args.small else Size()
    size = replace(size, rows=args.rows or size.rows)
    for job in args.jobs:
        rows: list[Row] = []
        for name in (PLAIN, PEER, "remat@min", f"remat@{PEER}"):
            with recording(name, rows) as row:
                if name == f"remat@{PEER}":
                    row["budget_bytes"] = rows[1]["peak_bytes"]
                options = {"budget": row.get("budget_bytes", "min"), "compiler": args.compiler}
                settings = {"activation_checkpointing": name != PLAIN, "use_cpu": args.device == "cpu"}
                row.update(_train(job, size, options if name.startswith("remat") else None, settings))
                row["extra_flops"] = row["flops"] / rows[0]["flops"] - 1
                row["loss_error"] = max(abs(ours - plain) for ours, plain in zip(row["losses"], rows[0]["losses"]))
        yield f"trainers-{job}-{size.rows}-rows-{args.compiler}", rows


def _train(job: str, size: Any, options: dict[str, Any] | None, settings: dict[str, Any]) -> Row:
    from bench.workloads.trl_jobs import trainer_for
    from remat.trainer import RematCallback

    forget_compiled_code()
    with tempfile.TemporaryDirectory() as output:
        callbacks = [RematCallback(**options)] if options else []
        trainer, figures = trainer_for(job, size, output, callbacks, max_steps=STEPS, **settings), {}
        measure_last_step(trainer, figures)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return figures | {"losses": losses_of(trainer)}


def measure_last_step(trainer: Any, figures: Row) -> None:
    """Has the trainer fill in `figures` as it trains."""
    training_step = trainer.training_step

    def measured(*args: Any) -> Any:
        if trainer.state.global_step < trainer.state.max_steps - 1:
            return training_step(*args)
        losses, compiled = [], graphs_compiled()
        found = remat.measure(lambda: losses.append(training_step(*args)))
        if graphs_compiled() != compiled:
            raise RuntimeError("the measured step compiled a graph")
        figures.update(peak_bytes=found.peak_bytes, flops=found.flops)
        return losses[0]

    trainer.training_step = measured


def losses_of(trainer: Any) -> list[float]:
    return [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
