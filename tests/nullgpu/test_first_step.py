"""The first step, in which Inductor compiles and tunes, keeps the budget as the others do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import remat
from tests.gpu.observing import products_in
from tests.gpu.support import peak_of
from tests.nullgpu.support import MIB, backward_of, compiled, empty

pytestmark = [pytest.mark.gpu, pytest.mark.cuda_build]


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)


class Head(nn.Module):
    def __init__(self, width, words):
        super().__init__()
        self.head = linear(width, words)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(x).float(), labels)


def test_a_head_of_an_odd_size_is_padded_and_tiled_without_being_run_whole(cold_cache):
    """The head's logits would take 4.6 GiB."""
    step = backward_of(compiled(Head(768, 50257), budget="2GiB"), empty(49151, 768), empty(49151, dtype=torch.long))
    assert peak_of(step) <= 2048 * MIB
    sizes = {size for factors in products_in(step) for shape in factors for size in shape}
    assert 50264 in sizes and not sizes & {50257, 49151, 49152}


@pytest.mark.slow
def test_inductors_own_option_turns_padding_off():
    run = compiled(Head(768, 50257), inductor={"shape_padding": False})
    step = backward_of(run, empty(4096, 768), empty(4096, dtype=torch.long))
    step()
    assert all(50257 in (*left, *right) for left, right in products_in(step))


def test_a_tiled_heads_gradient_needs_no_copy_in_bf16():
    """The gradient has an fp32 sum, and beside that either a tile's values or, at the end, the rounded gradient."""
    model = Head(4096, 32768)
    step = backward_of(compiled(model, "eager", budget="min"), empty(8192, 4096), empty(8192, dtype=torch.long))
    step()
    loop = max(op.workspace for op in remat.report().graphs[0].graph.ops)
    assert "Tiled" in str(remat.report()) and loop < model.head.weight.nbytes
    assert peak_of(step) <= remat.report().peak_bytes


class Gated(nn.Module):
    """A gated layer, in which Inductor writes the product of the two branches over one of them."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(1024, 4096), linear(1024, 4096), linear(4096, 1024)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize(
    "tuning", [{}, pytest.param({"coordinate_descent_tuning": True}, marks=pytest.mark.slow)], ids=["usual", "descent"]
)
def test_tuning_takes_no_memory_of_the_card(tuning, cold_cache, monkeypatch):
    timed, elapsed_time = [], torch.cuda.Event.elapsed_time
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *events: timed.append(0) or elapsed_time(*events))
    model = nn.Sequential(Gated(), Gated()).requires_grad_(False)
    run = compiled(lambda x: model(x).float().square().mean(), budget="1100MiB", inductor=tuning)
    step = backward_of(run, empty(65536, 1024))
    assert peak_of(step) <= remat.report().peak_bytes <= 1100 * MIB
    assert timed and remat.report().extra_flops > 0


@pytest.mark.null_gpu
def test_tuning_puts_back_what_a_kernel_writes_over(cold_cache, monkeypatch):
    """The null GPU's kernels write nothing, so the test writes after each timing. Small copies are real there."""
    x, state = torch.zeros(4096, device="cuda", requires_grad=True), torch.full((4096,), 3.0).cuda()
    seen, elapsed_time = [], torch.cuda.Event.elapsed_time

    def write(*events):
        seen.append(state.cpu()[0].item())
        state.copy_(torch.full((4096,), 7.0))
        return elapsed_time(*events)

    def loss(x):
        state.mul_(2)
        return x.view_as(x)

    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", write)
    compiled(loss)(x)
    assert len(seen) > 1 and set(seen) == {3} and state.cpu().eq(3).all()


@pytest.mark.slow
def test_a_recomputing_step_is_captured_and_replayed():
    model = nn.Sequential(*(Gated() for _ in range(3)))
    run = compiled(lambda x: model(x).float().square().mean(), budget="70%", mode="reduce-overhead", tile=False)
    step = backward_of(run, empty(8192, 1024))
    counters.clear()
    for _ in range(4):
        step()
        model.zero_grad()
    assert not counters["inductor"]["cudagraph_skips"] and remat.report().extra_flops > 0
    assert not products_in(step)  # A replay calls no op.
