"""Holds the source of the latest step's report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remat.reporting.report import Report

_describe: "Callable[[], Report | None] | None" = None


def publish(describe: "Callable[[], Report | None] | None") -> None:
    """Set the function that makes the latest step's report. It is called only if somebody asks for one."""
    global _describe
    _describe = describe


@contextmanager
def undisturbed() -> Iterator[None]:
    """Put the report's source back afterwards, so that nothing planned inside counts as the latest step."""
    before = _describe
    try:
        yield
    finally:
        publish(before)


def describe() -> "Report | None":
    return _describe() if _describe else None
