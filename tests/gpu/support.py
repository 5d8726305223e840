"""Models and measurements for the GPU tests."""

import gc

import torch
import transformers

from tests import emulator

MIB = 2**20
FAMILIES = ["llama", "bert", "resnet", "gpt2", "t5"]


def build(family, dtype=torch.float32, wide=False):
    """Return a model on the GPU, tiny or at real widths, and a maker of its batches.

    BERT, GPT-2 and T5 have dropout.
    """
    width, heads, vocabulary = (768, 12, 32000) if wide else (32, 2, 101)
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": heads}
    torch.manual_seed(0)
    if family == "llama":
        config = transformers.LlamaConfig(
            **sizes, intermediate_size=width * 8 // 3 // 16 * 16, num_key_value_heads=heads // 2, use_cache=False
        )
        model = transformers.LlamaForCausalLM(config)
    elif family == "bert":
        config = transformers.BertConfig(**sizes, intermediate_size=4 * width, max_position_embeddings=1024)
        model = transformers.BertForMaskedLM(config)
    elif family == "gpt2":
        config = transformers.GPT2Config(
            **sizes, n_positions=1024 if wide else 32, use_cache=False, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
        model.loss_type = "ForCausalLM"  # Otherwise a logged warning breaks the graph.
    elif family == "t5":
        config = transformers.T5Config(
            vocab_size=vocabulary,
            d_model=width,
            d_kv=width // heads,
            d_ff=2 * width,
            num_layers=1,
            num_heads=heads,
            use_cache=False,
            decoder_start_token_id=0,
        )
        model = transformers.T5ForConditionalGeneration(config)
    else:
        stem, widths = (64, [256, 512]) if wide else (8, [16, 32])
        config = transformers.ResNetConfig(embedding_size=stem, hidden_sizes=widths, depths=[2, 1], num_labels=10)
        config.problem_type = "single_label_classification"
        model = transformers.ResNetForImageClassification(config)

    def batch(rows, length):
        """Return a batch. For a ResNet, `length` is the side of an image."""
        draws = torch.Generator().manual_seed(length)
        ids = torch.randint(vocabulary, (rows, length), generator=draws)
        made = {"input_ids": ids, "labels": ids.clone()}
        if family == "resnet":
            made = {"pixel_values": torch.randn(rows, 3, length, length, generator=draws), "labels": ids[:, 0] % 10}
        elif family in ("bert", "t5"):
            made["attention_mask"] = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
        return {name: t.to("cuda", dtype if t.is_floating_point() else None) for name, t in made.items()}

    return model.train().to("cuda", dtype), batch


def peak_of(step):
    """Return a step's peak above what is allocated now. cuBLAS's workspaces outlive it, so they are made first."""
    weight = torch.ones(2, 2, device="cuda", requires_grad=True)
    (weight @ weight).sum().backward()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def card(**changes):
    from tests.emulator import runtime

    assert emulator.state.installed
    return runtime.card(**changes)


def error_in_norm(found, expected):
    found, expected = (torch.cat([tensor.float().flatten() for tensor in tensors]) for tensors in (found, expected))
    return float((found - expected).norm() / expected.norm())
