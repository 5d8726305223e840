"""The budget holds, as measured, or is refused."""

import logging
import pickle
import re

import pytest
import torch
from torch import nn

import remat
from bench.workloads.models import WORKLOADS
from tests.support import WithLoss, compiled, measured_peak, mlp, recomputed_ops


def gradients(model):
    return [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]


@pytest.mark.parametrize(
    ("name", "autocast"),
    [("llama", None), ("bert", torch.bfloat16), ("resnet", None)]
    + [pytest.param(name, None, marks=pytest.mark.slow) for name in ("bert", "t5", "unet", "lora")],
)
def test_a_real_architecture_keeps_its_budget_and_its_gradients_op_by_op(name, autocast):
    results = []
    for budget in ("auto", "70%"):
        torch.compiler.reset()
        workload = WORKLOADS[name](small=True)
        workload.autocast = autocast
        workload.model.compile(backend="remat", options={"budget": budget, "compiler": "eager", "tile": False})
        workload.step()
        torch.manual_seed(1)
        peak, report = measured_peak(workload.model, workload.accumulate), remat.report()
        closeness = 0.98 if autocast else 0.99  # oneDNN's bf16 products can take less in a step than they do alone.
        assert closeness * report.peak_bytes <= peak <= report.peak_bytes <= report.budget_bytes
        results.append(gradients(workload.model))
    assert recomputed_ops()
    assert all(map(torch.equal, *results))


def test_an_impossible_budget_is_refused_with_a_figure_that_works():
    model, x = WithLoss(mlp(8)), torch.randn(256, 32)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(
        remat.BudgetError, match=r"no plan fits a budget of 1 KiB.*\nLive at that peak: 32 KiB in body\."
    ) as caught:
        compiled(model, budget="1KiB")(x)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert pickle.loads(pickle.dumps(caught.value)).lowest_peak_bytes == caught.value.lowest_peak_bytes

    for budget in (caught.value.lowest_peak_bytes, re.search(r'"budget": "(.*?)"', str(caught.value))[1]):
        run = compiled(model, budget=budget)
        run(x).backward()
        assert measured_peak(model, lambda run=run: run(x).backward()) <= remat.report().budget_bytes
        assert recomputed_ops()
    with pytest.raises(remat.BudgetError):
        compiled(model, budget=caught.value.lowest_peak_bytes - 1)(x)


def test_a_share_is_of_the_peak_with_nothing_recomputed():
    compiled(WithLoss(mlp(12)), budget="50%")(torch.randn(256, 32)).backward()
    report = remat.report()
    assert (
        0.4 * report.baseline_peak_bytes < report.peak_bytes <= report.budget_bytes == report.baseline_peak_bytes // 2
    )
    assert report.extra_flops > 0


def test_the_default_recomputes_nothing_when_memory_is_plentiful():
    compiled(WithLoss(mlp()))(torch.randn(256, 32)).backward()
    assert (recomputed_ops(), remat.report().extra_flops) == ([], 0)


def test_a_block_that_is_called_many_times_stays_bounded():
    block = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    model, x = WithLoss(nn.Sequential(*[block] * 36)), torch.randn(512, 32)
    run = compiled(model, budget="min")
    run(x).backward()
    assert measured_peak(model, lambda: run(x).backward()) <= 9 * x.nbytes
    assert len(recomputed_ops()) > 36


def test_an_inference_graph_passes_straight_through():
    model, x = mlp(), torch.randn(8, 32)
    with torch.no_grad():
        assert torch.equal(compiled(model, budget=1)(x), model(x))
    with pytest.raises(remat.RematError, match="has not planned a training graph"):
        remat.report()


def test_each_plan_is_logged_in_one_line(caplog):
    with caplog.at_level(logging.INFO, logger="remat"):
        run = compiled(WithLoss(mlp()), budget="80%")
        for _ in range(3):
            run(torch.randn(256, 32)).backward()
    lines = [record.getMessage() for record in caplog.records if record.name == "remat"]
    assert len(lines) == 2  # The first step has a plan that holds little, and later steps the fastest that fits.
    for line in lines:
        assert re.fullmatch(r"WithLoss: peak .* in a budget of .* with nothing recomputed\), .* extra FLOPs", line)


class WithLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(2), nn.Linear(32, 1024)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return nn.functional.cross_entropy(logits, labels), logits


@pytest.mark.parametrize("dynamic", [False, True])
def test_unused_logits_cost_no_gradient_and_used_ones_get_the_right_one(dynamic):
    model, x, labels = WithLogits(), torch.randn(300, 32), torch.randint(1024, (300,))
    run = compiled(model, dynamic=dynamic, tile=False)

    def step(forward, use):
        outputs = forward(x, labels)
        use(*outputs).backward()

    step(run, lambda loss, _: loss)
    # The logits, their log-softmax and two gradients make four such tensors. Autograd's zeros would be a fifth.
    assert measured_peak(model, lambda: step(run, lambda loss, _: loss)) < 4.5 * 300 * 1024 * 4
    for use in (
        lambda loss, _: loss,
        lambda loss, logits: loss + logits.square().mean(),
        lambda _, logits: logits.mean(),
    ):
        results = []
        for forward in (model, run):
            model.zero_grad()
            step(forward, use)
            results.append(gradients(model))
        torch.testing.assert_close(*results)
