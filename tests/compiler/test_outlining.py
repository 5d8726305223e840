"""Equal layers are compiled once, and run as they would in a graph compiled whole."""

from unittest import mock

import pytest
import torch
from torch import nn

import remat
from bench.workloads.models import causal_lm
from remat import outlined
from remat.adapter import caches
from remat.passes.codegen import outlining
from tests.exact.checks import assert_close
from tests.support import WithLoss, compiled, cut_at_random, measured_peak, mlp, recomputed_ops


@pytest.fixture(autouse=True)
def lowered(monkeypatch):
    """The ops of each function that is compiled by itself. No graph comes from remat's cache."""
    counts, module_of = [], outlined.module_of

    def counting(function, *args):
        counts.append(sum(node.op == "call_function" for node in function.graph.nodes))
        return module_of(function, *args)

    monkeypatch.setattr(outlined, "module_of", counting)
    monkeypatch.setattr(caches, "cache_directory", lambda: None)
    return counts


def step(model, forward, **options):
    """The measured peak of a second step, and its gradients."""
    torch.compiler.reset()
    run = compiled(model, "inductor", **options)
    forward(run).backward()
    torch.manual_seed(1)
    peak = measured_peak(model, lambda: forward(run).backward())
    assert peak <= remat.report().peak_bytes and recomputed_ops()
    return peak, [weight.grad.clone() for weight in model.parameters()]


def compare_with_whole(lowered, model, forward, **options):
    peak, gradients = step(model, forward, **options)
    assert lowered
    with mock.patch.object(outlining, "cuts_at_repeats", return_value=None):
        whole_peak, expected = step(model, forward, **options)
    assert_close(gradients, expected)
    assert peak <= whole_peak


def test_functions_draw_the_same_numbers_and_take_no_more_than_the_whole(lowered):
    model, x = WithLoss(mlp(8, 32, lambda: nn.Dropout(0.2))), torch.randn(512, 32)
    with cut_at_random(0, share=1):
        compare_with_whole(lowered, model, lambda run: run(x), budget="60%")


@pytest.mark.slow
def test_a_deep_model_has_few_ops_compiled_though_each_layer_draws_its_own_numbers(lowered):
    model, x = WithLoss(mlp(96, 32, lambda: nn.Dropout(0.2), lambda: nn.LayerNorm(32))), torch.randn(512, 32)
    step(model, lambda run: run(x), budget="60%")
    assert 0 < sum(lowered) < len(remat.report().graphs[0].graph.ops) / 2


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_language_model_with_tiles_runs_as_it_does_whole(lowered, dynamic):
    workload = causal_lm(layers=12, hidden=32, vocabulary=8192, rows=2, length=128)
    for tensor in workload.batch.values() if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 1)
    compare_with_whole(lowered, workload.model, lambda run: run(**workload.batch).loss, budget="60%")
    assert remat.report().graphs[0].tiles


@pytest.mark.slow
def test_an_optimizer_in_hooks_gets_each_gradient_after_the_last_read_of_its_parameter(lowered):
    def trained(compile_):
        torch.manual_seed(0)
        model, x = WithLoss(mlp(32, 256, lambda: nn.LayerNorm(256))), torch.randn(64, 256)

        def update(weight):
            weight.data.sub_(weight.grad)
            weight.grad = None

        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        run = compile_(model)
        peaks = [remat.measure(lambda: run(x).backward()).peak_bytes for _ in range(2)]
        return peaks[-1], [weight.detach() for weight in model.parameters()]

    peak, weights = trained(lambda model: compiled(model, "inductor", budget="min"))
    assert lowered and recomputed_ops() and peak <= remat.report().peak_bytes
    assert peak < sum(weight.nbytes for weight in weights) / 2
    assert_close(weights, trained(lambda model: model)[1])
