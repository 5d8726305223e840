import gc
import logging
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

from tests import emulator, nullgpu

# A machine with a GPU may have only torch and transformers. A test that needs one of these is skipped there.
OPTIONAL = ("accelerate", "bitsandbytes", "datasets", "hypothesis", "lightning", "matplotlib", "peft", "torchao", "trl")

with suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_configure(config):
    # A stand-in changes the whole process, so it is loaded only into one that runs nothing but `gpu` tests.
    is_for_a_gpu = re.fullmatch(r"gpu( and .*)?", config.option.markexpr)
    if is_for_a_gpu and nullgpu.native.is_possible():
        nullgpu.install()
    elif is_for_a_gpu and emulator.native.is_possible():
        emulator.install()
        # The CUDA kernels of bitsandbytes need a real card. If it sees none, it uses those written in torch's own ops.
        with mock.patch("torch.cuda.is_available", return_value=False), suppress(ModuleNotFoundError):
            import bitsandbytes  # noqa: F401
    import torch

    if "remat" not in torch.compiler.list_backends():  # The checkout is not installed.
        from remat.backend import compile_graph

        torch._dynamo.register_backend(compile_graph, "remat")
    torch.set_num_threads(1)
    # Tracing makes so many objects that with the default a tenth of the time goes to collecting garbage.
    gc.set_threshold(20_000)
    # pytest gives a handler to each logger that does not propagate, and with one torch writes out every graph.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_graphs(monkeypatch):
    """Keep each test from reusing another's cached graphs, which may have been made with parts of remat replaced."""
    from remat.compiler import cache, passes

    digest, test = cache._digest, uuid.uuid4()
    monkeypatch.setattr(cache, "_digest", lambda value: digest((test, value)))
    monkeypatch.setattr(passes, "LINTS", True)


@contextmanager
def skipped_without_its_libraries():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        missing = getattr(error.__cause__ if isinstance(error, pytest.Collector.CollectError) else error, "name", None)
        if missing not in OPTIONAL:
            raise
        pytest.skip(f"needs {missing}", allow_module_level=True)


class Module(pytest.Module):
    def collect(self):
        with skipped_without_its_libraries():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def why_it_cannot_run(item):
    """Return the reason why a `gpu` test cannot run here, or None if it can.

    A CPU build of torch gets the emulator, and a CUDA build with no driver gets the null GPU.
    """
    import torch

    marks = {mark.name for mark in item.iter_markers()}
    if emulator.native.is_possible():
        return "needs a CUDA build of torch" if marks & {"cuda_build", "null_gpu"} else None
    if nullgpu.native.is_possible():
        return (
            None if marks & {"without_values", "cuda_build", "null_gpu"} else "needs values, and the null GPU has none"
        )
    if not torch.cuda.is_available():
        return "needs a GPU, or Linux for a stand-in"
    return "needs a stand-in's own controls" if marks & {"emulated", "null_gpu"} else None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_it_cannot_run(item)):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipped_without_its_libraries():
        yield
    if emulator.state.installed:
        assert emulator.take_faults() == []


def pytest_pyfunc_call(pyfuncitem):
    """Run a `gpu` test in a process of its own, if it needs a stand-in that this process has not loaded."""
    is_missing = any(each.native.is_possible() and not each.state.installed for each in (emulator, nullgpu))
    if not (pyfuncitem.get_closest_marker("gpu") and is_missing):
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", pyfuncitem.nodeid]
    assert subprocess.run(command, cwd=pyfuncitem.config.rootpath).returncode == 0
    return True
