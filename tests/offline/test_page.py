"""Tests the HTML page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import remat
from tests.offline import jobs
from tests.support import compiled

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --dump-dom"
PROBE = """<script>
const table = document.querySelector("table.modules"), heading = table.tHead.rows[0].cells[2];
const column = (index, read) => [...table.tBodies[0].rows].map((row) => read(row.cells[index]));
const sorted = () => (heading.click(), column(2, (cell) => Number(cell.dataset.value)));
const drawn = (selector) => [...document.querySelectorAll(selector)].filter((shape) => shape.getBBox().width).length;
document.title = JSON.stringify({
  down: sorted(), up: sorted(), names: column(0, (cell) => cell.textContent), scripts: document.scripts.length,
  charts: drawn("svg.memory"), budgets: drawn("svg.memory .budget"), chosen: drawn("svg.frontier circle.chosen"),
  regions: document.querySelectorAll("table.regions tbody tr").length,
  fetched: performance.getEntriesByType("resource").length,
});
</script>"""


def live_report(job):
    model, (x,) = job()
    compiled(model, budget="70%")(x).backward()
    return remat.report()


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_draws_sorts_and_shows_names_as_text(tmp_path):
    path = tmp_path / "plan.html"
    page = live_report(jobs.awkwardly_named).to_html(path)
    assert path.read_text() == page
    path.write_text(page.replace("</body>", PROBE + "</body>"))
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert seen["down"] == sorted(seen["up"], reverse=True) != seen["up"] == sorted(seen["up"])
    assert any(jobs.AWKWARD_NAMES[0] in name for name in seen["names"])
    assert (seen["scripts"], seen["fetched"], seen["charts"], seen["chosen"]) == (2, 0, 2, 1)
    assert seen["budgets"] and seen["regions"]


def test_repeated_layers_are_folded_into_one_row():
    (graph,) = json.loads(live_report(jobs.chain).to_json())["graphs"]
    assert ("body.*.1", 8) in [(row["module"], row["count"]) for row in graph["modules"]]


def test_a_notebook_gets_the_page_in_a_frame():
    report = live_report(jobs.chain)
    assert html.unescape(re.fullmatch('<iframe .* srcdoc="(.*)"></iframe>', report._repr_html_(), re.DOTALL)[1]) == (
        report.to_html()
    )
