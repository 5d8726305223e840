"""Trains a small Llama with accelerate, accumulating gradients, within a budget."""

import argparse

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import remat

MICRO_BATCHES = 2


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="3MiB")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args(argv)

    config = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=176,
        num_attention_heads=4,
        vocab_size=128,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    model.compile(backend="remat", options={"budget": args.budget, "compiler": args.compiler})
    rows = torch.randint(128, (4, 128)).repeat(MICRO_BATCHES * args.steps, 1)
    accelerator = Accelerator(gradient_accumulation_steps=MICRO_BATCHES)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(rows, batch_size=4))

    losses = []
    for tokens in batches:
        with accelerator.accumulate(model):
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        accelerator.print(f"loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
    print(remat.report())
