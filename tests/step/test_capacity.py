import gc

import pytest
import torch

import remat
from remat.adapter.live_objects import live_cpu_bytes
from remat.plan.budget import CPU_SLACK
from tests.step.models import UNIT, Stack, batch, by_block, notes, peak, train, whole
from tests.support import measured_peak, recomputed_ops


def parameter_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize(("compile_", "depth", "units"), [(whole, 3, 17), (by_block, 8, 42)])
@pytest.mark.slow
def test_a_total_makes_room_for_an_optimizers_state(compile_, depth, units):
    gc.collect()
    total, others = units * UNIT, live_cpu_bytes()
    model, x = compile_(Stack(depth), budget=f"{others + total}B total"), batch()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        train(model, x)
        optimizer.step()
        optimizer.zero_grad()
    state = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    assert parameter_bytes(model) + state + peak(model, x) <= total
    assert recomputed_ops()
    assert "in use" in notes()


def test_auto_takes_what_the_device_has_free(monkeypatch):
    memory = type("Memory", (), {"total": 1000 * UNIT, "available": 16 * UNIT})
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    model, x = whole(Stack(3)), batch()
    train(model, x)
    assert remat.report().budget_bytes == 16 * UNIT - int(CPU_SLACK * 16 * UNIT)
    assert peak(model, x) <= remat.report().budget_bytes
    assert recomputed_ops()


def test_the_budget_holds_under_gradient_accumulation():
    model, x = by_block(Stack(8), budget=34 * UNIT), batch()
    train(model, x, steps=2)
    single = [parameter.grad.clone() for parameter in model.parameters()]
    peaks = [remat.measure(lambda: model(x).backward()).peak_bytes for _ in range(3)]
    assert max(peaks) <= 34 * UNIT
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], [4 * grad for grad in single])


def test_blocks_that_recompute_everything_accumulate_with_one_copy_of_the_gradients():
    model, x = Stack(depth=16), batch(rows=16)
    train(by_block(model, budget="min", recompute="*"), x, steps=2)
    total = measured_peak(model, lambda: [model(x).backward() for _ in range(4)])
    assert 1 < total / parameter_bytes(model) < 1.3
    assert recomputed_ops()
