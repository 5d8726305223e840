"""The searches of large graphs are kept on disk, so that a restart, another rank or a second question skips them."""

from collections.abc import Callable

import numpy as np
import scipy

from remat.util.store import Store

Schedules = list[np.ndarray]

# Only torch knows where its caches are, so importing `remat.compiler.program` sets this. Without torch nothing is kept.
find_store: Callable[[], Store | None] = lambda: None  # noqa: E731


def stored(question: object, search: Callable[[], Schedules]) -> Schedules:
    """Return the result of `search`, from disk if it is there. The `repr` of `question` has all that it depends on."""
    if not (store := find_store()):
        return search()
    return store.result("search", repr((question, np.__version__, scipy.__version__)), search, _dump, _load)


def _dump(schedules: Schedules) -> bytes:
    return b"".join(schedule.astype("<u4").tobytes() for schedule in schedules)


def _load(content: bytes) -> Schedules:
    """Split the bytes into schedules. Task 0 starts every schedule, and is nowhere else in one."""
    tasks = np.frombuffer(content, "<u4").astype(np.int64)
    before, *schedules = np.split(tasks, np.flatnonzero(tasks == 0))
    if len(before):
        raise ValueError("it does not start with a schedule")
    return schedules
