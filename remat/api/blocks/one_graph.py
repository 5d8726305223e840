"""Runs a module's forward as one graph, or remembers why Dynamo cannot."""

import logging
from collections.abc import Callable, Iterable
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
from torch import nn

from remat.adapter import dynamo
from remat.api.blocks.arguments import Arguments
from remat.api.blocks.forwards import own_forward

log = logging.getLogger("remat")


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return own_forward(self, *args, **kwargs)


class OneGraph:
    """The compiled forward of one module, or of all the blocks of one kind."""

    def __init__(self, like: nn.Module, compile_: Callable[..., Any]) -> None:
        # Dynamo keeps its graphs, its recompile limit and the sizes that it has seen with a function's code object, so
        # each instance gets its own copy of the code.
        self.name = type(like).__name__
        code = _forward.__code__.replace(co_name=self.name, co_qualname=self.name)
        self._compiled = compile_(FunctionType(code, globals()))
        self._breaks: dict[bool, dynamo.GraphBreak] = {}  # The key is whether gradients were enabled.

    def call(self, module: nn.Module, arguments: Arguments, otherwise: Callable[[], Any]) -> Any:
        if (has_gradients := torch.is_grad_enabled()) in self._breaks:
            return otherwise()
        try:
            return dynamo.call_as_one_graph(self._compiled, module, *arguments.args, **arguments.kwargs)
        except dynamo.GraphBreak as found:
            self._breaks[has_gradients] = found.with_traceback(None)
            log.info("%s is not compiled as one graph. Dynamo's reason:\n%s", self.name, found.reason)
        try:
            return otherwise()
        except Exception:  # Dynamo also stops at a mistake in the inputs, which says nothing of the next call.
            del self._breaks[has_gradients]
            raise

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """Return the module's name and Dynamo's reason, if Dynamo could not trace it as one graph for training."""
        return (self.name, self._breaks[True].reason) if True in self._breaks else None

    def breaks_in(self, modules: Iterable[nn.Module]) -> bool:
        """Return whether the graph break that stopped the latest call is inside the forward of one of `modules`."""
        codes = [getattr(unwrap(type(module).forward), "__code__", None) for module in modules]
        lines = {(code.co_filename, line) for code in codes if code for *_, line in code.co_lines()}
        return any((frame.filename, frame.lineno) in lines for frame in self._breaks[torch.is_grad_enabled()].stack)
