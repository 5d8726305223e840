"""Tests transformer blocks under each compiler and option. The slow tests run them on the CPU too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import remat
from remat.backend import compile_graph
from remat.plan.graph import Action
from tests import emulator
from tests.support import recomputed_ops

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.dropout, self.norm = dropout, nn.LayerNorm(width)
        self.qkv, self.up, self.down = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True).transpose(1, 2).flatten(
            2
        )
        return x + F.dropout(self.down(F.gelu(self.up(x))), self.dropout)


class Job:
    def __init__(self, device, dtype=None, dropout=0.0):
        shape = (8, 2048, 512) if device == "cuda" and not emulator.state.installed else (4, 128, 32)
        self.model = nn.Sequential(
            *(Block(shape[-1], dropout) for _ in range(2 if emulator.state.installed else 4))
        ).to(device)
        self.x, self.device, self.dtype = torch.randn(shape, device=device), device, dtype

    def run(self, **options):
        """Return the measured peak, the gradients and the next random number of a warm, seeded step."""
        torch.compiler.reset()
        loss = torch.compile(lambda x: self.model(x).float().square().mean(), backend=compile_graph, options=options)

        def step():
            with torch.autocast(self.device, self.dtype, enabled=self.dtype is not None):
                result = loss(self.x)
            result.backward()

        for _ in range(1 if emulator.state.installed else 3):  # A CUDA graph is captured at the third call.
            self.model.zero_grad()
            step()
        self.model.zero_grad()
        torch.manual_seed(1)
        peak = remat.measure(step).peak_bytes
        gradients = torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])
        return peak, gradients, torch.rand(1, device=self.device)


def assert_same(found, expected, tolerance):
    assert (found[1] - expected[1]).norm() <= tolerance * expected[1].norm()
    assert torch.equal(found[2], expected[2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("compiler", "dtype", "tolerance"),
    [
        ("eager", None, 1e-4),
        ("inductor", torch.bfloat16, 2e-2),
        pytest.param("inductor", torch.float16, 5e-3, marks=pytest.mark.slow),
    ],
)
def test_the_budget_holds_against_the_allocator(device, compiler, dtype, tolerance):
    job = Job(device, dtype)
    expected = job.run(compiler=compiler)
    found = job.run(compiler=compiler, budget="70%", tile=False)
    assert 0.8 * remat.report().peak_bytes <= found[0] <= remat.report().budget_bytes
    assert recomputed_ops()
    assert_same(found, expected, tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_attention_dropout_is_replayed_and_the_generator_ends_where_it_would_have(device, compiler):
    job = Job(device, torch.bfloat16, dropout=0.1)
    expected = job.run(compiler=compiler)
    found = job.run(compiler=compiler, recompute=["*"], tile=False)
    assert any("attention" in op or "bmm" in op for op in recomputed_ops())
    assert_same(found, expected, 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_graphs_are_fit_for_cuda_graph_capture(device):
    job = Job(device, torch.bfloat16)
    expected = job.run()
    counters.clear()
    found = job.run(budget="70%", mode="reduce-overhead", tile=False)
    assert recomputed_ops()
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]
    assert_same(found, expected, 2e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_offloading_lowers_the_peak_and_keeps_the_gradients(device, compiler, tmp_path):
    job = Job(device)
    expected = job.run(compiler=compiler)
    found = job.run(compiler=compiler, budget="70%", keep=["*"], offload="host" if device == "cuda" else tmp_path)
    assert any(action is Action.LOAD for action, _ in remat.report().graphs[0].plan.schedule)
    assert found[0] <= remat.report().budget_bytes
    assert_same(found, expected, 1e-4)
