"""Offloading pins what it stores, up to a limit, and goes on where the system will pin no more."""

import gc
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import remat
from remat.runtime import transfers
from tests import nullgpu
from tests.gpu.support import peak_of
from tests.nullgpu.support import MIB, backward_of, compiled, empty

pytestmark = [pytest.mark.gpu, pytest.mark.null_gpu]
ROWS, WIDTH = 16384, 4608  # A value takes 144 MiB, which torch's own allocator would round to 256.
EARLIER_BUFFERS = []  # Their pages are still pinned, so they have to stay.


@pytest.fixture
def pinned():
    """Start with no earlier test's buffers, and return a function that gives the bytes that this test has pinned."""
    EARLIER_BUFFERS.append(transfers._host_buffers(torch.device("cuda", 0)))
    transfers._host_buffers.cache_clear()
    gc.collect()
    before = nullgpu.counters().pinned_bytes
    return lambda: nullgpu.counters().pinned_bytes - before


def offloading(dynamic=False):
    layers = (nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=torch.bfloat16) for _ in range(8))
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh()))).requires_grad_(False)
    return compiled(lambda x: model(x).sum(), "eager", dynamic, budget="50%", offload="host", keep="*", tile=False)


def stored_by(run, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes * t.is_cpu) or t, lambda t: t):
        backward_of(run, x)()
    return sum(sizes)


def test_it_pins_what_it_stores_and_the_host_never_waits(pinned):
    run, x = offloading(), empty(ROWS, WIDTH)
    for _ in range(2):
        assert peak_of(backward_of(run, x)) <= remat.report().budget_bytes
    waits = nullgpu.counters().waits
    backward_of(run, x)()
    assert nullgpu.counters().waits == waits
    assert pinned() == stored_by(run, x) >= 4 * 144 * MIB


def test_changing_sizes_pin_little_more_than_the_largest_stores(pinned):
    run = offloading(dynamic=True)
    stored = [stored_by(run, empty(rows, WIDTH)) for rows in (9000, 11000, 3000, 14000, 12000, ROWS, 5000)]
    assert 0 < max(stored) <= pinned() <= 1.25 * max(stored)


def test_it_goes_on_unpinned_when_the_system_refuses(pinned):
    step = backward_of(offloading(), empty(ROWS, WIDTH))
    with nullgpu.card(most_pinned=nullgpu.counters().pinned_bytes + 300 * MIB):
        with pytest.warns(UserWarning, match="would not pin more"):
            step()
        assert peak_of(step) <= remat.report().budget_bytes
    assert pinned() == 2 * 144 * MIB


def test_the_ranks_of_a_machine_pin_at_most_half_of_it(pinned, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2048 * MIB, available=2048 * MIB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="pins at most 50%"):
        backward_of(offloading(), empty(ROWS, WIDTH))()
    assert pinned() == 3 * 144 * MIB


def test_a_host_without_room_is_refused_before_the_system_kills_the_job(pinned, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**36, available=400 * MIB - pinned()))
    with pytest.raises(remat.RematError, match="holds 288 MiB of offloaded values and has 112 MiB free"):
        backward_of(offloading(), empty(ROWS, WIDTH))()
