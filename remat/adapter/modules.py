"""Changes to an `nn.Module`, and facts about one, for which it has no public method."""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# torch.compile, torch's activation checkpointing and FSDP1 give these names to the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if name in WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def undo_compile(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def remove_forward_hooks(module: nn.Module, named: str) -> None:
    """Remove the forward hooks whose names start with `named`. The public way needs their handles, which are lost."""
    for key, hook in list(module._forward_hooks.items()):
        if getattr(hook, "__name__", "").startswith(named):
            del module._forward_hooks[key]


@contextmanager
def without_forward_hooks(found: Iterable[nn.Module], is_left_out: Callable[[Any], bool]) -> Iterator[None]:
    """Leave some forward hooks out for a while. Afterwards they are back in their order, and their handles work."""
    before = {module: module._forward_hooks for module in found if module._forward_hooks}
    for module, hooks in before.items():
        module._forward_hooks = OrderedDict(item for item in hooks.items() if not is_left_out(item[1]))
    try:
        yield
    finally:
        for module, hooks in before.items():
            module._forward_hooks = hooks


def tensors_in_forwards() -> list[torch.Tensor]:
    """Return the tensors in the local variables of all that runs inside the outermost call of a module.

    It looks into two levels of plain containers, since other objects may be large or refer to themselves.
    """
    calls = (nn.Module._call_impl.__code__, nn.Module._wrapped_call_impl.__code__)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    outermost = max((number for number, frame in enumerate(frames) if frame.f_code in calls), default=0)
    # Reading a frame's variables makes it hold their present values until it returns, which remat's own must not do.
    forwards = (frame for frame in frames[:outermost] if not frame.f_globals.get("__name__", "").startswith("remat."))
    values = [value for frame in forwards for value in frame.f_locals.values()]
    for _ in range(2):
        values = [item for value in values for item in _contents(value)]
    return [value for value in values if issubclass(type(value), torch.Tensor)]


def _contents(value: Any) -> Iterable[Any]:
    kind = type(value)
    return value.values() if issubclass(kind, dict) else value if issubclass(kind, list | tuple) else (value,)
