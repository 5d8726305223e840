"""Checkpoints a block that Dynamo cannot trace, and turns a model's own checkpointing off."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from remat.adapter import modules
from remat.adapter.lazy_tensor import version_of
from remat.api.blocks.arguments import Arguments
from remat.api.blocks.forwards import own_forward
from remat.api.blocks.state import ModuleState
from remat.errors import RematError

# These attributes turn a model's own checkpointing on. transformers and diffusers use the first, and timm the second.
SWITCHES = ("gradient_checkpointing", "grad_checkpointing")
INPUT_HOOK = "make_inputs_require_grad"  # This starts the hook's name in both transformers and PEFT.


def with_own_checkpointing(model: nn.Module) -> list[nn.Module]:
    """Return the modules that have a switch for their own checkpointing, whether it is on or off."""
    return [module for module in model.modules() if any(switch in vars(module) for switch in SWITCHES)]


def has_a_switch(block: nn.Module) -> bool:
    """Return whether a block can checkpoint itself, as a layer of transformers can."""
    return any(hasattr(block, switch) for switch in SWITCHES)


def is_switched_on(found: Iterable[nn.Module]) -> bool:
    return any(vars(module).get(switch) is True for module in found for switch in SWITCHES)


def turn_own_checkpointing_off(model: nn.Module) -> None:
    """Turn every switch for checkpointing off.

    Also remove the hooks that make a frozen embedding's result need a gradient, since only checkpoints need those.
    """
    for module in model.modules():
        vars(module).update({switch: False for switch in SWITCHES if vars(module).get(switch) is True})
        modules.remove_forward_hooks(module, named=INPUT_HOOK)


def checkpointed(block: nn.Module, arguments: Arguments) -> Any:
    """Run a block so that it saves only its inputs, unless it takes an object that a second run might change again.

    The backward runs it from the state that it had in the forward, and then puts the later state back. So a batch
    norm's statistics are updated once, and a block that writes to its input is recomputed from the old value.
    """
    if (hidden := arguments.hidden_state) is None or not torch.is_grad_enabled() or not arguments.are_plain:
        return own_forward(block, *arguments.args, **arguments.kwargs)
    before, untouched = ModuleState(block), hidden.detach().clone()
    versions, inputs = list(map(version_of, arguments.tensors)), arguments.detached()
    first = [arguments]  # The first run empties this, since the checkpoint holds `run` until the backward.

    def run(_: torch.Tensor) -> Any:
        if first:
            return own_forward(block, *first[0].args, **first.pop().kwargs)
        if list(map(version_of, inputs.tensors)) != versions:
            raise RematError(f"an input of {type(block).__name__}, which is checkpointed, was changed in place.")
        after, again = ModuleState(block), inputs.detached(clone_hidden_state=writes_to_input)
        before.restore()
        try:
            return own_forward(block, *again.args, **again.kwargs)
        finally:
            after.restore()

    # The empty tensor tells torch which device's generator to rewind.
    result = checkpoint(run, hidden.new_empty(0), use_reentrant=False)
    if writes_to_input := version_of(hidden) != versions[0]:
        inputs = inputs.with_hidden_state(untouched.requires_grad_(inputs.tensors[0].requires_grad))
        versions[0] = version_of(untouched)
    before.drop_unchanged_buffers()
    return result
