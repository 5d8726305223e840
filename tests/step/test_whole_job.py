"""Tests budgets for a job with an optimizer: its state, accumulated gradients, and steps in hooks."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn

import remat
from remat.adapter.live_objects import live_cpu_bytes
from tests.support import WithLoss, compiled, mlp, recomputed_ops

MIB = 2**20
DEPTH, WIDTH, ROWS = 8, 256, 256  # The parameters take 2 MiB, and so do the activations.
PARAMETERS = DEPTH * WIDTH * (WIDTH + 1) * 4


class Job:
    def __init__(self, loop, budget, device="cpu", compiler="eager", blocks=False, optimizer=None):
        torch.manual_seed(0)
        self.model, self.x = WithLoss(mlp(DEPTH, WIDTH)).to(device), torch.randn(ROWS, WIDTH).to(device)
        self.micro_batches = 2 if loop == "accumulate" else 1
        make = optimizer or (lambda parameters: torch.optim.AdamW(parameters, fused=True))
        self.optimizer = None if loop == "hooks" else make(self.model.parameters())
        self.handles = [step_in_a_hook(p, make([p])) for p in self.model.parameters() if loop == "hooks"]
        self.run = compiled(self.model, compiler, budget=budget) if budget and not blocks else self.model
        if blocks:  # Each block has several layers, since its input and output are held whatever its plan is.
            halves = self.model.body[: DEPTH // 2], self.model.body[DEPTH // 2 :]
            self.model.body = nn.Sequential(
                *(compiled(nn.Sequential(*half), compiler, budget=budget) for half in halves)
            )

    def step(self):
        for _ in range(self.micro_batches):
            loss = self.run(self.x)
            loss.backward()
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item()

    def peak(self):
        """Return the peak of the process's tensors over a step that compiles nothing."""
        return resident() + remat.measure(self.step).peak_bytes


def step_in_a_hook(parameter, optimizer):
    return parameter.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())


def resident():
    gc.collect()
    return live_cpu_bytes()


def warmed_up(job, steps=3):
    for _ in range(steps):
        job.step()
    return job


@pytest.mark.parametrize(
    ("device", "compiler"),
    [("cpu", "eager"), pytest.param("cuda", "inductor", marks=[pytest.mark.gpu, pytest.mark.slow])],
)
@pytest.mark.parametrize("loop", ["plain", "accumulate", "hooks"])
def test_the_losses_of_twenty_steps_are_eagers(loop, device, compiler):
    make = lambda parameters: torch.optim.AdamW(parameters, foreach=False)  # noqa: E731
    jobs = [Job(loop, budget, device, compiler, optimizer=make) for budget in (None, "min")]
    expected, found = ([job.step() for _ in range(20)] for job in jobs)
    assert found == pytest.approx(expected, rel=1e-3) and expected[-1] < expected[0]
    assert recomputed_ops() or loop == "plain"


@pytest.mark.parametrize(("loop", "copies"), [("accumulate", 1), ("hooks", 0)])
def test_min_lowers_the_jobs_peak_and_reports_it(loop, copies):
    peak = remat.measure(warmed_up(Job(loop, "min")).step).peak_bytes
    report = remat.report()
    assert 0.99 * report.peak_bytes <= peak <= 1.001 * report.peak_bytes
    assert report.measured_peak_bytes == pytest.approx(peak, rel=0.01)
    assert peak < copies * PARAMETERS + 1.6 * MIB and recomputed_ops()


@pytest.mark.parametrize(
    ("loop", "copies", "activations", "blocks"),
    [
        ("accumulate", 4, 2.1, False),
        pytest.param("plain", 3.2, 2.6, False, marks=pytest.mark.slow),
        pytest.param("hooks", 3, 2.1, False, marks=pytest.mark.slow),
        # Around compiled blocks, the loss runs uncompiled, and takes more.
        pytest.param("accumulate", 4, 2.8, True, marks=pytest.mark.slow),
        pytest.param("hooks", 3, 2.8, True, marks=pytest.mark.slow),
    ],
)
def test_a_total_holds_in_every_micro_batch_with_no_spare_copy(loop, copies, activations, blocks):
    total = resident() + int(copies * PARAMETERS + activations * MIB)
    job = warmed_up(Job(loop, f"{total}B total", blocks=blocks))
    assert job.peak() <= total and recomputed_ops()


