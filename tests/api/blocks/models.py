"""Small models of the shapes that `remat.compile` tells apart, and a run of one beside its uncompiled copy."""

import copy
import warnings

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import remat
from bench.harness.stock import graphs_compiled
from tests.step.models import WIDTH, Block
from tests.support import measured_peak


class Backbone(nn.Module):
    def __init__(self, vocabulary, depth, block):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(vocabulary, WIDTH), nn.ModuleList(block() for _ in range(depth))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return x


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=64, depth=6, block=Block):
        super().__init__()
        self.backbone, self.head = Backbone(vocabulary, depth, block), nn.Linear(WIDTH, vocabulary)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.backbone(ids)).flatten(0, 1), ids.flatten())


class Gpt(nn.Module):
    """A model whose loop over its blocks and whose head are in the same forward."""

    def __init__(self, vocabulary=64, depth=6, block=Block):
        super().__init__()
        blocks = nn.ModuleList(block() for _ in range(depth))
        self.parts = nn.ModuleDict({"embedding": nn.Embedding(vocabulary, WIDTH), "blocks": blocks})
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, ids):
        x = self.parts.embedding(ids)
        for block in self.parts.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def tokens(length=128, rows=4):
    return {"ids": torch.randint(64, (rows, length))}


def llama(layers=3, vocabulary=128, lora=False, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": vocabulary}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes | changes))
    return with_lora(model) if lora else model


def with_lora(model):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, settings)


def padded(length, rows=2, device="cpu"):
    ids, mask = torch.randint(2, 100, (rows, length), device=device), torch.ones(rows, length, device=device).long()
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output.loss


def step(model, batch):
    model.zero_grad()
    loss = loss_of(model(**batch))
    loss.backward()
    return loss.detach()


def peak(model, batch):
    return measured_peak(model, lambda: loss_of(model(**batch)).backward())


def results(model, batch, seed):
    torch.manual_seed(seed)
    loss = step(model, batch)
    return loss, [p.grad for p in model.parameters()], list(model.buffers()), torch.get_rng_state()


def train_beside_its_copy(model, batches, compiler="eager", device="cpu", **options):
    """Check each step's loss, gradients, buffers and generator. Return how many graphs each step compiled."""
    plain, counts = copy.deepcopy(model).to(device), []
    assert remat.compile(model.to(device), compiler=compiler, **options) is model
    for seed, batch in enumerate(batches):
        before = graphs_compiled()
        torch.testing.assert_close(results(model, batch, seed), results(plain, batch, seed), rtol=1e-4, atol=1e-6)
        counts.append(graphs_compiled() - before)
    return counts


def calls():
    return {graph.name: graph.calls for graph in remat.report().graphs}


def lowest_peak_of_the_whole(model, batch, **options):
    whole = copy.deepcopy(model)
    whole.compile(backend="remat", options={"budget": "min", "compiler": "eager", **options})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(whole, batch)
    lowest = remat.report().peak_bytes
    torch.compiler.reset()
    return lowest
