"""The report of the latest step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remat.reporting.report import Report

_describe: "Callable[[], Report | None] | None" = None


def publish(describe: "Callable[[], Report | None] | None") -> None:
    """Says where the next report comes from. It is made only if somebody asks."""
    global _describe
    _describe = describe


@contextmanager
def undisturbed() -> Iterator[None]:
    """What is planned inside does not count as the latest step."""
    before = _describe
    try:
        yield
    finally:
        publish(before)


def describe() -> "Report | None":
    return _describe() if _describe else None