@pytest.mark.slow
def test_a_lighter_optimizer_leaves_its_room_to_the_step():
    total = resident() + int(PARAMETERS + 3.4 * MIB)
    job = warmed_up(Job("plain", f"{total}B total", optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)))
    assert job.peak() <= total and not recomputed_ops()


@pytest.mark.slow
def test_a_copy_that_appears_is_made_room_for_and_its_room_is_used_again():
    total = resident() + int(5 * PARAMETERS + 2.1 * MIB)
    job = warmed_up(Job("accumulate", f"{total}B total"))
    assert not recomputed_ops()
    average = copy.deepcopy(job.model)
    job.step()
    assert job.peak() <= total and recomputed_ops()
    del average
    assert warmed_up(job, 6).peak() <= total and not recomputed_ops()


@pytest.mark.slow
def test_state_that_was_loaded_is_counted_once():
    total = resident() + int(4 * PARAMETERS + 2.1 * MIB)
    job = warmed_up(Job("accumulate", None))
    job.run = compiled(job.model, budget=f"{total}B total")
    assert warmed_up(job).peak() <= total


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["plain", "accumulate", "hooks"])
def test_a_total_that_the_state_leaves_no_room_in_is_refused_with_one_that_holds(loop):
    job = Job(
        loop,
        f"{resident() + int(3 * PARAMETERS + 0.5 * MIB)}B total",
        optimizer=lambda p: torch.optim.Adam(p, fused=True),
    )
    with pytest.raises(remat.BudgetError, match="needs a device of") as refused:
        warmed_up(job)
    total = str(refused.value).split('needs a device of "')[1].split('"')[0]
    del refused
    job.model.zero_grad()
    job.run = compiled(job.model, budget=total)
    assert warmed_up(job).peak() <= float(total.removesuffix("MiB total")) * MIB


def test_a_budget_in_bytes_counts_the_gradients_that_the_first_micro_batch_keeps():
    job = warmed_up(Job("accumulate", int(PARAMETERS + 0.6 * MIB)))
    assert remat.measure(lambda: job.run(job.x).backward()).peak_bytes <= remat.report().budget_bytes
    with pytest.raises(remat.BudgetError):
        Job("accumulate", PARAMETERS).step()


def test_a_refusal_names_a_budget_that_holds_once_leftover_gradients_are_gone():
    job = Job("plain", int(1.6 * MIB))
    job.model(job.x).backward()
    with pytest.raises(remat.BudgetError) as refused:
        job.step()
    job.run = compiled(job.model, budget=refused.value.lowest_peak_bytes)
    assert remat.measure(warmed_up(job).step).peak_bytes <= refused.value.lowest_peak_bytes


def test_hooks_that_are_removed_are_warned_of_and_then_refused():
    job = warmed_up(Job("hooks", int(1.6 * MIB)))
    assert remat.measure(job.step).peak_bytes <= 1.6 * MIB
    for handle in job.handles:
        handle.remove()
    with pytest.warns(UserWarning, match="kept gradients that were expected to be freed"):
        job.step()
    with pytest.raises(remat.BudgetError):
        job.step()


def test_a_hook_that_only_looks_leaves_the_gradients_counted():
    job = Job("plain", "min")
    for parameter in job.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: None)
    assert PARAMETERS < remat.measure(warmed_up(job).step).peak_bytes <= 1.001 * remat.report().peak_bytes


def test_gradients_that_wait_for_a_second_forward_are_counted():
    job = Job("hooks", "min")

    def step():
        (job.run(job.x) + job.run(job.x)).backward()

    for _ in range(3):
        step()
    assert PARAMETERS < remat.measure(step).peak_bytes <= remat.report().peak_bytes


