"""Tests the null GPU's own controls, and remat's model of the allocator against the real one."""

import random

import pytest
import torch

import remat
from bench.suites import card
from remat.plan.memory.allocator import Allocator, Cache
from tests import emulator, nullgpu
from tests.gpu.observing import calls_in
from tests.nullgpu.support import MIB, backward_of, compiled, empty

pytestmark = pytest.mark.gpu


@pytest.mark.null_gpu
def test_a_card_runs_out_of_memory_at_its_capacity():
    with nullgpu.card(), nullgpu.card(capacity=nullgpu.counters().device_bytes + 100 * MIB):
        held = torch.empty(90 * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.mem_get_info()[0] == 100 * MIB - held.nbytes
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(held.nbytes * 100, dtype=torch.uint8, device="cuda")


@pytest.mark.without_values
def test_both_stand_ins_round_pinned_memory_up_to_a_power_of_two():
    def pinned():
        return emulator.native.call("pinned_bytes") if emulator.state.installed else nullgpu.counters().pinned_bytes

    if not (emulator.state.installed or nullgpu.state.installed):
        pytest.skip("a real card's pinned memory is not counted")
    before, buffer = pinned(), torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True)
    assert buffer.is_pinned() and pinned() - before == 4 * MIB


@pytest.mark.null_gpu
def test_a_warm_step_launches_what_eager_does_and_never_waits():
    def loss(x):
        return (x @ x).tanh().sum()

    def counts(run):
        step, counters = backward_of(run, empty(256, 256)), nullgpu.counters()
        for _ in range(3):
            before = counters.launches, counters.waits
            step()
        return counters.launches - before[0], counters.waits - before[1]

    launches, waits = counts(loss)
    assert launches > 4 and counts(compiled(loss, "eager", budget="1GiB")) == (launches, waits) == (launches, 0)


@pytest.mark.null_gpu
def test_constants_keep_their_values_as_inductor_folds_them():
    """Were the factor taken for 0, the sum would lose its product."""
    x = empty(256, 256)
    run = torch.compile(lambda x: x + (torch.full_like(x, 3.0) - 1) @ x.sin() * (torch.ones_like(x) * 2))
    folded = torch._inductor.utils.run_and_get_code(run, x)[1][0]
    assert "2.0" in folded and any(event.name == "aten::mm" for event in calls_in(lambda: run(x)))


@pytest.mark.cuda_build
def test_remats_model_of_the_allocator_agrees_with_torchs():
    """The test uses a new stream, which has no cached blocks."""
    draws, cache, live = random.Random(0), Cache(Allocator()), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(400):
            if live and draws.random() < 0.48:
                cache.free(live.pop(draws.randrange(len(live)))[0])
            else:
                size = int(MIB * 2 ** draws.uniform(0.01, 7))
                live.append((cache.allocate(size), torch.empty(size, dtype=torch.uint8, device="cuda")))
            found = torch.cuda.memory_allocated() - before[0], torch.cuda.memory_reserved() - before[1]
            assert found == (sum(cache.used.values()), cache.reserved)


@pytest.mark.without_values
def test_rocm_is_refused(monkeypatch):
    x = empty(8)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(remat.RematError, match="NVIDIA's GPUs, and this graph is on ROCm"):
        compiled(lambda x: x.sin().sum(), "eager")(x)


@pytest.mark.null_gpu
@pytest.mark.slow
def test_the_check_of_a_card_reports_each_tests_outcome_and_whether_all_ran(tmp_path, monkeypatch):
    tests = ["pass", "assert 1 == 2", "pytest.skip()", "time.sleep(600)"]
    functions = (f"@pytest.mark.gpu\ndef test_{number}(): {body}" for number, body in enumerate(tests))
    (tmp_path / "test_some.py").write_text("\n".join(["import pytest, time", *functions]))
    monkeypatch.setattr(card, "ROOT", tmp_path)
    monkeypatch.setattr(card, "MOST_WORKERS", 1)
    found = card.run_tests(20)
    assert found["counts"] == {"passed": 1, "failure": 1, "skipped": 1} and not found["finished"]
    assert found["failures"] == {"test_some::test_1": "assert 1 == 2"}
