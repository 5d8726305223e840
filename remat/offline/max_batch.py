"""Finds the largest batch that fits, in few tries: each one traces the model."""

from collections.abc import Callable

LARGEST = 2**24
MOST_GUESSES = 6  # after these, the search halves its range


def largest_batch(spare_bytes: Callable[[int], int], start: int) -> int:
    """The largest batch with bytes to spare, or 0. Memory is close to linear in the batch, so it follows secants."""
    fits, too_large = 0, LARGEST + 1
    tried: list[tuple[int, int]] = []
    batch = min(start, LARGEST)
    while too_large - fits > 1:
        tried.append((batch, spare_bytes(batch)))
        fits, too_large = (batch, too_large) if tried[-1][1] >= 0 else (fits, batch)
        guess = _secant(tried) if len(tried) <= MOST_GUESSES else None
        if guess is None:
            guess = 2 * fits if too_large > LARGEST else (fits + too_large) // 2
        batch = min(max(guess, fits + 1), too_large - 1)
    return fits


def _secant(tried: list[tuple[int, int]]) -> int | None:
    if len(tried) < 2:
        return None
    (before, spare_before), (batch, spare) = tried[-2:]
    bytes_for_each = (spare_before - spare) / (batch - before)
    return int(batch + spare / bytes_for_each) if bytes_for_each > 0 else None
