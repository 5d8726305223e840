"""Trains a small Llama twice, plainly and under a memory budget, and compares their measured peaks and losses."""

import argparse
import os
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from transformers import LlamaConfig, LlamaForCausalLM

import remat

CONFIG = LlamaConfig(
    num_hidden_layers=6, hidden_size=128, intermediate_size=352, num_attention_heads=4, vocab_size=256, use_cache=False
)
ROWS, LENGTH = 8, 256


def train(name: str, budget: str | None, steps: int, progress: Progress) -> tuple[int, list[float]]:
    """Learns the bytes of this file. Returns the measured peak of the last step, and each step's loss."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    if budget:
        model.compile(backend="remat", options={"budget": budget})
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH, 1)
    losses: list[float] = []

    def forward_and_backward() -> None:
        output = model(input_ids=batch, labels=batch)
        output.loss.backward()
        losses.append(output.loss.item())

    for step in progress.track(range(steps), description=name):
        batch = windows[torch.randint(len(windows), (ROWS,))]
        optimizer.zero_grad()
        if step == steps - 1:
            peak = remat.measure(forward_and_backward).peak_bytes
        else:
            forward_and_backward()
        optimizer.step()
    return peak, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="48MiB")
    parser.add_argument("--steps", type=int, default=10, choices=range(2, 1001), metavar="N")
    args = parser.parse_args()

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler behind `measure` is chatty
    console = Console(markup=False)
    console.print("remat's first step compiles the model, which takes a minute or two on a CPU.")
    table = Table("", "measured peak", "first loss", "last loss")
    with Progress(console=console) as progress:
        for name, budget in (("plain", None), (f"remat, budget {args.budget}", args.budget)):
            peak, losses = train(name, budget, args.steps, progress)
            table.add_row(name, f"{peak / 2**20:.1f} MiB", f"{losses[0]:.4f}", f"{losses[-1]:.4f}")
    console.print(str(remat.report()), table, highlight=False, soft_wrap=True, sep="\n")


if __name__ == "__main__":
    main()
