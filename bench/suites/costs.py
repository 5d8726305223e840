"""The cost model against this machine: `python -m bench.suites.costs`, after `python -m bench`."""

import json
import statistics
import timeit
from collections.abc import Callable

import torch

from bench.harness.results import RESULTS
from bench.workloads.models import WORKLOADS
from remat.plan.cost.devices import DEVICES


def _rate(amount: int, work: Callable[[], object]) -> float:
    return amount / min(timeit.repeat(work, number=1, repeat=10))


def print_rates() -> None:
    cpu, side = DEVICES["cpu"], 1024
    for dtype, nominal in ((torch.float32, cpu.single_flops), (torch.bfloat16, cpu.half_flops)):
        matrix = torch.randn(side, side, dtype=dtype)
        measured = _rate(2 * side**3, lambda matrix=matrix: matrix @ matrix)
        print(f"{dtype} products: {measured / 1e9:.0f} GFLOP/s, profile {nominal * cpu.prices.single / 1e9:.0f}")
    vector = torch.randn(2**22)
    print(
        f"elementwise: {_rate(2 * vector.nbytes, vector.neg) / 1e9:.0f} GB/s, profile {cpu.bytes_per_second / 1e9:.0f}"
    )


def print_steps() -> None:
    for name in WORKLOADS:
        if (path := RESULTS / "cpu" / f"{name}.json").exists():
            rows = [row for row in json.loads(path.read_text())["rows"] if "predicted_seconds" in row]
            predicted, measured = ([row[key] for row in rows] for key in ("predicted_seconds", "step_seconds"))
            ratios = [ours / real for ours, real in zip(predicted, measured)]
            line = f"{name}, {len(rows)} plans: predicted / measured time {min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{line}, correlation {statistics.correlation(predicted, measured):.2f}" if len(rows) > 2 else line)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_rates()
    print_steps()
