"""Tests the changes that `remat analyze` says would make a job fit, and the largest sizes that do fit."""

import html
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import remat
from remat.offline.largest import largest
from remat.util.units import peak_text
from tests.offline import jobs
from tests.offline.jobs import HERE, analyze, job_peak
from tests.offline.llamas import hf_target, llama, measured_job, tokens
from tests.support import WithLoss, mlp

HEAVY, EAGER = f"{HERE}:heavy", ["--compiler", "eager", "--json"]


class Head(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return F.cross_entropy(logits, labels), logits


def wide_head():
    return Head(16, 2048), (torch.randn(512, 16), torch.zeros(512, dtype=torch.long))


def deep():
    return WithLoss(mlp(12, 256)), (torch.randn(8, 256),)


def fixed_batch():
    layer = nn.Linear(64, 64)
    return lambda x: layer(x).view(1024, 64).tanh().sum(), (torch.randn(1024, 64),)


def checked_changes(capsys, *flags):
    """Return the flags of each suggested change, after checking that it fits with the figures that were given."""
    found = analyze(capsys, *flags, *EAGER)
    assert found.status == 1
    for change in found.json["changes"]:
        again = analyze(capsys, *flags, *EAGER, *change["flags"].split())
        assert again.status == 0
        assert (job_peak(again.json), again.json["extra_time"]) == (change["job_bytes"], change["extra_time"])
    return [change["flags"] for change in found.json["changes"]]


def test_the_optimizer_or_more_cards_make_a_job_of_many_parameters_fit(capsys):
    flags = checked_changes(capsys, f"{__name__}:deep", "--budget", "11.5MiB total")
    assert flags == ["--optimizer-in-backward", "--optimizer adamw-8bit", "--gpus 2"]


def test_lazy_outputs_or_micro_batches_make_a_job_of_wide_outputs_fit(capsys):
    flags = checked_changes(capsys, f"{__name__}:wide_head", "--budget", "3MiB")
    assert flags[0] == "--lazy-outputs" and re.fullmatch(r"--batch (128|171|256) --accumulate", flags[1])


@pytest.mark.slow
def test_offload_makes_a_job_fit_that_may_not_recompute(capsys):
    flags = [f"{HERE}:chain", "--batch", 2**18, "--device", "t4", "--keep", "*", "--budget", "240MiB"]
    assert "--offload host" in checked_changes(capsys, *flags)


@pytest.mark.slow
def test_changes_that_are_not_enough_alone_are_given_together(capsys):
    flags = checked_changes(capsys, f"{__name__}:deep", "--budget", "6.5MiB total")
    assert flags[0] == "--optimizer-in-backward --optimizer adamw-8bit"


def test_nothing_is_traced_again_for_a_change_that_cannot_be_enough(capsys, traces):
    found = analyze(capsys, HEAVY, "--budget", "1MiB total", *EAGER).json
    assert found["changes"] == [] and "No change that was tried makes it fit." in found["notes"]
    assert [call.args[2].shards for call in traces.call_args_list] == [False, True]


def test_a_job_that_fits_is_traced_once(capsys, traces):
    assert analyze(capsys, HEAVY, "--budget", "1GiB total", *EAGER).json["changes"] == []
    assert traces.call_count == 1


def test_a_change_that_breaks_the_model_is_named_and_the_answer_stays(capsys):
    found = analyze(capsys, f"{__name__}:fixed_batch", "--budget", "200KiB", *EAGER)
    assert found.status == 1
    assert re.search("--accumulate could not be tried: the model raised", " ".join(found.json["notes"]))


def test_the_terminal_and_the_page_have_the_changes_and_one_text_for_each_size(capsys, tmp_path):
    remat.analyze(*deep(), compiler="eager", capture=tmp_path)
    flags = [tmp_path, "--budget", "11.5MiB total", "--html", tmp_path / "plan.html"]
    found, text = analyze(capsys, *flags, "--json").json, analyze(capsys, *flags).out
    page = html.unescape(re.sub("<[^>]*>", " ", (tmp_path / "plan.html").read_text()))
    total, change = peak_text(found["device_memory"]["total_bytes"]), found["changes"][0]
    for shown in (text, page):
        assert re.findall(r"(?:training needs|total|Total on the device) +([\d.]+ .iB)", shown) in (
            [total] * 2,
            [total] * 3,
        )
        assert re.search(rf"{change['flags']}\s+\S+ .iB\s+{peak_text(change['job_bytes'])}", shown)


@pytest.mark.parametrize("rows", range(250, 256, 2))
def test_the_headline_has_the_peak_of_the_tables(rows):
    text = str(remat.analyze(*jobs.heavy(rows), budget="min", compiler="eager"))
    assert len(set(re.findall(r"(?:lowest peak is|by its end\)) +([\d.]+ .iB)", text))) == 1


@pytest.mark.parametrize("edge", [0, 1, 37, 1024, 78_475])
@pytest.mark.parametrize("power", [1, 2])
def test_the_search_finds_the_edge_of_a_smooth_curve(edge, power):
    assert largest(lambda size: edge**power - size**power, 1024) == edge
    assert largest(lambda size: edge**power - size**power, 1024, most=30) == min(edge, 30)


def test_the_search_ends_near_the_edge_of_a_jagged_curve():
    tries = []

    def spare(size):
        tries.append(size)
        return (50_000 - size) * 100 - size * 7919 % 20_000

    found = largest(spare, 1024, tolerance=0.01)
    assert len(tries) <= 10 and spare(found) >= 0 and found > 0.985 * 50_000


@pytest.mark.slow
def test_the_longest_row_fits_a_real_job_and_a_longer_one_does_not(capsys, tmp_path):
    flags = [hf_target(tmp_path, hidden_size=384), "--budget", "32MiB total", "--optimizer", "adamw-fused", *EAGER]
    found = analyze(capsys, *flags, "--max-seq").json
    assert found["fits"] and not analyze(capsys, *flags, "--seq", int(found["max_seq"] * 1.01) + 1).json["fits"]
    measured = measured_job(llama(1, hidden_size=384), tokens(1, found["max_seq"]), budget="min")
    assert job_peak(found) == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_the_longest_row_ends_with_a_table_of_positions(capsys, tmp_path):
    transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64, n_positions=48).save_pretrained(tmp_path)
    out = analyze(capsys, f"hf:{tmp_path}", "--device", "t4", "--compiler", "eager", "--max-seq").out
    assert out.startswith("The longest row that fits has 48 tokens.") and "config has 48 positions" in out
