"""Shows five known faults of checkpointing in a naive recomputation, and checks that remat has none of them."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import remat
from tests.exact import custom_ops
from tests.exact.cases import MANY_ROWS, WIDTH, backpropagate, batch, gradients, layers, low_precision, tower
from tests.exact.checks import (
    assert_close,
    assert_differs,
    assert_identical,
    assert_same,
    both_compilers,
    ignore_overruled,
    recomputing_all,
    recomputing_nothing,
    saved_for_backward,
    step,
)
from tests.support import WithLoss, compiled, recomputed_ops

pytestmark = ignore_overruled


class NaiveCheckpoint(torch.autograd.Function):
    """A checkpoint that keeps a function's input, and calls the function again in the backward under `context`."""

    @staticmethod
    def forward(ctx, function, context, x):
        ctx.function, ctx.context, ctx.x = function, context, x
        return function(x).clone()

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad(), ctx.context():
            output = ctx.function(x.clone())
        output.backward(gradient.to(output.dtype))
        return None, None, x.grad


def naively(function, context=nullcontext):
    return partial(NaiveCheckpoint.apply, function, context)


# Fault 1: a recomputation loses the autocast state (pytorch#40221).


def test_a_naive_recomputation_runs_in_another_precision_than_the_forward():
    model, x = tower(), batch()
    assert_differs(step(naively(model), x, model, around=low_precision), step(model, x, model, around=low_precision))


@both_compilers
def test_recomputation_has_the_forwards_precision_though_the_backward_is_outside_autocast(compiler):
    model, x = tower(), batch()
    found = step(recomputing_all(model, compiler), x, model, around=low_precision)
    assert "aten.addmm" in recomputed_ops()
    assert_same(found, step(model, x, model, around=low_precision), compiler, torch.bfloat16)


@both_compilers
def test_a_grad_scaler_skips_and_takes_the_same_fp16_steps_as_in_eager(compiler):
    def train(wrap):
        torch.manual_seed(0)
        model, x, scales = WithLoss(tower()), batch(), []
        run, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.5)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**34, backoff_factor=2.0**-12)
        for _ in range(4):
            optimizer.zero_grad()
            with low_precision(torch.float16):
                loss = run(x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    (scales, found), (eager_scales, expected) = train(partial(recomputing_all, compiler=compiler)), train(lambda m: m)
    assert "aten.addmm" in recomputed_ops()
    assert scales == eager_scales and scales[-1] == scales[-2] < 2.0**34
    assert_same(found, expected, compiler, torch.float16)


# Fault 2: a fused SwiGLU is recomputed wrongly under AMP (xformers#1152).


def fused_swiglu(cast_inputs):
    class SwiGLU(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x, gate_weight, up_weight):
            output, gate, up = custom_ops.swiglu_forward(x, gate_weight, up_weight)
            ctx.save_for_backward(x, gate_weight, up_weight, gate, up)
            return output

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            assert len(ctx.saved_tensors) == 5
            return custom_ops.swiglu_backward(gradient, *ctx.saved_tensors)

    return SwiGLU.apply


def two_blocks_of(swiglu):
    model = layers(bias=False)
    weights = [layer.weight for layer in model]
    return model, lambda x: swiglu(swiglu(x.sin(), *weights[:2]), *weights[2:])


def test_a_checkpoint_that_recomputes_on_unpacking_fails_a_fused_backward():
    model, blocks = two_blocks_of(fused_swiglu(None))
    with pytest.raises(CheckpointError, match="already unpacked"):
        step(partial(checkpoint, blocks, use_reentrant=False), batch(), model, around=low_precision)


@both_compilers
@pytest.mark.parametrize("cast_inputs", [None, torch.bfloat16, torch.float32])
def test_a_custom_function_is_recomputed_and_gets_all_that_it_saved(cast_inputs, compiler):
    (model, blocks), x = two_blocks_of(fused_swiglu(cast_inputs)), batch()
    found = step(recomputing_all(blocks, compiler), x, model, around=low_precision)
    assert recomputed_ops().count("aten.mm") == 4
    assert_same(found, step(blocks, x, model, around=low_precision), compiler, torch.bfloat16)


@both_compilers
def test_a_library_op_with_autograd_and_autocast_rules_is_recomputed_once_it_is_declared_pure(compiler):
    (model, blocks), x = two_blocks_of(lambda *args: custom_ops.swiglu(*args)[0]), batch()
    expected = step(blocks, x, model, around=low_precision)
    run = recomputing_all(blocks, compiler, pure="exact::swiglu")
    step(run, x, model, around=low_precision)  # Compiling runs a pure op to measure it.
    custom_ops.RUNS.clear()
    found = step(run, x, model, around=low_precision)
    assert custom_ops.RUNS["swiglu"] == 4 and found[0].dtype is torch.bfloat16
    assert_same(found, expected, compiler)


# Fault 3: a recomputation restores only part of the autocast context (TransformerEngine#791).


def test_a_recomputation_that_restores_only_the_enabled_flag_uses_the_wrong_dtype():
    model, x, half = tower(), batch(), partial(low_precision, torch.float16)
    found = step(naively(model, partial(torch.autocast, "cpu")), x, model, around=half)
    with pytest.raises(AssertionError):
        assert_close(found, step(model, x, model, around=half), torch.float16)


def nested_autocasts(model):
    def run(x):
        x = model[0](x)
        with low_precision(enabled=False):
            x = model[1](x.float())
            with low_precision(torch.float16):
                x = model[2](x)
            with torch.autocast("xpu", enabled=False):  # Another device's state must not affect this one's.
                x = model[3](x.float())
        return model[4](x)

    return run


@both_compilers
def test_nested_autocasts_are_recomputed_each_in_its_own_precision(compiler):
    model, x = tower(depth=5), batch()
    found = step(recomputing_all(nested_autocasts(model), compiler), x, model, around=low_precision)
    (report,) = remat.report().graphs
    stamps = [op.autocast for op in report.graph.ops if op.target == "aten.addmm"]
    assert stamps == ["cpu bfloat16", "", "cpu float16", "", "cpu bfloat16"]
    assert recomputed_ops().count("aten.addmm") >= 4
    assert_same(found, step(nested_autocasts(model), x, model, around=low_precision), compiler, torch.bfloat16)


def test_a_change_of_dtype_between_calls_is_followed():
    model, x = tower(depth=2), batch()
    run = recomputing_all(model)
    for around in (low_precision, partial(low_precision, torch.float16), nullcontext, low_precision):
        assert_identical(step(run, x, model, around=around), step(model, x, model, around=around))


@both_compilers
def test_the_backward_of_an_fp32_island_stays_fp32(compiler):
    model, x = tower(), batch()
    island = low_precision(enabled=False)(model.forward)
    found = step(recomputing_all(lambda x: island(x), compiler), x, model, around=low_precision)
    assert_same(found, step(model, x, model), compiler)


@both_compilers
def test_autocast_around_the_backward_alone_casts_nothing(compiler):
    model, x = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), nn.Tanh(), *tower(depth=2)), batch(6, WIDTH, WIDTH)
    output = recomputing_all(model, compiler)(x)
    with low_precision():
        found = backpropagate(output, x, model)
    assert_same(found, step(model, x, model)[:-1], compiler)


