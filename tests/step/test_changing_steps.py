"""The budget holds at the step where something changes, or that step is warned of and the next one holds."""

import warnings
from collections import deque

import pytest
import torch
from accelerate.utils import find_executable_batch_size
from torch import nn

import remat
from bench.harness.stock import graphs_compiled
from remat import backend
from remat.step.coordinator import MOST_EVALUATIONS
from remat.step.measuring import MOST_STEPS_UNMEASURED
from tests.exact.checks import assert_identical
from tests.step.models import UNIT, WIDTH, Block, Stack, batch, gradients, train, whole
from tests.support import compiled, measured_peak, recomputed_ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
compilers = pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])


@compilers
def test_a_first_step_with_two_forwards_holds(compiler):
    model, x = Stack(4), batch()
    run = compiled(model, compiler, budget=20 * UNIT)
    assert measured_peak(model, lambda: (run(x) + run(x)).backward()) <= 20 * UNIT
    assert recomputed_ops()


@compilers
def test_earlier_calls_give_memory_back_to_one_more_and_their_gradients_stay_the_same(compiler):
    model, batches, found = Stack(4), [batch() for _ in range(3)], []
    for budget in (2**30, 26 * UNIT):
        run = compiled(model, compiler, budget=budget)
        for _ in range(3):
            model.zero_grad()
            run(batches[0]).backward()
        before = graphs_compiled()
        assert measured_peak(model, lambda run=run: sum(map(run, batches)).backward()) <= budget
        assert graphs_compiled() == before
        found.append(gradients(model))
    assert recomputed_ops()
    assert_identical(*found)


@pytest.mark.parametrize("in_flight", [2, 4])
def test_forwards_in_flight_share_the_budget_from_the_first_step(in_flight):
    stage, batches, budget = nn.Sequential(*(Block() for _ in range(3))), [batch() for _ in range(6)], 24 * UNIT
    run, received = compiled(stage, budget=budget), batch()

    def step():
        waiting = deque()
        for x in batches:
            waiting.append(run(x))
            if len(waiting) == in_flight:
                waiting.popleft().backward(received)
        while waiting:
            waiting.popleft().backward(received)

    peaks = [measured_peak(stage, step) for _ in range(3)]
    assert max(peaks) <= budget and peaks[-1] >= 0.7 * budget
    assert recomputed_ops()


def test_an_output_that_is_kept_and_never_reached_keeps_no_step_open():
    model, x, kept = whole(Stack(4), budget=30 * UNIT), batch(), None
    for _ in range(4):
        model.zero_grad()
        model(x).backward()
        kept = model(x)
    assert measured_peak(model, lambda: model(x).backward()) <= 30 * UNIT
    (coordinator,) = backend._coordinators.values()
    assert kept.requires_grad and coordinator.open_step() is None


def test_uncompiled_code_that_appears_later_is_noticed_and_made_room_for():
    model, x, budget = Stack(4), batch(), 20 * UNIT
    run = compiled(model, budget=budget)

    def step(with_more):
        model.zero_grad()
        (run(x) + (model.blocks[0](x).square().mean() if with_more else 0)).backward()

    for _ in range(4):
        step(False)
    with pytest.warns(UserWarning, match="over the budget"):
        for _ in range(MOST_STEPS_UNMEASURED + 2):
            step(True)
    assert measured_peak(model, lambda: step(True)) <= budget


def with_logits(budget, compiler="eager"):
    """Return a model and its step, whose logits take 16 units, which is just enough for them to be lazy."""
    model, x = nn.Sequential(*(Block() for _ in range(20)), nn.Linear(WIDTH, 16 * WIDTH)), batch()

    def loss_and_logits(x):
        logits = model(x)
        return logits.logsumexp(-1).mean(), logits

    run = compiled(loss_and_logits, compiler, budget=budget, lazy_outputs=True)

    def step(reads):
        model.zero_grad()
        loss, logits = run(x)
        if reads:
            logits.detach().numpy()
        loss.backward()

    return model, step


