"""One real step of each kind is measured, and what it took beside the plans is made room for or warned of."""

import gc
import json
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import remat
from remat.adapter import recorder
from tests.step.models import UNIT, WIDTH, Block, Stack, batch, by_block, notes, peak, through, train, whole
from tests.support import compiled, recomputed_ops

pytestmark = pytest.mark.filterwarnings("error:No plan keeps")


class Around(nn.Module):
    """Compiled blocks, with uncompiled code before and after them."""

    def __init__(self, before=None, after=None, **options):
        super().__init__()
        self.before, self.after = before or nn.Identity(), after or nn.Identity()
        self.body = compiled(nn.Sequential(*(Block() for _ in range(6))), **options)

    def forward(self, x):
        return self.after(self.body(self.before(x))).sum()


class Recurrent(nn.LSTM):
    """A layer that saves several times what it returns."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x.view(16, -1, WIDTH))[0].view(x.shape)


def metric_of(units):
    """Return a metric whose memory autograd never sees, like a trainer's entropy of the logits."""

    def metric(x):
        x.detach().repeat(units, 1).sum()
        return x

    return metric


@pytest.mark.parametrize(
    "around",
    [lambda: {"after": metric_of(18)}, lambda: {"after": Recurrent()}, lambda: {"before": Recurrent()}],
    ids=["a metric", "an LSTM after", "an LSTM before"],
)
def test_room_is_made_for_what_uncompiled_code_really_takes(around):
    x, unlimited = batch(), Around(**around())
    train(unlimited, x, steps=2)
    budget = peak(unlimited, x) - 8 * UNIT
    torch.compiler.reset()
    model = Around(**around(), budget=budget)
    train(model, x, steps=3)
    assert train(model, x) == 0
    assert peak(model, x) <= budget
    assert remat.report().measured_peak_bytes <= budget
    assert recomputed_ops()


@pytest.mark.parametrize("budget", [30 * UNIT, 60 * UNIT])
def test_a_step_that_cannot_fit_is_warned_of_once_and_its_report_does_not_say_that_it_fits(budget):
    model, x = Around(after=metric_of(100), budget=budget), batch()
    with pytest.warns(UserWarning, match="was measured at .* in uncompiled code") as warned:
        train(model, x, steps=5)
    assert sum("budget" in str(warning.message) for warning in warned) == 1
    report = remat.report()
    assert report.measured_peak_bytes == pytest.approx(peak(model, x), rel=0.01)
    assert str(report).startswith("Does not fit")
    assert not json.loads(report.to_json())["fits"]


def test_several_graphs_are_not_refused_for_what_only_measuring_finds():
    model, x = by_block(Stack(), budget=34 * UNIT), batch()
    model.blocks.insert(4, nn.Identity())
    model.blocks[4].forward = metric_of(100)
    with pytest.warns(UserWarning, match="was measured at"):
        train(model, x, steps=5)
    assert train(model, x) == 0


def test_the_new_state_of_an_optimizer_in_the_backward_is_no_excess():
    def step_in_hook(parameter):
        optimizer = torch.optim.Adam([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _: optimizer.step())

    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), torch.randn(4, 256)
    for parameter in model.parameters():
        step_in_hook(parameter)
    gradients = sum(parameter.nbytes for parameter in model.parameters())
    run = compiled(lambda x: model(x).sum(), budget=int(1.5 * gradients))
    for _ in range(3):
        model.zero_grad()
        run(x).backward()
        assert gradients <= remat.report().measured_peak_bytes <= 1.5 * gradients


def test_observing_a_step_leaves_no_tensor_for_the_garbage_collector():
    def step():
        hidden = model.stem(batch())
        loss = through(model.blocks, hidden).sum()
        gc.disable()
        loss.backward()
        return weakref.ref(loss)

    model = by_block(Stack(2))
    try:
        assert step()() is None
    finally:
        gc.enable()


