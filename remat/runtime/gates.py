"""Lets a compiled backward hand its gradients to autograd a few at a time.

To autograd a compiled backward is one node, whose gradients all leave as it returns. So the inputs that have gradients
go through *gates* on their way into the forward. A gate is an autograd node for one *segment*, a group of gradients
that are finished together, and one more gate takes all the rest. The backward is a generator. Its own node only starts
it, and each gate then runs it on and returns its segment's gradients.
"""

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd.graph import Node

from remat.adapter import aot, autograd
from remat.adapter.dynamo import untraced

# A backward yields gradients by their positions among its results, and returns the results with None in their places.
Backward = Generator[dict[int, torch.Tensor], None, Sequence[Any]]


class _Run:
    """One run of a backward."""

    def __init__(self, backward: Backward, device: torch.device) -> None:
        self.backward: Backward | None = backward
        self.device = device
        self.arrived: dict[int, Any] = {}

    def take(self, positions: Sequence[int], to_the_end: bool = False) -> list[Any]:
        """Run the backward on until the gradients at these positions have arrived, or to its end, and return them."""
        # The graph has its casts. A caller's autocast around backward() must not add more.
        with self._on_its_device(), aot.autocast_off(), torch.no_grad():
            while self.backward and (to_the_end or not all(position in self.arrived for position in positions)):
                try:
                    handed = next(self.backward)
                except StopIteration as end:
                    handed, self.backward = (
                        {n: result for n, result in enumerate(end.value) if result is not None},
                        None,
                    )
                self.arrived |= handed
                handed.clear()  # Autograd copies a gradient that anything else refers to.
        return [self.arrived.pop(position, None) for position in positions]

    def finish(self) -> None:
        """Run the rest of the backward, which may have effects. `autograd.grad` skips gates that it does not need."""
        with self._on_its_device(), aot.autocast_off(), torch.no_grad():
            for handed in self.backward or ():
                handed.clear()
        self.backward = None

    def _on_its_device(self) -> Any:
        """Return a context that makes the backward's device the current one, and then puts the old one back."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def __del__(self) -> None:
        if self.backward:
            with self._on_its_device():
                self.backward.close()


class _GatedCall:
    """What the gates of one call share. Autograd owns each run, so that an exception frees it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.runs: weakref.WeakValueDictionary[int, _Run] = weakref.WeakValueDictionary()


class Gate(torch.autograd.Function):
    """An autograd node that returns one segment's gradients as soon as the compiled backward has finished them."""

    @staticmethod
    def forward(ctx: Any, call: _GatedCall, positions: Sequence[int], *tensors: Any) -> tuple[torch.Tensor, ...]:
        """Return aliases of a segment's inputs, and an empty tensor.

        The last of `tensors` is the next gate's empty tensor, so that autograd runs this gate before that one. It is
        None for the last gate.
        """
        ctx.remat_call, ctx.positions, ctx.is_last = call, positions, tensors[-1] is None
        ctx.set_materialize_grads(False)
        return *(tensor.detach() for tensor in tensors[:-1]), tensors[0].new_empty(0)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        run = ctx.remat_call.runs.get(autograd.backward_id())
        return None, None, *(run.take(ctx.positions, ctx.is_last) if run else gradients[:-1]), None


def gated(forward: Callable[..., Any], segments: Sequence[Mapping[int, int]]) -> Callable[..., Any]:
    """Wrap `forward` so that its inputs pass through a gate for each segment.

    A segment maps the positions of its gradients to the positions of their inputs.
    """
    last_first = [(tuple(segment), tuple(segment.values())) for segment in reversed(segments)]

    def call(*args: Any) -> Any:
        inputs, following = list(args), None
        shared = _GatedCall(args[last_first[0][1][0]].device)
        with torch.enable_grad():  # The call may turn gradients on inside itself.
            for positions, indices in last_first:
                *aliases, following = Gate.apply(shared, positions, *(args[index] for index in indices), following)
                for index, alias in zip(indices, aliases):
                    inputs[index] = alias
        return forward(*inputs)

    return call


def through_gates(backward: Backward, call: _GatedCall | None, count: int) -> list[Any]:
    """Return the `count` results of a backward's own node, which are all None if the gates of `call` deliver them.

    For a second derivative no gates are used, since AOTAutograd has to see the gradients to raise its error if they are
    differentiated.
    """
    if call is None or autograd.in_a_forward() or torch.is_grad_enabled():
        return _all_at_once(backward)
    next(backward)  # This runs the backward only up to its first op.
    run = call.runs[autograd.backward_id()] = _Run(backward, call.device)
    autograd.at_end_of_backward(run.finish)
    return [None] * count


def _all_at_once(backward: Backward) -> list[Any]:
    handed: dict[int, Any] = {}
    with aot.autocast_off(), torch.no_grad() if torch.is_grad_enabled() else nullcontext():
        try:
            while True:
                handed |= next(backward)
        except StopIteration as end:
            return [handed.get(position, result) for position, result in enumerate(end.value)]


def is_gate(node: Node | None) -> bool:
    return hasattr(node, "remat_call")


def look_through(node: Node | None) -> tuple[list[Node | None], _GatedCall | None]:
    """Return the nodes that a node's gradients go to beyond any gates, and the call that has those gates, if any."""
    sources, call, beyond = [], None, {}
    for source, number in node.next_functions if node else ():
        if source and hasattr(source, "remat_call"):
            if source not in beyond:
                call, beyond[source] = source.remat_call, source.next_functions
            source = beyond[source][number][0]
        sources.append(source)
    return sources, call