@pytest.mark.parametrize("foreach", [True, False])
def test_an_optimizer_whose_step_is_the_peak_is_named_with_the_cure(foreach):
    job = Job(
        "plain", "min", optimizer=lambda parameters: torch.optim.AdamW(parameters, foreach=foreach, fused=not foreach)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warmed_up(job)
    assert sum("AdamW took" in str(w.message) and "fused=True" in str(w.message) for w in caught) == foreach
    assert not (job.optimizer._optimizer_step_pre_hooks or torch.autograd._profiler_enabled())


@pytest.mark.slow
def test_a_checkpoint_does_not_hide_the_start_of_the_next_step():
    job = Job("plain", "1024GiB total")
    run, job.x = job.run, job.x.requires_grad_()
    job.run = lambda x: torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False)
    before = warmed_up(job, 1) and remat.report().budget_bytes
    assert warmed_up(job, 2) and remat.report().budget_bytes < before - 1.8 * PARAMETERS


def test_the_tensors_of_the_process_are_counted_once_each():
    before, weight = resident(), nn.Parameter(torch.ones(1000))
    views = [weight[:10], weight.detach(), torch.empty(1000, device="meta")]
    weight.sum().backward()
    assert views and resident() - before == 8000


def test_one_call_of_autograd_grad_changes_nothing_for_a_job_that_accumulates():
    job = warmed_up(Job("accumulate", "min"))
    before = remat.report().peak_bytes
    torch.autograd.grad(job.run(job.x), list(job.model.parameters()))
    assert remat.measure(warmed_up(job, 1).step).peak_bytes <= 1.001 * before == 1.001 * remat.report().peak_bytes


def test_hooks_that_come_later_get_their_saving():
    job = warmed_up(Job("plain", "min"), 1)
    job.optimizer = None
    for parameter in job.model.parameters():
        step_in_a_hook(parameter, torch.optim.SGD([parameter], lr=0.1))
    assert remat.measure(warmed_up(job).step).peak_bytes < 1.6 * MIB and recomputed_ops()


def test_accumulation_that_has_stopped_is_forgotten():
    job = warmed_up(Job("accumulate", "min"), 1)
    job.micro_batches = 1
    assert warmed_up(job, 10) and remat.report().accumulated_bytes == 0


def test_a_hook_that_clears_all_gradients_at_the_end_frees_none_early():
    job = Job("plain", "min")
    job.optimizer, left = None, set()

    def count(parameter):
        left.symmetric_difference_update({parameter})
        if len(left) == 2 * DEPTH:
            left.clear()
            job.model.zero_grad()

    for parameter in job.model.parameters():
        parameter.register_post_accumulate_grad_hook(count)
    assert PARAMETERS < remat.measure(warmed_up(job).step).peak_bytes <= 1.001 * remat.report().peak_bytes


@pytest.mark.slow
def test_a_second_model_of_the_class_has_its_own_gradients_counted():
    total = f"{resident() + int(8 * PARAMETERS + 2.6 * MIB)}B total"
    first = warmed_up(Job("accumulate", total))
    first.run(first.x).backward()
    assert warmed_up(Job("accumulate", total)).peak() <= int(total.removesuffix("B total"))


def test_a_refusal_ends_with_its_cause():
    job = warmed_up(Job("plain", f"{resident() + int(4 * PARAMETERS + 2 * MIB)}B total"), 2)
    ballast = torch.empty(3 * MIB, dtype=torch.uint8)
    with pytest.raises(remat.BudgetError):
        job.step()
    del ballast
    job.step()


def test_a_larger_batch_need_not_wait_for_room_that_has_just_come_back():
    ballast = torch.empty(16 * MIB, dtype=torch.uint8)
    total = resident() + 4 * PARAMETERS + 4 * MIB
    job = warmed_up(Job("plain", f"{total}B total"))
    job.x = torch.randn(ROWS // 2, WIDTH)  # A second size makes Dynamo trace for all sizes.
    warmed_up(job)
    del ballast
    job.x = torch.randn(10 * ROWS, WIDTH)
    job.step()
    assert job.peak() <= total and recomputed_ops()


def test_an_interrupt_while_the_device_is_read_is_not_lost(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    job = warmed_up(Job("plain", "auto"), 1)
    monkeypatch.setattr("remat.step.device_usage.DeviceUsage.step_starts", interrupt)
    with pytest.raises(KeyboardInterrupt):
        job.step()


def test_a_total_that_cannot_see_frozen_tensors_says_so():
    job = Job("plain", "1GiB total")
    gc.freeze()
    try:
        with pytest.warns(UserWarning, match="gc.freeze"):
            job.step()
    finally:
        gc.unfreeze()
