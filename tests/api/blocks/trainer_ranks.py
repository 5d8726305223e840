"""Trains with and without the callback, as one rank under torchrun, and writes `<folder>/<rank>.json`."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

import remat
from bench.suites.trainers import losses_of, measure_last_step
from remat.trainer import RematCallback
from tests.api.blocks.models import llama
from tests.support import recomputed_ops

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}
# Each setup has its changes to the trainer's arguments, its changes to the model, and its budget.
SETUPS = {
    "fsdp2": (FSDP2, {}, "min"),
    "fsdp2, tied, in bytes": (FSDP2, {"tie_word_embeddings": True}, "10MiB"),
    "fsdp2, offloaded": ({"fsdp": True, "fsdp_config": {"version": 2, "cpu_offload": True}}, {}, "min"),
    "fsdp2, lora, bf16": (FSDP2 | {"bf16": True}, {"lora": True}, "min"),
    "ddp, in bytes": ({}, {}, "10MiB"),
}


def shard_on_a_cpu():
    """Have accelerate take FSDP when it is asked to, which it does only where there are GPUs."""
    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.fsdp_plugin = fsdp_plugin
            if isinstance(fsdp_plugin.cpu_offload, CPUOffloadPolicy):
                fsdp_plugin.cpu_offload.pin_memory = False  # Pinning needs a GPU.
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def train(folder, changes, model_changes, callbacks):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, figures = llama(2, vocabulary=2048, **model_changes), {}
    start = torch.cat([p.detach().flatten() for p in model.parameters()])
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (64, 128))]
    settings = {"max_steps": 4, "logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {"use_cpu": True, "ddp_backend": "gloo", "activation_checkpointing": True}
    # Under plain SGD at a rate of 1, the change in the weights shows the gradients.
    settings |= {
        "optim": "sgd",
        "learning_rate": 1.0,
        "dataloader_pin_memory": False,
    }
    arguments = transformers.TrainingArguments(folder, **settings | changes)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:16], callbacks=callbacks)
    measure_last_step(trainer, figures)
    trainer.train()
    end = torch.cat([(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in model.parameters()])
    trainer.evaluate()
    return figures["peak_bytes"], losses_of(trainer), end - start, type(model).__name__


def compare(folder, name, compiler):
    changes, model_changes, budget = SETUPS[name]
    their_peak, their_losses, their_update, _ = train(folder, changes, model_changes, [])
    peak, losses, update, kind = train(
        folder, changes, model_changes, [RematCallback(budget=budget, compiler=compiler)]
    )
    return {
        "peaks": [peak, their_peak],
        "budget": remat.report().budget_bytes,
        "losses": [losses, their_losses],
        "error": ((update - their_update).norm() / their_update.norm()).item(),
        "is_sharded": kind.startswith("FSDP"),
        "recomputed": recomputed_ops(),
    }


if __name__ == "__main__":
    folder, compiler, *names = sys.argv[1:]
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="remat")
    shard_on_a_cpu()
    found = {name: compare(folder, name, compiler) for name in names}
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