# Fault 4: the first op writes to the input that was kept (ColossalAI#1460).

FIRST_OPS = {"relu_": torch.relu_, "mul_": lambda x: x.mul_(2), "dropout_": partial(F.dropout, inplace=True)}


def region_that_begins_with(first_op):
    model = tower(lambda: nn.Dropout(0.3), depth=2)
    return model, lambda x: model(first_op(x))


def test_a_naive_recomputation_applies_an_in_place_first_op_twice():
    model, x = tower(depth=2), batch()

    def region(x):
        return model(x.mul_(2))

    assert_differs(step(lambda x: naively(region)(x + 0), x, model), step(lambda x: region(x + 0), x, model))


def test_a_naive_recomputation_draws_another_mask():
    (model, region), x = region_that_begins_with(torch.relu_), batch()
    found, expected = step(lambda x: naively(region)(x + 0), x, model), step(lambda x: region(x + 0), x, model)
    assert_differs(found[:-1], expected[:-1])


@both_compilers
@pytest.mark.parametrize("first_op", FIRST_OPS)
def test_a_region_that_first_writes_to_its_input_is_recomputed_with_its_dropout(first_op, compiler):
    (model, region), x = region_that_begins_with(FIRST_OPS[first_op]), batch()

    def results(run):
        written = x + 0
        return [*step(run, x, model, inputs=[written]), written]

    found = results(recomputing_all(region, compiler))
    assert {"aten.addmm", "aten.native_dropout"} <= set(recomputed_ops())
    assert_close(found, results(region))
    if compiler == "eager":
        assert_identical(found, results(recomputing_nothing(region)))


# Fault 5: a recomputation finds an old weight in autocast's cache (pytorch#84289).


def test_a_naive_recomputation_that_finds_a_cached_cast_uses_an_old_weight():
    model, x = tower(depth=1), batch()
    with low_precision():
        with torch.no_grad():
            before = model(x)
        model[0][0].weight.data.mul_(2)  # An optimizer would change it like this.
        stale = naively(model)(x)
    assert torch.equal(stale, before)


@both_compilers
def test_results_do_not_depend_on_the_cache_of_weight_casts(compiler):
    model, x = tower(depth=2), batch()

    def twice(x):
        return model(model(x))

    run = recomputing_all(twice, compiler)

    def clearing(x):
        output = run(x)
        torch.clear_autocast_cache()
        return output

    uncached = partial(low_precision, cache_enabled=False)
    found = step(run, x, model, around=low_precision)
    assert_identical(step(run, x, model, around=uncached), found)
    assert_identical(step(clearing, x, model, around=low_precision), found)
    assert_same(found, step(twice, x, model, around=uncached), compiler, torch.bfloat16)


def test_an_optimizer_step_inside_one_autocast_block_is_seen_by_the_next_call():
    model, x = tower(depth=2), batch()
    run = recomputing_all(model)
    with low_precision():
        step(run, x, model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        found = step(run, x, model)
    assert_identical(found, step(model, x, model, around=low_precision))


def test_casts_of_weights_are_recomputed_when_that_saves_memory():
    weights = [nn.Parameter(torch.randn(64, 64) / 8, requires_grad=False) for _ in range(4)]

    def frozen(x):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    def saved_casts(budget):
        step(compiled(frozen, budget=budget), batch(2, 64), around=low_precision)
        return sum(value.shape == (64, 64) for value in saved_for_backward())

    assert saved_casts("auto") == 4
    assert saved_casts("min") <= 1


@pytest.mark.gpu
def test_a_recomputing_step_is_captured_in_cuda_graphs():
    model, x = WithLoss(tower(lambda: nn.Dropout(0.2))).cuda(), torch.randn(MANY_ROWS, WIDTH, device="cuda")

    def train(run):
        for _ in range(4):  # The steps warm up, record and replay.
            model.zero_grad()
            torch.manual_seed(0)
            with torch.autocast("cuda", torch.bfloat16):
                loss = run(x)
            loss.backward()
        return gradients(model)

    torch._dynamo.utils.counters.clear()
    found = train(compiled(model, "inductor", budget="min", mode="reduce-overhead"))
    assert recomputed_ops() and not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert_close(found, train(recomputing_nothing(model, "inductor")), torch.bfloat16)
