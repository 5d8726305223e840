"""Tests what `remat analyze` says of a whole job, with its loop and its optimizer."""

import re

import pytest
import torch

import remat
from remat.util.units import peak_text, size_text
from tests.offline import jobs
from tests.offline.jobs import HERE, LOOPS, analyze, job_peak, memory_of

HEAVY, MIB = f"{HERE}:heavy", 2**20
PARAMETERS = 4 * 513 * 512 * 4


def schedules(report):
    return [graph.plan.schedule for graph in report.graphs]


def offline_and_measured(job, loop, optimizer, budget):
    model, (x,) = job()
    offline = remat.analyze(model, x, optimizer=optimizer, budget=budget, compiler="eager", **LOOPS[loop])
    step, optimizers = jobs.trained(model, x, loop, optimizer, budget=budget)
    state = [tensor for found in optimizers for entry in found.state.values() for tensor in entry.values()]
    measured = sum(tensor.nbytes for tensor in [*model.parameters(), x, *state]) + remat.measure(step).peak_bytes
    return offline, measured


@pytest.mark.parametrize(
    ("loop", "optimizer", "budget"),
    [
        *((loop, "adamw-fused", "min") for loop in LOOPS),
        *((loop, "adamw", "min") for loop in ("plain", "hooks")),
        ("plain", "sgd", "min"),
        ("accumulate", "adamw-fused", "6MiB"),
        ("hooks", "adamw", "6MiB"),
    ],
)
def test_the_plan_and_the_jobs_peak_are_those_of_a_real_job(loop, optimizer, budget):
    offline, measured = offline_and_measured(jobs.heavy, loop, optimizer, budget)
    assert job_peak(offline) == pytest.approx(measured, rel=0.01)
    assert offline.peak_bytes == pytest.approx(remat.report().peak_bytes, rel=0.01)
    assert schedules(offline) == schedules(remat.report())


@pytest.mark.parametrize(("loop", "unfreed"), [("accumulate", 0), ("hooks", 2 * MIB)])
@pytest.mark.slow
def test_the_jobs_peak_bounds_that_of_a_real_job_with_a_graph_break(loop, unfreed):
    """A hook frees both calls' gradients of the shared weight, which an analysis counts until the backward ends."""
    offline, measured = offline_and_measured(jobs.shared, loop, "adamw" if loop == "hooks" else "adamw-fused", "min")
    assert 0.999 * measured <= job_peak(offline) <= 1.01 * measured + unfreed


@pytest.mark.filterwarnings("error:This step took")
def test_the_gradient_of_a_parameter_that_two_calls_share_is_not_freed():
    report = remat.analyze(*jobs.shared(), optimizer="none", optimizer_in_backward=True, budget="min", compiler="eager")
    for graph in report.graphs:
        weights = [value for value in graph.graph.values if value.parameters and value.bytes == MIB]
        assert sorted(value.released for value in weights) == [False, True, True]


def test_each_optimizer_has_its_own_state_and_only_adamw_has_temporaries(capsys, tmp_path):
    model, (x,) = jobs.heavy(8)
    remat.analyze(model.bfloat16(), x.bfloat16(), device="h100", compiler="eager", capture=tmp_path)
    found = {
        name: analyze(capsys, tmp_path, "--optimizer", name, "--json").json
        for name in ("AdamW", "adamw_fused", "AdamW8bit", " SGD ", "None")
    }
    size, quantized = PARAMETERS // 2, 4 * (512 * 512 + 4 * 1024 + 4 * 512)
    memory = [report["device_memory"] for report in found.values()]
    assert [m["optimizer_bytes"] for m in memory] == [2 * size, 2 * size, 2 * quantized, size, 0]
    assert [m["optimizer_step_bytes"] for m in memory] == [2 * size, size, size, size, 0]
    for m in memory:
        steps = max(m["peak_bytes"], m["optimizer_step_bytes"])
        assert m["total_bytes"] - m["slack_bytes"] == m["resident_bytes"] + m["optimizer_bytes"] + steps
    assert [name for name, report in found.items() if "fused=True" in " ".join(report["notes"])] == ["AdamW"]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.slow
def test_a_total_budget_is_spent_on_what_the_device_holds(loop):
    options = {"optimizer": "adamw-fused", "compiler": "eager", **LOOPS[loop]}
    lowest, fastest = (remat.analyze(*jobs.heavy(1024), budget=budget, **options) for budget in ("min", "1GiB total"))
    total = (job_peak(lowest) + job_peak(fastest)) // 2
    report = remat.analyze(*jobs.heavy(1024), budget=f"{total} B total", **options)
    assert schedules(report) != schedules(fastest)
    assert job_peak(lowest) <= job_peak(report) < memory_of(report)["total_bytes"] <= total


@pytest.mark.parametrize("flags", [["--accumulate"], ["--optimizer-in-backward"]])
@pytest.mark.slow
def test_the_largest_batch_is_that_of_the_loop(capsys, flags):
    flags = [HEAVY, "--budget", "24MiB total", "--compiler", "eager", "--json", *flags]
    largest = analyze(capsys, *flags, "--max-batch").json["max_batch"]
    assert [analyze(capsys, *flags, "--batch", batch).status for batch in (largest, largest + 1)] == [0, 1]


@pytest.mark.slow
def test_no_batch_fits_if_the_optimizers_own_step_does_not(capsys):
    flags = [HEAVY, "--budget", "18MiB total", "--compiler", "eager", "--json", "--max-batch", "--batch", 2]
    assert analyze(capsys, *flags).json["max_batch"] == 0


def test_the_tables_and_charts_agree_with_the_verdict_under_accumulation():
    report = remat.analyze(*jobs.heavy(), budget="min", compiler="eager", accumulate=True)
    page, peak = report.to_html(), peak_text(report.peak_bytes)
    assert report.peak_bytes == report.graphs[0].peak_bytes + PARAMETERS
    live = re.search('<table class="live">.*?</table>', page, re.DOTALL)[0]
    assert sum(map(int, re.findall(r'data-value="(\d+)"', live)[1::2])) == report.peak_bytes
    assert f">peak {peak}<" in page and f">{peak}, +" in page
    assert re.search(rf"accumulated gradients +{size_text(PARAMETERS)}", str(report))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"optimizer": "lion"}, "unknown optimizer 'lion'. The optimizers are adamw, adamw-fused,"),
        ({"optimizer": torch.optim.AdamW}, "unknown optimizer"),
        ({"accumulate": 4}, "accumulate cannot be 4. It takes True or False"),
        ({"accumulate": True, "optimizer_in_backward": True}, "choose either"),
    ],
)
def test_a_loop_that_does_not_exist_is_refused(keywords, cause):
    with pytest.raises(remat.RematError, match=cause):
        remat.analyze(*jobs.chain(), **keywords)
