"""Outputs that a graph leaves out, and that are computed from its narrow values if they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from remat.adapter.dynamo import untraced
from remat.adapter.lazy_tensor import LazyTensor, version_of
from remat.errors import RematError
from remat.runtime.fingerprints import Fingerprint

TOO_LATE = (
    "this output is lazy, and was first read after {}, so it can no longer be computed. Read it earlier, "
    "or leave out the option lazy_outputs."
)
CHANGED = TOO_LATE.format("a value that it is made from was changed by an inplace operation")


@dataclass(frozen=True)
class LazyOutput:
    """Sources and sizes go by their positions among the graph's arguments followed by its results."""

    position: int  # among the outputs that the caller expects
    function: Callable[..., torch.Tensor]  # of the sources
    sources: tuple[int, ...]
    shape: tuple[int, ...]  # the position of each size that changes is given as its complement, ~position
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    autocast: tuple[str, Any, Any]  # the device type, whether it is enabled, and its dtype

    def compute(self, sources: Sequence[Any]) -> torch.Tensor:
        device_type, enabled, dtype = self.autocast
        with torch.autocast(device_type, dtype, enabled, cache_enabled=False):
            return self.function(*sources)


class _Lazy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: LazyOutput, shape: list[int], *sources: Any) -> Any:
        held = [source.detach() if isinstance(source, torch.Tensor) else source for source in sources]
        tensors = [source for source in held if isinstance(source, torch.Tensor)]
        versions, fingerprint = list(map(version_of, tensors)), Fingerprint(tensors)

        def unchanged() -> list[Any]:
            if list(map(version_of, tensors)) != versions:
                raise RematError(CHANGED)
            if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in tensors):
                raise RematError(TOO_LATE.format("its weights were freed, as FSDP frees them"))
            # Fused optimizers and edits through `.data` change a weight and not its version.
            fingerprint.require_unchanged(CHANGED)
            return held

        ctx.output, ctx.sources = output, unchanged
        return LazyTensor(lambda: output.compute(unchanged()), shape, dtype=output.dtype, device=output.device)

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[2:]
        sources = [
            source.detach().requires_grad_() if needs else source for source, needs in zip(ctx.sources(), needed)
        ]
        with torch.enable_grad():
            result = ctx.output.compute(sources)
        trained = [source for source, needs in zip(sources, needed) if needs]
        gradients = iter(torch.autograd.grad(result, trained, gradient, allow_unused=True))
        return None, None, *(next(gradients) if needs else None for needs in needed)


def with_lazy_outputs(compiled: Callable[..., Any], lazy: Sequence[LazyOutput], count: int) -> Callable[..., Any]:
    """The caller expects `count` outputs."""

    def call(*args: Any) -> list[Any]:
        results = compiled(*args)
        values, outputs = [*args, *results], list(results[: count - len(lazy)])
        for output in lazy:
            shape = [size if size >= 0 else values[~size] for size in output.shape]
            with torch.set_grad_enabled(output.requires_grad):
                tensor = _Lazy.apply(output, shape, *map(values.__getitem__, output.sources))
            outputs.insert(output.position, tensor)
        return outputs

    return untraced(call)
