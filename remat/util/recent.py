"""A cache that belongs to one object, and is freed and pickled with it. `functools.lru_cache` is neither."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")


class Recent(Generic[Key, Result]):
    def __init__(self, most: int) -> None:
        self._most, self._results = most, OrderedDict[Key, Result]()

    def get(self, key: Key, make: Callable[[], Result]) -> Result:
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        result = self._results[key] = make()
        if len(self._results) > self._most:
            self._results.popitem(last=False)
        return result

    def clear(self) -> None:
        self._results.clear()
