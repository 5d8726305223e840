"""Keeps the results of a tiled loss connected to the lazy tensors that they were computed without."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat.adapter.dynamo import untraced
from remat.runtime.lazy.expressions import Watch

Results = Sequence[torch.Tensor]


class _EitherWay(torch.autograd.Function):
    """Sends a gradient to the tiled graph, unless the caller has since asked for the gradient of a lazy tensor.

    The gradient then goes through the last op as eager would run it, and from there through the lazy tensors' own
    nodes.
    """

    @staticmethod
    def forward(
        ctx: Any, op: Callable[..., Results], watches: Sequence[Watch], count: int, *tensors: torch.Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count:])
        ctx.op, ctx.watches, ctx.operand_count = op, watches, len(tensors) - count
        # A result that was returned as it is would be a view, which the caller could not edit in place.
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        if not any(watch.is_wanted for watch in ctx.watches) or all(gradient is None for gradient in gradients):
            return None, None, None, *gradients, *[None] * ctx.operand_count
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # The gradients stop at these aliases, so the hooks of the operands do not run twice.
            operands = [operand[...] for operand in ctx.saved_tensors]
            pairs = [pair for pair in zip(ctx.op(operands), gradients) if pair[1] is not None]
        results, given = zip(*pairs)
        trained = [operand for operand in operands if operand.requires_grad]
        found = iter(torch.autograd.grad(results, trained, given, create_graph=creates_graph, allow_unused=True))
        theirs = [next(found) if operand.requires_grad else None for operand in operands]
        return None, None, None, *[None] * len(gradients), *theirs


def connected(results: Results, op: Callable[[Results], Results], operands: Results, watches: list[Watch]) -> Results:
    """Return a tiled graph's results, made to depend on `operands` too, some of which are lazy.

    `op` would give the same results from those operands.
    """
    trained = [number for number, result in enumerate(results) if result.requires_grad]
    if not trained:
        return results

    def trained_results(operands: Results) -> Results:
        return list(map(op(operands).__getitem__, trained))

    found = _EitherWay.apply(trained_results, watches, len(trained), *map(results.__getitem__, trained), *operands)
    by_number = dict(zip(trained, found))
    return [by_number.get(number, result) for number, result in enumerate(results)]
