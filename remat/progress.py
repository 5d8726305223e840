"""Tells someone at a terminal what a long compilation is doing."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

from remat.reporting.text import plain

QUIET_SECONDS = 3.0  # of compiling, in all, before anything is shown


class Progress:
    """Of the graphs that share a budget. It writes to standard error, and only on the first rank."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._seconds = enabled, 0.0
        self._spinner, self._name = Spinner("dots"), ""
        self._result: str | None = None

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        console = Console(stderr=True)
        if not (self._enabled and console.is_terminal) or (dist.is_initialized() and dist.get_rank()):
            yield
            return
        self._name, self._result, start = name, None, time.monotonic()
        live = Live(self._spinner, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
        timer = threading.Timer(max(QUIET_SECONDS - self._seconds, 0), live.start, [True])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self._seconds += time.monotonic() - start
            was_shown = live.is_started
            live.stop()
        if was_shown and self._result:
            console.print(plain(f"remat: {self._result}"), soft_wrap=True)

    def phase(self, doing: str) -> None:
        self._spinner.update(text=plain(f"remat: {doing} {self._name}"))

    def planned(self, line: str) -> None:
        self._result = line
