"""Trains a small Llama with Lightning, within a budget."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import remat


class LanguageModel(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.losses: list[float] = []

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.losses.append(loss.item())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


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
    module = LanguageModel(LlamaForCausalLM(config))
    # The inner model: `training_step` never calls the LightningModule itself, so compiling that would do nothing.
    module.model.compile(backend="remat", options={"budget": args.budget, "compiler": args.compiler})
    rows = torch.randint(128, (4, 128)).repeat(args.steps, 1)
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader(rows, batch_size=4))
    return module.losses


if __name__ == "__main__":
    main()
    print(remat.report())
