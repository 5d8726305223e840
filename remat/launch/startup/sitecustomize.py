"""Adds `RematCallback` to each Trainer of a process that `remat run` has started.

Every Python under the command imports this as it starts, so it imports neither remat nor transformers until a trainer
is made.
"""

from __future__ import annotations

import atexit
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import os
import sys
import tempfile
from typing import Any

OPTIONS, FIRST_PROCESS, RECEIPT = "REMAT_RUN_OPTIONS", "REMAT_RUN_PID", "REMAT_RUN_RECEIPT"


class _TrainerFinder:
    """An import hook that patches Trainer as soon as its module has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "transformers.trainer":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others))
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            module.Trainer.__init__ = _with_the_callback(module.Trainer.__init__)

        spec.loader.exec_module = execute_and_patch
        return spec


def _with_the_callback(initialize: Any) -> Any:
    options = json.loads(os.environ[OPTIONS])

    @functools.wraps(initialize)
    def with_the_callback(*args: Any, **kwargs: Any) -> None:
        from remat.trainer import RematCallback

        if os.path.exists(receipt := os.environ.get(RECEIPT, "")):
            os.truncate(receipt, 1)
        bound = inspect.signature(initialize).bind(*args, **kwargs)
        given = list(bound.arguments.get("callbacks") or ())
        if any(callback is RematCallback or isinstance(callback, RematCallback) for callback in given):
            print("remat: this trainer has a RematCallback of its own, whose options hold.", file=sys.stderr)
        else:
            bound.arguments["callbacks"] = [RematCallback(**options), *given]
        initialize(*bound.args, **bound.kwargs)

    return with_the_callback


def _warn_at_exit_unless_a_trainer_is_made() -> None:
    """Warn at exit if no process has made a Trainer.

    A launcher's trainers are in other processes, so each tells this one by making a file grow.
    """
    descriptor, path = tempfile.mkstemp(prefix="remat-run-")
    os.environ[RECEIPT], process = path, os.getpid()

    @atexit.register
    def warn() -> None:
        if os.getpid() == process:
            os.unlink(path)
            if not os.fstat(descriptor).st_size:
                print("remat: the command made no Trainer on this machine, so remat did nothing.", file=sys.stderr)


def _run_the_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, if it has one, since this file comes before it on the path."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if OPTIONS in os.environ:
        sys.meta_path.insert(0, _TrainerFinder())
    if os.environ.get(FIRST_PROCESS) == str(os.getpid()):
        _warn_at_exit_unless_a_trainer_is_made()
    _run_the_hidden_sitecustomize()
