"""Divides the fake copy of a model into FSDP2's groups of parameters, and notes when a step enters and leaves each."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from remat.adapter.autograd import in_backward
from remat.adapter.fsdp import FsdpGroup
from remat.adapter.isolation import tree_map_only
from remat.offline.layers import blocks_of
from remat.offline.sharding import Event, Layout, Sharded, ShardGroup


def usual_groups(models: Sequence[nn.Module]) -> list[FsdpGroup]:
    """Return a group for each block, and one for the rest of each model.

    A parameter that is tied across blocks goes with the rest of the model.
    """
    groups, taken = [], set[torch.Tensor]()
    for model in models:
        owners = _owners(model)
        for module in [*blocks_of(model), model]:
            inside = _owners(module)
            parameters = [p for p in inside if inside[p] == owners[p] and p not in taken and p.ndim]
            taken.update(parameters)
            stored = [(parameter, parameter.dtype, 0) for parameter in parameters]
            groups.append(FsdpGroup([module], stored, reshards=module is not model))
    return groups


def _owners(model: nn.Module) -> Counter[torch.Tensor]:
    """Count how many of a model's modules have each parameter."""
    return Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))


class Groups:
    """Compiles each group's modules apart from the code around them, as FSDP2's hooks make Dynamo do."""

    def __init__(self, groups: Sequence[FsdpGroup], calls_so_far: Callable[[], int], backend: Any) -> None:
        self.groups, self.calls_so_far, self.depth = groups, calls_so_far, 0
        self.events: list[Event] = []
        self.outputs: list[torch.UntypedStorage] = []
        for number, group in enumerate(groups):
            for module in group.modules:
                module.forward = self._noting(number, torch.compile(module.forward, backend=backend))

    def _noting(self, number: int, compiled: Callable[..., Any]) -> Callable[..., Any]:
        group = self.groups[number]

        @torch.compiler.disable
        def forward(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _cast(group.input_dtype, (args, kwargs))
            self._note(number, enters=True)
            self.depth += 1
            try:
                return _cast(group.output_dtype, compiled(*args, **kwargs))
            finally:
                self.depth -= 1
                self._note(number, enters=False)

        return forward

    def _note(self, group: int, enters: bool) -> None:
        if not in_backward():  # When a checkpoint runs a block again, its parameters are gathered already.
            self.events.append(Event(group, enters, not self.depth, 2 * self.calls_so_far()))

    @contextmanager
    def one_step(self) -> Iterator[None]:
        self.events.clear()
        yield
        self.outputs.clear()

    def holding_outputs(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a compiled graph so that its outputs live to the end of the step, as the step's stages assume.

        Freeing an output sooner would hide what uncompiled code takes.
        """

        def call(*args: Any) -> Any:
            outputs = compiled(*args)
            self.outputs += [output.untyped_storage() for output in outputs if isinstance(output, torch.Tensor)]
            return outputs

        return call

    def layout(self, stages: int, returned_bytes: int) -> Layout:
        """Return the groups, and when the step entered and left each.

        A call that the backward did not reach has no stage, so any event after the last stage is counted in that one.
        """
        events = [event._replace(stage=min(event.stage, stages - 1)) for event in self.events]
        groups = [
            ShardGroup([_sharded(group, *entry) for entry in group.parameters], group.reshards) for group in self.groups
        ]
        return Layout(groups, events, max(group.gpus for group in self.groups), returned_bytes)


def _cast(dtype: torch.dtype | None, values: Any) -> Any:
    if dtype is None:
        return values
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values
    )


def _sharded(group: FsdpGroup, gathered: torch.Tensor, stored: torch.dtype, dim: int) -> Sharded:
    others = math.prod(size for index, size in enumerate(gathered.shape) if index != dim)
    itemsizes = stored.itemsize, gathered.itemsize, (group.reduce_dtype or gathered.dtype).itemsize
    return Sharded(gathered.size(dim), others, *itemsizes, gathered.requires_grad)
