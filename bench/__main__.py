"""Benchmarks of remat against its peers. With no command, runs `compare`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.harness import results
from bench.suites import accumulation, budgets, compare, job, lengths, lowest, offline, offload, smollm, steps, trainers

MEASURING_COMMANDS = {
    "compare": compare,
    "budgets": budgets,
    "accumulation": accumulation,
    "job": job,
    "lengths": lengths,
    "lowest": lowest,
    "steps": steps,
    "trainers": trainers,
    "smollm": smollm,
    "offline": offline,
    "offload": offload,
}
IMAGES = Path(__file__).parent.parent / "docs" / "img"


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    names_command = argv and (not argv[0].startswith("-") or argv[0] in ("-h", "--help"))
    args = parser.parse_args(argv if names_command else ["compare", *argv])
    if args.command == "plot":
        return _plot(args)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; `--workloads llama_1b --small` runs the same logic on the CPU")
    return _measure(args)


def _measure(args: argparse.Namespace) -> int:
    directory = args.results or (None if args.small else results.RESULTS)
    failed = False
    for title, rows in MEASURING_COMMANDS[args.command].run(args):
        results.show(title, rows)
        if directory:
            results.save(directory / args.device / f"{title}.json", rows, args.device)
        failed |= any("error" in row for row in rows)
    return int(failed)


def _plot(args: argparse.Namespace) -> int:
    from bench.harness.plot import plot_all  # Only plotting needs matplotlib.

    paths = list(plot_all(args.results, args.images))
    print(*paths or [f"No results under {args.results}. Run `python -m bench` first."], sep="\n")
    return int(not paths)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    for name, module in MEASURING_COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__.splitlines()[0], description=module.__doc__)
        command.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
        command.add_argument("--small", action="store_true", help="a quick size, saved only if --results is given")
        command.add_argument("--results", type=Path, help="where the JSON goes (default: bench/results)")
        module.add_arguments(command)
    plot = commands.add_parser("plot", help="Plot the saved results of `compare`.")
    plot.add_argument("--results", type=Path, default=results.RESULTS, help="default: bench/results")
    plot.add_argument("--images", type=Path, default=IMAGES, help="default: docs/img")
    return parser


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints two lines for each measurement.
    torch.set_num_threads(1)
    sys.exit(main(sys.argv[1:]))
