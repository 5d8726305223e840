"""Programs that torch.compile gets wrong under its own backends, and that remat puts right as it sees each call."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import fx, nn
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import remat
from bench.harness.stock import graphs_compiled
from remat.backend import compile_graph
from tests.exact.cases import ROWS, WIDTH, backpropagate, batch, tower
from tests.exact.checks import assert_close, both_compilers, ignore_overruled, recomputing_all
from tests.support import compiled, mlp, recomputed_ops

pytestmark = ignore_overruled


def assert_eagers(program, compiler):
    """Assert that a program gives eager's results. Under Inductor it runs a second time, from the cache."""
    torch.manual_seed(0)
    expected = program(lambda function: function)
    for _ in range(2 if compiler == "inductor" else 1):
        torch.compiler.reset()
        torch.manual_seed(0)
        assert_close(program(lambda function: recomputing_all(function, compiler)), expected)


@both_compilers
@pytest.mark.parametrize("has_backward", [True, False])
@pytest.mark.parametrize("starts", [[ROWS, 8, ROWS], [8, 4, ROWS]], ids=["apart at first", "overlapping at first"])
def test_inputs_may_overlap_otherwise_in_each_call(starts, has_backward, compiler):
    def program(compile_):
        model, found = tower(depth=1).requires_grad_(has_backward), []
        run = compile_(lambda first, second: model(first.add_(1) * second))
        for start in starts:
            shared = torch.randn(2 * ROWS, WIDTH)
            output = run(shared[:ROWS], shared[start : start + ROWS])
            found += [shared, *(backpropagate(output, model) if has_backward else [output])]
        return found

    assert_eagers(program, compiler)
    assert not has_backward or recomputed_ops()


def test_an_input_may_come_to_overlap_a_buffer_that_is_written_to():
    def program(compile_):
        norm = nn.BatchNorm1d(WIDTH)
        run = compile_(lambda x, shift: (norm(x) + shift).sin())
        run(batch(), torch.zeros(WIDTH))
        return backpropagate(run(batch(), norm.running_mean[:]), norm)

    assert_eagers(program, "eager")


def test_windows_that_move_compile_nothing_unless_one_that_is_written_to_overlaps():
    data, weight = torch.randn(40), batch(8)
    run = compiled(lambda total, x, y: (total.add_(x) * y * weight).sum())
    run(data[20:28], data[:8], data[1:9]).backward()
    before = graphs_compiled()
    for start in range(1, 4):
        run(data[20 + start : 28 + start], data[start : start + 8], data[start + 2 : start + 10]).backward()
    assert graphs_compiled() == before


def test_a_graph_that_cannot_be_compiled_again_refuses_a_new_overlap():
    def piece_of_a_frame(module, inputs):
        piece = fx.GraphModule(module, copy.deepcopy(module.graph))
        for node in piece.graph.find_nodes(op="placeholder"):
            del node.meta["grapharg"]
        return compile_graph(piece, inputs, options={"compiler": "eager"})

    run, data = torch.compile(lambda x, y: x.add_(1) * y, backend=piece_of_a_frame), torch.zeros(8)
    assert run(data[:4], data[4:]).sum() == 0
    with pytest.raises(remat.RematError, match="overlaps another"):
        run(data[:4], data[2:6])


@both_compilers
def test_only_the_outputs_that_each_backward_uses_give_gradients(compiler):
    def program(compile_):
        trunk, first, second = tower(depth=3)
        run, found = compile_(lambda x: (x.detach() + 1, first(hidden := trunk(x)), second(hidden).T)), []
        for used in ([1], [2], [1, 2]):
            outputs = run(batch())
            for module in (trunk, first, second):
                module.zero_grad()
            found += backpropagate(sum(outputs[number].sum() for number in used), trunk, first, second)
        return found

    assert_eagers(program, compiler)
    assert recomputed_ops()


@both_compilers
def test_no_gradient_reaches_an_earlier_graph_through_an_unused_output(compiler):
    def program(compile_):
        early, used, unused = tower(depth=3)
        hidden = compile_(lambda x: early(x))(batch())
        outputs = compile_(lambda x, hidden: (used(x), unused(hidden)))(batch(), hidden)
        return backpropagate(outputs[0], early, used, unused)

    assert_eagers(program, compiler)


@both_compilers
def test_an_unused_outputs_infinite_derivative_makes_no_nan(compiler):
    def program(compile_):
        model = tower(depth=2)
        run = compile_(lambda x: ((hidden := model(x)).square().mean(), (hidden - hidden.detach()).sqrt()))
        return backpropagate(run(batch())[0], model)

    assert_eagers(program, compiler)


def test_a_gradient_that_a_custom_backward_makes_from_no_tangent_is_not_lost_with_an_unused_output():
    class WithAuxiliaryLoss(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, loss: x.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, torch.ones(())))

    def program(compile_):
        trunk, router = model = tower(depth=2)

        def outputs(x):
            main = (hidden := trunk(x)).sin()
            return WithAuxiliaryLoss.apply(main, router(hidden).sum()), router(hidden.cos())

        return backpropagate(compile_(outputs)(batch())[0], model)

    assert_eagers(program, "eager")


def test_an_optimizer_in_the_backward_leaves_the_weights_behind_an_unused_output():
    def program(compile_):
        used, unused = model = mlp(2, 512)
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], 0.1, weight_decay=1)
            parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
        compile_(lambda x: (unused(x), used(x)))(batch(4, 512))[1].sum().backward()
        return list(model.parameters())

    assert_eagers(program, "eager")


def test_a_hook_runs_only_in_the_steps_that_give_its_parameter_a_gradient():
    def program(compile_):
        first, second = model = tower(depth=2)
        run, seen = compile_(lambda x: (first(x), second(x))), []
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient * 2)
            parameter.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.sum()))
        for used in (0, 1, 0):
            (run(batch())[used].sum() + run(batch())[0].sum()).backward()
        return sorted(seen)

    assert_eagers(program, "eager")


def test_a_sharded_weight_behind_an_unused_output_gets_no_gradient():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        unused, used = (DTensor.from_local(torch.ones(4), mesh).requires_grad_() for _ in range(2))
        compiled(lambda: (unused.sin().to_local(), used.exp().to_local()))()[1].sum().backward()
        assert unused.grad is None
        assert_close([used.grad.to_local()], [torch.ones(4).exp()])
    finally:
        dist.destroy_process_group()


def test_an_input_that_is_only_written_to_gives_no_gradient_unless_it_is_used():
    def program(compile_):
        used, unused = tower(depth=2)
        output = compile_(lambda x, total: (total.add_(unused(x)), used(x))[1])(batch(), batch() * 1)
        return backpropagate(output, used, unused)

    assert_eagers(program, "eager")


@both_compilers
def test_a_custom_function_may_work_in_place_on_its_result(compiler):
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x * 2
            result += 1
            return result.contiguous()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def program(compile_):
        return backpropagate(compile_(lambda x: Affine.apply(x).sin())(x := batch()), x)

    assert_eagers(program, compiler)
