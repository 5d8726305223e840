"""A plan counts what ATen's CUDA kernels allocate beyond their results."""

import pytest
import torch
import torch.nn.functional as F

import remat
from remat.plan.cost.devices import DEVICES
from remat.runtime.fingerprints import Fingerprint, gpu_workspace
from tests.gpu.observing import profile_of_the_card
from tests.gpu.support import peak_of
from tests.nullgpu.support import backward_of, compiled, empty

pytestmark = [pytest.mark.gpu, pytest.mark.cuda_build]


def indices(*shape, dtype=torch.long):
    """Return indices that are spread out, since a real card is slow to add at equal ones."""
    return torch.randint(32, shape, dtype=dtype, device="cuda")


# Each case has a function whose result is summed, and a function that makes its arguments.
CASES = {
    "embedding": (lambda w, i, x: F.embedding(i, w) * x, lambda: (empty(32000, 1024), indices(16384), empty(1024))),
    "bags": (
        lambda w, i, x: F.embedding_bag(i, w, mode="sum", per_sample_weights=x).tanh(),
        lambda: (empty(32000, 64, dtype=torch.float32), indices(8192, 128), empty(8192, 128, dtype=torch.float32)),
    ),
    "rows": (lambda x, i: x[i].tanh(), lambda: (empty(100_000, 16), indices(2_000_000))),
    "elements": (lambda x, i: x[i].tanh(), lambda: (empty(4096), indices(2048, 2048))),
    "pairs": (
        lambda x, i: x[i[:, None], :, i].tanh(),
        lambda: (empty(512, 8, 512), indices(1024, dtype=torch.int32)),
    ),
    "columns summed": (lambda x, i: x.mT[:, i].sum(1).tanh(), lambda: (empty(16384, 256), indices(65536))),
    "scatter": (lambda x, i: x.gather(0, i).tanh(), lambda: (empty(16384, 256), indices(65536, 256))),
    "mean of rows": (
        lambda x, i: torch.zeros_like(x).index_reduce(0, i, x, "mean").tanh(),
        lambda: (empty(65536, 256), indices(65536)),
    ),
    "layer norm": (lambda x, w: F.layer_norm(x.mT, (1024,), w).tanh(), lambda: (empty(4, 1024, 4096), empty(1024))),
    "softmax": (lambda x: x.mT.softmax(-1).tanh(), lambda: (empty(4, 1024, 4096),)),
    "cross-entropy": (lambda x, y: F.cross_entropy(x.mT, y), lambda: (empty(2, 1024, 8000), indices(2, 1024))),
    "upsampling": (
        lambda x: F.interpolate(x.mT, scale_factor=2.0, mode="bicubic").tanh(),
        lambda: (empty(8, 64, 64, 64),),
    ),
    "pooling": (lambda x: F.adaptive_avg_pool2d(x.mT, 50).tanh(), lambda: (empty(16, 64, 128, 128),)),
    "distances": (lambda x: torch.cdist(x, x.sin(), p=1).tanh(), lambda: (empty(1024, 64, dtype=torch.float32),)),
}
ONLY_BOUNDED = ("bags",)  # Its estimate adds up lists that are not all there at once.
SCATTERING = ("rows", "pairs", "scatter")


def check(name, compiler, **options):
    function, make = CASES[name]
    step = backward_of(compiled(lambda *args: function(*args).sum(), compiler, tile=False, **options), *make())
    step()
    assert peak_of(step) <= remat.report().peak_bytes
    return peak_of(step)


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        *((name, "eager") for name in CASES),
        *(pytest.param(name, "inductor", marks=() if name == "rows" else pytest.mark.slow) for name in CASES),
    ],
)
def test_the_peak_is_within_the_plan_and_near_it(name, compiler):
    peak = check(name, compiler, budget="8GiB")
    assert name in ONLY_BOUNDED or peak > 0.7 * remat.report().peak_bytes


@pytest.mark.parametrize("mebibytes", [1, 3, 16, 17, 100, 1100])
@pytest.mark.parametrize("odd_bytes", [0, 1])
def test_a_fingerprint_takes_no_more_than_is_planned_for_it(mebibytes, odd_bytes):
    weight = empty(mebibytes * 2**20 + odd_bytes, dtype=torch.uint8)
    peak = peak_of(lambda: Fingerprint([weight]).require_unchanged("changed"))
    assert 0 < peak <= DEVICES[profile_of_the_card()].allocation(gpu_workspace(weight.nbytes))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SCATTERING)
def test_deterministic_algorithms_sort_within_the_plan(name, compiler, deterministic):
    check(name, compiler, budget="8GiB")


def test_a_small_bicubic_resize_runs_under_deterministic_algorithms(deterministic):
    step = backward_of(
        compiled(lambda x: F.interpolate(x, (40, 40), mode="bicubic").sum(), "eager"), empty(2, 3, 16, 16)
    )
    step()
    assert peak_of(step) <= remat.report().peak_bytes


def test_an_analysis_knows_on_which_cards_a_backward_sorts():
    function, make = CASES["rows"]
    predicted = remat.analyze(lambda *args: function(*args).sum(), make(), device=profile_of_the_card(), tile=False)
    assert check("rows", "inductor") <= predicted.peak_bytes == pytest.approx(remat.report().peak_bytes, rel=0.05)
