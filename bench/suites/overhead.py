"""The time of a step too small to do any work, beside aot_eager's: `python -m bench.suites.overhead`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

STEPS, ROUNDS = 64, 60  # short rounds, so that a change in the machine's speed meets all contenders alike
CONTENDERS: dict[str, dict[str, Any]] = {
    "aot_eager": {"backend": "aot_eager"},
    "remat": {"backend": "remat", "options": {"compiler": "eager"}},
    "remat@100%": {"backend": "remat", "options": {"compiler": "eager", "budget": "100%"}},
    "remat@6GiB": {"backend": "remat", "options": {"compiler": "eager", "budget": "6GiB"}},
}


def _timer(arguments: dict[str, Any]) -> Callable[[], float]:
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.GELU())))
    run, batch = torch.compile(lambda x: model(x).sum(), **arguments), torch.randn(4, 8)

    def seconds() -> float:
        start = time.thread_time()
        for _ in range(STEPS):
            run(batch).backward()
            model.zero_grad()
        return (time.thread_time() - start) / STEPS

    seconds()
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    timers = list(map(_timer, CONTENDERS.values()))
    rounds = [[seconds() for seconds in timers] for _ in range(ROUNDS)]
    for number, name in enumerate(CONTENDERS):
        low, median, high = statistics.quantiles(each[number] / each[0] for each in rounds)
        micros = 1e6 * statistics.median(each[number] for each in rounds)
        print(f"{name}: {micros:.0f} us, {median:.2f} (quartiles {low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
