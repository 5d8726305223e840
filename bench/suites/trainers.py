"""These suites fine-tune SmolLM2-135M with LoRA under TRL, with its own checkpointing and with `RematCallback`.

Each run has a new process. Its time is the CPU time of `trainer.train()`, which includes all compiling.
"""

import random
import resource
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers

import remat
from bench.harness import tables
from bench.harness.processes import cpu_seconds, with_cache
from bench.harness.results import Row, Settings, Suite, recording
from bench.harness.stock import graphs_compiled

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS: tables.Columns = {
    "cpu_seconds": ("whole run, s", "{:.0f}".format),
    "time_vs_peer": ("time ratio", tables.ratio),
    "step_vs_peer": ("a later step's", tables.ratio),
    "peak_bytes": ("step's peak, MiB", tables.mebibytes),
    "resident_bytes": ("process's peak, MiB", tables.mebibytes),
    "loss_error": ("loss error", tables.rounding),
}


@dataclass(frozen=True)
class Run:
    """A run is one way to train a job."""

    name: str
    with_remat: bool = False
    checkpointing: dict[str, Any] = field(default_factory=dict)  # These are TRL's `activation_checkpointing_kwargs`.
    at_default_peak: bool = False  # remat's budget is the peak of TRL's default, and otherwise "auto".
    is_warm: bool = False  # The run has the cache that the run before it left.


@dataclass(frozen=True)
class FineTune:
    """A fine-tune has some steps of some micro-batches, and the runs that are compared on them."""

    title: str
    steps: int
    micro_batches: int
    rows: int
    tokens: int | None  # With none, the lengths are log-normal.
    runs: Sequence[Run]


DEFAULT, COLD = Run("TRL's default"), Run("remat", with_remat=True)
SHORT_ROWS = FineTune(
    "10 steps of short rows", 10, 2, 2, None, [DEFAULT, COLD, Run("remat, warm cache", True, is_warm=True)]
)
LONG_ROWS = FineTune(
    "12 steps of 512 tokens",
    12,
    1,
    1,
    512,
    [
        DEFAULT,
        Run("every second layer", checkpointing={"every_n_layers": 2}),
        COLD,
        Run("remat, the default's peak", with_remat=True, at_default_peak=True),
    ],
)


def measure(job: FineTune, settings: Settings) -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as caches:
        for run in job.runs:
            with recording(run.name, rows) as row:
                if not run.is_warm:
                    cache = tempfile.mkdtemp(dir=caches)
                if run.at_default_peak:
                    row["budget_bytes"] = rows[0]["peak_bytes"]
                row.update(with_cache(cache, _train, job, run, row.get("budget_bytes", "auto"), settings))
                default = rows[0]
                row["time_vs_peer"] = row["cpu_seconds"] / default["cpu_seconds"]
                row["step_vs_peer"] = statistics.mean(row["steps"][2:]) / statistics.mean(default["steps"][2:])
                row["loss_error"] = max(abs(ours - theirs) for ours, theirs in zip(row["losses"], default["losses"]))
    return rows


def _dataset(job: FineTune, vocabulary: int) -> list[dict[str, list[int]]]:
    draws, count = random.Random(0), job.steps * job.micro_batches * job.rows
    lengths = [job.tokens or min(128, int(draws.lognormvariate(3.2, 0.6)) + 4) for _ in range(count)]
    return [{"input_ids": [draws.randrange(3, vocabulary) for _ in range(length)]} for length in lengths]


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.readings: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.readings.append(cpu_seconds())


def _trainer(job: FineTune, run: Run, callbacks: list[Any], settings: Settings, output: str) -> Any:
    import trl  # No other suite needs TRL.
    from datasets import Dataset
    from peft import LoraConfig

    from bench.workloads import trl_jobs

    if settings.small:
        size = trl_jobs.Size(layers=2, width=32)
        model, tokenizer = trl_jobs.llama(size), trl_jobs.tokenizer(size)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = trl.SFTConfig(
        output,
        max_steps=job.steps,
        gradient_accumulation_steps=job.micro_batches,
        per_device_train_batch_size=job.rows,
        activation_checkpointing_kwargs=run.checkpointing or None,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_list(_dataset(job, model.config.vocab_size)),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        callbacks=callbacks,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _train(job: FineTune, run: Run, budget: int | str, settings: Settings) -> Row:
    from remat.trainer import RematCallback

    clock = _Clock()
    ours = [RematCallback(budget=budget, compiler=settings.compiler)] if run.with_remat else []
    with tempfile.TemporaryDirectory() as output:
        trainer = _trainer(job, run, [clock, *ours], settings, output)
        calls = _record_steps(trainer)
        clock.readings.append(cpu_seconds())
        trainer.train()
        figures = {
            "cpu_seconds": cpu_seconds() - clock.readings[0],
            "steps": [round(end - start, 2) for start, end in pairwise(clock.readings)],
            "resident_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "traces": graphs_compiled(),
            "losses": losses_of(trainer),
        }
        # The profiler would slow the run, so the largest micro-batch is measured after it.
        measure_last_step(trainer, figures)
        trainer.training_step(*max(calls, key=lambda call: call[1]["input_ids"].numel()))
    return figures


def _record_steps(trainer: Any) -> list[tuple[Any, ...]]:
    """Return a list that gets the arguments of each `training_step`."""
    training_step, calls = trainer.training_step, []

    def recorded(model: Any, inputs: Any, *rest: Any) -> Any:
        calls.append((model, dict(inputs), *rest))
        return training_step(model, inputs, *rest)

    trainer.training_step = recorded
    return calls


def measure_last_step(trainer: Any, figures: Row) -> None:
    """Have the trainer put the peak and the FLOPs of its last `training_step` into `figures`."""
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


def table(job: FineTune, rows: Sequence[Row]) -> str:
    return tables.table_of(rows, job.title, COLUMNS)


def suite(job: FineTune) -> Suite:
    return Suite(f"SmolLM2-135M under TRL, for {job.title}", partial(measure, job), partial(table, job))
