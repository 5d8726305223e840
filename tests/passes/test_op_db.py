"""Every differentiable op in PyTorch's database of ops, recomputed: eager's gradients, within the planned peak.

REMAT_SAMPLES sets how many of each op's samples are tried.
"""

import os
from functools import cache, partial
from importlib import import_module
from itertools import chain, islice, zip_longest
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
CONSIDERED = 200  # At most this many of an op's samples are considered, since some ops have thousands.
OPTIONS = {"compiler": "eager", "recompute": "*"}
LOWEST = {"compiler": "eager", "budget": "min"}
ABOVE_EAGER = 64 * 2**10  # The lowest plan may take this many bytes more than the uncompiled step.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}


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
    metafunc.parametrize("name", [] if "not slow" in selection or selection.startswith("gpu") else differentiable_ops())


@pytest.fixture(autouse=True)
def unseeded_ops():
    """The database seeds its random ops as it calls them, which a graph cannot hold, so `Step` seeds them."""
    with mock.patch(f"{DATABASE}.wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
        yield


def tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


class Step:
    """A sample, with a loss whose backward reads the op's results, so that the op has to run again."""

    def __init__(self, op, sample):
        function, differentiable_part = op.op, sample.output_process_fn_grad

        def loss(first, args, kwargs):
            results = differentiable_part(function(first, *args, **kwargs))
            results = [results] if isinstance(results, torch.Tensor) else results
            results = [result.to_dense() for result in results if result.requires_grad]
            results = [result.abs() if result.is_complex() else result for result in results]
            return torch.stack([result.sin().sin().sum() for result in results]).sum()

        self.loss, self.sample = loss, sample
        given = sample.input, sample.args, sample.kwargs
        self.arguments = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), given)
        self.trained = [tensor for tensor in tensors_in(self.arguments) if tensor.requires_grad]
        self.elements = sum(tensor.numel() for tensor in tensors_in(given))
        # Samples of one kind differ only in their tensors' sizes and numbers.
        self.kind = repr(tree_map_only(torch.Tensor, lambda t: (t.ndim, t.dtype, t.requires_grad), given))

    def gradients(self, run):
        torch.manual_seed(1)
        for tensor in self.trained:
            tensor.grad = None
        run(*self.arguments).backward()
        # A compiled backward gives zeros where eager gives no gradient.
        found = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in self.trained]
        for tensor in self.trained:
            tensor.grad = None
        return found

    def peak(self, run):
        self.gradients(run)
        return remat.measure(lambda: run(*self.arguments).backward()).peak_bytes

    def compiled(self, backend, fullgraph=True, options=OPTIONS):
        torch.compiler.reset()
        options = options if backend == "remat" else None
        return torch.compile(self.loss, backend=backend, fullgraph=fullgraph, dynamic=False, options=options)

    def fails_without_remat(self):
        try:
            self.gradients(self.compiled("aot_eager"))
        except Exception:
            return True
        return False


def chosen_steps(op):
    """Return the largest sample of each kind, since memory shows best there, and then the next largest ones."""
    samples = islice(op.sample_inputs("cpu", dtype_for(op), requires_grad=True), CONSIDERED)
    kinds = {}
    for step in sorted((Step(op, sample) for sample in samples), key=lambda step: -step.elements):
        kinds.setdefault(step.kind, []).append(step)
    return [step for step in chain(*zip_longest(*kinds.values())) if step and step.trained][:SAMPLES]


def check(step):
    """Return the ops that were recomputed, or None if PyTorch's own backend cannot compile the step as one graph.

    Such a step runs with graph breaks. No plan covers the op then, so only the gradients are checked.
    """
    assert_right = partial(torch.testing.assert_close, expected=step.gradients(step.loss), **TOLERANCE)
    run = step.compiled("remat")
    try:
        gradients = step.gradients(run)
    except Exception:
        if not step.fails_without_remat():
            raise
        assert_right(step.gradients(step.compiled("remat", fullgraph=False)))
        return None
    assert_right(gradients)
    (graph,) = remat.report().graphs
    measured = remat.measure(lambda: run(*step.arguments).backward()).peak_bytes
    assert measured <= graph.plan.peak_bytes, step.sample.summary()
    recomputed = recomputed_ops()
    if measured > ABOVE_EAGER and measured > (most := step.peak(step.loss) + ABOVE_EAGER):
        assert step.peak(step.compiled("remat", options=LOWEST)) <= most, step.sample.summary()
    return recomputed


def test_recomputing_gives_the_gradients_within_the_planned_peak(name, record_property):
    recomputed = [ops for ops in map(check, chosen_steps(differentiable_ops()[name])) if ops is not None]
    record_property("samples planned", len(recomputed))
    if not recomputed:
        pytest.skip("aot_eager cannot compile it as one graph either; its gradients are right with graph breaks")
    assert any(recomputed)
