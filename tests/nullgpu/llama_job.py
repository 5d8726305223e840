"""Trains a Llama of a billion parameters on the null GPU, and prints the outcome as JSON.

python -m tests.nullgpu -m tests.nullgpu.llama_job          the lowest total that remat accepts
python -m tests.nullgpu -m tests.nullgpu.llama_job BYTES    five steps on a card of that size, with that total
"""

import json
import re
import sys

import torch
import transformers
from pydantic import ByteSize, TypeAdapter

import remat
from tests import nullgpu

SIZES = {"vocab_size": 50257, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
ROWS, LENGTH, STEPS = 4, 4096, 5


def train(total, resumed=False):
    config = transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids, padding = (torch.ones(ROWS, LENGTH, dtype=torch.long) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if resumed:  # A refusal can count the optimizer's state only once there is one.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()

    @torch.compile(backend="remat", options={"budget": f"{total}B total"})
    def loss():
        return model(input_ids=ids, attention_mask=padding, labels=ids).loss

    for _ in range(STEPS):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def lowest_total():
    try:
        train(2**20, resumed=True)
    except remat.BudgetError as refusal:
        named = re.search(r'device of "(.*?) total"', str(refusal))[1]
        return {"total_bytes": TypeAdapter(ByteSize).validate_python(named), "refusal": str(refusal)}
    raise AssertionError("a card of 1 MiB was accepted")


def run_on(total):
    with nullgpu.card(capacity=total):
        train(total)
    report = remat.report()
    return {
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "context_bytes": nullgpu.CONTEXT_BYTES,
        "extra_flops": report.extra_flops,
        "report": str(report).splitlines()[0],
    }


if __name__ == "__main__":
    print(json.dumps(run_on(int(sys.argv[1])) if sys.argv[1:] else lowest_total()))
