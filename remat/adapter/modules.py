"""Changes to an `nn.Module` for which it has no public method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Call = Callable[..., Any]


def plain_call(module: nn.Module) -> Call:
    """Its forward with its hooks, which is what `module.compile` compiles."""
    return module._call_impl


def replace_call(module: nn.Module, call: Call | None) -> None:
    """As `module.compile` does, so copies and pickles of the module are as they were."""
    module._compiled_call_impl = call


@contextmanager
def call_replaced(module: nn.Module, call: Call) -> Iterator[None]:
    before = module._compiled_call_impl
    replace_call(module, call)
    try:
        yield
    finally:
        replace_call(module, before)


def remove_forward_hooks(module: nn.Module, named: str) -> None:
    """Those whose names start so, for which the handles are lost."""
    for key, hook in list(module._forward_hooks.items()):
        if getattr(hook, "__name__", "").startswith(named):
            del module._forward_hooks[key]
