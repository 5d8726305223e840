"""Ways to run a step and look at its plan, and what it means for two lists of results to be the same."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

import remat
from tests.exact.cases import backpropagate
from tests.support import compiled

both_compilers = pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
ignore_overruled = pytest.mark.filterwarnings("ignore:The .* is overruled")
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 1e-4}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected, dtype=None):
    """Compare at the coarsest dtype's tolerance, since an fp32 gradient that went through bf16 is no more exact."""
    tensors = [tensor for tensor in expected if tensor is not None]
    dtypes = {dtype, *(tensor.dtype for tensor in tensors)}
    tolerance = next((value for kind, value in TOLERANCES.items() if kind in dtypes), TOLERANCES[torch.float32])
    assert len(actual) == len(expected)
    for index, (found, wanted) in enumerate(zip(actual, expected)):
        inexact = wanted is not None and wanted.is_floating_point() and wanted.numel()
        # The floor is for results that are zero in theory, and so all rounding.
        limit = tolerance * max(wanted.abs().max().item(), 0.1) if inexact else 0
        torch.testing.assert_close(found, wanted, rtol=0, atol=limit, msg=lambda text, n=index: f"result {n}: {text}")


def assert_close_where_finite(actual, expected, dtype=None):
    """Compare where the expected elements are finite. Elsewhere any number will do, if GradScaler would skip alike."""
    masks = [None if wanted is None else wanted.isfinite() for wanted in expected]
    finite = [[t if mask is None else t[mask] for t, mask in zip(each, masks)] for each in (actual, expected)]
    assert_close(*finite, dtype)
    overflows = [any(t is not None and not t.isfinite().all() for t in each) for each in (actual, expected)]
    assert overflows[0] == overflows[1]


def assert_same(actual, expected, compiler, dtype=None):
    if compiler == "eager":
        assert_identical(actual, expected)
    else:
        assert_close(actual, expected, dtype)


def assert_differs(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def step(function, *owners, inputs=None, around=nullcontext):
    """Run a seeded step, and return its output, the gradients of `owners` and the generator's state.

    An owner is a tensor or a module. Without `inputs`, the first owner is the input.
    """
    for owner in owners:
        for tensor in owner.parameters() if isinstance(owner, torch.nn.Module) else [owner]:
            tensor.grad = None
    torch.manual_seed(1)
    with around():
        output = function(*(owners[:1] if inputs is None else inputs))
    return [*backpropagate(output, *owners), torch.get_rng_state()]


def recomputing_all(function, compiler="eager", **options):
    """Compile a function to recompute whatever is legal, whether or not that lowers the peak."""
    draws = {"inductor": {"fallback_random": True}} if compiler == "inductor" else {}
    return compiled(function, compiler, **{"recompute": "*", **draws, **options})


def recomputing_nothing(function, compiler="eager", **options):
    return compiled(function, compiler, keep="*", **options)


def saved_for_backward():
    """Return the latest step's values that are made in the forward and read in the backward."""
    (report,) = remat.report().graphs
    playback = report.playback
    held = [
        i
        for i in playback.instances
        if i.birth < playback.backward_start < i.death and not i.held and i.value is not None
    ]
    return [report.graph.values[instance.value] for instance in held]


def instructions_of(action):
    return [each for graph in remat.report().graphs for each in graph.plan.schedule if each.action is action]
