"""Gives the gradients of a fake step the fates that they would have in a real loop."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd.graph import Node

from remat.offline.loop import Loop
from remat.plan.gradients import is_released
from remat.step.observe.gradients import GradientHistory, ParameterHistory


class FixedFates(GradientHistory):
    """A fake step sets no `.grad`, so it shows only which parameters its calls share. Their gradients are buffered."""

    def __init__(self, for_the_job: bool, loop: Loop, parameters: int) -> None:
        super().__init__(for_the_job)
        self.fates = loop.value
        self.first_guess = frozenset(range(parameters) if is_released(self.fates, for_the_job) else ())

    def add(self, leaf: torch.Tensor) -> ParameterHistory | None:
        if history := super().add(leaf):
            history.seen |= dict.fromkeys(self.fates, self.backwards)
        return history

    def call(self, frame: Hashable, node: Node) -> Any:
        return nullcontext(list(self._parameters_of(frame, node)))

    def step_starts(self, parameters: Iterable[ParameterHistory]) -> None:
        """There is no `.grad` to look at."""

    def released_in(self, frame: Hashable) -> frozenset[int]:
        """Until a backward has run, no parameter is taken to be shared. That spares most models a second trace."""
        found = super().released_in(frame)
        return self.first_guess if found is None else found