@compilers
def test_a_call_gives_memory_back_when_its_lazy_output_is_first_read(compiler):
    model, step = with_logits(105 * UNIT, compiler)
    for _ in range(3):
        step(reads=False)
    before = gradients(model)
    assert measured_peak(model, lambda: step(reads=False)) > 90 * UNIT
    assert measured_peak(model, lambda: step(reads=True)) <= 105 * UNIT
    assert_identical(gradients(model), before)
    for _ in range(2):
        step(reads=True)
    assert 90 * UNIT < measured_peak(model, lambda: step(reads=True)) <= 105 * UNIT
    assert recomputed_ops()


def test_a_read_of_a_lazy_output_that_may_not_fit_is_warned_of_at_once():
    _, step = with_logits(50 * UNIT)
    for _ in range(3):
        step(reads=False)
    with pytest.warns(UserWarning, match="reads a lazy output"):
        step(reads=True)


def test_a_generator_whose_backward_follows_its_critics_step_is_not_taken_for_uncompiled_code():
    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo reads it from an input that is no leaf.
    generator, critic, x = nn.Sequential(*(Block() for _ in range(4))), Stack(4), batch()
    generate, judge = (compiled(model, budget=24 * UNIT) for model in (generator, critic))

    def step():
        fake = generate(x)
        (judge(fake.detach()) - judge(x)).backward()
        judge(fake).backward()

    for _ in range(3):
        step()
    assert measured_peak(nn.ModuleList([generator, critic]), step) <= 24 * UNIT
    assert recomputed_ops()


def test_a_size_that_depends_on_data_is_planned_for_once_it_is_seen():
    model, x, budget = Stack(4), batch(128), 17 * UNIT
    options = {"compiler": "eager", "budget": budget}
    run = torch.compile(lambda n: model(x.repeat_interleave(n, 0)), backend="remat", fullgraph=True, options=options)
    for _ in range(3):
        run(torch.full((128,), 1)).backward()
    longer = torch.full((128,), 4)
    with warnings.catch_warnings(record=True, action="always") as said:
        peak = measured_peak(model, lambda: run(longer).backward())
    assert peak <= budget or any("over the budget" in str(warning.message) for warning in said)
    assert measured_peak(model, lambda: run(longer).backward()) <= budget
    assert recomputed_ops()


def test_a_short_batch_after_a_long_one_recomputes_nothing():
    model = whole(Stack(4), budget=16 * UNIT)
    for rows, recomputes in ((512, True), (64, False), (512, True), (64, False)):
        train(model, batch(rows))
        assert bool(recomputed_ops()) == recomputes


def test_accelerate_retries_with_a_smaller_batch_when_the_device_is_too_small(monkeypatch):
    monkeypatch.setattr("remat.step.device_usage.live_cpu_bytes", lambda: 0)
    model, tried = whole(Stack(4), budget=f"{16 * UNIT}B total"), []

    @find_executable_batch_size(starting_batch_size=4096, reduce_batch_size_fn=lambda: tried[-1] // 2)
    def fit(rows):
        tried.append(rows)
        train(model, batch(rows), steps=2)

    with warnings.catch_warnings(action="ignore"):
        fit()
    assert tried[0] == 4096 and 256 <= tried[-1] < 4096


@pytest.mark.parametrize("under_a_profiler", [False, True])
def test_a_longer_batch_whose_uncompiled_loss_goes_over_the_budget_is_warned_of(under_a_profiler):
    run, head = compiled(Block(), dynamic=True, budget=26 * 2**20), torch.randn(32, 2048)

    def step(rows):
        (run(batch(rows)) @ head).log_softmax(-1).mean().backward()

    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            step(1000)
    with pytest.warns(UserWarning, match="the budget of 26 MiB"):
        remat.measure(lambda: step(1200)) if under_a_profiler else step(1200)


def test_sampling_between_a_forward_and_its_backward_does_not_lengthen_the_step():
    model, x = whole(Stack(1), budget=40 * UNIT), batch(8)
    loss = model(x)
    with torch.no_grad():
        for _ in range(MOST_EVALUATIONS + 20):
            model(x)
    (coordinator,) = backend._coordinators.values()
    assert len(coordinator.step.calls) == 1 + MOST_EVALUATIONS
    loss.backward()
    assert coordinator.step is None
