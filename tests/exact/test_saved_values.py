"""A call's saved values pass through autograd's hooks and checkpoints, in any grad mode."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.exact.checks import assert_close, assert_identical
from tests.support import WithLoss, compiled, mlp, recomputed_ops


def test_a_hook_may_unpack_a_tensor_with_other_strides():
    weight, x, tangent = torch.randn(8, 8, requires_grad=True), torch.randn(8, 6).t(), torch.randn(6, 8)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        output = compiled(lambda x: x @ weight, "inductor")(x)
    assert_close(torch.autograd.grad(output, weight, tangent), [x.t() @ tangent])


def test_a_checkpoint_runs_a_call_again_on_its_plan_after_that_calls_own_backward():
    models, x = [WithLoss(mlp(depth, 64)) for depth in (6, 2)], torch.randn(1024, 64)
    expected = torch.autograd.grad(models[1](x), list(models[1].parameters()))
    first, second = (compiled(model, budget="8MiB") for model in models)
    for step in range(3):
        models[1].zero_grad()
        losses = checkpoint(lambda x: (first(x), second(x)), x, use_reentrant=False)
        assert step or recomputed_ops()
        for loss in losses:
            loss.backward()
        assert_identical([weight.grad for weight in models[1].parameters()], list(expected))


@pytest.mark.parametrize("width", [8, 1024], ids=["without gates", "with gates"])
def test_a_function_that_turns_gradients_on_may_be_called_with_them_off(width):
    model, x = nn.Linear(width, width), torch.randn(4, width)

    def loss(x):
        with torch.enable_grad():
            return model(x).tanh().sum()

    with torch.no_grad():
        found = compiled(loss)(x)
    assert_identical(*(torch.autograd.grad(each, model.weight) for each in (found, loss(x))))
