"""A random op gives the same numbers under every plan, and again when it is recomputed."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import remat
from remat.adapter import generators, rng
from tests.exact.checks import assert_identical, ignore_overruled, saved_for_backward
from tests.support import compiled, recomputed_ops

pytestmark = [pytest.mark.gpu, ignore_overruled]
both_compilers = pytest.mark.parametrize("compiler", ["eager", "inductor"])

# With an input of ones, each gives the sum of its noise along the rows. The backward draws it in a 1-D kernel.
NOISES = {
    "dropout in a reduction": lambda x: F.dropout(x, 0.5).sum(-1),
    "normal numbers in a reduction": lambda x: (x * torch.randn_like(x)).sum(-1),
    "integers in a reduction": lambda x: (x * torch.randint_like(x, 5)).sum(-1),
    "a transposed mask": lambda x: F.dropout(x.T, 0.5).T.contiguous().sum(-1),
    "a mask for each column": lambda x: (x * (torch.rand(64, device=x.device) > 0.5)).sum(-1),
}


def ones():
    return torch.ones(16, 64, device="cuda", requires_grad=True)


def seeded(function, x):
    x.grad = None
    torch.manual_seed(1)
    output = function(x)
    output.sum().backward()
    return output.detach(), x.grad, torch.cuda.get_rng_state(x.device)


@pytest.mark.parametrize("noise", NOISES)
def test_a_draw_made_again_in_a_kernel_of_another_shape_is_the_forwards(noise):
    output, gradient, _ = seeded(compiled(NOISES[noise], "inductor", recompute="*"), ones())
    assert all(value.bytes <= 512 and len(value.shape) < 2 for value in saved_for_backward())
    torch.testing.assert_close(gradient.sum(-1), output)
    torch.testing.assert_close(seeded(compiled(NOISES[noise], "inductor", keep="*"), ones())[0], output)


def test_code_from_the_cache_draws_the_same_numbers():
    runs = []
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        runs.append(seeded(compiled(NOISES["dropout in a reduction"], "inductor", recompute="*"), ones()))
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]
    assert_identical(runs[1], runs[0])
    assert_identical(runs[1][1].sum(-1), runs[1][0])


def test_a_reentrant_checkpoint_draws_the_same_mask_with_and_without_gradients():
    dropout = compiled(lambda x: F.dropout(x, 0.5), "inductor", recompute="*")
    output, gradient, _ = seeded(lambda x: checkpoint(dropout, x, use_reentrant=True), ones())
    assert_identical(gradient, output)


def test_a_mask_is_saved_where_the_draws_are_not_known_to_repeat(monkeypatch):
    monkeypatch.setattr(rng, "NEWEST", (2, 0))
    output, gradient, _ = seeded(compiled(NOISES["dropout in a reduction"], "inductor", budget="min"), ones())
    assert [value.dtype for value in saved_for_backward()] == ["bool"]
    assert_identical(gradient.sum(-1), output)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


@both_compilers
def test_a_replay_rewinds_the_generator_of_the_tensors_own_device(compiler):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(2, 2, 16, 16).to("cuda:1", torch.bfloat16).requires_grad_()

    def run(**options):
        return seeded(compiled(lambda x: attend(x.sin()).float().square(), compiler, **options), x)

    expected, first_device = run(keep="*"), torch.cuda.get_rng_state(0)
    torch.testing.assert_close(run(recompute="*"), expected)
    assert any("attention" in op for op in recomputed_ops())
    assert_identical(torch.cuda.get_rng_state(0), first_device)


@both_compilers
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention_is_measured_and_replayed_with_its_own_seed(kernel, compiler):
    x = torch.randn(2, 2, 16, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        expected = seeded(compiled(lambda x: attend(x * 2), compiler, keep="*"), x)
        torch.testing.assert_close(seeded(compiled(lambda x: attend(x * 2), compiler, recompute="*"), x), expected)
    assert f"aten._scaled_dot_product_{kernel.lower()}" in recomputed_ops()
    (graph,) = remat.report().graphs
    assert all(op.workspace for op in graph.graph.ops if op.target.endswith("attention_backward"))
    assert "discrete" not in str(remat.report())


def test_two_independent_draws_keep_their_order_whatever_the_budget():
    """The second attention's result is needed first, so Inductor would run it first to lower the peak."""

    def towers(x):
        late, early = attend(x.repeat(8, 1, 1, 1)), attend(x.sin())
        return (F.dropout(early, 0.5).flatten(1) @ x.flatten(1).T).sum() * late.sum()

    x = torch.randn(2, 2, 16, 16, device="cuda", requires_grad=True)
    roomy = seeded(compiled(towers, "inductor"), x)
    torch.testing.assert_close(seeded(compiled(towers, "inductor", recompute="*"), x), roomy, rtol=1e-3, atol=1e-2)
    assert recomputed_ops()


def test_dropout_of_an_input_is_not_replayed_on_a_copy_of_it():
    x = torch.ones(1025, device="cuda", requires_grad=True)
    output, gradient, _ = seeded(lambda x: compiled(lambda x: F.dropout(x, 0.5).sin(), recompute="*")(x[1:]), x)
    assert recomputed_ops() == [] and "alignment" in str(remat.report())
    assert_identical(gradient[1:] == 0, output == 0)


def interrupt_draws(monkeypatch, *numbers):
    """Draw from the default generator just before these runs of a random op, as another thread might."""
    call, runs = generators.Draw.__call__, itertools.count()

    def interrupted(self):
        if next(runs) in numbers:
            torch.rand(3, device="cuda")
        return call(self)

    monkeypatch.setattr(generators.Draw, "__call__", interrupted)


def masked(x):
    return F.dropout(x.sin(), 0.5).sin()


@pytest.mark.parametrize("interrupted", [(0,), (1,), (0, 2, 3)])
def test_a_draw_that_another_thread_spoils_is_made_again(interrupted, monkeypatch):
    run = compiled(masked, recompute="*")
    expected = seeded(run, ones())
    interrupt_draws(monkeypatch, *interrupted)
    assert_identical(seeded(run, ones()), expected)
    assert "aten.native_dropout" in recomputed_ops()


def test_a_first_draw_that_another_thread_spoils_raises_in_the_backward(monkeypatch):
    run = compiled(masked, recompute="*")
    seeded(run, ones())
    generators._advance_of.cache_clear()
    interrupt_draws(monkeypatch, 0)
    with pytest.raises(remat.RematError, match="another thread drew from the default generator of cuda:0"):
        seeded(run, ones())
