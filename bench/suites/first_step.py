"""Two first steps beside stock Inductor's, on a cold and a warm cache: `python -m bench.suites.first_step`."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from bench.harness import methods
from bench.harness.trial import Trial
from bench.workloads.models import Workload, causal_lm

Result = TypeVar("Result")
WARM_ROUNDS = 5
CONTENDERS = {"stock Inductor": (methods.inductor, {}), "remat": (methods.remat_model, {"budget": "50%"})}


def _llama(layers: int) -> Workload:
    return causal_lm(layers, hidden=256, vocabulary=512, rows=2, length=256)


def _two_steps_seconds(name: str, layers: int) -> float:
    torch.set_num_threads(1)
    method, options = CONTENDERS[name]
    workload, start = _llama(layers), time.perf_counter()  # from here, since one imports Inductor before its first step
    trial = Trial(workload, method(workload, **options))
    trial.time_step()
    trial.time_step()
    return time.perf_counter() - start


def in_a_fresh_process(function: Callable[..., Result], *args: object, cache: str | None = None) -> Result:
    """With Inductor's cache in that directory, or else in an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache or empty, TMPDIR=cache or empty)  # for precompiled headers too
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            return fresh.apply(function, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches:

        def seconds(name: str, state: str) -> float:
            os.makedirs(cache := os.path.join(caches, name.split()[0]), exist_ok=True)
            found = in_a_fresh_process(_two_steps_seconds, name, arguments.layers, cache=cache)
            print(f"{name}, {state}: {found:.1f} s", flush=True)
            return found

        for state, rounds in (("cold", 1), ("warm", WARM_ROUNDS)):
            pairs = [[seconds(name, state) for name in CONTENDERS] for _ in range(rounds)]
            print(f"ratio, {state}: {statistics.median(ours / stock for stock, ours in pairs):.2f}", flush=True)


if __name__ == "__main__":
    main()
