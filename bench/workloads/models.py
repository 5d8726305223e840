"""`WORKLOADS["llama"]()` builds a model and its batch, and `WORKLOADS["llama"](small=True)` builds them for a test."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

import torch
import transformers
from torch import Tensor, nn

from bench.workloads.unet import Stage, UNet
from bench.workloads.vae import LATENT_CHANNELS, Decoder

# Left unset, a classifier fills it in during its first step, and is compiled again for its second.
PROBLEM_TYPE = "single_label_classification"


@dataclass
class Workload:
    """A workload has a model with random weights, a batch with labels, and the blocks that a user would checkpoint."""

    model: nn.Module
    batch: dict[str, Tensor]
    blocks: list[nn.Module]
    autocast: torch.dtype | None = None

    @property
    def device(self) -> torch.device:
        return self.batch["labels"].device

    def clone(self) -> "Workload":
        """Return a copy to compile or checkpoint. It shares the parameters, so that many copies fit one device."""
        return copy.deepcopy(self, memo={id(parameter): parameter for parameter in self.model.parameters()})

    def step(self, forward: Callable[..., object] | None = None) -> Tensor:
        """Unset the gradients, then `accumulate`."""
        self.model.zero_grad()
        return self.accumulate(forward)

    def accumulate(self, forward: Callable[..., object] | None = None) -> Tensor:
        """Run the model (or `forward`) and its backward, holding the outputs until that ends. Return the loss."""
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            outputs = (self.model if forward is None else forward)(**self.batch)
        loss = outputs if isinstance(outputs, Tensor) else outputs["loss"]
        loss.backward()
        return loss.detach()


WORKLOADS: dict[str, Callable[..., Workload]] = {}


def _workload(build: Callable[[bool], Workload]) -> Callable[..., Workload]:
    """Register a workload, built on the device from a fixed seed."""

    @wraps(build, assigned=("__name__", "__doc__"))
    def seeded(small: bool = False, device: str = "cpu") -> Workload:
        torch.manual_seed(0)
        with torch.device(device):
            workload = build(small)
        workload.model.train()
        return workload

    WORKLOADS[build.__name__] = seeded
    return seeded


def token_batch(vocabulary: int, rows: int, length: int) -> dict[str, Tensor]:
    """Return random tokens that are their own labels."""
    tokens = torch.randint(vocabulary, (rows, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def causal_lm(layers: int, hidden: int, vocabulary: int, rows: int, length: int, **settings: object) -> Workload:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_attention_heads=max(4, hidden // 128),
        vocab_size=vocabulary,
        max_position_embeddings=max(2048, length),
        use_cache=False,
        **settings,
    )
    model = transformers.LlamaForCausalLM(config)
    return Workload(model, token_batch(vocabulary, rows, length), list(model.model.layers))


def _instances(model: nn.Module, kind: type[nn.Module]) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, kind)]


@_workload
def llama(small: bool) -> Workload:
    """This decoder's memory is in its layers."""
    if small:
        return causal_lm(layers=4, hidden=64, vocabulary=128, rows=4, length=128)
    return causal_lm(layers=8, hidden=256, vocabulary=512, rows=8, length=512)


@_workload
def lm(small: bool) -> Workload:
    """This decoder's memory is in its logits."""
    if small:
        return causal_lm(layers=2, hidden=64, vocabulary=4096, rows=2, length=128)
    return causal_lm(layers=4, hidden=256, vocabulary=32_000, rows=4, length=512)


@_workload
def bert(small: bool) -> Workload:
    """This encoder has dropout."""
    layers, hidden, rows, length = (2, 64, 8, 64) if small else (6, 256, 16, 256)
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_attention_heads=4,
        vocab_size=2000,
        problem_type=PROBLEM_TYPE,
    )
    model = transformers.BertForSequenceClassification(config)
    batch = {"input_ids": torch.randint(2000, (rows, length)), "labels": torch.randint(2, (rows,))}
    return Workload(model, batch, list(model.bert.encoder.layer))


