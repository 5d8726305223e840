"""`remat.analyze` gives the backend's plan, and runs nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from bench.workloads.models import WORKLOADS
from remat.plan.graph import Action
from tests.offline import jobs
from tests.support import WithLoss, compiled, measured_peak, mlp, recomputed_ops


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_plan_is_the_one_that_the_backend_then_runs(compiler):
    model, (x,) = jobs.chain()
    offline = remat.analyze(model, (x,), budget="60%", compiler=compiler)
    run = compiled(model, compiler, budget="60%")
    run(x).backward()
    assert offline.graphs[0].plan.schedule == remat.report().graphs[0].plan.schedule
    assert measured_peak(model, lambda: run(x).backward()) == pytest.approx(offline.peak_bytes, rel=0.01)
    assert recomputed_ops()


@pytest.mark.slow
def test_graphs_on_both_sides_of_a_break_share_the_budget():
    model, inputs = jobs.broken_in_two()
    offline = remat.analyze(model, inputs, budget="1.5MiB", compiler="eager")
    run = compiled(model, budget="1.5MiB")
    for _ in range(2):
        run(**inputs).backward()
    assert len(offline.graphs) == 2
    assert offline.extra_flops > 0
    assert measured_peak(model, lambda: run(**inputs).backward()) == pytest.approx(offline.peak_bytes, rel=0.05)


def test_the_model_the_generator_and_the_live_report_are_left_alone():
    model, x = WithLoss(mlp(4, 32, lambda: nn.BatchNorm1d(32), nn.Dropout)), torch.randn(64, 32)
    compiled(model)(x).backward()
    model.zero_grad()
    state, generator, live = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
        remat.report(),
    )
    assert remat.analyze(model, x, budget="min").peak_bytes < live.peak_bytes == remat.report().peak_bytes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_budget_that_no_plan_fits_is_refused_with_one_that_does():
    model, inputs = jobs.chain()
    with pytest.raises(remat.BudgetError) as caught:
        remat.analyze(model, inputs, budget="1KiB")
    lowest = caught.value.lowest_peak_bytes
    assert remat.analyze(model, inputs, budget=lowest).peak_bytes == lowest


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 64)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (2, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).softmax(-1)


def test_a_gpu_profile_follows_cudas_autocast_and_fused_attention():
    def largest_and_result(device):
        report = remat.analyze(Attention(), torch.randn(1, 4096, 64), device=device, autocast="bf16")
        values = report.graphs[0].graph.values
        return max(v.bytes for v in values), next(v.dtype for v in values if v.kind == "output"), str(report)

    scores = 2 * 4096 * 4096 * 2
    on_cpu, on_gpu = largest_and_result("cpu"), largest_and_result("H100")
    assert (on_cpu[0] >= scores, on_cpu[1]) == (True, "bfloat16")
    assert (on_gpu[0] >= scores, on_gpu[1]) == (False, "float32")
    assert "approximate" in on_gpu[2]
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, dtype=torch.bfloat16).softmax(-1).dtype is torch.bfloat16


def test_a_gpu_profile_counts_the_accumulator_of_attentions_backward():
    report = remat.analyze(Attention(), torch.randn(1, 4096, 64), device="h100", autocast="bf16", compiler="eager")
    (backward,) = (op for op in report.graphs[0].graph.ops if "attention" in op.target and op.backward)
    assert backward.workspace >= 4096 * 64 * 4


def test_tiles_are_planned_and_reported():
    workload = WORKLOADS["lm"](small=True)
    report = remat.analyze(workload.model, workload.batch, budget="7MiB")
    assert report.graphs[0].tiles
    assert "Tiled" in str(report)
    assert "Returning only the loss would save" in str(report)


def test_offload_is_planned_and_reported():
    report = remat.analyze(mlp(8), torch.randn(2**16, 32), device="h100", budget="60%", keep="*", offload="host")
    assert any(action is Action.LOAD for action, _ in report.graphs[0].plan.schedule)
    assert "offloaded" in str(report)
