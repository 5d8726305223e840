"""The programs from public bug reports, on a GPU. Each matches eager PyTorch there."""

import pytest
import torch

from tests.exact import cases
from tests.exact.cases import CASES
from tests.exact.checks import ignore_overruled
from tests.exact.test_cases import EAGER_DRAWS, assert_matches_eager, run_under_remat

pytestmark = [pytest.mark.gpu, ignore_overruled]
QUICK = {"eager": list(CASES)[::2], "inductor": list(CASES)[1::8]}


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        pytest.param(name, compiler, marks=() if name in quick else pytest.mark.slow)
        for compiler, quick in QUICK.items()
        for name in CASES
    ],
)
def test_a_case_matches_eager_with_everything_recomputed(name, compiler, monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", "cuda")
    draws = {"inductor": EAGER_DRAWS} if compiler == "inductor" and CASES[name].random else {}
    with torch.device("cuda"):
        run = run_under_remat(name, compiler=compiler, recompute="*", **draws)
        assert_matches_eager(name, run)
    assert run.recomputed or not CASES[name].recomputes
