"""Two programs that Dynamo or AOTAutograd cannot trace, whatever the partitioner.

Each is expected to fail, here as under PyTorch's own backends. One that starts to pass fails the suite, and can then
leave docs/guarantees.md.
"""

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from remat import RematError
from tests.exact.cases import backpropagate, batch, tower, weighted_sum
from tests.exact.checks import assert_close
from tests.support import compiled


def backward_that_writes_to_a_saved_output(compile_):
    class InPlaceGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scratch):
            ctx.save_for_backward(scratch)
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0].mul_(gradient).clone(), None

    def run(x):
        scratch = x.detach().cos()
        return InPlaceGradient.apply(x, scratch), scratch

    x = batch()
    output, scratch = compile_(run)(x)
    return [scratch.clone(), *backpropagate(output, x)]


def gradient_of_one_output_with_respect_to_another(compile_):
    encoder, decoder = tower(depth=2)
    code, decoded = compile_(lambda x: ((code := encoder(x)), decoder(code)))(batch())
    return list(torch.autograd.grad(weighted_sum(decoded), code))


BACKENDS = {"remat": compiled, "aot_eager": lambda function: torch.compile(function, backend="aot_eager")}


def failing(program, raises):
    return pytest.param(program, marks=pytest.mark.xfail(raises=raises, strict=True, reason="under any partitioner"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "program",
    [
        failing(backward_that_writes_to_a_saved_output, (BackendCompilerFailed, RematError)),
        failing(gradient_of_one_output_with_respect_to_another, RuntimeError),
    ],
)
def test_the_program_matches_eager(program, backend):
    expected = program(lambda function: function)
    torch.manual_seed(0)
    assert_close(program(BACKENDS[backend]), expected)
