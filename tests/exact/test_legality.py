"""Tests what may be recomputed, and from what: written tensors, values that must not drift, and custom ops."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from functorch.experimental import control_flow
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import remat
from remat.plan.graph import Action
from tests.exact import custom_ops
from tests.exact.cases import ROWS, WIDTH, backpropagate, batch, layers, tower
from tests.exact.checks import (
    assert_close,
    assert_identical,
    assert_same,
    both_compilers,
    ignore_overruled,
    instructions_of,
    recomputing_all,
    saved_for_backward,
    step,
)
from tests.support import compiled, recomputed_ops

pytestmark = ignore_overruled


def copied_shapes():
    (report,) = remat.report().graphs
    return [report.graph.values[value].shape for _, value in instructions_of(Action.COPY)]


def compare_with_eager(scenario, compiler):
    """Assert that a scenario gives eager's results. It takes a function that compiles, and returns tensors."""
    torch.manual_seed(0)
    found = scenario(lambda function: recomputing_all(function, compiler))
    torch.manual_seed(0)
    assert_same(found, scenario(lambda function: function), compiler)


@both_compilers
def test_an_input_that_the_graph_overwrites_is_copied_first_and_updated_once(compiler):
    def scenario(compile_):
        model, x, shift = layers(1, bias=False), batch(), torch.randn(WIDTH)

        def run(x):
            output = (model[0](x) + shift).sin()
            shift.add_(1)
            return output

        return [*backpropagate(compile_(run)(x), x, model), shift]

    compare_with_eager(scenario, compiler)
    assert copied_shapes() == [(WIDTH,)]


@both_compilers
def test_a_parameter_that_the_graph_overwrites_is_copied_too(compiler):
    def scenario(compile_):
        model, x = layers(1), batch()

        def run(x):
            output = model[0](x).sin()
            with torch.no_grad():
                model[0].bias.mul_(3)
            return output

        return [*backpropagate(compile_(run)(x), x, model), model[0].bias]

    compare_with_eager(scenario, compiler)


VIEWS = {
    "whole": lambda base: base[:ROWS, :WIDTH].contiguous(),
    "strided": lambda base: base[1 : ROWS + 1, 1::2],
    "transposed": lambda base: base.flatten()[5 : 5 + ROWS * WIDTH].view(WIDTH, ROWS).T,
    "expanded": lambda base: base[3, :WIDTH].expand(ROWS, WIDTH),
}


@both_compilers
@pytest.mark.parametrize("view", VIEWS)
def test_an_input_that_autograd_would_not_keep_may_be_refilled_before_the_backward(view, compiler):
    def scenario(compile_):
        x, base = batch(), torch.randn(ROWS + 1, 2 * WIDTH)
        noise = VIEWS[view](base)
        output = compile_(lambda x, noise: (x.cos() + noise).sin())(x, noise)
        base.zero_()
        noise.data[0].zero_()
        return backpropagate(output, x)

    compare_with_eager(scenario, compiler)
    assert (ROWS, WIDTH) in copied_shapes() or "aten.add" not in recomputed_ops()


def test_an_input_that_is_read_by_storage_offset_is_not_read_from_a_copy():
    def scenario(compile_):
        x, table = batch(), torch.randn(4 * WIDTH)[WIDTH:]
        run = compile_(lambda x, table: (x.cos() + table.as_strided((WIDTH,), (1,), 2 * WIDTH)).sin())
        return backpropagate(run(x, table), x)

    compare_with_eager(scenario, "eager")


def test_an_input_that_autograd_keeps_is_not_copied_and_editing_it_raises_as_in_eager():
    model, x = tower(depth=2), torch.randn(ROWS, WIDTH)
    output = recomputing_all(model)(x)
    assert x.shape not in copied_shapes()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_copy_counts_in_the_peak_and_is_not_made_where_it_would_save_nothing():
    x, noise = batch(), torch.randn(ROWS, WIDTH)

    def peaks(**options):
        run = compiled(lambda: (x.cos() + noise).sin().sum(), **options)
        run().backward()
        x.grad = None
        return remat.measure(lambda: run().backward()).peak_bytes, remat.report().peak_bytes

    measured, planned = peaks(recompute="*")
    assert copied_shapes() and measured == planned
    peaks(budget="100%")
    assert not copied_shapes()


