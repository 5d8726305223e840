"""This suite fits each card's prices to published timings of kernels, and scores them on rows that were kept back.

It also prints `FITTED` for remat/plan/cost/prices.py. The folder of `--measurements` holds any of these CSV files, in
which `card` is one of remat's names for a card, `us` is microseconds, and `way` is `fwd` or `bwd`.

    gemm_bf16.csv, gemm_fp32.csv    card, m, n, k, us
    attention.csv                   card, way, causal, batch, seq, heads, kv_heads, dim, us
    elementwise.csv                 card, bytes, us
"""

import csv
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from bench.harness.results import Row, Settings, Suite
from bench.harness.tables import Columns, percent, table_of
from remat.plan.cost import flops
from remat.plan.cost.devices import DEVICES, Device
from remat.plan.cost.prices import Fitted, prices_of
from remat.plan.cost.seconds import kernel_seconds
from remat.plan.graph import Unit, Work

KEPT_BACK = 3  # One shape in this many is never fitted, on any card.
TYPICAL_ERROR = 0.05  # A row that is off by much more than this counts for less, as in a median.
LONG_SECONDS, LONG_ROW = 100e-6, 2048
SHORT_WEIGHT = 0.2  # A step's time is mostly that of its long kernels.
# A fit starts from these, and stays between the two after each.
RANGES = {
    "tensor_cores": (0.7, 0.1, 1),
    "single": (0.7, 0.1, 1),
    "attention": (0.5, 0.1, 1),
    "bandwidth": (0.8, 0.1, 1),
    "overlap": (3, 1, 20),
    "attention_passes": (1, 0.01, 10),
    "launch_seconds": (3e-6, 1e-6, 2e-5),
}


class Timing(NamedTuple):
    card: str
    work: Work
    seconds: float
    is_kept_back: bool
    is_long: bool


def product(m: int, n: int, k: int, dtype: str = "bfloat16") -> Work:
    count, moved = flops.matmul((m, k), (k, n)), (2 if dtype == "bfloat16" else 4) * (m * k + n * k + m * n)
    return Work(count, bytes=moved, dtype=dtype, padding=flops.padding(count, (m, n)))


def _product(dtype: str) -> Callable[[dict[str, str]], Work]:
    return lambda row: product(int(row["m"]), int(row["n"]), int(row["k"]), dtype)


def _attention(row: dict[str, str]) -> Work:
    query, key = ((int(row["batch"]), int(row[h]), int(row["seq"]), int(row["dim"])) for h in ("heads", "kv_heads"))
    count, passes = (flops.attention, 2) if row["way"] == "fwd" else (flops.attention_backward, 4)
    unit, elements = Unit.CAUSAL_ATTENTION if int(row["causal"]) else Unit.ATTENTION, int(np.prod(query))
    return Work(count(query, key, key), unit, elements, 2 * passes * (elements + int(np.prod(key))), "bfloat16")


# Each table fits these constants, but for those that an earlier table has given its card.
TABLES: dict[str, tuple[Callable[[dict[str, str]], Work], tuple[str, ...]]] = {
    "gemm_bf16": (_product("bfloat16"), ("tensor_cores", "bandwidth", "overlap", "launch_seconds")),
    "elementwise": (lambda row: Work(bytes=int(row["bytes"])), ("bandwidth",)),
    "gemm_fp32": (_product("float32"), ("single",)),
    "attention": (_attention, ("attention", "attention_passes")),
}


def read(folder: Path, table: str) -> Iterator[Timing]:
    with (folder / f"{table}.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            work, seconds = TABLES[table][0](row), float(row["us"]) / 1e6
            is_kept_back = zlib.crc32(f"{work.flops} {work.bytes}".encode()) % KEPT_BACK == 0
            is_long = int(row["seq"]) >= LONG_ROW if "seq" in row else seconds > LONG_SECONDS
            yield Timing(row["card"], work, seconds, is_kept_back, is_long)


def _device(card: str, fitted: Fitted) -> Device:
    return replace(DEVICES[card], prices=prices_of(card, DEVICES[card].family, fitted))


def ratios(timings: Sequence[Timing], fitted: Fitted) -> np.ndarray:
    """Return each predicted time over the real one."""
    devices = {card: _device(card, fitted) for card in {timing.card for timing in timings}}
    return np.array([kernel_seconds(timing.work, devices[timing.card]) / timing.seconds for timing in timings])


def _fit_card(card: str, timings: Sequence[Timing], names: Sequence[str], fitted: Fitted) -> dict[str, float]:
    weights = np.array([1 if timing.is_long else SHORT_WEIGHT for timing in timings])

    def errors(logs: np.ndarray) -> np.ndarray:
        tried = {**fitted.get(card, {}), **dict(zip(names, np.exp(logs)))}
        return weights * np.log(ratios(timings, {**fitted, card: tried}))

    start, *bounds = np.log([RANGES[name] for name in names]).T
    found = least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=TYPICAL_ERROR)
    return {name: float(f"{value:.3g}") for name, value in zip(names, np.exp(found.x))}


def fit(tables: dict[str, list[Timing]]) -> Fitted:
    fitted: dict[str, dict[str, float]] = {}
    for table, timings in tables.items():
        for card in sorted({timing.card for timing in timings}):
            own = [timing for timing in timings if timing.card == card and not timing.is_kept_back]
            if own and (names := [name for name in TABLES[table][1] if name not in fitted.get(card, {})]):
                fitted[card] = fitted.get(card, {}) | _fit_card(card, own, names, fitted)
    return fitted


def measure(settings: Settings) -> list[Row]:
    folder = settings.measurements
    assert folder
    if not (tables := {name: list(read(folder, name)) for name in TABLES if (folder / f"{name}.csv").exists()}):
        raise FileNotFoundError(f"{folder} has none of {', '.join(f'{name}.csv' for name in TABLES)}")
    fitted = fit(tables)
    print("FITTED: Fitted = {", *(f"    {card!r}: {own}," for card, own in sorted(fitted.items())), "}", sep="\n")
    products, attention = tables.get("gemm_bf16", []), tables.get("attention", [])
    groups = {
        "bf16 products of over 100 us": [timing for timing in products if timing.is_long],
        "all bf16 products": products,
        "fp32 products": tables.get("gemm_fp32", []),
        "causal attention, from 2,048 tokens": [
            timing for timing in attention if timing.is_long and timing.work.unit is Unit.CAUSAL_ATTENTION
        ],
        "kernels bound by memory": tables.get("elementwise", []),
    }
    rows = []
    for name, timings in groups.items():
        if kept_back := [timing for timing in timings if timing.is_kept_back]:
            median, high = np.percentile(abs(ratios(kept_back, fitted) - 1), [50, 90])
            rows.append({"name": name, "timings": len(kept_back), "median": float(median), "high": float(high)})
    return rows


def table(rows: Sequence[Row]) -> str:
    columns: Columns = {
        "timings": ("timings", "{:,}".format),
        "median": ("median error", percent),
        "high": ("90th percentile", percent),
    }
    return table_of(rows, "kernels", columns)


SUITE = Suite("the cost model beside published timings of kernels", measure, table, needs_measurements=True)
