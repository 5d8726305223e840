"""The first step on a cold cache, compilation included, beside stock Inductor's: `python -m bench.first_step`."""

import argparse
import multiprocessing
import os
import tempfile

import torch

from bench import methods
from bench.trial import Trial
from bench.workloads import causal_lm

BUDGET = 0.2
CONTENDERS = {
    "stock Inductor": (methods.inductor, {"activation_memory_budget": BUDGET}),
    "remat": (methods.remat_model, {"budget": BUDGET}),
}


def _first_step_seconds(name: str, layers: int) -> float:
    torch.set_num_threads(1)
    method, options = CONTENDERS[name]
    return Trial.of(causal_lm(layers, hidden=256, vocabulary=512, rows=8, length=512), method, **options).time_step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    layers, seconds = parser.parse_args().layers, {}
    for name in CONTENDERS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache)  # precompiled headers go under TMPDIR
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                seconds[name] = fresh.apply(_first_step_seconds, (name, layers))
        print(f"{name}: {seconds[name]:.0f} s", flush=True)
    print(f"ratio {seconds['remat'] / seconds['stock Inductor']:.2f}")


if __name__ == "__main__":
    main()
