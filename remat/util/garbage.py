"""Makes garbage collection rarer while a model is compiled or analysed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_PER_COLLECTION = 100_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Collect garbage less often inside.

    A large model's graphs are millions of objects that stay alive, which Python would scan again and again.
    """
    usual = gc.get_threshold()
    # A threshold of 0 means that collection is off, so it is kept.
    gc.set_threshold(usual[0] and max(usual[0], OBJECTS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
