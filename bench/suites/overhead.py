"""This suite times a step that is too small to do any work, beside the same step under aot_eager."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from bench.harness import methods, tables
from bench.harness.results import Row, Settings, Suite

STEPS, ROUNDS = 64, 60  # Rounds are short, so that a change in the machine's speed meets all contenders alike.
BUDGETS = ("auto", "100%", "6GiB")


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


def measure(settings: Settings) -> list[Row]:
    ours = [{"backend": methods.remat_backend(), "options": {"compiler": "eager", "budget": each}} for each in BUDGETS]
    timers = [_timer(arguments) for arguments in ({"backend": "aot_eager"}, *ours)]
    rounds = [[seconds() for seconds in timers] for _ in range(4 if settings.small else ROUNDS)]
    rows = []
    for number, budget in enumerate(BUDGETS, 1):
        quartiles = statistics.quantiles(each[number] / each[0] for each in rounds)
        rows.append({"name": f'`"{budget}"`', "time_vs_peer": dict(zip(("low", "median", "high"), quartiles))})
    return rows


def table(rows: Sequence[Row]) -> str:
    return tables.table_of(rows, "budget", {"time_vs_peer": ("time ratio, with quartiles", tables.ratio_with_range)})


SUITE = Suite("a tiny step beside aot_eager's", measure, table)
