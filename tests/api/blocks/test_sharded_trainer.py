"""Compares `RematCallback` on two ranks with the same job under the model's own checkpointing."""

import pytest

from tests.api.blocks.trainer_ranks import SETUPS
from tests.step.test_distributed import on_two_ranks

CASES = [
    ("fsdp2", "eager"),
    *(pytest.param(name, "eager", marks=pytest.mark.slow) for name in SETUPS if name != "fsdp2"),
    pytest.param("fsdp2", "inductor", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("name", "compiler"), CASES)
def test_it_trains_as_checkpointing_does_in_half_the_memory(name, compiler, tmp_path):
    tolerance = 3e-2 if "bf16" in name else 1e-4
    for rank in on_two_ranks(tmp_path, compiler, [name], "tests.api.blocks.trainer_ranks"):
        figures = rank[name]
        (peak, checkpointed), (losses, expected) = figures["peaks"], figures["losses"]
        assert figures["is_sharded"] == name.startswith("fsdp2")
        assert peak <= min(checkpointed / 2, figures["budget"] or peak) and figures["recomputed"]
        assert len(losses) == 5 and losses == pytest.approx(expected, rel=tolerance / 10)
        assert figures["error"] < tolerance
