"""Follows what autograd does with the gradients of the parameters that compiled graphs take.

This runs for each parameter in each step, so its loops call no Python function unless something has changed.

Uncompiled code that starts to use the parameters later, such as a penalty on the weights, makes their gradients wait.
That is noticed only when the step is next measured.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from remat.adapter import autograd
from remat.plan.memory.gradients import GradientUse, is_released

# If a gradient is not put to some use for this many backwards, plans no longer allow for that use. The wait doubles
# each time that a use lapses, since a step that meets one which was not planned for may miss its budget.
FIRST_WAIT = 8
KEPT, ADDED, STRIDED = GradientUse.KEPT, GradientUse.ADDED, torch.strided


@dataclass(eq=False)
class ParameterHistory:
    """The uses that one parameter's gradient has had.

    It refers to storages, because a weak reference to a parameter would stop `Module.to` from swapping it.
    """

    storage: weakref.ref[torch.UntypedStorage]
    bytes: int
    # For each use, this has the number of the latest backward that made it.
    seen: dict[GradientUse, int] = field(default_factory=dict)
    wait: int = FIRST_WAIT
    latest_use: GradientUse | None = None
    has_hooks: bool = False
    # This refers to the storage of the parameter's `.grad` as the latest backward ended.
    gradient: weakref.ref[torch.UntypedStorage] | None = None
    is_shared: bool = False  # The user held on to the parameter's previous gradient past `zero_grad`.

    @property
    def uses(self) -> Set[GradientUse]:
        return self.seen.keys()

    @property
    def has_gradient(self) -> bool:
        """Return whether the parameter seems to have a `.grad` still.

        If the user holds on to gradients, a live one may be only the user's, so it counts only if the job accumulates.
        """
        is_alive = self.gradient is not None and self.gradient() is not None
        return is_alive and (not self.is_shared or GradientUse.ADDED in self.seen)


# This is a parameter that a call gives a gradient to, with its history and whether it had a gradient before.
Handed = tuple[ParameterHistory, torch.Tensor, bool]


class GradientHistory:
    def __init__(self, for_the_job: bool) -> None:
        self.for_the_job = for_the_job  # If this is true, accumulated gradients count against the budget.
        self.backwards = self.next_lapse = 0  # No use lapses before the backward whose number is `next_lapse`.
        # A parameter's storage is added here when its uses change or it is freed. The reader empties the list.
        self.changed: list[object] = []
        self.by_id: dict[int, ParameterHistory] = {}
        # For each frame and each of its trained arguments, this has all the parameters that have been passed there.
        self.by_frame: defaultdict[Hashable, dict[int, set[ParameterHistory]]] = defaultdict(dict)

    def of(self, parameter: torch.Tensor | None) -> ParameterHistory | None:
        """Return a parameter's history, or None for a leaf that no compiled backward has reached."""
        known = self.by_id.get(id(parameter))
        return known if known and _storage(parameter) is known.storage() else None

    def add(self, leaf: torch.Tensor) -> ParameterHistory | None:
        """Return a leaf's history, and start one if need be. Return None unless it is a parameter with a storage."""
        if (known := self.of(leaf)) or not isinstance(leaf, nn.Parameter) or (storage := _storage(leaf)) is None:
            return known
        history = ParameterHistory(weakref.ref(storage, self.changed.append), autograd.local_bytes(leaf))
        self.by_id[id(leaf)] = history
        return history

    def note(self, history: ParameterHistory, use: GradientUse) -> None:
        if use not in history.seen:
            self.changed.append(history.storage)
        history.seen[use] = self.backwards

    def note_buffered(self, history: ParameterHistory) -> None:
        self.note(history, GradientUse.BUFFERED)

    def _forget(self, history: ParameterHistory, uses: Iterable[GradientUse]) -> None:
        for use in history.seen.keys() & uses:
            del history.seen[use]
            self.changed.append(history.storage)

    def backward_starts(self) -> None:
        self.backwards += 1
        if self.backwards < self.next_lapse:
            return
        self.next_lapse = self.backwards + FIRST_WAIT
        for history in self.by_id.values():
            if history.seen and self.backwards - min(history.seen.values()) > history.wait:
                self._forget(history, [use for use, n in history.seen.items() if self.backwards - n > history.wait])
                history.wait *= 2
            if history.seen:
                self.next_lapse = min(self.next_lapse, min(history.seen.values()) + history.wait + 1)

    def call_starts(self, frame: Hashable, sources: Sequence[Any]) -> list[Handed]:
        """Note the start of one call's backward, and return the parameters that it gives gradients to.

        `sources` are the autograd nodes that the call's gradients go to.
        """
        handed, places, number = [], self.by_frame[frame], -1
        for source in sources:
            if type(source) is not autograd.LeafNode:
                continue
            parameter = source.variable
            history = self.by_id.get(id(parameter))
            if not (history and parameter.layout is STRIDED and parameter.untyped_storage() is history.storage()):
                if not isinstance(parameter, nn.Parameter):
                    continue
                history = self.add(parameter)
            number += 1
            if not history:
                continue
            if history not in places.get(number, ()):
                places.setdefault(number, set()).add(history)
                self.changed.append(history.storage)
            if history.has_hooks != bool(autograd.hooks_of(parameter)):
                history.has_hooks = not history.has_hooks
                self._forget(history, GradientUse)
            try:
                if autograd.will_run(source):
                    handed.append((history, parameter, parameter.grad is not None))
            except RuntimeError:  # torch raises this if `autograd.grad` returns the leaf's gradient.
                self.note(history, KEPT if parameter.grad is None else GradientUse.BUFFERED)
        return handed

    def call_ends(self, handed: list[Handed]) -> None:
        lingering = {history for history, parameter, _ in handed if history.has_hooks and parameter.grad is not None}
        autograd.at_end_of_backward(partial(self._backward_ends, handed, lingering))

    def _backward_ends(self, handed: list[Handed], lingering: set[ParameterHistory]) -> None:
        for history, parameter, had_gradient in handed:
            gradient = parameter.grad
            is_consumed = history.has_hooks and gradient is None and history not in lingering
            # A hook that takes away a leftover gradient is no sign of accumulation.
            is_added = had_gradient and (not is_consumed or KEPT in history.seen)
            use = history.latest_use = ADDED if is_added else GradientUse.CONSUMED if is_consumed else KEPT
            known, history.seen[use] = len(history.seen), self.backwards
            if len(history.seen) > known:
                self.changed.append(history.storage)
            old = history.gradient and history.gradient()
            new = gradient.untyped_storage() if gradient is not None and gradient.layout is STRIDED else None
            if old is not new:
                if old is not None and not history.is_shared and use is KEPT:
                    # An addition was expected only because the old gradient was alive, and it was the user who held
                    # that.
                    self._forget(history, [ADDED])
                history.is_shared = old is not None
                history.gradient = None if new is None else weakref.ref(new)

    def step_starts(self, parameters: Iterable[ParameterHistory]) -> int:
        """Note the gradients that are still there as a step starts, and return their bytes.

        The step will add to them, and this way that is known before the forward has taken any memory.
        """
        size = 0
        for history in parameters:
            if history.gradient and history.gradient() is not None and history.has_gradient:
                size += history.bytes
                if self.for_the_job and not history.is_shared:
                    self.note(history, ADDED)
        return size

    def is_released(self, history: ParameterHistory) -> bool:
        return is_released(history.uses, self.for_the_job)

    def released_in(self, frame: Hashable) -> frozenset[int] | None:
        """Return the numbers of a frame's trained parameters whose gradients are freed during the backward.

        Return None if no backward has shown that yet.
        """
        places = {
            n: [h for h in found if h.uses and h.storage() is not None] for n, found in self.by_frame[frame].items()
        }
        if not any(places.values()):
            return None
        return frozenset(number for number, found in places.items() if found and all(map(self.is_released, found)))

    def accumulated_bytes(self, parameters: Iterable[ParameterHistory]) -> int:
        return sum(history.bytes for history in parameters if self.for_the_job and GradientUse.ADDED in history.uses)

    def forget_freed(self) -> None:
        self.by_id = {key: history for key, history in self.by_id.items() if history.storage() is not None}
        for found in (found for places in self.by_frame.values() for found in places.values()):
            found -= {history for history in found if history.storage() is None}


def _storage(tensor: torch.Tensor | None) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if tensor is not None and tensor.layout is torch.strided else None
