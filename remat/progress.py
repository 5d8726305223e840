"""Tells someone at a terminal what a long compilation is doing."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

QUIET_SECONDS = 3.0  # of compiling, in all, before anything is shown


class Progress:
    """Of the graphs that share a budget. It writes to standard error, and only on the first rank."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._seconds = enabled, 0.0
        self.phase = ""  # what is being done to the graph
        self.result = ""  # a line that stays on the screen, if anything was shown

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        if not (self._enabled and sys.stderr and sys.stderr.isatty()) or (dist.is_initialized() and dist.get_rank()):
            yield
            return
        from rich.console import Console
        from rich.live import Live

        from remat.reporting.text import plain

        console, start, self.result = Console(stderr=True), time.monotonic(), ""
        live = Live(
            get_renderable=lambda: plain(f"remat: {self.phase} {name} ({time.monotonic() - start:.0f} s)"),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        timer = threading.Timer(max(QUIET_SECONDS - self._seconds, 0), live.start, [True])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self._seconds, was_shown = self._seconds + time.monotonic() - start, live.is_started
            live.stop()
        if was_shown and self.result:
            console.print(plain(f"remat: {self.result}"), soft_wrap=True)
