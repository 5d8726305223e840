"""One budget on llama when the step is not one static graph: blocks, graph breaks and changing lengths."""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch

from bench.harness import methods
from bench.harness.results import MIB, Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS, token_batch
from remat.adapter.profiling import graphs_compiled

BUDGET_BYTES, SMALL_BUDGET_BYTES = 250 * MIB, 6 * MIB
SHORTEST_SHARE = 96 / 512
GROWING_LENGTHS = 6
MOST_COLD_STEPS = 4
SETUPS = ("one-graph", "each-block", "three-breaks", "growing", "random")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--steps", type=int, default=200, help="steps of random length (default: 200)")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    workload = WORKLOADS["llama"](args.small, args.device)
    budget = SMALL_BUDGET_BYTES if args.small else BUDGET_BYTES
    setups = _setups(workload.batch["input_ids"].size(1), args.steps)
    eager_flops = Trial(workload, workload.model).figures()["flops"]
    rows: list[Row] = []
    for name in args.setups:
        with recording(name, rows) as row:
            method, lengths = setups[name]
            forget_compiled_code()
            trial = Trial.of(workload, method, budget=budget, compiler=args.compiler)
            row.update(budget_bytes=budget, **_over_lengths(trial, lengths, eager_flops))
    yield f"steps-{args.compiler}", rows


def _setups(longest: int, steps: int) -> dict[str, tuple[Callable[..., methods.Forward], Sequence[int]]]:
    """Each set-up's method and lengths. All end on the longest, where their FLOPs are compared."""
    shortest = round(longest * SHORTEST_SHARE)
    return {
        "one-graph": (methods.remat_model, [longest]),
        "each-block": (methods.remat_blocks, [longest]),
        "three-breaks": (methods.remat_with_three_breaks, [longest]),
        "growing": (methods.remat_model, np.linspace(shortest, longest, GROWING_LENGTHS, dtype=int).tolist()),
        "random": (methods.remat_model, [*random.Random(0).choices(range(shortest, longest), k=steps - 1), longest]),
    }


def _over_lengths(trial: Trial, lengths: Sequence[int], eager_flops: int) -> Row:
    """The figures of the last step, but the highest peak of all."""
    workload = trial.workload
    compiled_before = graphs_compiled()
    steps = []
    for length in lengths:
        with workload.device:
            workload.batch = token_batch(workload.model.config.vocab_size, len(workload.batch["labels"]), length)
        if not steps:
            trial.time_step()
        steps.append(_warm_figures(trial, eager_flops))
    return {
        **trial.figures(eager_flops),  # A length's first step also runs ops to find their workspaces.
        "peak_bytes": max(step["peak_bytes"] for step in steps),
        "compilations": graphs_compiled() - compiled_before,
        "peak_bytes_by_length": sorted([length, step["peak_bytes"]] for length, step in zip(lengths, steps)),
    }


def _warm_figures(trial: Trial, eager_flops: int) -> Row:
    """Of the first step that compiles nothing: tracing allocates too. Any other error comes again in the cold step."""
    for _ in range(MOST_COLD_STEPS):
        with suppress(RuntimeError), torch.compiler.set_stance("fail_on_recompile"):
            return trial.figures(eager_flops)
        trial.time_step()
    raise RuntimeError(f"still compiling after {MOST_COLD_STEPS} steps of one length")
