"""Checks a GPU in under ten minutes: the quick `gpu` tests, and then `llama_1b` against its peers.

It needs pytest and transformers, and no network. The checkout does not have to be installed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

from bench.harness import results
from bench.harness.lineups import lineup, select
from bench.harness.results import Row
from bench.suites.compare import RECOMPILE_LIMIT, compare
from bench.workloads.models import WORKLOADS

ROOT = Path(__file__).parents[2]
WORKLOAD, CONTENDERS, ROUNDS = "llama_1b", ("remat@blocks", "remat-loss@chunked"), 3
# As shares of the time allowed: when the tests are stopped, and when the last contender may start to compile.
TESTS_END, LAST_START = 0.4, 0.8
MOST_WORKERS = 8  # Each has a context of its own on the card.


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.suites.card", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("card.json"), help="default: card.json")
    parser.add_argument("--minutes", type=float, default=10, help="the time allowed (default: 10)")
    args, start = parser.parse_args(argv), time.monotonic()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device; docs/gpu.md says how to run this on the null GPU")
    figures = results.setting("cuda")

    def write(**more: object) -> None:
        figures.update(more, seconds=time.monotonic() - start)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(json.dumps(figures, indent=1) + "\n")

    write(tests=(tests := run_tests(60 * args.minutes * TESTS_END)))
    contenders = select(lineup(WORKLOAD, fixed_budgets=False, offload="host"), CONTENDERS)
    with torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT):
        rows = compare(WORKLOADS[WORKLOAD](False, "cuda"), contenders, ROUNDS, start + 60 * args.minutes * LAST_START)
    write(rows=rows)
    results.show(f"{WORKLOAD} on {figures['machine']}", rows)
    print(f"Tests: {tests['counts']}{'' if tests['finished'] else ', unfinished'}. The figures are in {args.output}.")
    # A peer that runs out of memory is a result, and no fault of remat's.
    failed = tests["failures"] or any("error" in row for row in rows if row["name"] in CONTENDERS)
    return int(bool(failed) or not tests["finished"])


def run_tests(seconds: float) -> Row:
    """They are interrupted after that long, and pytest then reports those that ran."""
    workers = min(MOST_WORKERS, (os.cpu_count() or 1) // 2)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not slow", f"--junitxml={report}"]
        command += ["-n", str(workers)] if workers > 1 and find_spec("xdist") else []
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as tests:
            try:
                tests.wait(seconds)
            except subprocess.TimeoutExpired:
                tests.send_signal(signal.SIGINT)
        outcomes = _outcomes(report) if report.exists() else {}
    return {
        "finished": tests.returncode in (0, 1) and bool(outcomes),  # Any other code means that pytest was cut short.
        "counts": dict(Counter(outcome for outcome, _ in outcomes.values())),
        "failures": {name: message for name, (outcome, message) in outcomes.items() if outcome in ("failure", "error")},
    }


def _outcomes(report: Path) -> dict[str, tuple[str, str]]:
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        verdicts = [(part.tag, part.get("message", "")) for part in case if part.tag in ("failure", "error", "skipped")]
        if case.get("name"):  # The test that was interrupted has none.
            found[f"{case.get('classname')}::{case.get('name')}"] = verdicts[0] if verdicts else ("passed", "")
    return found


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints two lines for each measurement.
    sys.exit(main(sys.argv[1:]))
