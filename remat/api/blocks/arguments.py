"""The arguments of one call of a module."""

from collections.abc import Callable
from functools import cached_property
from numbers import Number
from typing import Any

import torch

from remat.adapter.isolation import tree_map_only
from remat.adapter.lazy_tensor import version_of
from remat.adapter.ops import tree_leaves

PLAIN = (torch.Tensor, Number, str, type(None), torch.dtype, torch.device)


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._leaves = tree_leaves((args, kwargs))

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        """Return the tensors among the arguments in their order, except that the first one of floats comes first."""
        found = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        first = next((index for index, tensor in enumerate(found) if tensor.is_floating_point()), 0)
        return [*found[first : first + 1], *found[:first], *found[first + 1 :]]

    @property
    def hidden_state(self) -> torch.Tensor | None:
        """Return the first tensor of floats, which a block is assumed to take from the block before it."""
        return next((tensor for tensor in self.tensors[:1] if tensor.is_floating_point()), None)

    @property
    def lengths(self) -> set[int]:
        """Return the number of tokens in each tensor of floats that is shaped like a sequence, or a batch of them."""
        return {t.shape[-2] for t in self.tensors if t.is_floating_point() and t.ndim in (2, 3) and not t.is_nested}

    @property
    def are_plain(self) -> bool:
        """Return whether all the arguments are tensors, numbers and the like, which have no hidden state."""
        return all(isinstance(leaf, PLAIN) for leaf in self._leaves)

    @property
    def have_a_cache(self) -> bool:
        """Return whether one of the arguments is transformers' cache of keys and values."""
        return any(hasattr(leaf, "get_seq_length") for leaf in self._leaves)

    def watched(self) -> Callable[[], bool]:
        """Return a function that tells whether the arguments' containers and tensors are still as they are now."""

        def state() -> object:
            return list(map(id, tree_leaves((self.args, self.kwargs)))), list(map(version_of, self.tensors))

        before = state()
        return lambda: state() == before

    def with_hidden_state(self, new: torch.Tensor) -> "Arguments":
        return self._mapped(lambda tensor: new if tensor is self.hidden_state else tensor)

    def detached(self, clone_hidden_state: bool = False) -> "Arguments":
        """Return the arguments in new containers and without their history. Each needs a gradient if it did before."""
        found = self._mapped(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
        return found.with_hidden_state(found.tensors[0].clone()) if clone_hidden_state else found

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Arguments":
        return Arguments(*tree_map_only(torch.Tensor, function, (self.args, self.kwargs)))
