import gc
import logging
import re
import subprocess
import sys
import uuid
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests import emulator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The emulator changes the whole process, so it is loaded only into one that runs nothing but `gpu` tests.
    if re.fullmatch(r"gpu( and .*)?", config.option.markexpr) and emulator.native.is_possible():
        emulator.install()
        # Its CUDA kernels need a real card. Where it sees none, it uses its kernels in torch's own ops.
        with mock.patch("torch.cuda.is_available", return_value=False):
            import bitsandbytes  # noqa: F401
    import torch

    torch.set_num_threads(1)
    gc.set_threshold(20_000)  # tracing makes so many objects that the default spends a tenth of the time collecting
    # pytest gives a handler to each logger that does not propagate, and with one torch writes out every graph.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_graphs(monkeypatch):
    """No test restarts from another's graphs, which may have been made with parts of remat replaced."""
    from remat.compiler import cache, passes

    digest, test = cache._digest, uuid.uuid4()
    monkeypatch.setattr(cache, "_digest", lambda value: digest((test, value)))
    monkeypatch.setattr(passes, "LINTS", True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    yield
    if emulator.state.installed:
        assert emulator.take_faults() == []


def pytest_pyfunc_call(pyfuncitem):
    """A `gpu` test among others gets a process of its own if it needs the emulator."""
    import torch

    if not pyfuncitem.get_closest_marker("gpu") or emulator.state.installed:
        return None
    if emulator.native.is_possible():
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", pyfuncitem.nodeid]
        assert subprocess.run(command, cwd=pyfuncitem.config.rootpath).returncode == 0
        return True
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or a CPU build of torch on Linux for the emulator")
    if pyfuncitem.get_closest_marker("emulated"):
        pytest.skip("needs the emulator's own controls")
    return None
