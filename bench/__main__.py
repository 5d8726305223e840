"""This command measures the figures in the docs, and writes their tables and plots.

python -m bench all            measures every suite that has no results for this code, and writes the docs
python -m bench llama tune     does the same for these suites
python -m bench write          only writes the docs from the saved results
python -m bench card           checks a GPU; it has its own --help
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import pages
from bench.catalog import SUITES
from bench.harness import results
from bench.harness.processes import cpu_seconds, in_a_new_process
from bench.harness.results import RESULTS, ROOT, Settings
from bench.suites import card


def main(argv: Sequence[str]) -> int:
    if list(argv[:1]) == ["card"]:
        return card.main(argv[1:])
    parser = _parser()
    args = parser.parse_args(argv)
    if args.suites == ["write"]:
        return _write((args.results or RESULTS) / "cpu", args.mixed)
    names = _chosen(parser, args)
    is_trial = args.small or args.compiler != "inductor"
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.results or (Path(scratch) if is_trial else RESULTS)).resolve() / args.device
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(folder, args.device, args.small, args.compiler, args.measurements)
        failed = [name for name in names if not _measure(name, settings, f"{scratch}/cache", args.again)]
    if failed:
        print(f"These suites failed, and the same command runs them again: {' '.join(failed)}", file=sys.stderr)
    is_unwritten = folder == RESULTS.resolve() / "cpu" and _write(folder, args.mixed)
    return int(bool(failed or is_unwritten))


def _chosen(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    """Return the suites to run, or exit if they cannot run as asked."""
    names = args.suites
    if names == ["all"]:
        names = [name for name, suite in SUITES.items() if suite.device == args.device]
        if not args.measurements and (left := [name for name in names if SUITES[name].needs_measurements]):
            print(f"Without --measurements, these suites are left out: {' '.join(left)}", file=sys.stderr)
            names = [name for name in names if name not in left]
    for name in names:
        if name not in SUITES:
            parser.error(f"{name!r} is not a suite. The suites are: {' '.join(SUITES)}")
        if SUITES[name].needs_measurements and not args.measurements:
            parser.error(f"{name} needs --measurements, whose files bench/suites/{name}.py describes")
        if SUITES[name].device != args.device and (args.device == "cuda" or not args.small):
            parser.error(f"{name} is for --device {SUITES[name].device}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; `python -m bench llama_1b --small` runs the same logic on the CPU")
    for package in ("remat", "remat.passes"):
        spec = find_spec(package)
        if not (spec and spec.origin and Path(spec.origin).resolve().is_relative_to(ROOT.resolve())):
            parser.error(f"{package} is not imported from {ROOT}, so the results would name the wrong commit")
    return names


def _measure(name: str, settings: Settings, cache: str, again: bool) -> bool:
    """Run a suite in a new process and save its result, unless that is saved already. Return whether it succeeded."""
    suite, origin = SUITES[name], results.origin(settings)
    saved = results.load(settings.folder).get(name)
    if (
        saved
        and not again
        and results.conditions(saved) == results.conditions(origin)
        and not results.has_errors(saved)
    ):
        print(f"{name} has results for this code already, from {saved['commit']}.", flush=True)
        return True
    print(f"Measuring {name}: {suite.about}.", flush=True)
    start, cpu_start = time.monotonic(), cpu_seconds()
    try:
        rows = in_a_new_process(suite.measure, settings, TORCHINDUCTOR_CACHE_DIR=cache)
    except Exception:
        traceback.print_exc()
        return False
    took = {"seconds": round(time.monotonic() - start), "cpu_seconds": round(cpu_seconds() - cpu_start)}
    result = {**origin, **took, "rows": rows}
    results.save(settings.folder / f"{name}.json", result)
    print(f"\n{suite.table(rows)}\n\n{name} took {took['cpu_seconds']} CPU seconds.\n", flush=True)
    return not results.has_errors(result)


def _write(folder: Path, mixed: bool) -> int:
    saved = results.load(folder)
    if trials := [name for name, result in saved.items() if result["small"] or result["compiler"] != "inductor"]:
        print(
            f"The docs are not written, since these ran with --small or --compiler: {' '.join(trials)}", file=sys.stderr
        )
        return 1
    if not mixed and len({repr(results.conditions(result)) for result in saved.values()}) > 1:
        origins = ", ".join(f"{name} at {result['commit']}" for name, result in saved.items())
        print(
            f"The docs are not written, since the results differ in their code, machine or versions: {origins}. "
            "Run `python -m bench all`, or `python -m bench write --mixed` to name each commit in the docs.",
            file=sys.stderr,
        )
        return 1
    pages.write(folder, ROOT)
    print(f"The docs now have the results of {len(saved)} suites.")
    return 0


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(["suites:", *(f"  {name:<13}{suite.about}" for name, suite in SUITES.items())])
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="+", metavar="SUITE", help="all, write, card, or the names below")
    parser.add_argument("--results", type=Path, help="measure into this folder and leave the docs, or write from it")
    parser.add_argument("--again", action="store_true", help="measure suites that have results for this code, too")
    parser.add_argument(
        "--mixed", action="store_true", help="write the docs from results of different code or machines"
    )
    parser.add_argument(
        "--measurements", type=Path, help="the folder of published GPU timings, for prices and published"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--small", action="store_true", help="try a suite at a quick size; only --results saves that")
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="eager is for such a try")
    return parser


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print two lines for each measurement.
    sys.exit(main(sys.argv[1:]))
