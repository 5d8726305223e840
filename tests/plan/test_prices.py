"""Tests the prices of kernels and launches, and the script that fits them."""

from dataclasses import replace
from itertools import product

import pytest

from bench.suites import prices
from remat.plan.candidates import Candidates, Variant
from remat.plan.cost.devices import DEVICES
from remat.plan.cost.prices import prices_of
from remat.plan.cost.seconds import kernel_seconds, work_of
from remat.plan.graph import Unit, Work
from tests.plan.graphs import graph_of

A100 = DEVICES["a100"]


def test_a_causal_mask_nearly_halves_long_attention():
    whole = Work(10**13, Unit.ATTENTION, bytes=10**8, dtype="bfloat16")
    causal = whole._replace(unit=Unit.CAUSAL_ATTENTION)
    assert kernel_seconds(causal, A100) / kernel_seconds(whole, A100) == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(("card", "rows", "real"), [("a100", 128, 1.54), ("a100", 256, 1.03), ("h100", 64, 4.82)])
def test_a_head_in_small_tiles_costs_what_was_measured(card, rows, real):
    tiled, whole = (kernel_seconds(prices.product(n, 128256, 4096), DEVICES[card]) / n for n in (rows, 32768))
    assert tiled / whole == pytest.approx(real, rel=0.15)


def test_a_sum_in_place_is_charged_for_its_write():
    graph = graph_of(("total", "x", 800), ("part", "x", 8), ("d0", "total part", 0, {"target": "aten.addmm"}))
    assert work_of(graph, graph.ops[-1]).bytes == 2 * 800 + 8


def test_a_card_takes_its_familys_constants_where_it_has_none():
    fitted = {"h100": {"single": 0.4}, "h200": {"single": 0.6}, "b200": {"bandwidth": 0.3}}
    found = prices_of("b200", "hopper", fitted)
    assert (found.single, found.bandwidth) == (0.5, 0.3)


def test_tiles_are_not_worth_their_launches_where_the_host_is_slower():
    def variant(number, size, tiles, finest=None):
        rows = ("f0", "x", size, {"seconds": 1e-3, "body": (Work(runs=tiles),)}), ("d0", "f0", 1, {"seconds": 0})
        return Variant(graph_of(*rows), number=number, finest=finest)

    finest = variant(2, 90, 1000)
    variants = dict(enumerate([variant(0, 1000, 1), variant(1, 100, 2, finest), finest]))
    lowest = [Candidates(variants.get, device=device).lowest() for device in (DEVICES["cpu"], A100)]
    assert [choice.variant.number for choice in lowest] == [2, 1]


def test_the_fit_finds_the_constants_that_made_its_timings_and_ignores_rows_that_are_kept_back(tmp_path):
    truth = {"tensor_cores": 0.6, "bandwidth": 0.5, "overlap": 2, "launch_seconds": 8e-6}
    card, lines = replace(A100, prices=A100.prices._replace(**truth)), ["card,m,n,k,us"]
    for m, n, k in product((16, 256, 4096), (128, 1024, 8192), (64, 512, 8192)):
        lines.append(f"a100,{m},{n},{k},{1e6 * kernel_seconds(prices.product(m, n, k), card)}")
    (tmp_path / "gemm_bf16.csv").write_text("\n".join(lines))
    rows = [row._replace(seconds=1) if row.is_kept_back else row for row in prices.read(tmp_path, "gemm_bf16")]
    assert any(row.is_kept_back for row in rows)
    assert prices.fit({"gemm_bf16": rows})["a100"] == pytest.approx(truth, rel=0.02)
