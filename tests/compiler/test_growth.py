"""Nothing that remat starts or stores grows without a bound."""

import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import remat
from remat.adapter import recorder
from remat.util import store
from tests.exact.checks import both_compilers
from tests.support import compiled, mlp

MOST_OPS = 10**7  # Only a failing test runs this many ops.


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@both_compilers
@pytest.mark.parametrize("on", [lambda work: work(), in_another_thread], ids=["main thread", "another thread"])
def test_a_forward_whose_output_is_kept_does_not_leave_the_profiler_on(on, compiler, monkeypatch):
    monkeypatch.setattr(recorder, "LONGEST_WAIT", 1000)
    run, x = compiled(mlp(1), compiler), torch.randn(4, 32)

    def work():
        kept = run(x)
        assert torch.autograd._profiler_enabled()
        for _ in itertools.takewhile(lambda _: torch.autograd._profiler_enabled(), range(MOST_OPS)):
            x + x
        assert not torch.autograd._profiler_enabled() and sys.getprofile() is None
        kept.sum().backward()
        run(x).sum().backward()

    on(work)
    assert remat.report().measured_peak_bytes


def test_a_step_is_still_measured_whole_if_its_uncompiled_code_is_interrupted(monkeypatch):
    interrupted, check = threading.Event(), recorder.Recorder._close_if_abandoned
    monkeypatch.setattr(recorder.Recorder, "_close_if_abandoned", lambda self: (check(self), interrupted.set()))
    output = compiled(mlp(1))(torch.randn(4, 32))
    first = torch.empty(2**20, dtype=torch.uint8)
    interrupted.clear()
    while not interrupted.is_set():
        time.sleep(0.01)
    torch.empty_like(first)
    del first
    output.sum().backward()
    assert 2**21 <= remat.report().measured_peak_bytes < 2**21 + 2**16


def kept(entries, questions):
    return [question for question in questions if entries.read("plan", question, bytes)]


def age(directory, days):
    for path in directory.iterdir():
        os.utime(path, (path.stat().st_mtime - days * 24 * 3600,) * 2)


def test_the_cache_drops_its_least_recently_used_entries_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    entries = store.Store(tmp_path, "1")
    for question in "abcd":
        kept(entries, "a")
        age(tmp_path, 1)
        entries.write("plan", question, os.urandom(1000))
    assert kept(entries, "abcd") == ["a", "c", "d"]


def test_the_cache_drops_what_has_long_been_unused_and_no_file_of_anothers(tmp_path):
    store.Store(tmp_path, "1").write("last run", "a", b"old")
    for name in ("notes.gz", f".{'0' * 32}.tmp"):
        (tmp_path / name).touch()
    age(tmp_path, 31)
    store.Store(tmp_path, "2").write("plan", "a", b"new")
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["notes", "plan-"]
