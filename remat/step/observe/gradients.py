"""What becomes of the gradients of the parameters that compiled graphs take."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.plan.gradients import Fate, is_released
from remat.runtime.gates import sources_of

# Backwards without a fate, after which a parameter is no longer planned for it. This doubles each time that one lapses,
# so that a fate which comes and goes does not keep a model compiling.
FIRST_WAIT = 8


@dataclass(eq=False)
class ParameterHistory:
    """It follows storages, because a weak reference to a parameter would stop `Module.to` from swapping it."""

    storage: weakref.ref[torch.UntypedStorage]
    bytes: int
    seen: dict[Fate, int] = field(default_factory=dict)  # the number of the latest backward that had each fate
    wait: int = FIRST_WAIT
    latest_fate: Fate | None = None
    has_hooks: bool = False
    gradient: weakref.ref[torch.UntypedStorage] | None = None  # its `.grad`, as the latest backward ended
    is_shared: bool = False  # the user held on to its previous gradient, past `zero_grad`

    @property
    def fates(self) -> Set[Fate]:
        return self.seen.keys()

    @property
    def has_gradient(self) -> bool:
        """One that is still alive may be only the user's, unless the job is known to accumulate."""
        is_alive = self.gradient is not None and self.gradient() is not None
        return is_alive and (not self.is_shared or Fate.ADDED in self.seen)

    def follow(self, gradient: torch.Tensor | None) -> None:
        old, new = self.gradient() if self.gradient else None, _storage(gradient)
        if old is not new:
            if old is not None and not self.is_shared and self.latest_fate is Fate.KEPT:
                self.seen.pop(Fate.ADDED, None)  # it was expected for the old gradient's sake
            self.is_shared = old is not None
        self.gradient = None if new is None else weakref.ref(new)


class GradientHistory:
    def __init__(self, for_the_job: bool) -> None:
        self.for_the_job = for_the_job  # accumulated gradients count against the budget
        self.backwards = 0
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

    def note(self, history: ParameterHistory, fate: Fate) -> None:
        history.seen[fate] = self.backwards

    def backward_starts(self) -> None:
        self.backwards += 1
        for history in self.by_id.values():
            recent = {fate: number for fate, number in history.seen.items() if self.backwards - number <= history.wait}
            if len(recent) < len(history.seen):
                history.seen, history.wait = recent, 2 * history.wait

    def _parameters_of(self, frame: Hashable, node: Node) -> Iterator[tuple[Node, torch.Tensor, ParameterHistory]]:
        leaves = [(source, autograd.leaf_of(source)) for source in sources_of(node)]
        parameters = [(source, leaf) for source, leaf in leaves if source and isinstance(leaf, nn.Parameter)]
        for number, (source, parameter) in enumerate(parameters):
            if history := self.add(parameter):
                self.by_frame[frame].setdefault(number, set()).add(history)
                yield source, parameter, history

    @contextmanager
    def call(self, frame: Hashable, node: Node) -> Iterator[None]:
        """For the backward of one call to run in."""
        handed = []
        for source, parameter, history in self._parameters_of(frame, node):
            if history.has_hooks != autograd.has_hooks(parameter):
                history.has_hooks, history.seen = not history.has_hooks, {}
            if (sets_grad := autograd.sets_grad(source)) is None:  # `autograd.grad` returns it
                self.note(history, Fate.KEPT if parameter.grad is None else Fate.BUFFERED)
            elif sets_grad:
                handed.append((history, parameter, parameter.grad is not None))
        yield
        lingering = {history for history, parameter, _ in handed if parameter.grad is not None}

        def backward_ends() -> None:
            for history, parameter, had_gradient in handed:
                is_consumed = history.has_hooks and parameter.grad is None and history not in lingering
                # A hook that takes away a leftover gradient is no sign of accumulation.
                is_added = had_gradient and (not is_consumed or Fate.KEPT in history.fates)
                history.latest_fate = Fate.ADDED if is_added else Fate.CONSUMED if is_consumed else Fate.KEPT
                self.note(history, history.latest_fate)
                history.follow(parameter.grad)

        autograd.at_end_of_backward(backward_ends)

    def step_starts(self, parameters: Iterable[ParameterHistory]) -> None:
        """A gradient that is still there will be added to. That is known before the forward has taken any memory."""
        for history in parameters:
            if history.has_gradient and self.for_the_job and not history.is_shared:
                self.note(history, Fate.ADDED)

    def is_released(self, history: ParameterHistory) -> bool:
        return is_released(history.fates, self.for_the_job)

    def released_in(self, frame: Hashable) -> frozenset[int] | None:
        """The numbers of those of its trained parameters whose gradients are. None if no backward has shown that."""
        places = {
            n: [h for h in found if h.fates and h.storage() is not None] for n, found in self.by_frame[frame].items()
        }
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
