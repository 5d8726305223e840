"""Finds the largest batch or row that fits. It makes few tries, since each one traces the model."""

from collections.abc import Callable

LARGEST = 2**24
MOST_GUESSES = 7  # After this many tries, the search steps away from its last try, twice as far each time.
FIRST_STEP = 1 / 256  # The first of those steps is this share of the size.


def largest(spare_bytes: Callable[[int], int], start: int, most: int = LARGEST, tolerance: float = 0) -> int:
    """Return the largest size with bytes to spare, or 0.

    Memory is close to linear in the size, so the search follows secants. An allocator's slack makes that line jagged,
    so if secants have not found the edge, a size within `tolerance` of it will do.
    """
    fits, too_large, step = 0, most + 1, 0
    tried: list[tuple[int, int]] = []
    size = min(start, most)
    while too_large - fits > 1 and not (len(tried) > MOST_GUESSES and too_large <= fits * (1 + tolerance)):
        tried.append((size, spare_bytes(size)))
        fits, too_large = (size, too_large) if tried[-1][1] >= 0 else (fits, size)
        middle = 2 * fits if too_large > most else (fits + too_large) // 2
        if len(tried) > MOST_GUESSES:
            step = 2 * step or max(int(FIRST_STEP * size), 1)
            guess = min(size + step, middle) if size == fits else max(size - step, middle)
        else:
            guess = middle if (secant := _secant(tried)) is None else secant
        size = min(max(guess, fits + 1), too_large - 1)
    return fits


def _secant(tried: list[tuple[int, int]]) -> int | None:
    if len(tried) < 2:
        return None
    (before, spare_before), (size, spare) = tried[-2:]
    bytes_for_each = (spare_before - spare) / (size - before)
    return int(size + spare / bytes_for_each) if bytes_for_each > 0 else None
