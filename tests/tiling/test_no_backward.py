"""Evaluation, reference models and `vmap(grad)` keep the budget too."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import remat
from tests.exact.checks import assert_close, both_compilers
from tests.exact.programs import random_program
from tests.support import compiled, mlp

WORDS, BUDGET = 2100, 2**21


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.embed(tokens).sin()), tokens)


def peak_of(run, model, rows):
    tokens = torch.randint(WORDS, (rows,))
    assert_close([run(tokens)], [model(tokens)])
    return remat.measure(lambda: run(tokens)).peak_bytes


@both_compilers
@torch.no_grad()
def test_an_evaluation_is_tiled_to_fit(compiler):
    model = Model()
    assert peak_of(compiled(model, compiler, budget=BUDGET), model, 256) <= BUDGET


@torch.inference_mode()
def test_growing_inputs_are_planned_once_they_no_longer_fit():
    model = Model()
    run = compiled(model, budget=BUDGET)
    for rows in (8, 9, 250, 200):
        assert peak_of(run, model, rows) <= BUDGET


def test_a_share_means_the_bytes_that_it_came_to_in_training():
    model = Model()
    run = compiled(model, budget="40%", dynamic=False)
    run(torch.randint(WORDS, (256,))).backward()
    report = remat.report()
    with torch.no_grad():
        assert peak_of(run, model, 512) <= report.budget_bytes
    assert remat.report().peak_bytes == report.peak_bytes


@torch.no_grad()
def test_a_graph_that_fits_is_not_tiled():
    model = Model()
    with mock.patch("remat.compiler.program.Tilings", side_effect=AssertionError):
        assert peak_of(compiled(model, budget="1GiB"), model, 256) > BUDGET


@torch.no_grad()
def test_a_graph_that_cannot_fit_warns_and_runs():
    model, x = mlp(2), torch.randn(1024, 32)
    with pytest.warns(UserWarning, match=r"has no backward, and needs 256 KiB, which is over the budget of 100 KiB"):
        assert torch.equal(compiled(model, budget="100KiB")(x), model(x))


@pytest.mark.filterwarnings("ignore:.*has no backward")
@torch.no_grad()
def test_growing_inputs_that_cannot_fit_do_not_compile_again_and_again():
    run = compiled(mlp(1), budget=100, dynamic=True)
    run(torch.randn(8, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(torch.randn(800, 32)).shape == (800, 32)


def test_gradients_for_each_sample_are_made_a_few_samples_at_a_time():
    model, x = (
        nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.LayerNorm(32)),
        torch.randn(64, 64, 32),
    )
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def clipped(x):
        loss = lambda weights, x: torch.func.functional_call(model, weights, (x,)).sin().mean()  # noqa: E731
        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, x).values()
        scale = sum(gradient.flatten(1).square().sum(1) for gradient in each).rsqrt()
        return [torch.tensordot(scale, gradient, 1) for gradient in each]

    budget = remat.measure(lambda: clipped(x)).peak_bytes // 2
    run = compiled(clipped, budget=budget)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no backward")
        assert_close(run(x), clipped(x))
    assert remat.measure(lambda: run(x)).peak_bytes <= budget


@pytest.mark.filterwarnings("ignore:.*has no backward")
@pytest.mark.parametrize("seed", range(int(os.environ.get("REMAT_EXAMPLES", 6))))
@torch.no_grad()
def test_a_planned_graph_keeps_its_draws_and_its_writes(seed):
    program = random_program(seed)

    def results(run):
        arguments = program.parameters() | program.arguments(program.rows)
        return [*run(**arguments), *tree_leaves(arguments), torch.get_rng_state()]

    planned, as_traced = (compiled(program.function(), budget=budget) for budget in (1, "1GiB"))
    assert_close(results(planned), results(as_traced), torch.bfloat16 if "float16" in program.source else None)
