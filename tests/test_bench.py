"""The benchmarks' own logic, at the small size."""

import json
import weakref
from functools import partial

import pytest
import torch

from bench.__main__ import main
from bench.harness import methods, results
from bench.harness.lineups import PEERS_PEAK, Contender, job_lineup, lineup, select
from bench.harness.trial import Trial, time_ratio
from bench.suites.compare import compare
from bench.suites.job import LOOPS, Job, compare_jobs
from bench.workloads.models import WORKLOADS
from remat.adapter.profiling import graphs_compiled, stock_inductor
from remat.options import parse_options
from remat.plan.budget import Budget

EAGER = Contender("eager", methods.eager)
BLOCKS = Contender("blocks-eager", methods.eager_blocks)


def gradients(workload, forward=None):
    torch.manual_seed(1)
    workload.step(forward)
    return [weight.grad for weight in workload.model.parameters() if weight.requires_grad]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_seeded_and_checkpointing_its_blocks_keeps_its_gradients(name):
    plain, checkpointed = WORKLOADS[name](small=True), WORKLOADS[name](small=True)
    torch.testing.assert_close(gradients(checkpointed, methods.eager_blocks(checkpointed)), gradients(plain))


def test_the_hand_chunked_loss_has_the_gradients_of_the_models_own():
    plain, chunked = WORKLOADS["lm"](small=True), WORKLOADS["lm"](small=True)
    torch.testing.assert_close(gradients(chunked, methods.chunked_loss(chunked)), gradients(plain))


@pytest.mark.slow
def test_the_short_fine_tune_has_checkpointings_losses_from_a_cold_and_a_warm_cache(tmp_path):
    assert main(["smollm", "--small", "--compiler", "eager", "--results", str(tmp_path)]) == 0
    peer, *ours = json.loads((tmp_path / "cpu/smollm-eager.json").read_text())["rows"]
    assert len(peer["losses"]) == 10 and peer["compilations"] == 0 and len(ours) == 2
    assert all(row["loss_error"] < 1e-5 and row["compilations"] for row in ours)


def test_stock_contenders_do_not_share_compiled_code():
    before = graphs_compiled()
    for _ in range(2):
        torch.compile(lambda x: x @ x, backend=stock_inductor())(torch.eye(32))
    assert graphs_compiled() == before + 2


@pytest.mark.parametrize("fixed_budgets", [False, True])
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_remat_contender_comes_after_its_peers(name, fixed_budgets):
    earlier = []
    for contender in lineup(name, fixed_budgets=fixed_budgets, offload="host"):
        assert contender.name not in earlier
        assert not contender.is_remat or set(contender.peers) <= set(earlier)
        earlier.append(contender.name)


def test_choosing_a_contender_brings_those_that_it_is_compared_with():
    chosen = select(lineup("llama", fixed_budgets=True, offload="host"), ["remat@357*"])
    assert [contender.name for contender in chosen] == ["eager", "inductor", "inductor@0.1", "remat@357MiB"]


def test_checkpointing_trades_flops_for_peak_and_leaves_the_next_contender_alone():
    eager, blocks, again = compare(WORKLOADS["llama"](small=True), [EAGER, BLOCKS, EAGER], rounds=0)
    assert blocks["peak_bytes"] < eager["peak_bytes"] == again["peak_bytes"]
    assert 0 == again["extra_flops"] < blocks["extra_flops"] < 1 / 3


def test_a_contender_that_fails_gets_its_error_and_the_rest_still_run():
    broken = Contender("broken", lambda workload: 1 / 0)
    failed, eager = compare(WORKLOADS["unet"](small=True), [broken, EAGER], rounds=2)
    assert failed["error"] == "ZeroDivisionError: division by zero"
    assert eager["rounds"] == 2


def test_a_peak_over_the_budget_is_an_error():
    with results.recording("remat", []) as row:
        row.update(budget_bytes=100, peak_bytes=101)
    assert row["error"] == "over the budget"


def test_times_are_compared_within_each_round():
    ours, theirs = Trial(None, None, step_seconds=[1, 6, 3]), Trial(None, None, step_seconds=[2, 4, 3])
    assert time_ratio(ours, theirs) == {"median": 1, "low": 0.5, "high": 1.5}


