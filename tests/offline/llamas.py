"""A small language model, and what a real job that trains it takes."""

import torch
import transformers

import remat
from remat.adapter.autograd import stored_bytes

SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "vocab_size": 256}


def config(layers=2, **sizes):
    found = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **SIZES | sizes)
    found.architectures = ["LlamaForCausalLM"]
    return found


def llama(layers=2, **sizes):
    return transformers.LlamaForCausalLM(config(layers, **sizes))


def hf_target(folder, layers=1, **sizes):
    config(layers, **sizes).save_pretrained(folder)
    return f"hf:{folder}"


def tokens(rows, length):
    ids = torch.randint(SIZES["vocab_size"], (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def held_bytes(model, batch, optimizers):
    """Return the bytes that a job holds between steps. Only the state dict shows the scales of bitsandbytes."""
    state = [tensor for optimizer in optimizers for entry in optimizer.state.values() for tensor in entry.values()]
    scales = [tensor for name, tensor in model.state_dict().items() if ".weight." in name]
    return sum(map(stored_bytes, [*model.parameters(), *model.buffers(), *scales, *batch.values(), *state]))


def backward(model, batch):
    outputs = model(**batch)  # A prediction counts the outputs until the backward ends.
    outputs.loss.backward()


def measured_job(model, batch, **options):
    """Return the measured peak of a whole job under fused AdamW."""
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], fused=True
    )
    model.compile(backend="remat", options={"compiler": "eager", **options})

    def step():
        backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        step()
    return held_bytes(model, batch, [optimizer]) + remat.measure(step).peak_bytes
