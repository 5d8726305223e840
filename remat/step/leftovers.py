"""Finds the memory that micro-batches pile up, as a pipeline's last stage does with its outputs and input gradients.

Each micro-batch there is a step by itself, but whoever set the budget meant it for all of them. A tensor that each
step replaces, such as the logits of a plain loop, was there before the step and is not counted.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remat.step.observe.gradients import ParameterHistory

SMALLEST_BYTES = 4096  # A list of losses is not worth following.


@dataclass
class _Result:
    """One output or input gradient of a frame."""

    storages: list[tuple[int, weakref.ref[torch.UntypedStorage]]] = field(default_factory=list)  # with their steps
    piles_up: bool | None = None  # This is None until a later step has shown it.


class Leftovers:
    def __init__(self) -> None:
        self._results: defaultdict[Hashable, _Result] = defaultdict(_Result)
        self._steps = 0

    def add(self, source: Hashable, results: Iterable[Any]) -> None:
        for position, tensor in enumerate(results):
            if type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.nbytes >= SMALLEST_BYTES:
                self._results[source, position].storages.append((self._steps, weakref.ref(tensor.untyped_storage())))

    def step_starts(self, parameters: Sequence[ParameterHistory]) -> tuple[int, bool]:
        """Return the bytes that have piled up since the gradients were last unset, and whether that is sure."""
        self._steps += 1
        counted, is_sure = set[torch.UntypedStorage](), False
        for result in self._results.values():
            alive = [(step, storage) for step, reference in result.storages if (storage := reference()) is not None]
            steps = {step for step, _ in alive}
            if len(steps) > 1:
                result.piles_up = True
            elif steps and result.piles_up is None and len({step for step, _ in result.storages}) > 1:
                result.piles_up = False
            result.storages = [(step, weakref.ref(storage)) for step, storage in alive]
            if alive and result.piles_up is not False:
                counted.update(storage for _, storage in alive)
                is_sure |= bool(result.piles_up)
        if not counted:
            return 0, False
        if gradients := sum(parameter.bytes for parameter in parameters if parameter.has_gradient):
            return gradients + sum(storage.nbytes() for storage in counted), is_sure
        for result in self._results.values():
            # One stays to show whether the next step replaces it.
            result.storages = [] if result.piles_up else result.storages[-1:]
        return 0, False
