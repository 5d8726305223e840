"""Teaches a pretrained chat model to write dates in ISO form, with TRL's SFTTrainer and LoRA.

It trains twice, with TRL's own gradient checkpointing and then with remat, and prints what a step took each time.
"""

import argparse
import datetime
import random
import statistics
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import remat
from remat.trainer import RematCallback


def dates(count: int) -> Dataset:
    """This data needs no download."""
    days = random.Random(0).sample(range(50_000), count)
    found = [datetime.date(1900, 1, 1) + datetime.timedelta(day) for day in days]
    return Dataset.from_list([{"prompt": f"{date:%d %B %Y} in ISO form:", "completion": f" {date}"} for date in found])


class MeasuredTrainer(SFTTrainer):
    """Times each forward and backward but the last, whose peak it measures."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seconds, self.peak_bytes = [], 0

    def training_step(self, *args):
        step, losses, start = super().training_step, [], time.perf_counter()
        if self.state.global_step == self.state.max_steps - 1:
            self.peak_bytes = remat.measure(lambda: losses.append(step(*args))).peak_bytes
        else:
            losses.append(step(*args))
            losses[0].item()  # This waits for the GPU.
            self.seconds.append(time.perf_counter() - start)
        return losses[0]


def train(args: argparse.Namespace, output: str, callbacks: list[RematCallback]) -> MeasuredTrainer:
    config = SFTConfig(
        output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=1e-3,
        logging_steps=1,
        pad_to_multiple_of=32,  # Every batch then has the same length, so the steps can be compared.
        bf16=torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    set_seed(0)
    data, lora = dates(args.steps * args.batch), LoraConfig(task_type="CAUSAL_LM")
    trainer = MeasuredTrainer(args.model, config, train_dataset=data, peft_config=lora, callbacks=callbacks)
    trainer.train()
    return trainer


def main(argv: list[str] | None = None) -> SFTTrainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", help="remat's, such as auto or 1GiB (default: 1.25 times checkpointing's peak)")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--output", default="dates-lora")
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("--steps must be at least 2: one step is timed, and another measured")

    with tempfile.TemporaryDirectory() as output:
        checkpointed = train(args, output, [])
    callback = RematCallback(budget=args.budget or int(1.25 * checkpointed.peak_bytes), compiler=args.compiler)
    ours = train(args, args.output, [callback])  # The callback is all that remat needs.

    print(f"\n{'':15}{'peak':>12}{'a step':>10}{'first step':>12}{'last loss':>11}")
    for name, trainer in (("checkpointing", checkpointed), ("remat", ours)):
        times = f"{statistics.median(trainer.seconds):8.2f} s{trainer.seconds[0]:10.1f} s"
        print(f"{name:15}{trainer.peak_bytes / 2**20:8.1f} MiB{times}{trainer.state.log_history[-2]['loss']:11.4f}")
    return ours


if __name__ == "__main__":
    main()
