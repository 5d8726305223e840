"""A short LoRA fine-tune of SmolLM2-135M under TRL, compiling included: its own checkpointing against `RematCallback`.

Each run has a new process, with one thread and one compiling process. Its time is the CPU time of `trainer.train()`,
with that of its child processes.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import transformers

from bench.harness.results import Row, recording
from bench.suites.first_step import in_a_fresh_process
from bench.suites.trainers import losses_of
from remat.adapter.profiling import graphs_compiled

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, MICRO_BATCHES, ROWS = 10, 2, 2
PEER = "checkpointing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="remat's")
    parser.add_argument("--seed", type=int, default=0, help="of the rows' lengths and tokens")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):
        for name in (PEER, "remat, cold cache", "remat, warm cache"):
            with recording(name, rows) as row:
                row.update(in_a_fresh_process(_train, args, name != PEER, cache=None if name == PEER else cache))
                row["cpu_time_vs_peer"] = row["cpu_seconds"] / rows[0]["cpu_seconds"]
                row["loss_error"] = max(abs(ours - peers) for ours, peers in zip(row["losses"], rows[0]["losses"]))
    yield f"smollm-{args.compiler}", rows


def cpu_seconds() -> float:
    return sum(os.times()[:4])  # user and system time, of this process and of the children that it has waited for


def _rows(vocabulary: int, seed: int) -> list[dict[str, list[int]]]:
    draws = random.Random(seed)
    lengths = [min(128, int(draws.lognormvariate(3.2, 0.6)) + 4) for _ in range(STEPS * MICRO_BATCHES * ROWS)]
    return [{"input_ids": [draws.randrange(3, vocabulary) for _ in range(length)]} for length in lengths]


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.readings: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.readings.append(cpu_seconds())


def _train(args: argparse.Namespace, with_remat: bool) -> Row:
    import trl  # Only this command and `trainers` need TRL.
    from datasets import Dataset
    from peft import LoraConfig

    from bench.workloads import trl_jobs
    from remat.trainer import RematCallback

    torch.set_num_threads(1)
    if args.small:
        model, tokenizer = trl_jobs.llama(trl_jobs.SMALL), trl_jobs.tokenizer(trl_jobs.SMALL)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    settings = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": MICRO_BATCHES, "max_steps": STEPS}
    settings |= {"bf16": False, "use_cpu": args.device == "cpu", "logging_steps": 1, "save_strategy": "no"}
    clock, ours = _Clock(), RematCallback(compiler=args.compiler)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as output:
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(output, report_to="none", disable_tqdm=True, **settings),
            train_dataset=Dataset.from_list(_rows(model.config.vocab_size, args.seed)),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
            callbacks=[clock, ours] if with_remat else [clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        clock.readings.append(cpu_seconds())
        trainer.train()
    steps = [end - start for start, end in pairwise(clock.readings)]
    return {
        "cpu_seconds": cpu_seconds() - clock.readings[0],
        "first_step_seconds": steps[0],
        "step_seconds": sum(steps[1:]) / len(steps[1:]),
        "compilations": graphs_compiled(),
        "losses": losses_of(trainer),
    }
