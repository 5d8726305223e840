"""Gives the gradients of a fake step the fates that they would have in a real loop."""

from collections.abc import Hashable, Iterable

import torch
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.offline.loop import Loop
from remat.plan.gradients import is_released
from remat.runtime.gates import sources_of
from remat.step.observe.gradients import GradientHistory, ParameterHistory


class FixedFates(GradientHistory):
    """A fake step sets no `.grad`, so it shows only which parameters its calls share. Their gradients are buffered."""

    def __init__(self, for_the_job: bool, loop: Loop, parameters: int) -> None:
        super().__init__(for_the_job)
        self.fates = loop.value
        self.first_guess = frozenset(range(parameters) if is_released(self.fates, for_the_job) else ())

    def add(self, leaf: torch.Tensor) -> ParameterHistory | None:
        if history := super().add(leaf):
            history.fates |= self.fates
        return history

    def backward_starts(self, frame: Hashable, node: Node) -> None:
        leaves = [leaf for leaf in map(autograd.leaf_of, sources_of(node)) if isinstance(leaf, nn.Parameter)]
        for number, history in enumerate(map(self.add, leaves)):
            if history:
                self.by_frame[frame].setdefault(number, set()).add(history)

    def step_starts(self, parameters: Iterable[ParameterHistory]) -> None:
        """There is no `.grad` to look at."""

    def released_in(self, frame: Hashable) -> frozenset[int]:
        """Until a backward has run, no parameter is taken to be shared. That spares most models a second trace."""
        found = super().released_in(frame)
        return self.first_guess if found is None else found
