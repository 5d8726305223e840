"""A second question about the same model and sizes does not trace again, and has the same answer."""

import gzip
import json
import os
import subprocess
import sys

import pytest
import torch

from remat.adapter import inductor
from remat.adapter.caches import store
from remat.offline import cache
from remat.offline.analysis import Analyzer
from remat.offline.loop import Optimizer, TrainingLoop
from remat.offline.request import Request
from remat.offline.targets import Target
from remat.options import Options
from remat.plan.cost.devices import DEVICES
from tests.offline.jobs import analyze
from tests.offline.llamas import hf_target
from tests.offline.test_changes import wide_head

REQUEST = Request(Options(budget="min", compiler="eager"), DEVICES["cpu"], Optimizer.ADAMW, TrainingLoop.PLAIN)


def answer(identity="a head", request=REQUEST):
    return Analyzer(Target("", *wide_head(), identity=identity)).plan(request).report.to_json()


def test_other_budgets_optimizers_and_loops_trace_nothing_and_change_no_answer(capsys, tmp_path, traces):
    flags = [hf_target(tmp_path, vocab_size=2048), "--seq", 256, "--compiler", "eager", "--json"]
    questions = [["--budget", "70%", "--explain", "*.mlp"], ["--budget=min", "--accumulate", "--optimizer=sgd"]]
    analyze(capsys, *flags)
    kept = [analyze(capsys, *flags, *question).json for question in questions]
    assert traces.call_count == 1
    with torch.compiler.config.patch(force_disable_caches=True):
        assert kept == [analyze(capsys, *flags, *question).json for question in questions]
    assert traces.call_count == 3 and kept[1]["graphs"][0]["tiles"]


def test_a_damaged_or_foreign_entry_is_ignored_and_replaced(kept_traces, traces):
    expected, (path,) = answer(), kept_traces.rglob("trace-*")
    answer("another head", REQUEST.with_options(tile=False))
    whole, foreign = (
        path.read_bytes(),
        next(other for other in kept_traces.rglob("trace-*") if other != path).read_bytes(),
    )
    other_checksum = whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:]
    for content in (whole[:-4], other_checksum, gzip.compress(gzip.decompress(whole)[:64] + b"{}"), foreign):
        path.write_bytes(content)
        traces.reset_mock()
        assert (answer(), answer(), traces.call_count) == (expected, expected, 1)


def test_the_key_covers_the_request_remats_code_and_torchs_settings(monkeypatch):
    def key():
        return repr((cache._surroundings(), store()))

    changed = {"device": DEVICES["t4"], "autocast": "float16", "lora": 2, "nf4": True, "gpus": 2, "batch": 2, "seq": 2}
    options = {"compiler": "inductor", "keep": ("*",), "tile": False, "lazy_outputs": True, "offload": "host"}
    requests = [Request(**vars(REQUEST) | {name: value}) for name, value in changed.items()]
    requests += [REQUEST, *(REQUEST.with_options(**{name: value}) for name, value in options.items())]
    assert len({request.graphs_key() for request in requests}) == len(requests)
    keys = {key()}
    with torch._inductor.config.patch(pattern_matcher=False):
        keys.add(key())
    monkeypatch.setattr(inductor, "SOURCE_DIGEST", "edited")
    assert len(keys | {key()}) == 3


def test_a_cache_that_cannot_be_written_warns_and_changes_no_answer(kept_traces):
    (kept_traces / "remat").touch()
    with pytest.warns(UserWarning, match="The trace cannot be kept"):
        assert answer() == answer(identity=None)


@pytest.mark.slow
def test_another_process_finds_the_trace_unless_the_config_has_changed(tmp_path):
    def run(target, *flags):
        command = [sys.executable, "-m", "remat", "analyze", target, "--seq", "64", "--device", "t4", "--json", *flags]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return "Tracing" in done.stderr, json.loads(done.stdout)

    target = hf_target(tmp_path / "model")
    (first, cold), (second, warm) = run(target, "--gpus", "2"), run(target, "--gpus", "2")
    assert (first, second, warm) == (True, False, cold)
    assert run(hf_target(tmp_path / "model", vocab_size=300), "--gpus", "2")[0]


def test_an_edit_to_a_library_that_leaves_its_version_is_traced(tmp_path, monkeypatch, traces):
    (source := tmp_path / "modelling" / "__init__.py").parent.mkdir()
    source.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cache, "TRACED_LIBRARIES", ("modelling",))
    assert answer() == answer() and traces.call_count == 1
    os.utime(source, (0, 0))
    answer()
    assert traces.call_count == 2
