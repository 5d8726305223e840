"""Every differentiable op in PyTorch's database of ops, recomputed on a GPU, stays within its planned peak.

REMAT_SAMPLES sets how many of each op's samples are tried.
"""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import remat
from tests import nullgpu
from tests.exact.checks import ignore_overruled
from tests.nullgpu.support import backward_of
from tests.passes.test_op_db import chosen_steps, differentiable_ops, tensors_in, unseeded_ops  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.null_gpu, pytest.mark.slow, ignore_overruled]

# These read values on the host, or call cuSOLVER, cuFFT or cuSPARSE, for which the null GPU has no stand-in.
LEFT_OUT = ("linalg", "fft", "stft", "sparse", "cholesky", "lu_", "svd", "lowrank", "ctc_loss", "segment_reduce")
LEFT_OUT_EXACTLY = (
    *(
        "corrcoef",
        "cov",
        "logdet",
        "lu",
        "masked_scatter",
        "masked_select",
        "matrix_exp",
        "mode",
        "ormqr",
        "pinverse",
        "qr",
    ),
    "triangular_solve",
)
# With a mask, these read its count of true elements from a kernel, which here leaves any number in its result.
INDEXING = ("__getitem__", "index_put")


def pytest_generate_tests(metafunc):
    runs = nullgpu.state.installed and "not slow" not in metafunc.config.option.markexpr
    names = [name for name in differentiable_ops() if name not in LEFT_OUT_EXACTLY] if runs else []
    metafunc.parametrize("name", [name for name in names if not any(word in name for word in LEFT_OUT)])


def on_the_card(tensor):
    """Return a copy on the GPU that is transposed in memory, since many kernels then make a copy of their own."""
    moved = tensor.detach().cuda()
    return (moved.mT.contiguous().mT if moved.ndim > 1 else moved).requires_grad_(tensor.requires_grad)


def test_the_peak_is_within_the_plan(name):
    planned = 0
    for sample in chosen_steps(differentiable_ops()[name]):
        if name in INDEXING and any(tensor.dtype is torch.bool for tensor in tensors_in(sample.arguments)):
            continue
        arguments = tree_map_only(torch.Tensor, on_the_card, sample.arguments)
        trained = [t for t in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(t) and t.requires_grad]

        def step_of(loss, arguments=arguments, trained=trained):
            return backward_of(lambda *_: loss(*arguments), *trained)

        try:
            step = step_of(sample.compiled("remat"))
            step()
        except Exception:
            with pytest.raises(Exception):  # noqa: B017
                step_of(sample.compiled("aot_eager"))()
            continue
        assert remat.measure(step).peak_bytes <= remat.report().graphs[0].plan.peak_bytes, sample.sample.summary()
        planned += 1
    if not planned:
        pytest.skip("aot_eager cannot run it as one graph here either")
