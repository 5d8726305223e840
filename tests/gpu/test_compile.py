"""Tests `remat.compile` on a GPU, where attention pads its mask and the backward runs on another thread."""

import copy

import pytest
import torch

import remat
from tests.api.blocks.models import LanguageModel, calls, llama, padded, peak, step, train_beside_its_copy
from tests.step.models import Block
from tests.support import recomputed_ops

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning:remat")]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_adapters_train_by_blocks_at_any_length_and_hold_the_mask_once(compiler):
    model, held = llama(lora=True), []
    batches = [padded(length, device="cuda") for length in (21, 35, 13, 43)]
    assert train_beside_its_copy(model, batches, compiler, "cuda", budget="16GiB") == [2, 0, 0, 0]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: held.append(tensor) or tensor, lambda tensor: tensor):
        step(model, batches[-1])
    assert len({t.untyped_storage().data_ptr() for t in held if t.shape[-2:] == (43, 43)}) == 1


def test_blocks_hold_a_budget_against_the_allocator():
    plain, model, batch = llama(6, lora=True).cuda(), llama(6, lora=True), padded(128, device="cuda")
    step(plain, batch)
    budget = peak(plain, batch) // 2
    train_beside_its_copy(model, [batch] * 2, device="cuda", budget=budget)
    assert peak(model, batch) <= budget and calls()["LlamaDecoderLayer"] == 6 and recomputed_ops()


class UntraceableDropout(Block):
    def forward(self, x):
        return super().forward(torch.dropout(x, 0.5, True) if x.isfinite().all() else x)


def test_a_checkpointed_block_draws_the_same_mask_again():
    model, batch, found = LanguageModel(block=UntraceableDropout).cuda(), {"ids": torch.randint(64, (2, 8)).cuda()}, []
    for each in (copy.deepcopy(model), remat.compile(model, budget="1GiB", compiler="eager")):
        torch.manual_seed(0)
        found.append([step(each, batch), [parameter.grad for parameter in each.parameters()]])
    torch.testing.assert_close(*found)
    assert "is checkpointed" in " ".join(remat.report().notes)