@both_compilers
def test_an_output_may_be_edited_though_a_recomputation_needs_its_value(compiler):
    def scenario(compile_):
        model, x = layers(2), batch()

        def run(x):
            early = model[0](x)
            return early, model[1](early.tanh().sin())

        early, late = compile_(run)(x)
        return backpropagate(early.mul_(3) + late, x, model)

    compare_with_eager(scenario, compiler)


@both_compilers
def test_a_tensor_that_a_function_stashed_is_read_as_it_is_at_the_backward(compiler):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x + scale

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.scale, None

    def scenario(compile_):
        x, scale = batch(), torch.rand(WIDTH)
        output = compile_(lambda x: Scaled.apply(x.cos(), scale).sin())(x)
        scale.mul_(2)
        return backpropagate(output, x)

    compare_with_eager(scenario, compiler)


@both_compilers
def test_a_recomputation_does_not_read_what_the_backward_writes(compiler):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x + count

        @staticmethod
        def backward(ctx, gradient):
            ctx.count.add_(1)
            return gradient, None

    def scenario(compile_):
        x, count = batch(), torch.zeros(WIDTH)
        run = compile_(lambda x: Counted.apply(x.cos(), count).sin())
        return [*backpropagate(run(x) + run(x), x), count]

    compare_with_eager(scenario, compiler)


def near_ties():
    return torch.ones(ROWS, WIDTH, requires_grad=True)


DECISIONS = {
    "amax": lambda x: x.amax(1),
    "max of all": lambda x: x.max(),
    "maximum": lambda x: torch.maximum(x, x.flip(1)),
    "infinity norm": lambda x: torch.linalg.vector_norm(x, torch.inf, dim=1),
    "scatter amax": lambda x: x.new_zeros(ROWS, 1).scatter_reduce(1, torch.zeros_like(x).long(), x, "amax"),
    "argmax": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "top-k": lambda x: x.topk(2).values,
    "threshold": lambda x: torch.where(x > 1, x, -x),
    "floor": lambda x: x * x.detach().floor(),
    "floor division": lambda x: x * torch.div(x.detach(), 1, rounding_mode="floor"),
    "remainder": lambda x: x * (x.detach() % 1),
}


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_decision_is_the_forwards_though_its_input_is_recomputed_with_other_last_bits(decision):
    def decide(x):
        return DECISIONS[decision](custom_ops.jittery_copy(x).square()).sin()

    def results(run):
        custom_ops.RUNS.clear()
        return step(run, near_ties())

    run = recomputing_all(decide, pure="exact::jittery_copy")
    results(run)
    assert_close(results(run), results(decide))
    assert "exact.jittery_copy" in recomputed_ops()


def test_a_number_read_with_item_is_the_forwards():
    def scaled(x):
        slope = (custom_ops.jittery_copy(x.detach())[0, 0] - 1).mul(2**20).item()
        return (x * torch.full(x.shape, slope)).sin()

    def results(run):
        custom_ops.RUNS.clear()
        return step(run, near_ties())

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        run = recomputing_all(scaled, pure="exact::jittery_copy")
        results(run)
        assert_close(results(run), results(scaled))


def test_a_mask_made_from_sizes_or_straight_from_an_input_is_recomputed():
    x, padding = batch(), nn.Parameter(torch.randn(ROWS, WIDTH), requires_grad=False)

    def masked(x):
        y = x.cos()
        return y.masked_fill((torch.ones_like(y).tril() == 0) | (padding > 0), 0).sin()

    assert_identical(step(recomputing_all(masked), x), step(masked, x))
    assert not saved_for_backward()


