"""These tests check the benchmarks' own logic at the small size, and that the docs show the saved results."""

import shutil
import weakref
from functools import partial

import pytest
import torch

from bench import __main__ as command
from bench import pages
from bench.catalog import SUITES
from bench.harness import methods, results
from bench.harness.lineups import ATTENTION_SAVED, CHECKPOINTS, EVERY_SECOND, UNCOMPILED, Contender, remat_contenders
from bench.harness.results import RESULTS, ROOT, Settings
from bench.harness.stock import graphs_compiled, stock_inductor
from bench.harness.trial import time_ratio
from bench.suites.compare import compare
from bench.suites.job import LOOPS, PEERS, Job, compare_jobs
from bench.workloads.models import WORKLOADS
from remat.options import parse_options
from remat.plan.budget import Budget

ROW = {"name": "remat", "peak_bytes": 2**20, "time_vs_peer": {"median": 1.1, "low": 1.0, "high": 1.2}}


@pytest.mark.parametrize("page", pages.PAGES)
def test_the_docs_have_the_tables_that_the_saved_results_give(page):
    text = (ROOT / page).read_text()
    assert pages.MARKED.search(text)
    assert text == pages.filled(text, results.load(RESULTS / "cpu")), "run `python -m bench write`"


def test_every_suite_for_a_cpu_has_a_place_in_the_docs():
    marked = pages.MARKED.findall((ROOT / "docs/benchmarks.md").read_text())
    names = {name for _, names, _ in marked for name in names.split()}
    assert names - {"origin", "plot"} == {name for name, suite in SUITES.items() if suite.device == "cpu"}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Return a copy of the pages, into which the command then writes."""
    (tmp_path / "docs").mkdir()
    for page in pages.PAGES:
        shutil.copyfile(ROOT / page, tmp_path / page)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    return tmp_path


def save(folder, name, **changes):
    result = results.origin(Settings(folder)) | {"cpu_seconds": 60, "rows": [ROW]} | changes
    results.save(folder / "cpu" / f"{name}.json", result)


def test_only_suites_with_results_get_tables_and_plots(checkout):
    save(checkout, "llama", rows=[ROW, {"name": "broken", "error": "it failed"}])
    save(checkout, "smollm", rows=[{"name": "remat", "time_vs_peer": 1.5}])
    assert command.main(["write", "--results", str(checkout)]) == 0
    text = (checkout / "docs/benchmarks.md").read_text()
    assert "| remat | 1.0 | 1.10 (1.00-1.20) |  |" in text and "| broken |  |  | it failed |" in text
    assert "<!-- figures: tune -->\n<!-- end of figures -->" in text
    assert "| remat | 1.50 |" in (checkout / "README.md").read_text()
    assert (checkout / "docs/img/headline.png").exists()


def test_results_of_different_code_are_written_only_on_request_and_with_both_commits(checkout):
    save(checkout, "lm", commit="aaaaaaa")
    save(checkout, "unet_3d", commit="bbbbbbb", source_hash="other")
    write, page = ["write", "--results", str(checkout)], checkout / "docs/benchmarks.md"
    assert command.main(write) == 1 and "aaaaaaa" not in page.read_text()
    assert command.main([*write, "--mixed"]) == 0
    assert "aaaaaaa" in page.read_text() and "bbbbbbb" in page.read_text()


def test_results_at_the_small_size_are_never_written(checkout):
    save(checkout, "lm", small=True)
    assert command.main(["write", "--mixed", "--results", str(checkout)]) == 1


def test_a_run_measures_only_what_is_missing_outdated_or_failed(tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(command, "in_a_new_process", lambda measure, *_, **__: measured.append(measure) or [ROW])
    save(tmp_path, "llama")
    save(tmp_path, "lm", source_hash="other")
    save(tmp_path, "bert", rows=[{"name": "remat", "error": "it failed"}])
    for _ in range(2):
        assert command.main(["llama", "lm", "bert", "resnet", "--results", str(tmp_path)]) == 0
        assert measured == [SUITES[name].measure for name in ("lm", "bert", "resnet")]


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
    assert command.main(["smollm", "--small", "--compiler", "eager", "--results", str(tmp_path)]) == 0
    peer, *ours = results.load(tmp_path / "cpu")["smollm"]["rows"]
    assert len(peer["losses"]) == 10 and peer["traces"] == 0 and len(ours) == 2
    assert all(row["loss_error"] < 1e-5 and row["traces"] and row["peak_bytes"] for row in ours)


def test_stock_contenders_do_not_share_compiled_code():
    before = graphs_compiled()
    for _ in range(2):
        torch.compile(lambda x: x @ x, backend=stock_inductor())(torch.eye(32))
    assert graphs_compiled() == before + 2


def test_each_kind_of_checkpointing_trades_flops_for_peak_and_leaves_the_next_contender_alone():
    contenders = [UNCOMPILED, CHECKPOINTS, ATTENTION_SAVED, EVERY_SECOND, Contender("again", methods.eager)]
    eager, every, attention, second, again = rows = compare(WORKLOADS["llama"](small=True), contenders, rounds=0)
    assert every["peak_bytes"] < attention["peak_bytes"] < second["peak_bytes"] < eager["peak_bytes"]
    assert 1 / 3 > every["extra_flops"] > attention["extra_flops"] > second["extra_flops"] > again["extra_flops"] == 0
    assert again["peak_bytes"] == eager["peak_bytes"] and all(row["gradient_error"] < 1e-6 for row in rows[1:])


def test_wrong_gradients_show_in_the_gradient_error():
    doubled = Contender("doubled", lambda workload: lambda **batch: 2 * workload.model(**batch)["loss"])
    _, row = compare(WORKLOADS["unet"](small=True), [UNCOMPILED, doubled], rounds=0)
    assert row["gradient_error"] == pytest.approx(1)


def test_a_contender_that_fails_gets_its_error_and_the_rest_still_run():
    broken = Contender("broken", lambda workload: 1 / 0)
    failed, eager = compare(WORKLOADS["unet"](small=True), [broken, UNCOMPILED], rounds=2)
    assert failed["error"] == "ZeroDivisionError: division by zero"
    assert eager["step_seconds"] > 0


def test_a_peak_over_the_budget_is_an_error():
    with results.recording("remat", []) as row:
        row.update(budget_bytes=100, peak_bytes=101)
    assert row["error"] == "over the budget"


def test_times_are_compared_within_each_round():
    assert time_ratio([1, 6, 3], [2, 4, 3]) == {"median": 1, "low": 0.5, "high": 1.5}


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

    in_hooks = trained("optimizer in hooks")
    assert all(map(torch.equal, in_hooks, trained("one batch")))
    assert not any(map(torch.equal, in_hooks, small_tune().model.parameters()))


def test_a_jobs_peak_has_its_parameters_their_state_and_the_gradients_that_its_loop_holds():
    eager, size = PEERS[:1], parameter_bytes(small_tune())
    (step,) = compare(small_tune(), eager, rounds=0)
    (one,), (two,) = (compare_jobs(small_tune, LOOPS[name], eager) for name in ("one batch", "two micro-batches"))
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
    contenders = [*PEERS, remat_contenders(methods.remat_loss, compiler="eager")[1], refused, UNCOMPILED]
    _, _, lowest, refusal, _ = compare_jobs(build, LOOPS["optimizer in hooks"], contenders)
    assert alive == [0] * len(contenders)
    assert lowest["extra_flops"] > 0
    assert "BudgetError" in refusal["error"]


def test_a_job_at_a_peers_peak_is_given_that_as_a_total():
    given = []

    def method(workload, budget):
        given.append(parse_options({"budget": budget}).budget)
        return workload.model

    contenders = [UNCOMPILED, Contender("equal", method, at_lowest_peak=True)]
    eager, equal = compare_jobs(small_tune, LOOPS["one batch"], contenders)
    assert given == [Budget("total", eager["peak_bytes"])] and equal["budget_bytes"] == eager["peak_bytes"]
