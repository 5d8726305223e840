"""Fine-tunes distilgpt2 through Hugging Face's Trainer, within a budget."""

import argparse
import inspect

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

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

    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    # In place, because Trainer reads the signature of `forward` and saves the model's own state dict.
    model.compile(backend="remat", options={"budget": args.budget, "compiler": args.compiler})
    trainer = make_trainer(model, args.output, args.steps)
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
