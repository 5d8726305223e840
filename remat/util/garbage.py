"""Less garbage collection while a model is compiled or analysed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_PER_COLLECTION = 100_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A large model's graphs are millions of objects that stay alive, which Python would scan again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], OBJECTS_PER_COLLECTION))  # 0 turns collection off
    try:
        yield
    finally:
        gc.set_threshold(*usual)
