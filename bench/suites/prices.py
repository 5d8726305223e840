"""Fits each card's prices to real timings, and scores them on rows that were kept back.

    python -m bench.suites.prices FOLDER

docs/cost-model.md describes the folder's tables. This prints the errors, and then `FITTED` for prices.py.
"""

import argparse
import csv
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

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


def print_errors(title: str, timings: Sequence[Timing], fitted: Fitted) -> None:
    kept_back = [timing for timing in timings if timing.is_kept_back]
    cards = {card: [t for t in kept_back if t.card == card] for card in sorted({t.card for t in kept_back})}
    for card, rows in {"all": kept_back, **cards}.items() if kept_back else ():
        middle, high = np.percentile(abs((found := ratios(rows, fitted)) - 1), [50, 90])
        figures = f"median error {middle:.1%}, 90th percentile {high:.1%}, predicted over real {np.median(found):.2f}"
        print(f"{title}, {card}: {len(rows)} rows, {figures}")


def print_heads(fitted: Fitted, width: int = 4096, vocabulary: int = 128256, whole: int = 32768) -> None:
    """A frozen head makes its logits and the gradient of its input, in two products."""
    for card in ("a100", "h100"):
        device, both = _device(card, fitted), ((vocabulary, width), (width, vocabulary))
        each = {
            rows: sum(kernel_seconds(product(rows, *sides), device) for sides in both) / rows
            for rows in (64, 128, 256, 512, whole)
        }
        untiled = each.pop(whole)
        print(f"a frozen head on {card}:", ", ".join(f"{n} rows {time / untiled:.2f}" for n, time in each.items()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(argv).folder
    if not (tables := {name: list(read(folder, name)) for name in TABLES if (folder / f"{name}.csv").exists()}):
        parser.error(f"{folder} has none of {', '.join(f'{name}.csv' for name in TABLES)}")
    fitted = fit(tables)
    for name, timings in tables.items():
        print_errors(f"{name}, long", [timing for timing in timings if timing.is_long], fitted)
        print_errors(f"{name}, any length", timings, fitted)
    causal = [t for t in tables.get("attention", ()) if t.is_long and t.work.unit is Unit.CAUSAL_ATTENTION]
    print_errors("causal attention, long", causal, fitted)
    print_heads(fitted)
    print("FITTED: Fitted = {", *(f"    {card!r}: {own}," for card, own in sorted(fitted.items())), "}", sep="\n")


if __name__ == "__main__":
    main()
