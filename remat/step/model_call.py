"""Holds what `remat.compile` and the backend tell each other. Under `torch.compile` alone, none of it exists."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import nn

from remat.adapter.sharded import gathered_for_the_step
from remat.errors import RematError


@dataclass(eq=False)
class Strategy:
    """How one model is compiled. The model's graphs keep this object, so it must not refer to the model."""

    is_whole: bool  # The model is compiled as one graph, as far as Dynamo can, and not block by block.
    started_by_blocks: bool = False  # The latest call of the model began block by block.
    # This tells whether the forward that is under way can be dropped and run again.
    may_restart: Callable[[], bool] | None = None
    obstacle: tuple[str, str] | None = None  # This names code that Dynamo left uncompiled, and the reason.
    # This names a block that is checkpointed instead of compiled, and the reason.
    block_obstacle: tuple[str, str] | None = None
    notes: dict[str, None] = field(default_factory=dict)  # The report shows these, in order.

    def give_up_blocks(self) -> None:
        """Have the model compiled whole, because its blocks cannot meet the budget."""
        if not self.is_whole:
            self.is_whole = True
            self.notes["Its blocks cannot meet the budget one by one, so the model is compiled whole."] = None
            if self.may_restart and self.may_restart():
                raise RematError("the forward starts again")


@dataclass(eq=False)
class ModelCall:
    """One call of a model that `remat.compile` has compiled."""

    model: nn.Module
    strategy: Strategy
    compiled_calls: int = 0
    # Checkpoints hold these inputs of their blocks, which no walk over autograd's nodes would find.
    checkpointed: list[torch.Tensor] = field(default_factory=list)
    # The rest describes the graph that is about to be called, in case Dynamo compiles it.
    calls_left: int = 1  # A block's graph is also called by the later blocks of its kind.
    shared_inputs: Sequence[torch.Tensor] = ()  # Every block is given these tensors, such as the attention mask.
    checkpoint_input: torch.Tensor | None = None  # The model's own checkpointing would save this input of a block.
    logits_bytes: int = 0
    fused_head_bytes: int = 0  # TRL's head takes this much at most, in place of the logits.
    is_head_compiled: bool = True

    @property
    def checkpointed_bytes(self) -> int:
        return sum(storage.nbytes() for storage in storages_of(self.checkpointed))

    def hidden_storages(self) -> set[torch.UntypedStorage]:
        """Return what this forward holds so far that autograd does not show."""
        return {*storages_of(self.checkpointed), *gathered_for_the_step(self.model)}


def storages_of(tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
    plain = (t for t in tensors if type(t) in (torch.Tensor, nn.Parameter) and t.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in plain}


current_call: ContextVar[ModelCall | None] = ContextVar("current_call", default=None)
