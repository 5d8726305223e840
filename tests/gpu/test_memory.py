"""Tests budgets against CUDA's allocator: rounding, the first step, donation, and cards that only just suffice."""

import gc
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters

import remat
from remat.options import parse_budget
from remat.passes.cost import workspace
from tests import emulator
from tests.exact.checks import assert_identical
from tests.gpu.support import MIB, card, peak_of
from tests.support import WithLoss, compiled, mlp, recomputed_ops

pytestmark = pytest.mark.gpu
both_compilers = pytest.mark.parametrize("compiler", ["eager", "inductor"])


@pytest.fixture
def sizes_only():
    with emulator.allocating_only():
        yield


@pytest.mark.parametrize("mebibytes", [1.25, 11, 19.5])
def test_a_budget_holds_when_blocks_are_larger_than_their_requests(mebibytes, sizes_only):
    model, x = WithLoss(mlp(8, 256)).cuda(), torch.zeros(int(mebibytes * 1024), 256, device="cuda")
    run = compiled(model, budget="70%", tile=False)
    assert peak_of(lambda: run(x).backward()) <= remat.report().peak_bytes <= remat.report().budget_bytes
    assert recomputed_ops()


class SummedLogits(nn.Module):
    """A head whose cumulative sum is measured by running it, and is far larger untiled. Its plans take over 16 MiB."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1024, 8192, bias=False, device="cuda")

    def forward(self, x, labels):
        logits = self.head(x)
        return F.cross_entropy(logits + logits.detach().cumsum(1), labels)


@both_compilers
def test_compiling_takes_no_more_memory_than_the_plan(compiler, sizes_only):
    model, inputs = SummedLogits(), (torch.zeros(4096, 1024, device="cuda"), torch.zeros(4096, device="cuda").long())
    run = compiled(model, compiler, budget="min")
    assert peak_of(lambda: run(*inputs).backward()) <= remat.report().peak_bytes < 64 * MIB


def attention_workspace():
    torch.compiler.reset()
    x = torch.zeros(4, 4, 2048, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    compiled(lambda x: F.scaled_dot_product_attention(x, x, x).sum(), budget="1GiB")(x).backward()
    return max(op.workspace for op in remat.report().graphs[0].graph.ops if "attention" in op.target)


def test_a_workspace_does_not_depend_on_what_the_allocator_has_cached(sizes_only):
    workspace._measured.cache_clear()
    expected = attention_workspace()
    workspace._measured.cache_clear()
    holes = [torch.empty(int(size * MIB), dtype=torch.uint8, device="cuda") for size in (8.7, 2, 4.9, 2)][1::2]
    assert attention_workspace() == expected >= 8 * MIB and holes


def test_a_probe_that_runs_out_of_memory_is_reported_and_tried_again(monkeypatch, sizes_only):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    workspace._measured.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "allocated_by", no_memory)
        assert attention_workspace() >= 8 * MIB
    assert "no memory to measure" in str(remat.report())
    attention_workspace()
    assert "no memory to measure" not in str(remat.report())


def test_the_backward_writes_over_saved_values_unless_the_graph_is_retained():
    x = torch.randn(64, 1024, device="cuda", requires_grad=True)
    weight = torch.eye(1024, device="cuda")
    run = compiled(lambda x: (x @ weight).sin().sum(), "inductor")
    assert peak_of(lambda: run(x).backward()) < 2.5 * x.nbytes
    loss = run(x)
    gradients = [torch.autograd.grad(loss, x, retain_graph=retain)[0] for retain in (True, True, False)]
    assert_identical(gradients, [x.grad] * 3)


def lowest_total(train):
    """Return the total that the refusal of a tiny device names once the optimizer has its state, and the message."""
    with pytest.raises(remat.BudgetError) as refusal:
        train("1MiB total", resumed=True)
    return int(parse_budget(re.search(r'device of "(.*?)"', str(refusal.value))[1]).amount), str(refusal.value)


def training(model, loss, compile_, micro_batches=1, steps=5):
    def train(budget, resumed=False):
        torch.compiler.reset()
        model.zero_grad()
        gc.collect()
        run, optimizer = compile_(budget), torch.optim.AdamW(model.parameters(), fused=True)
        if resumed:
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            optimizer.zero_grad(set_to_none=micro_batches == 1)
        for _ in range(steps):
            for _ in range(micro_batches):
                loss(run).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


@pytest.mark.emulated
@pytest.mark.parametrize("expandable", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_job_runs_on_a_card_as_large_as_its_lowest_total(expandable, micro_batches, sizes_only):
    with card(expandable=expandable):
        model = nn.Sequential(*(part for n in (9, 5, 7, 3) for part in (nn.LazyLinear(n * 512), nn.GELU()))).cuda()
        x = torch.zeros(6000, 1024, device="cuda")
        model(x[:1])
        loss = WithLoss(model)
        train = training(model, lambda run: run(x), lambda b: compiled(loss, budget=b, tile=False), micro_batches)
        total, message = lowest_total(train)
        assert ("expandable_segments:True would cut" in message) != expandable
        with card(capacity=total, expandable=expandable):
            train(f"{total}B total")
            assert recomputed_ops()
            assert torch.cuda.max_memory_reserved() > 0.8 * total


@pytest.mark.emulated
@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("limit", ["capacity", "fraction"])
def test_auto_fits_a_small_card_or_the_process_s_fraction_of_a_large_one(limit, by_block, sizes_only):
    model, x = WithLoss(mlp(12, 1024, nn.GELU)).cuda(), torch.zeros(6000, 1024, device="cuda")

    def compile_(budget):
        for block in model.body if by_block else ():
            block.forward = compiled(block.forward, budget=budget, tile=False)
        return model if by_block else compiled(model, budget=budget, tile=False)

    size = torch.cuda.memory_allocated() + 740 * MIB
    with card(**{"capacity": size} if limit == "capacity" else {"fraction": size / 80 / 2**30}):
        training(model, lambda run: run(x), compile_, micro_batches=2)("auto")
    assert recomputed_ops() and "for the allocator's slack" in str(remat.report())


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize(("dtype", "micro_batches"), [(torch.bfloat16, 1), (torch.bfloat16, 2), (torch.float32, 1)])
def test_a_llama_of_a_billion_parameters_runs_on_its_lowest_total(dtype, micro_batches, sizes_only):
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, use_cache=False
    )
    with card(), torch.device("cuda"):
        # Casting it would leave holes, which the optimizer's state fills in only one of the two jobs.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        ids = torch.zeros(4, 4096, dtype=torch.long)

    def loss(run):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            return run(ids)

    def compile_(budget):
        return compiled(lambda ids: model(input_ids=ids, labels=ids).loss, "inductor", budget=budget)

    train = training(model, loss, compile_, micro_batches)
    total, message = lowest_total(train)
    with card(capacity=total):
        train(f"{total}B total")
        print(message, f"It reserved {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB of {total / 2**30:.2f}.")
    assert recomputed_ops()


def test_a_scalar_on_the_cpu_does_not_cost_the_cuda_graphs():
    model, x, scale = WithLoss(mlp(6)).cuda(), torch.randn(512, 32, device="cuda"), torch.tensor(0.5)
    expected = torch.autograd.grad(model(x * scale) * scale, list(model.parameters()))
    run = compiled(lambda x: model(x * scale) * scale, "inductor", budget="70%", mode="reduce-overhead")
    counters.clear()
    run(x).backward()
    model.zero_grad()
    peak = peak_of(lambda: run(x).backward())
    assert not counters["inductor"]["cudagraph_skips"] and recomputed_ops()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    if emulator.state.installed:  # A real CUDA graph has a pool of its own.
        from tests.emulator.triton_kernels import captured

        assert captured["forward"] and captured["backward"]
        assert 0.9 * remat.report().peak_bytes <= peak <= remat.report().peak_bytes
