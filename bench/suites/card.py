"""This command checks a GPU in ten minutes. It runs the quick `gpu` tests, and then `llama_1b` beside its peers.

It needs pytest and transformers, and no network. The checkout does not have to be installed.
"""

import argparse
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
from bench.harness.lineups import CHECKPOINTS, CHUNKED, INDUCTOR, UNCOMPILED, remat_contenders
from bench.harness.results import ROOT, Row, Settings
from bench.suites.compare import ROUNDS, compare, table
from bench.workloads.models import WORKLOADS

WORKLOAD = "llama_1b"
# These shares of the time allowed say when the tests are stopped, and when the last contender may start to compile.
TESTS_END, LAST_START = 0.4, 0.8
MOST_WORKERS = 8  # Each has a context of its own on the card.


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench card", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("card.json"), help="default: card.json")
    parser.add_argument("--minutes", type=float, default=10, help="the time allowed (default: 10)")
    args, start = parser.parse_args(argv), time.monotonic()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device; docs/gpu.md says how to run this on the null GPU")
    figures = results.origin(Settings(args.output.parent, "cuda"))

    def write(**more: object) -> None:
        figures.update(more, seconds=time.monotonic() - start)
        results.save(args.output, figures)

    write(tests=(tests := run_tests(60 * args.minutes * TESTS_END)))
    ours, _ = remat_contenders(lazy_outputs=True)
    contenders = [UNCOMPILED, CHECKPOINTS, CHUNKED, INDUCTOR, ours]
    rows = compare(WORKLOADS[WORKLOAD](False, "cuda"), contenders, ROUNDS, start + 60 * args.minutes * LAST_START)
    write(rows=rows)
    print(table(WORKLOAD, rows))
    print(f"Tests: {tests['counts']}{'' if tests['finished'] else ', unfinished'}. The figures are in {args.output}.")
    # A peer that runs out of memory is a result, and no fault of remat's.
    failed = tests["failures"] or "error" in rows[-1]
    return int(bool(failed) or not tests["finished"])


def run_tests(seconds: float) -> Row:
    """Run the quick `gpu` tests. They are interrupted after that long, and pytest then reports those that ran."""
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
