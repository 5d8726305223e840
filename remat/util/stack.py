"""Makes room on the interpreter's stack.

CPython keeps frames in 16 KiB chunks, and unmaps a chunk as soon as its first frame returns. A hot loop whose calls
cross into a new chunk pays two system calls and a page fault for each, which can double the time of planning.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def with_stack_space(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return work(*args, **kwargs)


# Chunks double until the frame fits, so a frame just over 512 KiB leaves as much again for the calls below it.
with_stack_space.__code__ = with_stack_space.__code__.replace(co_stacksize=2**16)
