"""Two steps with compilation, beside stock Inductor's, on a cold and a warm cache: `python -m bench.first_step`."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from typing import TypeVar

import torch

from bench import methods
from bench.trial import Trial
from bench.workloads import causal_lm

Result = TypeVar("Result")
CONTENDERS = {"stock Inductor": (methods.inductor, {}), "remat": (methods.remat_model, {"budget": "50%"})}


def _two_steps_seconds(name: str, layers: int) -> float:
    torch.set_num_threads(1)
    method, options = CONTENDERS[name]
    trial = Trial.of(causal_lm(layers, hidden=256, vocabulary=512, rows=2, length=256), method, **options)
    return trial.time_step() + trial.time_step()


def in_a_fresh_process(function: Callable[..., Result], *args: object, cache: str | None = None) -> Result:
    """With Inductor's cache in that directory, or else in an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache or empty, TMPDIR=cache or empty)  # for precompiled headers too
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            return fresh.apply(function, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    layers, seconds = parser.parse_args().layers, {}
    for name in CONTENDERS:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                seconds[name, state] = in_a_fresh_process(_two_steps_seconds, name, layers, cache=cache)
                print(f"{name}, {state}: {seconds[name, state]:.0f} s", flush=True)
    for state in ("cold", "warm"):
        print(f"ratio, {state}: {seconds['remat', state] / seconds['stock Inductor', state]:.2f}")


if __name__ == "__main__":
    main()
