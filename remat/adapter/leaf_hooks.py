"""Keeps a parameter's hooks from running when a compiled backward gives it no gradient.

In eager the backward would never reach that parameter. Here it does, and autograd calls the hooks even for None. torch
has no public way to reach a tensor's hooks.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import Node

from remat.adapter.autograd import at_end_of_backward, hooks_of, leaf_of


@dataclass
class _OnlyIf:
    hook: Callable[[Any], Any]
    holds: Callable[[Any], bool]

    def __call__(self, argument: Any) -> Any:
        return self.hook(argument) if self.holds(argument) else None


def skip_hooks_without_a_gradient(node: Node | None) -> None:
    """If this node sets a leaf's `.grad`, skip the leaf's hooks in the running backward unless a gradient arrives.

    Another node may still give the leaf a gradient.
    """
    if node is None or (leaf := leaf_of(node)) is None or not (leaf._backward_hooks or hooks_of(leaf)):
        return
    tables = [leaf._backward_hooks or {}, hooks_of(leaf) or {}]
    if any(isinstance(hook, _OnlyIf) for table in tables for hook in table.values()):
        return
    has_arrived = False

    def note(gradients: Sequence[torch.Tensor | None]) -> None:
        nonlocal has_arrived
        has_arrived = gradients[0] is not None

    handle = node.register_prehook(note)
    for table, holds in zip(tables, (lambda gradient: gradient is not None, lambda _: has_arrived)):
        table.update({key: _OnlyIf(hook, holds) for key, hook in table.items()})

    def restore() -> None:
        handle.remove()
        for table in tables:
            table.update({key: hook.hook for key, hook in table.items() if isinstance(hook, _OnlyIf)})

    def callback() -> None:
        finalizer()

    # A backward that fails drops its callbacks without calling them, and that also restores the hooks.
    finalizer = weakref.finalize(callback, restore)
    at_end_of_backward(callback)
