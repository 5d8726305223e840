"""Every differentiable op in PyTorch's database of ops, recomputed: eager's gradients, within the planned peak.

REMAT_SAMPLES sets how many of each op's samples are tried.
"""

import os
from functools import cache
from importlib import import_module
from itertools import islice
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import remat
from tests.exact.checks import ignore_overruled
from tests.support import recomputed_ops

pytestmark = [pytest.mark.slow, ignore_overruled]

DATABASE = "torch.testing._internal.common_methods_invocations"
SAMPLES = int(os.environ.get("REMAT_SAMPLES", 2))
CONSIDERED = 60  # of an op's samples; some have thousands

LEFT_OUT = {}
KNOWN_MISSES = {}


@cache
def differentiable_ops():
    # Importing the database would otherwise forbid every later test to set a flag of `torch.backends`.
    with mock.patch("torch.backends.disable_global_flags"):
        op_db = import_module(DATABASE).op_db
    return {op.full_name: op for op in op_db if op.supports_autograd and dtype_for(op)}


def dtype_for(op):
    supported = op.supported_backward_dtypes("cpu")
    return next((dtype for dtype in (torch.float32, torch.complex64, torch.float64) if dtype in supported), None)


def pytest_generate_tests(metafunc):
    # The database takes seconds to import, which a run that leaves these tests out should not pay.
    selection = metafunc.config.option.markexpr
    names = [] if "not slow" in selection or selection.startswith("gpu") else differentiable_ops()
    marks = {name: pytest.mark.skip(reason=reason) for name, reason in LEFT_OUT.items()}
    marks |= {name: pytest.mark.xfail(reason=reason) for name, reason in KNOWN_MISSES.items()}
    metafunc.parametrize("name", [pytest.param(name, marks=marks.get(name, ())) for name in names])


@pytest.fixture(autouse=True)
def whole_graphs():
    """The database seeds its random ops as it calls them, which a graph cannot hold, so `gradients` seeds them."""
    unseeded = mock.patch(f"{DATABASE}.wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with unseeded, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        yield


def tensors_of(sample):
    return [leaf for leaf in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(leaf, torch.Tensor)]


def chosen_samples(op):
    """The largest, since memory shows best there, and others evenly spaced down to the median."""
    samples = islice(op.sample_inputs("cpu", dtype_for(op), requires_grad=True), CONSIDERED)
    samples = [sample for sample in samples if any(tensor.requires_grad for tensor in tensors_of(sample))]
    samples.sort(key=lambda sample: -sum(tensor.numel() for tensor in tensors_of(sample)))
    return samples[:: max(len(samples) // (2 * SAMPLES - 2 or 1), 1)][:SAMPLES]


def check_sample(op, sample):
    """Returns whether anything was recomputed."""
    torch.compiler.reset()
    function, differentiable_part = op.op, sample.output_process_fn_grad
    arguments = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), (sample.input, sample.args, sample.kwargs)
    )
    trained = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    def loss(first, args, kwargs):
        """Its backward reads the op's results, so the op has to run again."""
        results = differentiable_part(function(first, *args, **kwargs))
        results = [results] if isinstance(results, torch.Tensor) else results
        results = [result.abs() if result.is_complex() else result for result in results if result.requires_grad]
        return torch.stack([result.sin().sin().sum() for result in results]).sum()

    def gradients(run):
        torch.manual_seed(1)
        run(*arguments).backward()
        # A compiled backward gives zeros where eager gives no gradient.
        found = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in trained]
        for tensor in trained:
            tensor.grad = None
        return found

    options = {"compiler": "eager", "recompute": "*"}
    run = torch.compile(loss, backend="remat", fullgraph=True, dynamic=False, options=options)
    expected = gradients(loss)
    torch.testing.assert_close(gradients(run), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    measured, planned = remat.measure(lambda: run(*arguments).backward()).peak_bytes, remat.report().peak_bytes
    assert measured <= planned
    return bool(recomputed_ops())


def test_recomputing_gives_the_gradients_within_the_planned_peak(name, record_property):
    op = differentiable_ops()[name]
    recomputed = [check_sample(op, sample) for sample in chosen_samples(op)]
    record_property("recomputed", recomputed)
    assert any(recomputed)