def test_a_share_is_not_taken_to_be_missed_at_larger_sizes():
    model = whole(Stack(4), budget="70%")
    for rows in (128, 160, 500, 500, 1000, 1000):
        train(model, batch(rows))
    assert recomputed_ops()
    assert remat.report().measured_peak_bytes <= remat.report().budget_bytes


@pytest.mark.gpu
def test_on_a_gpu_the_step_is_measured_and_the_peak_statistics_are_left_alone():
    earlier = torch.empty(2**26, dtype=torch.uint8, device="cuda").nbytes
    model, x = Around(after=metric_of(100), budget=30 * UNIT).cuda(), batch().cuda()
    with pytest.warns(UserWarning, match="was measured at"):
        train(model, x, steps=4)
    assert torch.cuda.max_memory_allocated() >= earlier
    assert remat.report().measured_peak_bytes == pytest.approx(peak(model, x), rel=0.02)


def test_later_steps_are_not_recorded(monkeypatch):
    model, x = by_block(Stack(), budget=34 * UNIT), batch()
    engine = torch.autograd._engine_run_backward
    train(model, x, steps=3)
    monkeypatch.delattr(recorder.Recorder, "start")
    train(model, x, steps=2)
    assert remat.report().measured_peak_bytes
    assert torch.autograd._engine_run_backward is engine


def test_the_users_profiler_comes_first_and_a_later_step_is_measured():
    model, x = whole(Stack(2)), batch()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        train(model, x, steps=2)
    assert "aten::mm" in {event.name for event in profiler.events()}
    assert "No step has been measured" in notes()
    train(model, x)
    assert remat.report().measured_peak_bytes == pytest.approx(peak(model, x), rel=0.01)


def test_a_profiler_may_start_between_a_forward_and_its_backward():
    model, x = whole(Stack(2)), batch()
    loss = model(x)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        loss.backward()
    assert "aten::mm" in {event.name for event in profiler.events()}
    train(model, x)
    assert remat.report().measured_peak_bytes


def test_recording_ends_with_a_forward_that_has_no_backward_or_a_backward_that_fails():
    model, x = whole(Stack(2)), batch()
    model(x)
    assert not torch.autograd._profiler_enabled()
    loss = model(x)
    loss.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert not torch.autograd._profiler_enabled()


def test_a_forked_worker_does_not_go_on_recording():
    loss = whole(Stack(2))(batch())
    assert recorder.open_recorder()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(recorder.open_recorder) is None
    loss.backward()


def test_graphs_share_the_budget_when_the_forward_is_on_another_thread():
    model, x = by_block(Stack(), budget=34 * UNIT), batch()
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="different threads"):
        for _ in range(3):
            pool.submit(model, x).result().backward()
    assert remat.report().graphs[0].calls == 8
    assert peak(model, x) <= 34 * UNIT
    assert recomputed_ops()


def test_when_nothing_was_compiled_the_report_gives_dynamos_reason():
    model = Stack(0)
    model.blocks.extend([Recurrent(), Recurrent()])
    model.forward = lambda x: [x := layer(x) for layer in model.blocks][-1].sum()
    train(whole(model), batch())
    with pytest.raises(remat.RematError, match="does not support RNN, GRU, or LSTM"):
        remat.report()


def test_a_graph_that_is_traced_during_a_recording_has_none_of_its_marks():
    def model(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos().sum()

    compiled(model, budget="1MiB")(torch.randn(8, requires_grad=True)).backward()
    first, second = ({op.target for op in graph.graph.ops} for graph in remat.report().graphs)
    assert "aten.cos" in second and not any("profiler" in target for target in first | second)


def test_a_tensor_that_is_made_before_the_first_call_for_a_later_one_is_counted():
    class TwoMasks(Stack):
        def forward(self, x):
            masks = {"first": torch.ones(1), "later": torch.ones(4, *x.shape)}
            x = through(self.blocks, self.stem(x))
            return (x + masks["later"][0]).mean()

    model, x = by_block(TwoMasks(), budget=30 * UNIT), batch()
    train(model, x, steps=3)
    assert 27 * UNIT < peak(model, x) <= 30 * UNIT
    assert recomputed_ops()
