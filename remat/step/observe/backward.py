"""Reads the autograd graph of a running backward, to find which stage of the step gives each parameter its gradient."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch.distributed
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.plan.stages import stage_of
from remat.runtime.gates import is_gate, look_through
from remat.step.model_call import storages_of
from remat.step.observe.gradients import GradientHistory, ParameterHistory

FSDP_NODE = "RegisterPostBackwardFunctionBackward"


def activation_sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Return the bytes of each of these tensors' storages by its id, leaving out the storages of parameters."""
    bases = (tensor if tensor._base is None else tensor._base for tensor in tensors)
    storages = storages_of(base for base in bases if not isinstance(base, nn.Parameter))
    return {id(storage): storage.nbytes() for storage in storages}


@dataclass
class ObservedBackwards:
    """What the autograd graphs of a step's backwards show about each stage.

    A leaf's gradient counts for the first stage of the backward that gives the leaf one.
    """

    # If this is true, the tensors that nodes have saved are read. That is slow, and a recording of the step tells more.
    reads_saved: bool = False
    gradient_bytes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    parameters: defaultdict[int, list[ParameterHistory]] = field(default_factory=lambda: defaultdict(list))
    # For each stage of uncompiled code, this has the sizes of the storages that it saved, by their ids.
    saved: defaultdict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    all_parameters: list[ParameterHistory] = field(default_factory=list)
    # Several nodes give each of these a gradient, so autograd holds the first share until the last arrives.
    buffered: list[ParameterHistory] = field(default_factory=list)
    # This refers to the storage of one of the model's parameters. A weak reference to the parameter itself would stop
    # `Module.to` from swapping it.
    model: weakref.ref[torch.UntypedStorage] | None = None
    _counted: set[int] = field(default_factory=set)  # These are the ids of the parameters that have a stage.

    def add(
        self, nodes: Sequence[Node], number_of: Callable[[Node], int | None], calls: int, gradients: GradientHistory
    ) -> None:
        """Note what the autograd nodes of one backward show.

        `nodes` are in the forward's order, and `number_of` tells which of the step's `calls` a node is.
        """
        shards = torch.distributed.get_world_size() if any(node.name() == FSDP_NODE for node in nodes) else 1
        stage, stages, shared = 2 * calls, dict[torch.Tensor, int](), []
        for node in reversed(nodes):
            number = number_of(node)
            stage = stage if number is None else stage_of(number)
            if number is None and self.reads_saved:
                self.saved[stage] |= activation_sizes(autograd.saved_tensors(node))
            for source in () if is_gate(node) else look_through(node)[0]:
                if (leaf := autograd.leaf_of(source)) is not None:
                    shared += [leaf] if leaf in stages else []
                    stages.setdefault(leaf, stage)
                    if number is not None:
                        gradients.add(leaf)
            stage -= number is not None
        self.buffered += filter(None, map(gradients.of, shared))
        for leaf, stage in stages.items():
            is_parameter = isinstance(leaf, nn.Parameter)
            # After a step's first backward, only new parameters count. A pipeline's later backwards add to the
            # parameters' gradients, and the pipeline frees the gradients of its inputs.
            if not self._counted or (is_parameter and id(leaf) not in self._counted):
                self.gradient_bytes[stage] += autograd.local_bytes(leaf) / shards
                self.parameters[stage] += filter(None, [gradients.of(leaf)])
            if is_parameter and leaf.layout is torch.strided and not self.model:
                self.model = weakref.ref(leaf.untyped_storage())
        self._counted.update(map(id, stages))
        self.all_parameters = [each for found in self.parameters.values() for each in found]
