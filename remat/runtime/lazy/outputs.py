"""Outputs that a graph leaves out, and that are computed from smaller values if they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from remat.adapter import autograd
from remat.adapter.dynamo import untraced
from remat.adapter.ops import is_fake
from remat.runtime.lazy.expressions import Autocast, Expression, RealOperand, Source
from remat.runtime.lazy.recording import Origin, RecordingTensor
from remat.runtime.lazy.sources import Sources
from remat.runtime.schedule import FREED


@dataclass(frozen=True)
class LazyOutput:
    """Describes how to compute one output that a graph leaves out.

    Its sources and its changing sizes are given by their positions in a list of the graph's arguments followed by its
    results.
    """

    position: int  # This is its place among the outputs that the caller expects.
    function: Callable[..., torch.Tensor]  # This computes the output from its sources.
    sources: tuple[int, ...]
    shape: tuple[int, ...]  # A size that changes is given as the complement of its position, ~position.
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    autocast: Autocast
    on_read: Callable[[], None]

    def compute(self, sources: Sequence[Any]) -> torch.Tensor:
        device_type, enabled, dtype = self.autocast
        with torch.autocast(device_type, dtype, enabled, cache_enabled=False):
            return self.function(*sources).contiguous()


class _Lazy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: LazyOutput, shape: list[int], held: Sources, make_room: Any, *sources: Any) -> Any:
        tensors = iter(held.tensors)
        detached = [next(tensors) if isinstance(source, torch.Tensor) else source for source in sources]

        def unchanged() -> list[Any]:
            held.require_unchanged()
            return detached

        def compute() -> torch.Tensor:
            make_room(math.prod(shape) * output.dtype.itemsize)
            return output.compute(unchanged())

        ctx.set_materialize_grads(False)
        ctx.output, ctx.sources = output, unchanged
        return RecordingTensor(compute, shape, dtype=output.dtype, device=output.device)

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        needed, unchanged = ctx.needs_input_grad[4:], ctx.sources
        if not autograd.graph_is_retained():
            ctx.sources = None  # A loss that is kept for a log would keep the head's input too.
        if gradient is None:  # The gradient has gone to a tiled graph instead.
            return (None,) * len(ctx.needs_input_grad)
        if unchanged is None:
            raise RuntimeError(FREED)
        sources = [source.detach().requires_grad_() if needs else source for source, needs in zip(unchanged(), needed)]
        with torch.enable_grad():
            result = ctx.output.compute(sources)
        trained = [source for source, needs in zip(sources, needed) if needs]
        gradients = iter(torch.autograd.grad(result, trained, gradient, allow_unused=True))
        return None, None, None, None, *(next(gradients) if needs else None for needs in needed)


def with_lazy_outputs(
    compiled: Callable[..., Any],
    lazy: Sequence[LazyOutput],
    count: int,
    run: Callable[[Source, list[Any]], Any],
    make_room: Callable[[int], None],
) -> Callable[..., Any]:
    """Wrap a compiled graph so that it returns all `count` outputs that its caller expects, some of them lazy.

    `run` compiles and calls the ops that the caller goes on to apply to a lazy output. `make_room` is given an
    output's bytes just before it is computed whole.
    """

    def call(*args: Any) -> list[Any]:
        results = compiled(*args)
        values, outputs = [*args, *results], list(results[: count - len(lazy)])
        for output in lazy:
            shape = [size if size >= 0 else values[~size] for size in output.shape]
            sources = [values[position] for position in output.sources]
            held = Sources(source for source in sources if isinstance(source, torch.Tensor))
            with torch.set_grad_enabled(output.requires_grad):
                tensor = _Lazy.apply(output, shape, held, make_room, *sources)
            if not any(map(is_fake, sources)):
                operands = tuple(RealOperand(each) if isinstance(each, torch.Tensor) else each for each in sources)
                head = Expression(output.function, operands, {}, output.autocast, held)
                tensor.follow(head, Origin(tensor.numel(), tensor.nbytes, run, output.on_read))
            outputs.insert(output.position, tensor)
        return outputs

    return untraced(call)
