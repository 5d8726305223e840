"""Replaces a module's `forward`, so that remat runs its calls.

The module's hooks stay outside the new `forward`, and the module's copies and pickles run as the module did before.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
from torch import nn

from remat.adapter import dynamo

RUNNER, EARLIER = "_remat_runner", "_remat_earlier_forwards"


class ForwardReplacer:
    """Runs the calls of the forwards that it has replaced.

    While `inlines` is true, Dynamo traces a module's own forward instead when it meets a replaced one.
    """

    inlines = True

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def undisturbed(self) -> AbstractContextManager[None]:
        """Return a context whose calls leave no mark on how later calls are compiled."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Callable[..., None], tuple[()]]:
        return type(None), ()


def take_forward(module: nn.Module, runner: ForwardReplacer) -> None:
    """Have `runner` run the calls of a module's `forward` from now on."""
    attributes = vars(module)
    if not hasattr(module.forward, RUNNER):  # `functools.wraps` passes this mark on to a wrapper.
        # Another library may have replaced one of remat's forwards, or wrapped it, and there is no telling which.
        attributes[EARLIER] = (*attributes.get(EARLIER, ()), attributes.get("forward"))
        attributes["forward"] = MethodType(_forward_like(module.forward, len(attributes[EARLIER]) - 1), module)
    attributes[RUNNER] = runner


def release_forward(module: nn.Module) -> None:
    """Have a replaced forward only pass its calls on. It stays in place, since other libraries may have wrapped it."""
    if RUNNER in vars(module):
        vars(module)[RUNNER] = None


def replacers_in(modules: Iterable[nn.Module]) -> set[ForwardReplacer]:
    return {replacer for module in modules if (replacer := vars(module).get(RUNNER))}


def own_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run the forward that the module had before remat replaced it."""
    return _call_earlier(self, -1, args, kwargs)


def earlier_forward(module: nn.Module) -> Callable[..., Any]:
    return getattr(module, EARLIER)[-1] or MethodType(type(module).forward, module)


def _call_earlier(module: nn.Module, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    earlier = getattr(module, EARLIER)[index]
    return type(module).forward(module, *args, **kwargs) if earlier is None else earlier(*args, **kwargs)


def _forward_like(own: Callable[..., Any], index: int) -> Callable[..., Any]:
    """Return a replacement for `own` with the same signature, which Trainer reads to choose the dataset's columns."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        runner = getattr(self, RUNNER)
        is_outermost = index == len(getattr(self, EARLIER)) - 1
        if runner is None or not is_outermost or (torch.compiler.is_dynamo_compiling() and runner.inlines):
            return _call_earlier(self, index, args, kwargs)
        return _run(runner, self, args, kwargs)

    # Under a loop that Dynamo has given up on, it would otherwise compile this function and trace the block into it.
    dynamo.never_compile_alone(forward)
    vars(forward)[RUNNER] = True
    return functools.update_wrapper(forward, getattr(own, "__func__", own), ("__doc__",), ())


@dynamo.untraced
def _run(runner: ForwardReplacer, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return runner.run(module, args, kwargs)
