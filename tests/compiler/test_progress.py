import io
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from remat.compiler import progress
from tests.support import compiled


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, seconds=0, **options):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
    model = type("[red]Odd\x1b[2J", (nn.Linear,), {"forward": lambda self, x: (x @ self.weight).sin().sum()})(4, 4)
    compiled(model, **options)(torch.randn(2, 4))
    return stream.getvalue()


def test_a_terminal_gets_the_phase_and_then_the_plans_line_with_names_as_text(monkeypatch, capsys):
    text = shown(monkeypatch, Terminal())
    assert any(f"remat: {phase} [red]Odd" in text for phase in ("tracing", "planning", "compiling"))
    assert "peak" in text.splitlines()[-1] and "\x1b[2J" not in text
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("case", ["a file", "a short wait", "turned off", "another rank"])
def test_nothing_is_shown(monkeypatch, case):
    if case == "another rank":
        monkeypatch.setattr(progress, "dist", type(dist)("dist"))
        vars(progress.dist).update(is_initialized=lambda: True, get_rank=lambda: 1)
    stream = io.StringIO() if case == "a file" else Terminal()
    assert shown(monkeypatch, stream, 600 * (case == "a short wait"), progress=case != "turned off") == ""
