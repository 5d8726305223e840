"""Runs each block on the graph of its kind, or under a checkpoint if Dynamo cannot trace it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from remat.adapter import dynamo
from remat.api.blocks.arguments import Arguments
from remat.api.blocks.checkpointing import checkpointed, has_a_switch
from remat.api.blocks.forwards import own_forward
from remat.api.blocks.idle_hooks import without_idle_hooks
from remat.api.blocks.one_graph import OneGraph
from remat.api.blocks.structure import kind_of
from remat.options import Options
from remat.reporting.messages import checkpointed_instead
from remat.step.model_call import ModelCall


class BlockKind:
    """A group of blocks that are alike enough to share one compiled graph."""

    def __init__(self, blocks: Sequence[nn.Module], compile_: Callable[..., Any]) -> None:
        self.graph = OneGraph(blocks[0], compile_)
        self._calls_left = {block: len(blocks) - index for index, block in enumerate(blocks)}

    def run(self, call: ModelCall, block: nn.Module, arguments: Arguments) -> Any:
        if not torch.is_grad_enabled() and arguments.have_a_cache:
            # Each block reads the cache by its own index, so no two could share a graph. Without gradients, no block
            # saves anything either.
            return own_forward(block, *arguments.args, **arguments.kwargs)
        if any(tensor.is_nested and tensor.layout is torch.strided for tensor in arguments.tensors):
            # Dynamo cannot trace such a tensor, which `nn.TransformerEncoder` makes of a padded batch in evaluation.
            return own_forward(block, *arguments.args, **arguments.kwargs)
        instead, hidden = partial(self._checkpointed, call, block, arguments), arguments.hidden_state
        if hidden is not None and not hidden.requires_grad and self._is_trained_like_others(block):
            arguments = arguments.with_hidden_state(_WithGradient.apply(torch.empty(0, requires_grad=True), [hidden]))
        call.calls_left = self._calls_left[block]
        call.shared_inputs = [tensor for tensor in arguments.tensors if hidden is None or tensor.shape != hidden.shape]
        call.checkpoint_input = arguments.hidden_state if has_a_switch(block) else None
        try:
            with (
                dynamo.sizes_may_change(arguments.tensors, arguments.lengths),
                dynamo.without_cuts_at_buckets(),
                without_idle_hooks(block),
            ):
                return self.graph.call(block, arguments, otherwise=instead)
        finally:
            call.calls_left, call.shared_inputs, call.checkpoint_input = 1, (), None

    def _is_trained_like_others(self, block: nn.Module) -> bool:
        is_trained = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in block.parameters())
        return is_trained and len(self._calls_left) > 1

    def _checkpointed(self, call: ModelCall, block: nn.Module, arguments: Arguments) -> Any:
        if obstacle := self.graph.obstacle:
            call.strategy.block_obstacle = obstacle
            call.strategy.notes[checkpointed_instead(obstacle, arguments.are_plain)] = None
        if torch.is_grad_enabled():
            call.checkpointed += arguments.tensors
        return checkpointed(block, arguments)


class _WithGradient(torch.autograd.Function):
    """Makes the first block's input need a gradient, as the later blocks' inputs do, so that all share one graph.

    The input comes in a list, so that autograd does not take the result for a view, which a block could not write to.
    """

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, None]:
        return None, None


def kinds_of(
    model: nn.Module, blocks: Sequence[nn.Module], options: Options, compile_: Callable[..., Any]
) -> dict[nn.Module, BlockKind]:
    """Return the kind of each block.

    Blocks that `keep` and `recompute` tell apart are of different kinds, since they need different plans.
    """
    paths, patterns = {module: path for path, module in model.named_modules()}, (*options.keep, *options.recompute)

    def matches(module: nn.Module, pattern: str) -> bool:
        parts = paths[module].split(".")
        return any(fnmatchcase(".".join(parts[: n + 1]), pattern) for n in range(len(parts)))

    groups: defaultdict[Hashable, list[nn.Module]] = defaultdict(list)
    for block in blocks:
        groups[kind_of(block), *(matches(m, pattern) for pattern in patterns for m in block.modules())].append(block)
    return {block: kind for group in groups.values() for kind in [BlockKind(group, compile_)] for block in group}