def test_a_data_dependent_size_is_not_found_twice():
    x, rows = batch(), torch.arange(ROWS) % 3

    def selected(x):
        return x[rows.nonzero()[:, 0]].cos().sin().sum() * (x * rows[:, None]).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_identical(step(recomputing_all(selected), x), step(selected, x))
    assert "aten.cos" in recomputed_ops() and "aten.nonzero" not in recomputed_ops()


def bans():
    return {op.ban for op in remat.report().graphs[0].graph.ops}


def runs_in_a_step(op, compiler="eager", **options):
    x = batch()
    run = recomputing_all(lambda x: op(x.cos()).sin(), compiler, **options)
    step(run, x)  # Compiling runs a pure op to measure it.
    custom_ops.RUNS.clear()
    assert_same(step(run, x), step(lambda x: x.cos().sin(), x), compiler)
    return custom_ops.RUNS.total()


@both_compilers
def test_an_unknown_custom_op_runs_once_and_the_report_says_why(compiler):
    assert runs_in_a_step(custom_ops.counting_copy, compiler) == 1
    (report,) = remat.report().graphs
    assert any("exact.counting_copy" in note and "`pure`" in note for note in report.notes)


@pytest.mark.parametrize("name", ["exact::counting_copy", "exact.counting_copy.default"])
def test_a_custom_op_named_as_pure_is_recomputed(name):
    assert runs_in_a_step(custom_ops.counting_copy, pure=name) == 2


def test_a_declared_effect_outranks_pure():
    with pytest.warns(UserWarning):
        assert runs_in_a_step(custom_ops.effectful_copy, pure="exact::effectful_copy") == 1
    assert "it has a side effect" in bans()


def test_an_unknown_op_inside_a_branch_keeps_the_whole_branch_from_running_again():
    flag = torch.tensor(True)
    x = batch()

    def branching(x):
        gate = torch.cond(flag, lambda x: custom_ops.secret_noise(x), lambda x: x.cos(), (x.detach(),))
        return (x * gate).sin()

    found = step(recomputing_all(branching), x)
    assert_identical(found, step(lambda x: (x * custom_ops.secret_noise(x.detach())).sin(), x))


@both_compilers
def test_a_pure_op_that_writes_to_its_argument_is_recomputed_on_a_fresh_one(compiler):
    x = batch()

    def gated(x):
        gate = torch.ones_like(x)
        custom_ops.accumulate_sine_(gate, x.detach())
        return (x * gate).sin()

    found = step(recomputing_all(gated, compiler, pure="exact::accumulate_sine_"), x)
    assert any("auto_functionalized" in name for name in recomputed_ops())
    assert_same(found, step(gated, x), compiler)


def test_equal_outputs_stay_separate_tensors():
    first, second = recomputing_all(lambda x: (F.silu(x), F.silu(x)))(batch())
    assert first.data_ptr() != second.data_ptr()


def test_an_op_with_a_body_that_remat_does_not_look_into_runs_once():
    def mapped(x):
        return (x * control_flow.map(lambda row: row.cos(), x.detach())).sin()

    x = batch(2, WIDTH)
    assert_identical(step(recomputing_all(mapped), x), step(lambda x: (x * x.detach().cos()).sin(), x))
    assert recomputed_ops() == ["aten.mul"]


def test_a_collective_runs_once():
    def reduced(x):
        return funcol.all_reduce(x.detach().cos(), "sum", dist.group.WORLD).mul(x).sin()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        step(recomputing_all(reduced), batch())
    finally:
        dist.destroy_process_group()
    assert recomputed_ops() == ["aten.mul"]
    assert "it communicates with other ranks" in bans()


@pytest.mark.parametrize("options", [{}, pytest.param({"recompute": "*"}, marks=pytest.mark.slow)])
def test_inductor_does_not_overwrite_what_a_nested_region_saved(options):
    model, x = layers(2), batch()
    region = torch.compiler.nested_compile_region(lambda x, weight: (x @ weight).tanh().view(-1, WIDTH))

    def regions(x):
        return region(region(x, model[0].weight), model[1].weight).sin()

    assert_close(step(compiled(regions, "inductor", **options), x, model), step(regions, x, model))
    assert recomputed_ops() or not options
