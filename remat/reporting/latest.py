"""The report of the latest step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from remat.errors import RematError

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


def report() -> "Report":
    """The plan of the latest training step: its peak, its cost, and what is saved and recomputed."""
    latest = _describe() if _describe else None
    if latest is None:
        raise RematError(
            "remat has not planned a training graph. torch.compile works at the first call, so run a step first, with "
            "gradients enabled. If you have: model.compile() compiles nothing for torch's own containers, such as "
            "nn.Sequential; use torch.compile(model, backend='remat') and call what it returns."
        )
    return latest
