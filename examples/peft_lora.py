"""Trains LoRA adapters on a small frozen Llama, within a budget."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import remat


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="2.5MiB")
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
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    model.compile(backend="remat", options={"budget": args.budget, "compiler": args.compiler})
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    tokens = torch.randint(128, (4, 128))

    losses = []
    for _ in range(args.steps):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
    print(remat.report())