def test_saved_rows_are_merged_by_name_unless_the_machine_differs(tmp_path):
    path = tmp_path / "llama.json"
    results.save(path, [{"name": "a", "flops": 1}, {"name": "b", "flops": 2}], "cpu")
    results.save(path, [{"name": "a", "flops": 3}], "cpu")
    saved = json.loads(path.read_text())
    assert saved["rows"] == [{"name": "a", "flops": 3}, {"name": "b", "flops": 2}]

    path.write_text(json.dumps({**saved, "machine": "another"}))
    results.save(path, [{"name": "c"}], "cpu")
    assert json.loads(path.read_text())["rows"] == [{"name": "c"}]


def test_saved_results_are_plotted(tmp_path):
    ratio = {"median": 1.1, "low": 1.0, "high": 1.2}
    row = {"name": "remat@min", "kind": "remat", "peak_bytes": 2**20, "extra_flops": 0.1, "time_vs_inductor": ratio}
    results.save(tmp_path / "cpu" / "llama.json", [row, {"name": "blocks", "error": "failed"}], "cpu")
    assert main(["plot", "--results", str(tmp_path), "--images", str(tmp_path)]) == 0
    assert {path.name for path in tmp_path.glob("*.png")} == {"llama.png", "headline.png"}


small_tune = partial(WORKLOADS["tune"], small=True)


def parameter_bytes(workload):
    return sum(weight.nbytes for weight in workload.model.parameters())


def test_an_optimizer_in_hooks_trains_as_one_after_the_backward_does():
    def trained(loop):
        workload = small_tune()
        job = Job(workload, workload.model)
        with job.training_in(LOOPS[loop]):
            job.warm_up()
        assert all(weight.grad is None for weight in workload.model.parameters())
        return list(workload.model.parameters())

    in_hooks = trained("optimizer-in-hooks")
    assert all(map(torch.equal, in_hooks, trained("one-batch")))
    assert not any(map(torch.equal, in_hooks, small_tune().model.parameters()))


def test_a_jobs_peak_has_its_parameters_their_state_and_the_gradients_that_its_loop_holds():
    eager, size = select(job_lineup("eager"), ["eager"], references=[]), parameter_bytes(small_tune())
    (step,) = compare(small_tune(), eager, rounds=0)
    (one,), (two,) = (compare_jobs(small_tune, LOOPS[name], eager) for name in ("one-batch", "two-micro-batches"))
    assert one["peak_bytes"] == pytest.approx(step["peak_bytes"] + 3 * size, rel=0.001)
    assert two["peak_bytes"] == pytest.approx(one["peak_bytes"] + size, rel=0.001)
    assert two["flops"] == 2 * one["flops"]


@pytest.mark.slow
def test_each_job_starts_with_no_other_model_alive_even_after_a_refusal():
    weights, alive = [], []

    def build():
        alive.append(sum(weight() is not None for weight in weights))
        workload = small_tune()
        weights.extend(map(weakref.ref, workload.model.parameters()))
        return workload

    refused = Contender("refused", methods.remat_loss, {"budget": "1MiB total", "compiler": "eager"})
    contenders = [*select(job_lineup("eager"), ["remat-loss@min"], references=["eager"]), refused, EAGER]
    _, _, lowest, refusal, _ = compare_jobs(build, LOOPS["optimizer-in-hooks"], contenders)
    assert alive == [0] * len(contenders)
    assert lowest["extra_flops"] > 0 and lowest["compilations"] >= 1
    assert "BudgetError" in refusal["error"]


def test_a_job_at_a_peers_peak_is_given_that_as_a_total():
    given = []

    def method(workload, budget):
        given.append(parse_options({"budget": budget}).budget)
        return workload.model

    contenders = [EAGER, Contender("equal", method, {"budget": PEERS_PEAK}, ["eager"])]
    eager, equal = compare_jobs(small_tune, LOOPS["one-batch"], contenders)
    assert given == [Budget("total", eager["peak_bytes"])] and equal["budget_bytes"] == eager["peak_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["trainers", "--jobs", "sft"], ["lowest", "--workloads", "gat"]], ids=" ".join)
def test_the_lowest_peak_is_below_checkpointings(command, tmp_path):
    assert main([*command, "--small", "--compiler", "eager", "--results", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("cpu/*.json")
    plain, checkpointed, lowest, *_ = json.loads(path.read_text())["rows"]
    assert lowest["peak_bytes"] < checkpointed["peak_bytes"] < plain["peak_bytes"] and lowest["extra_flops"] > 0