@_workload
def resnet(small: bool) -> Workload:
    """This network has convolutions and batch normalisation."""
    stem, widths, rows, side = (8, [32, 64], 8, 64) if small else (32, [128, 256, 512, 1024], 32, 128)
    config = transformers.ResNetConfig(
        embedding_size=stem, hidden_sizes=widths, depths=[2] * len(widths), problem_type=PROBLEM_TYPE
    )
    model = transformers.ResNetForImageClassification(config)
    batch = {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(2, (rows,))}
    return Workload(model, batch, [layer for stage in model.resnet.encoder.stages for layer in stage.layers])


@_workload
def t5(small: bool) -> Workload:
    """In this encoder-decoder, every decoder block reads the encoder's output."""
    layers, hidden, rows, length = (1, 64, 4, 64) if small else (3, 192, 16, 128)
    config = transformers.T5Config(
        num_layers=layers,
        d_model=hidden,
        d_kv=hidden // 4,
        d_ff=4 * hidden,
        num_heads=4,
        vocab_size=512,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = transformers.T5ForConditionalGeneration(config)
    return Workload(model, token_batch(512, rows, length), [*model.encoder.block, *model.decoder.block])


@_workload
def unet(small: bool) -> Workload:
    """This U-Net has long skips."""
    widths, rows, side = ([8, 16], 4, 32) if small else ([16, 32, 64, 128, 256], 8, 128)
    model = UNet(widths)
    batch = {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randn(rows, 3, side, side)}
    return Workload(model, batch, _instances(model, Stage))


@_workload
def unet_3d(small: bool) -> Workload:
    """This U-Net takes one volume, so that there is no batch to divide."""
    widths, size = ([8, 16], (64, 32, 32)) if small else ([16, 32, 64], (128, 64, 64))
    model = UNet(widths, dims=3)
    batch = {"pixel_values": torch.randn(1, 3, *size), "labels": torch.randn(1, 3, *size)}
    return Workload(model, batch, _instances(model, Stage))


@_workload
def vae_decoder(small: bool) -> Workload:
    """This decoder of a VAE makes one image, and has a loss on its pixels."""
    widths, side = ([32, 16], 96) if small else ([128, 64, 32], 128)
    model, pixels = Decoder(widths), side * 2 ** (len(widths) - 1)
    batch = {"latents": torch.randn(1, LATENT_CHANNELS, side, side), "labels": torch.randn(1, 3, pixels, pixels)}
    return Workload(model, batch, list(model.blocks))


@_workload
def lora(small: bool) -> Workload:
    """This frozen decoder has PEFT's adapters on its attention."""
    import peft  # It is slow to import, and no other workload needs it.

    base = llama(small=True) if small else causal_lm(layers=6, hidden=256, vocabulary=512, rows=8, length=256)
    # The adapters are random, since the usual zeros would make half of the gradients zero.
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return Workload(peft.get_peft_model(base.model, adapters), base.batch, base.blocks)


@_workload
def moe(small: bool) -> Workload:
    """This mixture of experts includes its router's loss."""
    layers, hidden, rows, length = (2, 32, 2, 64) if small else (4, 128, 4, 256)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        moe_intermediate_size=hidden,
        num_experts=8,
        num_experts_per_tok=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=256,
        output_router_logits=True,
        use_cache=False,
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    return Workload(model, token_batch(256, rows, length), list(model.model.layers))


@_workload
def llama_1b(small: bool) -> Workload:
    """This decoder is for a GPU. It has about a billion parameters, and runs under bf16 autocast."""
    if small:
        workload = causal_lm(layers=2, hidden=64, vocabulary=512, rows=2, length=128)
    else:
        workload = causal_lm(layers=8, hidden=3072, vocabulary=32_000, rows=4, length=4096)
    workload.autocast = torch.bfloat16
    return workload


@_workload
def tune(small: bool) -> Workload:
    """This decoder has a fine-tune's proportions: its parameters and their state outweigh its activations."""
    shared = {"num_key_value_heads": 2, "tie_word_embeddings": True}
    if small:
        return causal_lm(layers=2, hidden=64, vocabulary=4096, rows=2, length=64, **shared)
    return causal_lm(layers=12, hidden=256, vocabulary=10_000, rows=2, length=256, **shared)
