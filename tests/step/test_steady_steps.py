"""A step that repeats does little work of its own, and still notices a change at once."""

import gc

import pytest
import torch

import remat
from remat.adapter.live_objects import live_cpu_bytes
from remat.adapter.recorder import open_recorder
from remat.plan.budget import Budget
from remat.runtime.gates import is_gate
from remat.step.device_usage import STEPS_BETWEEN_READINGS, DeviceUsage
from remat.step.measuring import MOST_STEPS_UNMEASURED
from remat.step.planning import Planner
from tests.step.models import Stack, batch, train, whole
from tests.support import compiled, mlp


def has_gates(loss):
    return any(is_gate(source) for source, _ in loss.grad_fn.next_functions)


@pytest.mark.parametrize("budget", ["auto", "100%"])
def test_a_tiny_step_has_no_gates_and_no_planning_until_its_loop_changes(budget, monkeypatch):
    model, x = mlp(), torch.randn(4, 32)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    run, updates, update = compiled(lambda x: model(x).sum(), budget=budget), [], Planner.forecast
    monkeypatch.setattr(Planner, "forecast", lambda *args, **kwargs: updates.append(0) or update(*args, **kwargs))
    for step in range(40):
        if step == 4:
            updates.clear()
        model.zero_grad()
        (loss := run(x)).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), rtol=0, atol=0)
    assert not (updates or has_gates(loss) or remat.report().accumulated_bytes)

    run(x).backward()
    assert bool(remat.report().accumulated_bytes) == (budget == "auto")

    model.zero_grad()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    assert has_gates(run(x))


def test_a_device_with_ample_room_is_read_seldom_until_the_step_grows(monkeypatch):
    readings = []
    monkeypatch.setattr("remat.step.device_usage.live_cpu_bytes", lambda: readings.append(0) or 0)
    monkeypatch.setattr("remat.step.device_usage.heap_bytes", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    usage = DeviceUsage(Budget("total", 2**30), torch.device("cpu"), 0)

    def readings_in_a_period(peak):
        readings.clear()
        for _ in range(STEPS_BETWEEN_READINGS):
            usage.step_starts(0, peak)
        return len(readings)

    assert [readings_in_a_period(peak) for peak in (2**20, 2**20, 2**25)] == [17, 1, 32]


def test_a_total_on_a_cpu_searches_for_tensors_again_as_soon_as_the_heap_changes(monkeypatch):
    searches, mib = [], 2**20
    monkeypatch.setattr("remat.step.device_usage.live_cpu_bytes", lambda: searches.append(0) or live_cpu_bytes())
    gc.collect()
    usage = DeviceUsage(Budget("total", live_cpu_bytes() + 256 * mib), torch.device("cpu"), 0)
    for _ in range(5):
        usage.step_starts(0, 128 * mib)
    gradient = torch.empty(16 * mib, dtype=torch.uint8)
    assert not usage.step_starts(gradient.nbytes, 128 * mib)
    assert len(searches) == 1

    before, state = usage.capacity.in_use, torch.empty(8 * mib, dtype=torch.uint8)
    assert usage.step_starts(gradient.nbytes, 128 * mib)
    assert usage.capacity.in_use - before == pytest.approx(state.nbytes, abs=mib / 4)
    assert len(searches) == 2


@pytest.mark.parametrize(("budget", "is_recorded"), [("1000GiB", False), ("100%", False), ("16MiB", True)])
def test_steady_steps_are_recorded_again_only_if_they_could_have_exceeded_the_budget(budget, is_recorded):
    model, x, recorded = whole(Stack(2), budget=budget), batch(), []
    train(model, x, steps=3)
    for _ in range(MOST_STEPS_UNMEASURED + 1):
        model.zero_grad()
        loss = model(x)
        recorded.append(open_recorder() is not None)
        loss.backward()
    assert any(recorded) == is_recorded
