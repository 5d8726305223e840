"""Random ops are replayed from a seed or a generator state, and the generator ends where it would have."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func
from torch import nn

import remat
from remat.plan.graph import Action
from tests.exact import custom_ops
from tests.exact.cases import MANY_ROWS, WIDTH, batch, layers, low_precision, tower
from tests.exact.checks import (
    assert_close,
    assert_identical,
    both_compilers,
    ignore_overruled,
    instructions_of,
    recomputing_all,
    recomputing_nothing,
    saved_for_backward,
    step,
)
from tests.support import compiled, recomputed_ops

pytestmark = ignore_overruled

NOISES = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in memory order": lambda x: F.dropout(x.T, 0.3).T,
    "channel dropout": lambda x: F.dropout1d(x, 0.3),
    "a mask from rand_like": lambda x: x * (torch.rand_like(x) > 0.3),
    "randn": lambda x: x * torch.randn(x.shape),
    "randint": lambda x: x * torch.randint_like(x, 3),
    # Inductor 2.13 cannot compile x[randperm(n)], so this multiplies by the permutation.
    "a permutation": lambda x: x * torch.randperm(len(x))[:, None],
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.8),
    "a seeded custom op": lambda x: x * custom_ops.declared_noise(x.detach()),
}


@both_compilers
@pytest.mark.parametrize("noise", NOISES)
def test_a_draw_is_replayed_and_its_result_is_not_saved(noise, compiler):
    model, x = layers(2), batch()

    def noisy(x):
        return model[1](NOISES[noise](model[0](x)).sin())

    found = step(recomputing_all(noisy, compiler), x, model)
    assert instructions_of(Action.SAVE_STATE)
    assert all(value.shape == (WIDTH,) for value in saved_for_backward())
    assert_close(found, step(noisy, x, model))
    if compiler == "eager":
        assert_identical(found, step(recomputing_nothing(noisy), x, model))


def test_the_lowest_peak_replays_masks_that_outweigh_a_generator_state():
    model, x = tower(lambda: nn.Dropout(0.3), depth=6), batch(MANY_ROWS, WIDTH)
    step(compiled(model, budget="min"), x, model)
    assert sum(value.dtype == "bool" for value in saved_for_backward()) <= 2


@both_compilers
def test_several_forwards_before_a_backward_each_replay_their_own_masks(compiler):
    model, x = tower(lambda: nn.Dropout(0.3), depth=2), batch()

    def results(run):
        return step(lambda x: run(x) + 2 * run(x) - run(x), x, model)

    assert_close(results(recomputing_all(model, compiler)), results(model))


def test_a_retained_graph_replays_the_same_masks_each_time():
    model, x = tower(lambda: nn.Dropout(0.3), depth=2), batch()
    loss = recomputing_all(model)(x).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    torch.rand(5)
    assert_identical(torch.autograd.grad(loss, x), first)


@both_compilers
def test_a_draw_inside_a_nested_region_is_not_run_again_from_outside(compiler):
    model, x = layers(2), batch()
    region = torch.compiler.nested_compile_region(lambda x, weight: F.dropout(x @ weight, 0.3).sin())

    def regions(x):
        return region(region(x, model[0].weight), model[1].weight).sin()

    assert_close(step(recomputing_all(regions, compiler), x, model), step(regions, x, model))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_inductor_a_mask_costs_a_seed_and_is_the_forwards_own(dtype):
    x = torch.ones(MANY_ROWS, WIDTH, dtype=dtype, requires_grad=True)
    identity = torch.eye(WIDTH, dtype=dtype)

    def masked(x):
        return F.dropout(F.dropout(x, 0.3) @ identity, 0.3) @ identity

    output = compiled(masked, "inductor", recompute="*")(x)
    output.sum().backward()
    assert torch.equal(output == 0, x.grad == 0)
    assert all(value.bytes <= 64 for value in saved_for_backward())


@pytest.mark.parametrize(
    "options", [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"budget": "min"}, {"keep": "*"}))]
)
def test_under_inductor_a_mask_is_not_made_again_from_rounded_draws(options):
    x = torch.ones(MANY_ROWS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    identity = torch.eye(WIDTH, dtype=x.dtype)

    def masked(x):
        draws = torch.rand_like(x)
        return (x * draws * (draws > 0.3)) @ identity

    output = compiled(masked, "inductor", **options)(x)
    output.sum().backward()
    assert torch.equal(output == 0, x.grad == 0)
    assert "keep" in options or all(value.bytes <= 64 for value in saved_for_backward())


@pytest.mark.slow
def test_under_inductor_attention_dropout_in_bf16_is_unchanged_by_recomputation():
    model, x = layers(1), batch(4, 1, 12, WIDTH)

    def attend(x):
        return F.scaled_dot_product_attention(model[0](x), x, x, dropout_p=0.3)

    found = step(compiled(attend, "inductor", recompute="*"), x, model, around=low_precision)
    assert "aten.bmm" in recomputed_ops()
    assert_close(found, step(recomputing_nothing(attend, "inductor"), x, model, around=low_precision))


@pytest.mark.parametrize("live", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("mode", "states"), [(None, 1), ("reduce-overhead", 0)])
def test_inductors_seeds_are_saved_and_a_cuda_graph_never_rewinds_a_generator(mode, states, live):
    def noisy(x):
        return (F.dropout(x, 0.3) * custom_ops.declared_noise(x.detach())).sin()

    options = {"recompute": "*", "budget": "min", "mode": mode}
    if live:
        compiled(noisy, "inductor", **options)(batch()).sum().backward()
    (graph,) = (remat.report() if live else remat.analyze(noisy, batch(), **options)).graphs
    assert sum(action is Action.SAVE_STATE for action, _ in graph.plan.schedule) == states
    assert any(action is Action.RERUN for action, _ in graph.plan.schedule)


@both_compilers
def test_generator_states_count_in_the_peak(compiler):
    def masked(x, weight):
        for _ in range(2):
            x = F.dropout((x @ weight).sin().T, 0.3).T
        return x.square().mean()

    inputs = batch(), batch(WIDTH, WIDTH)  # Each is smaller than a generator's state.
    run = recomputing_all(masked, compiler, budget="min")
    torch.autograd.grad(run(*inputs), inputs)
    assert remat.measure(lambda: torch.autograd.grad(run(*inputs), inputs)).peak_bytes <= remat.report().peak_bytes
    assert len(instructions_of(Action.SAVE_STATE)) == 2


def test_compiling_draws_no_numbers():
    model, x = tower(lambda: nn.Dropout(0.3), depth=2), batch()
    run = compiled(model, budget="min")
    assert_identical(step(run, x, model), step(run, x, model))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FX cannot trace a generator")
def test_a_draw_from_a_generator_of_its_own_is_saved():
    generator, x = torch.Generator(), batch()

    def noisy(x):
        return (x * torch.rand(x.shape, generator=generator)).sin()

    def results(run):
        generator.manual_seed(0)
        return step(run, x)

    partition = remat.partitioner(recompute="*")
    run = aot_function(noisy, lambda graph, _: make_boxed_func(graph), partition_fn=partition)
    results(run)
    assert_identical(results(run), results(noisy))


@both_compilers
@pytest.mark.parametrize("disturbed", ["forward", "replay"])
def test_a_custom_kernel_that_shares_the_default_generator_is_replayed_exactly_or_refused(disturbed, compiler):
    intruders = []

    @torch.library.custom_op("exact::shared_noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
    def shared_noise(x: torch.Tensor) -> torch.Tensor:
        if intruders:
            torch.rand(intruders.pop(), generator=torch.default_generator)  # Another thread would draw like this.
        return torch.rand(x.shape, generator=torch.default_generator)

    shared_noise.register_fake(torch.empty_like)
    x, run = batch(), recomputing_all(lambda x: x * shared_noise(x.detach()), compiler)
    run(x).sum().backward()
    intruders += [3] * (disturbed == "forward")
    output = run(x)
    intruders += [3] * (disturbed == "replay")
    if disturbed == "forward":
        with pytest.raises(remat.RematError, match="another thread drew"):
            output.sum().backward()
    else:
        assert_close(torch.autograd.grad(output.sum(), x), [output / x])
    assert instructions_of(Action.SAVE_STATE) and not intruders
