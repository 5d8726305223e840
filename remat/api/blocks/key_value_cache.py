"""Stops a transformers model from filling its cache of keys and values in training, as its own checkpointing does.

Each block writes to that cache by its own index, so with the cache no two blocks could share a graph.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from remat.api.blocks.arguments import Arguments

FIELDS = ("cache", "past_key_values")  # A model's output has the cache under one of these names.


class _NoCache:
    """A stand-in for the cache in a model's output. A later call would silently take `None` for an empty cache."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "a model that remat has compiled keeps no cache of keys and values while gradients are enabled, unless it "
            "is called with use_cache=True."
        )

    def __repr__(self) -> str:
        return "<no cache>"


def call_without_default_cache(run: Callable[[Arguments], Any], module: nn.Module, arguments: Arguments) -> Any:
    """Call `run` with `use_cache=False` if gradients are enabled and the cache is on only by default.

    A call that asks for a cache, or brings one, is left as it is.
    """
    is_default = getattr(getattr(module, "config", None), "use_cache", False) is True and torch.is_grad_enabled()
    if not is_default or arguments.kwargs.get("use_cache") is not None or arguments.have_a_cache:
        return run(arguments)
    if "use_cache" not in _parameters(type(module).forward)[1 + len(arguments.args) :]:
        return run(arguments)
    result = run(Arguments(arguments.args, arguments.kwargs | {"use_cache": False}))
    fields = getattr(result, "__dataclass_fields__", ())
    for name in (name for name in FIELDS if name in fields and getattr(result, name) is None):
        vars(result)[name] = _NoCache()
    return result


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)
