"""A recomputation does not depend on the process's state: the default dtype, or what other threads draw."""

import sys
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import remat
from remat.adapter import generators
from remat.plan.graph import Action
from tests.exact import custom_ops
from tests.exact.cases import ROWS, WIDTH, batch
from tests.exact.checks import (
    assert_identical,
    assert_same,
    both_compilers,
    default_dtype,
    ignore_overruled,
    instructions_of,
    recomputing_all,
    step,
)
from tests.support import recomputed_ops

pytestmark = ignore_overruled
ABOVE_FLOAT32 = 2**24  # fp32 cannot tell this from the next integer.

FROM_INTEGERS = {
    "aten.rand": lambda ids: torch.rand(WIDTH),
    "aten.full": lambda ids: torch.full((WIDTH,), 0.1),
    "aten.linspace": lambda ids: torch.linspace(0, 1, WIDTH),
    "aten.arange": lambda ids: torch.arange(0.05, WIDTH / 10, 0.1),
    "aten.div": lambda ids: ids / 3,
    "aten.mul": lambda ids: (ids > 3) * 0.1,
    "aten.sqrt": lambda ids: ids.sqrt(),
    "aten.gt": lambda ids: ids + ABOVE_FLOAT32 > ABOVE_FLOAT32 + 0.5,
    "higher_order.cond": lambda ids: torch.cond(ids.sum() > 0, lambda ids: ids / 3, lambda ids: ids / 7, (ids,)),
}


@both_compilers
@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("op", FROM_INTEGERS)
def test_a_recomputed_op_keeps_the_default_dtype_of_its_forward(op, dtypes, compiler):
    def scaled(x, ids):
        return (x * FROM_INTEGERS[op](ids)).sin()

    def results(run):
        torch.manual_seed(0)
        with default_dtype(dtypes[0]):
            output = run(x := batch(), torch.arange(WIDTH))
        with default_dtype(dtypes[1]):
            output.sum().backward()
        return [output, x.grad]

    assert_same(results(recomputing_all(scaled, compiler)), results(scaled), compiler)
    assert op in recomputed_ops() if compiler == "eager" else recomputed_ops()


def test_an_op_that_cannot_be_told_its_dtype_is_saved():
    def scaled(x, ids):
        return (x * ids.logsumexp(0)).sin()

    x, ids = batch(), torch.arange(WIDTH) % 3
    assert_identical(step(recomputing_all(scaled), x, inputs=(x, ids)), step(scaled, x, inputs=(x, ids)))
    assert "aten.logsumexp" not in recomputed_ops() and "aten.mul" in recomputed_ops()
    assert "its dtype is the default one" in str(remat.report())


MASKS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "bernoulli": lambda x: x * torch.empty_like(x).bernoulli_(0.5),
    "rand": lambda x: x * (torch.rand(x.shape) > 0.5),
    "rand_like": lambda x: x * (torch.rand_like(x) > 0.5),
    "randint": lambda x: x * torch.randint(2, x.shape),
    "a seeded custom op": lambda x: x * (custom_ops.declared_noise(x.detach()) - 1).relu(),
}


def assert_gradients_follow_the_mask(run):
    x = torch.full((ROWS, WIDTH), 0.25, requires_grad=True)
    output = run(x)
    output.sum().backward()
    assert torch.equal(output != 0, x.grad != 0)


@both_compilers
@pytest.mark.parametrize("mask", MASKS)
def test_draws_from_the_default_generator_as_an_op_starts_do_not_change_its_mask(mask, compiler, monkeypatch):
    using, others = generators.Draw.using, []

    def interrupted(self, generator):
        thread = threading.Thread(target=lambda: others.append(torch.rand(3)))
        thread.start()
        thread.join()
        return using(self, generator)

    run = recomputing_all(lambda x: MASKS[mask](x).sin(), compiler)
    monkeypatch.setattr(generators.Draw, "using", interrupted)
    assert_gradients_follow_the_mask(run)
    assert instructions_of(Action.SAVE_STATE) and others
    # A custom op may use the default generator unseen, so that generator is rewound for it too.
    if "custom" not in mask:
        assert len({tuple(numbers.tolist()) for numbers in others}) == len(others)


@contextmanager
def drawing_in_a_thread():
    def load():
        while not done.is_set():
            torch.rand(64)

    done, thread, interval = threading.Event(), threading.Thread(target=load), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_dropout_is_replayed_beside_a_loader_thread():
    run = recomputing_all(lambda x: F.dropout(x, 0.5).sin())
    assert_gradients_follow_the_mask(run)
    with drawing_in_a_thread():
        for _ in range(50):
            assert_gradients_follow_the_mask(run)
    assert "aten.native_dropout" in recomputed_ops()


def test_the_default_device_at_the_backward_changes_nothing():
    def noisy(x):
        return F.dropout(x * torch.rand(WIDTH), 0.5).sin()

    def results(run):
        torch.manual_seed(0)
        output = run(x := batch()).sum()
        with torch.device("meta"):
            output.backward()
        return [output, x.grad]

    assert_identical(results(recomputing_all(noisy)), results(noisy))
    assert "aten.rand" in recomputed_ops()
