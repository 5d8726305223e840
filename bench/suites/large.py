"""The time and memory of `remat analyze` on an 8B Llama at 8,192 tokens: `python -m bench.suites.large`."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import transformers

from bench.suites.first_step import in_a_fresh_process
from remat import cli
from remat.compiler.program import Program
from remat.offline.fake_step import FakeStep

CONFIG = transformers.LlamaConfig(
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128_256,
    max_position_embeddings=8192,
    dtype="bfloat16",
)


def timed(name: str, *arguments: str) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "remat", "analyze", *arguments, "--json"], stdout=subprocess.PIPE)
    found = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    print(
        f"{name}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB of RAM; "
        f"peak {found['peak_bytes'] / 2**30:.1f} GiB of {found['baseline_peak_bytes'] / 2**30:.1f}"
    )


def planning(*arguments: str) -> str:
    """In CPU seconds. Between its two stretches, AOTAutograd finishes tracing on a plan that needs no search."""
    times: list[float] = []

    def noting(owner: type, name: str) -> Any:
        method = getattr(owner, name)

        def noted(*args: object) -> object:
            times.append(time.process_time())
            result = method(*args)
            times.append(time.process_time())
            return result

        return mock.patch.object(owner, name, noted)

    with noting(FakeStep, "observe"), noting(Program, "__init__"), contextlib.redirect_stdout(io.StringIO()) as answer:
        cli.main(["analyze", *arguments, "--json"])
    _, joint, lowered, traced, end = *times, time.process_time()  # a job that does not fit would be traced again
    tiles = json.loads(answer.getvalue())["graphs"][0]["tiles"]
    return (
        f"passes, tilings, lowering, search and report {lowered - joint + end - traced:.1f} s; "
        f"emitting and the rest of the trace {traced - lowered:.1f} s; {len(tiles)} regions in tiles"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        CONFIG.save_pretrained(folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/cache"
        traced = (f"hf:{folder}", "--seq", "8192", "--device", "h200", "--optimizer", "adamw-fused")
        timed("from its config", *traced, "--budget", "24GiB", "--capture", f"{folder}/graphs")
        timed("asked again", *traced, "--budget", "22GiB")
        timed("from its graph file", f"{folder}/graphs/graph-0.json", "--optimizer", "adamw-fused", "--budget", "22GiB")
        # Gradients that are kept set the peak, whatever is tiled. An optimizer in the backward frees them.
        for flags in (["--budget", budget, "--optimizer-in-backward"] for budget in ("7GiB", "min")):
            print(f"planning with {' '.join(flags)}: {in_a_fresh_process(planning, *traced, *flags)}")


if __name__ == "__main__":
    main()
