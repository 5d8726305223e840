"""Tells someone at a terminal what a long compilation is doing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch.distributed as dist

QUIET_SECONDS = 3.0  # Nothing is shown until compiling has taken this long in all.


class Progress:
    """The progress line of the graphs that share a budget. It goes to standard error, and only on the first rank."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._seconds = enabled, 0.0
        self.phase = ""  # This says what is being done to the graph.
        # This returns a line that stays on the screen afterwards, if any progress was shown.
        self.result: Callable[[], str] | None = None

    @contextmanager
    def compiling(self, name: str, phase: str) -> Iterator[None]:
        self.phase = phase
        is_wanted = (
            self._enabled and sys.stderr and sys.stderr.isatty() and not (dist.is_initialized() and dist.get_rank())
        )
        try:
            with self._shown(name) if is_wanted else nullcontext():
                yield
        finally:
            self.result = None  # The callable would keep the graph alive.

    @contextmanager
    def _shown(self, name: str) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live

        from remat.reporting.text import plain

        console, start = Console(stderr=True), time.monotonic()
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
            console.print(plain(f"remat: {self.result()}"), soft_wrap=True)
