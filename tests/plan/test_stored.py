"""A large graph's search is kept on disk."""

import gzip
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from bench.suites.optimum import random_graph
from remat.adapter import caches, inductor
from remat.plan.search import frontier as search
from remat.plan.search.frontier import Effort, Frontier

GRAPH, QUICK = random_graph(random.Random(7), 20), Effort(stride=0.1, seeds=False)


@pytest.fixture(autouse=True)
def searches(tmp_path, monkeypatch):
    """Return a mock that counts the searches, which are stored in a folder of the test's own."""
    usual = caches.cache_directory
    monkeypatch.setattr(caches, "cache_directory", lambda: usual() and tmp_path)
    monkeypatch.setattr(search, "FEWEST_OPS_STORED", len(GRAPH.ops))
    monkeypatch.setattr(search, "_FrontierSearch", counted := Mock(wraps=search._FrontierSearch))
    return counted


def after_a_restart(graph=GRAPH, gap=0, effort=QUICK):
    search.search.cache_clear()
    return Frontier(graph, gap, effort=effort).plans()


def test_a_restart_finds_the_same_plans_without_a_search(searches):
    plans = after_a_restart()
    assert len(plans) > 1 and after_a_restart() == plans and searches.call_count == 1


def test_the_key_covers_the_graph_the_gap_the_effort_and_remats_code(searches, monkeypatch):
    slower = replace(GRAPH, ops=(replace(GRAPH.ops[0], seconds=GRAPH.ops[0].seconds + 1e-12), *GRAPH.ops[1:]))
    for change in ({}, {"graph": slower}, {"gap": 1}, {"effort": replace(QUICK, stride=0.2)}):
        after_a_restart(**change)
    monkeypatch.setattr(inductor, "SOURCE_DIGEST", "edited")
    after_a_restart()
    assert searches.call_count == 5


def test_a_damaged_or_foreign_entry_is_ignored_and_replaced(searches, tmp_path):
    plans, (path,) = after_a_restart(), tmp_path.glob("remat/*")
    after_a_restart(gap=1)
    whole, (other,) = path.read_bytes(), set(tmp_path.glob("remat/*")) - {path}
    no_schedule = gzip.compress(gzip.decompress(whole)[:64] + b"text")
    for content in (b"", whole[:-4], whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:], other.read_bytes(), no_schedule):
        path.write_bytes(content)
        searches.reset_mock()
        assert (after_a_restart(), after_a_restart(), searches.call_count) == (plans, plans, 1)


def test_nothing_is_kept_of_a_small_graph_or_with_torchs_caches_off(tmp_path):
    after_a_restart(random_graph(random.Random(7), 10))
    with torch.compiler.config.patch(force_disable_caches=True):
        after_a_restart()
    assert not list(tmp_path.iterdir())
