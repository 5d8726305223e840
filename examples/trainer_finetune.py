"""Fine-tunes distilgpt2 through Hugging Face's Trainer, within a budget."""

import argparse
import inspect

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from remat.trainer import RematCallback

MODEL = "distilbert/distilgpt2"


def make_trainer(model: torch.nn.Module, output: str, steps: int) -> transformers.Trainer:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    # Text that needs no download, in passages of different lengths.
    passages = [inspect.getdoc(member) for _, member in inspect.getmembers(inspect, inspect.isfunction)]
    rows = [tokenizer(passage, truncation=True, max_length=128) for passage in passages if passage]
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=4,
        dataloader_drop_last=True,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=steps,
        save_steps=steps,
        save_only_model=True,
        report_to="none",
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return transformers.Trainer(model, arguments, collator, train_dataset=rows[8:], eval_dataset=rows[:8])


def main(argv: list[str] | None = None) -> transformers.Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="min")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="distilgpt2-finetuned")
    args = parser.parse_args(argv)

    trainer = make_trainer(AutoModelForCausalLM.from_pretrained(MODEL), args.output, args.steps)
    trainer.add_callback(RematCallback(budget=args.budget, compiler=args.compiler))
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
