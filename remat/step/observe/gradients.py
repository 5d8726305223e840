"""What becomes of the gradients of the parameters that compiled graphs take."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.plan.gradients import Fate, is_released
from remat.runtime.gates import sources_of


@dataclass(eq=False)
class ParameterHistory:
    """It follows storages, because a weak reference to a parameter would stop `Module.to` from swapping it."""

    storage: weakref.ref[torch.UntypedStorage]
    bytes: int
    fates: set[Fate] = field(default_factory=set)
    latest_fate: Fate | None = None
    gradient: weakref.ref[torch.UntypedStorage] | None = None  # its `.grad`, as the latest backward ended
    is_shared: bool = False  # the user keeps its old gradients, so one that is still alive need not be its `.grad`

    @property
    def has_gradient(self) -> bool:
        return self.gradient is not None and self.gradient() is not None and not self.is_shared


class GradientHistory:
    def __init__(self, for_the_job: bool) -> None:
        self.for_the_job = for_the_job  # accumulated gradients count against the budget
        self.by_id: dict[int, ParameterHistory] = {}
        # For each frame and each of its trained parameters, all that have been passed in that place.
        self.by_frame: defaultdict[Hashable, dict[int, set[ParameterHistory]]] = defaultdict(dict)

    def of(self, parameter: torch.Tensor | None) -> ParameterHistory | None:
        """None for a leaf that no compiled backward has reached."""
        known = self.by_id.get(id(parameter))
        return known if known and _storage(parameter) is known.storage() else None

    def add(self, leaf: torch.Tensor) -> ParameterHistory | None:
        """None unless it is a parameter with a storage."""
        if (known := self.of(leaf)) or not isinstance(leaf, nn.Parameter) or (storage := _storage(leaf)) is None:
            return known
        self.by_id[id(leaf)] = history = ParameterHistory(weakref.ref(storage), autograd.local_bytes(leaf))
        return history

    def backward_starts(self, frame: Hashable, node: Node) -> None:
        """Of one call, whose gradients have yet to be handed over."""
        leaves = [(source, autograd.leaf_of(source)) for source in sources_of(node)]
        parameters = [(source, leaf) for source, leaf in leaves if source and isinstance(leaf, nn.Parameter)]
        handed = []
        for number, (source, parameter) in enumerate(parameters):
            if not (history := self.add(parameter)):
                continue
            self.by_frame[frame].setdefault(number, set()).add(history)
            history.is_shared |= history.has_gradient and parameter.grad is None
            if (sets_grad := autograd.sets_grad(source)) is None:
                history.fates.add(Fate.BUFFERED)
            elif sets_grad:
                handed.append((history, parameter, parameter.grad is not None))

        def backward_ends() -> None:
            for history, parameter, had_gradient in handed:
                is_consumed = parameter.grad is None and autograd.has_hooks(parameter)
                history.latest_fate = Fate.ADDED if had_gradient else Fate.CONSUMED if is_consumed else Fate.KEPT
                # What a hook takes away has no later micro-batch to wait for, unless it has been kept for one before.
                is_leftover = had_gradient and is_consumed and Fate.KEPT not in history.fates
                history.fates.add(Fate.CONSUMED if is_leftover else history.latest_fate)
                gradient = _storage(parameter.grad)
                history.gradient = None if gradient is None else weakref.ref(gradient)

        autograd.at_end_of_backward(backward_ends)

    def step_starts(self, parameters: Iterable[ParameterHistory]) -> None:
        """A gradient that is still there will be added to. That is known before the forward has taken any memory."""
        for history in parameters:
            if history.has_gradient and self.for_the_job:
                history.fates.add(Fate.ADDED)

    def is_released(self, history: ParameterHistory) -> bool:
        return is_released(history.fates, self.for_the_job)

    def released_in(self, frame: Hashable) -> frozenset[int] | None:
        """The numbers of those of its trained parameters whose gradients are. None if no backward has shown that."""
        places = {n: [h for h in found if h.storage() is not None] for n, found in self.by_frame[frame].items()}
        if not any(places.values()):
            return None
        return frozenset(number for number, found in places.items() if found and all(map(self.is_released, found)))

    def accumulated_bytes(self, parameters: Iterable[ParameterHistory]) -> int:
        return sum(history.bytes for history in parameters if self.for_the_job and Fate.ADDED in history.fates)

    def forget_freed(self) -> None:
        self.by_id = {key: history for key, history in self.by_id.items() if history.storage() is not None}
        for found in (found for places in self.by_frame.values() for found in places.values()):
            found -= {history for history in found if history.storage() is None}


def _storage(tensor: torch.Tensor | None) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if tensor is not None and tensor.layout is torch.strided else None
