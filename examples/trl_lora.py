"""Teaches a pretrained chat model to write dates in ISO form, with TRL's SFTTrainer and LoRA, within a budget."""

import argparse
import datetime
import random

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from remat.trainer import RematCallback


def dates(count: int) -> Dataset:
    """Data that needs no download."""
    days = random.Random(0).sample(range(50_000), count)
    found = [datetime.date(1900, 1, 1) + datetime.timedelta(day) for day in days]
    return Dataset.from_list([{"prompt": f"{date:%d %B %Y} in ISO form:", "completion": f" {date}"} for date in found])


def main(argv: list[str] | None = None) -> SFTTrainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--output", default="dates-lora")
    args = parser.parse_args(argv)

    config = SFTConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=1e-3,
        logging_steps=1,
        pad_to_multiple_of=32,  # one length is one compilation
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = SFTTrainer(
        args.model,
        config,
        train_dataset=dates(args.steps * args.batch),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
        callbacks=[RematCallback(budget=args.budget, compiler=args.compiler)],  # all that remat needs
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
