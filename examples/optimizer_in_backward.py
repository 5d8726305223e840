"""Trains a small Llama with each parameter stepped, and its gradient freed, inside the backward.

No code sees all the gradients at once, so this rules out clipping by their total norm, `GradScaler` and accumulation.
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import remat


def build() -> tuple[torch.nn.Module, torch.Tensor]:
    config = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=176,
        num_attention_heads=4,
        vocab_size=128,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config), torch.randint(128, (4, 128))


def step_in_backward(model: torch.nn.Module) -> None:
    optimizers = {parameter: torch.optim.AdamW([parameter], fused=True) for parameter in model.parameters()}

    def step(parameter: torch.Tensor) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="3.5MiB")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args(argv)

    model, tokens = build()
    step_in_backward(model)
    model.compile(backend="remat", options={"budget": args.budget, "compiler": args.compiler})

    losses = []
    for _ in range(args.steps):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        losses.append(loss.item())
        print(f"loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
    print(remat.report())
