"""Formats sizes and times for people to read."""

import math

UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def size_text(size: float, round_up: bool = False) -> str:
    """Return a size with about three digits. If it is rounded up, the text is a budget no smaller than `size`."""
    for unit, scale in UNITS:
        if size >= scale:
            grain = 1 if size >= 100 * scale else 10 if size >= 10 * scale else 100
            return f"{(math.ceil if round_up else round)(size * grain / scale) / grain:g} {unit}"
    return f"{math.ceil(size)} B"


def peak_text(size: float) -> str:
    """Return a peak rounded up, so that it reads the same in every report and can be given as a budget."""
    return size_text(size, round_up=True)


def seconds_text(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{float(f'{seconds / scale:.3g}'):g} {unit}"
