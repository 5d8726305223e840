"""A plan as code that can run, and the values that one call of it has saved."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from remat.adapter import autograd
from remat.runtime.layouts import with_strides

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


@dataclass(eq=False)
class Schedule:
    """The forward and the backward of one plan, and what their caller has to know of the saved values."""

    forward: Callable[[list[Any]], tuple[list[Any], list[Any]]]  # It returns the outputs and the saved values.
    # This returns a function of the saved values and the outputs' gradients. Its two arguments say whether that
    # function has to leave the saved values as they are, and whether it yields gradients as they are finished.
    backward: Callable[[bool, bool], Callable[[list[Any], list[Any]], Any]]
    saved: Sequence[str]  # These are the names of the saved values.
    tensors: Sequence[int]  # Saved-tensor hooks see the values at these positions.
    shared: Sequence[int]  # The caller has the values at these positions too, so it could write to them.
    weights: Sequence[int]  # The backward recomputes from these arguments, which eager's would not read.
    # Another plan could recompute from copies of these small inputs. Each name maps to the input's position.
    spare: Mapping[str, int]
    originals: frozenset[str]  # These saved values are the caller's own tensors, and not copies.
    found_sizes: Mapping[Any, int]  # The saved values at these positions are the sizes that depended on data.


class _Holder(torch.autograd.Function):
    """Has autograd keep tensors, so that its hooks and its check of their versions apply."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


class SavedValues:
    """The values that one call has saved for its backward.

    Autograd holds those at the positions `for_autograd`. The others are held here, where they can be dropped one by
    one.
    """

    __slots__ = ("_held", "_holder", "_strides", "_values", "names")

    def __init__(self, names: Sequence[str], values: list[Any], for_autograd: Sequence[int], has_hooks: bool) -> None:
        self.names, self._held, self._holder = names, for_autograd, None
        self._values: list[Any] | None = values
        # A hook may unpack a tensor with other strides, as `save_on_cpu` does, and the backward's code relies on these.
        self._strides = {n: values[n].stride() for n in for_autograd if _is_strided(values[n])} if has_hooks else {}
        if for_autograd:
            # The call may have turned gradients on inside itself, or left them off.
            with nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
                self._holder = autograd.apply(_Holder, _ANCHOR, [values[position] for position in for_autograd])
            for position in for_autograd:
                values[position] = None

    @property
    def are_freed(self) -> bool:
        return self._values is None

    def keep_only(self, names: Container[str]) -> None:
        for position, name in enumerate(self.names if self._values else ()):
            if name not in names and position not in self._held:
                self._values[position] = None  # type: ignore[index]

    @property
    def available(self) -> frozenset[str]:
        held = {self.names[position] for position in self._held}
        return frozenset(held | {name for name, value in zip(self.names, self._values or ()) if value is not None})

    def take(self, names: Sequence[str], retains: bool) -> list[Any]:
        """Return the named values. Unless the graph is retained, nothing else refers to them from then on."""
        assert self._values is not None
        values = self._values.copy() if retains else self._values
        if self._holder is not None:
            for position, tensor in zip(self._held, self._holder.grad_fn.saved_tensors):
                values[position] = tensor
            for position, strides in self._strides.items():
                values[position] = with_strides(values[position], strides)
        if not retains:
            self._values = self._holder = None
        if names is self.names or names == self.names:
            return values
        by_name = dict(zip(self.names, values))
        values.clear()
        return [by_name[name] for name in names]
