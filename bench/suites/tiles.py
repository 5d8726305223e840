"""The time to compile a head in many tiles, beside that in few, on a cold cache: `python -m bench.suites.tiles`."""

import time

import torch
import torch.nn.functional as F

import remat
from bench.suites.first_step import in_a_fresh_process

ROWS, HIDDEN, CLASSES = 8192, 32, 8192
BUDGETS = ("140MiB", "4.5MiB")


def _loss(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight), labels)


def _compile_seconds(budget: str) -> tuple[float, str]:
    """The first step's time, less a later one's."""
    torch.set_num_threads(1)
    hidden, weight = torch.randn(ROWS, HIDDEN, requires_grad=True), torch.nn.Parameter(torch.randn(CLASSES, HIDDEN))
    labels, run = torch.randint(CLASSES, (ROWS,)), torch.compile(_loss, backend="remat", options={"budget": budget})
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        torch.autograd.grad(run(hidden, weight, labels), (hidden, weight))
        seconds.append(time.perf_counter() - start)
    return seconds[0] + seconds[1] - 2 * seconds[2], remat.report().graphs[0].tiles[0]


def main() -> None:
    results = [in_a_fresh_process(_compile_seconds, budget) for budget in BUDGETS]
    for seconds, tiles in results:
        print(f"{tiles}: {seconds:.1f} s")
    print(f"ratio {results[1][0] / results[0][0]:.2f}")


if __name__ == "__main__":
    main()
