"""The peak of compiled code, from its own allocations and frees."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Event(NamedTuple):
    """What a line of compiled code does to the variable `name`. A workspace is allocated and freed at once."""

    kind: Literal["allocate", "alias", "free", "workspace", "hand over"]
    name: str
    bytes: int = 0
    sources: Sequence[str | None] = ()  # the variables whose storages an alias refers to


@dataclass(frozen=True)
class Trace:
    """One compiled function, in terms of its variables. A storage is live while a variable refers to it."""

    inputs: list[str]
    events: list[Event]
    outputs: list[str | None]


@dataclass(frozen=True)
class Handover:
    """What passes from the forward and its caller to the backward. Inputs and outputs go by position."""

    results: int  # how many of the forward's outputs, from the first, the caller holds
    saved: dict[int, int]  # backward input -> forward output
    tangents: dict[int, int]  # backward input -> the bytes of that incoming gradient
    held_tangents: frozenset[int]  # which of those stay live throughout
    delivery_bytes: int  # what autograd copies when it takes over the gradients
    retained: bool = False  # autograd keeps the saved values


class Footprint(NamedTuple):
    forward_peak_bytes: int
    held_bytes: int  # live between the forward and the backward
    backward_peak_bytes: int

    @property
    def peak_bytes(self) -> int:
        return max(self.forward_peak_bytes, self.backward_peak_bytes)


class Requests(NamedTuple):
    """What a graph asks of the allocator, in order: a storage's number and its bytes, or 0 to free it."""

    forward: list[tuple[int, int]]
    backward: list[tuple[int, int]]
    released: frozenset[int] = frozenset()  # the gradients among the storages that the backward frees


def audit(
    forward: Trace, backward: Trace, handover: Handover, released: Iterable[int] = ()
) -> tuple[Footprint, Requests]:
    """`released` are the positions of the gradients that are freed once they have been handed over."""
    heap = _Heap()
    heap.play(forward.events)
    outputs = [heap.storages(name) for name in forward.outputs]
    variables = {"results": set().union(*outputs[: handover.results])}
    variables |= {backward.inputs[position]: outputs[output] for position, output in handover.saved.items()}
    if handover.retained:
        variables["results"] = set().union(*variables.values())
    forward_peak = heap.peak
    heap.restart(variables)
    held, forward_requests = heap.live, len(heap.requests)
    for position, size in handover.tangents.items():
        heap.play([Event("allocate", backward.inputs[position], size)])
    heap.play([Event("alias", "tangents", 0, [backward.inputs[position] for position in handover.held_tangents])])
    freed = {backward.outputs[position] for position in released}
    freed &= {event.name for event in backward.events if event.kind == "hand over"}
    heap.play([Event("free", e.name) if e.kind == "hand over" and e.name in freed else e for e in backward.events])
    backward_peak, gradients = heap.peak, frozenset().union(*map(heap.storages, freed))
    heap.restart({"kept": set().union(*map(heap.storages, {"results", "tangents", *backward.outputs} - freed))})
    heap.play([Event("workspace", "delivery", handover.delivery_bytes)])
    requests = Requests(heap.requests[:forward_requests], heap.requests[forward_requests:], gradients)
    return Footprint(forward_peak, held, max(backward_peak, heap.peak)), requests


def audit_forward(forward: Trace) -> Footprint:
    """Of a graph that has no backward."""
    return audit(forward, Trace([], [], []), Handover(len(forward.outputs), {}, {}, frozenset(), 0))[0]


def unshared_outputs(forward: Trace) -> set[int]:
    """The positions of the outputs whose memory the forward allocated, and which no other output shares."""
    heap = _Heap()
    heap.play(forward.events)
    outputs = [heap.storages(name) for name in forward.outputs]
    sharers = Counter(storage for storages in outputs for storage in storages)
    return {position for position, storages in enumerate(outputs) if [sharers[storage] for storage in storages] == [1]}


def storages_of_outputs(trace: Trace) -> list[set[int]]:
    """The storages of the inputs are numbered by their positions, and those that it allocates after them."""
    heap = _Heap()
    heap.play([*(Event("allocate", name) for name in trace.inputs), *trace.events])
    return [heap.storages(name) for name in trace.outputs]


def handed_over(position: int) -> str:
    """Stands for autograd's reference to a gradient that has been yielded."""
    return f"gradient {position}"


def handing_over(gradients: Mapping[int, str | None], variables: Iterable[str]) -> list[Event]:
    """Of gradients by their positions, after which the code drops the `variables` that refer to them."""
    aliases = [Event("alias", handed_over(position), 0, [name]) for position, name in gradients.items()]
    return [*aliases, *(Event("free", name) for name in variables), *(Event("hand over", a.name) for a in aliases)]


class _Heap:
    """Counts the references to each storage, as Python does."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.requests: list[tuple[int, int]] = []
        self.variables: dict[str, set[int]] = {}
        self.last_bound: dict[str | None, set[int]] = {}  # freed variables too, which an alias may still name
        self.references: Counter[int] = Counter()
        self.peak = self.live = 0

    def restart(self, variables: dict[str, set[int]]) -> None:
        """A function has returned, and the next starts with only these variables."""
        for change, scope in ((+1, variables), (-1, self.variables)):
            for storages in scope.values():
                self._count(storages, change)
        self.variables, self.last_bound, self.peak = variables, dict(variables.items()), self.live

    def storages(self, name: str | None) -> set[int]:
        return self.last_bound.get(name, set())

    def play(self, events: list[Event]) -> None:
        for kind, name, size, sources in events:
            if kind == "allocate":
                self.sizes.append(size)
                self._bind(name, {len(self.sizes) - 1})
            elif kind == "alias":
                self._bind(name, set().union(*map(self.storages, sources)))
            elif kind == "free":
                self._count(self.variables.pop(name, set()), -1)
            elif size:
                self.play([Event("allocate", "workspace", size), Event("free", "workspace")])
            self.peak = max(self.peak, self.live)

    def _bind(self, name: str, storages: set[int]) -> None:
        self._count(storages, +1)
        self._count(self.variables.get(name, set()), -1)
        self.variables[name] = self.last_bound[name] = storages

    def _count(self, storages: set[int], change: int) -> None:
        for storage in storages:
            was_live = self.references[storage] > 0
            self.references[storage] += change
            if (self.references[storage] > 0) != was_live and (size := self.sizes[storage]):
                self.live += change * size
                self.requests.append((storage, 0 if was_live else size))
