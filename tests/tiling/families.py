"""Two layers of models that people train, at their real widths, with no weights."""

import math

import peft
import torch
import transformers

import remat
from remat.offline.weightless import Weightless

LENGTH = 20480  # This length is above the usual sliding windows, and equals no width of these models.
DECODER = {"num_hidden_layers": 2}
# Each entry has what differs from its config's defaults, which are those of a published model.
FAMILIES = {
    "llama": DECODER | {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8},
    "mistral": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER,
    "gemma": DECODER,
    "gemma2": DECODER,
    "phi3": DECODER | {"max_position_embeddings": LENGTH},
    "olmo2": DECODER,
    "gpt_neox": DECODER | {"hidden_size": 4096, "intermediate_size": 16384, "num_attention_heads": 32},
    "mixtral": DECODER,
    "qwen3_moe": DECODER | {"intermediate_size": 5120},
    "bart": {"encoder_layers": 2, "decoder_layers": 2, "max_position_embeddings": LENGTH},
    "bert": DECODER | {"max_position_embeddings": LENGTH},
}
CLASSES = {"bart": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModelForMaskedLM}


def _linear_layers(model):
    """Return a pattern for each linear layer but the head.

    With "all-linear", peft also adapts stacked experts, in a way that breaks the graph.
    """
    head = model.get_output_embeddings()
    return "|".join(
        name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and layer is not head
    )


def analysed(family, lora, padded):
    """Return the report on a family's lowest plan for an H100, the tokens in a row, and the vocabulary's size."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], use_cache=False)
    with Weightless():
        model = CLASSES.get(family, transformers.AutoModelForCausalLM).from_config(config, dtype=torch.bfloat16)
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=_linear_layers(model)))
    ids = torch.zeros(1, LENGTH, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids.clone()} | ({"attention_mask": torch.ones_like(ids)} if padded else {})
    return (
        remat.analyze(model.train(), batch, device="h100", budget="min", lazy_outputs=True),
        LENGTH,
        config.vocab_size,
    )


def whole_values(report, length, vocabulary):
    """Return the values that the plans make which have a number for each token and word, or each pair of tokens."""
    made = {g.graph.values[i.value] for g in report.graphs for i in g.playback.instances if i.value is not None}
    return [
        (value.name, value.shape)
        for value in made
        if value.bytes >= math.prod(value.shape)
        and sum(size >= length - 1 and size <= length + 16 for size in value.shape) + (vocabulary in value.shape) > 1
    ]
