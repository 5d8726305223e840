"""Writes the code that runs a graph as calls of compiled functions, and the trace of all its allocations.

The code holds no value for longer than the graph compiled whole would: a function is given the last reference to an
argument that nothing reads later, and may write over it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from remat.plan.memory.audit import Event, Trace, handed_over, handing_over, storages_of_outputs
from remat.plan.memory.gradients import Segment


class Operand(NamedTuple):
    code: str  # a Python expression
    tensor: str | None = None  # the variable whose memory it refers to


class Call(NamedTuple):
    arguments: tuple[Operand, ...]
    outputs: tuple[str, ...]  # variables


class Linker:
    """Is told of each call's compiled function in turn, since what one returns decides what the next may write over."""

    def __init__(
        self, inputs: list[str], donated: Collection[int], calls: Sequence[Call], results: Sequence[Operand]
    ) -> None:
        self._inputs, self._calls, self._results = inputs, calls, results
        self._last_read: dict[str | None, float] = {a.tensor: n for n, c in enumerate(calls) for a in c.arguments}
        self._last_read |= dict.fromkeys([None, *(result.tensor for result in results)], math.inf)
        self._storages: dict[str | None, set[Hashable]] = {None: set(), **{name: {name} for name in inputs}}
        self._callers = {name for position, name in enumerate(inputs) if position not in donated}  # its storages
        self._references: Counter[Hashable] = Counter(inputs)
        self._last_use: dict[Hashable, int] = {}  # of each storage
        self._input_of = {name: name for name in inputs}  # the variables that a function returned as it got them
        self._lines: list[list[str]] = []
        self._events: list[list[Event]] = []

    def donated(self) -> tuple[int, ...]:
        """The positions of the next call's arguments whose memory nothing else refers to."""
        number = len(self._lines)
        return tuple(
            position
            for position, (code, tensor) in enumerate(self._calls[number].arguments)
            if code == tensor and self._last_read[tensor] == number and self._is_unshared(tensor)
        )

    def _is_unshared(self, tensor: str) -> bool:
        storages = self._storages[tensor]
        return [self._references[storage] for storage in storages] == [1] and storages.isdisjoint(self._callers)

    def add(self, function: int, trace: Trace) -> None:
        number = len(self._lines)
        arguments, outputs = self._calls[number]
        dying = list({a.tensor: None for a in arguments if a.tensor and self._last_read[a.tensor] == number})
        lines = [f"remat_args = [{', '.join(argument.code for argument in arguments)}]"]
        lines += [f"del {', '.join(dying)}"] if dying else []
        self._lines.append([*lines, f"[{', '.join(outputs)}] = remat_functions[{function}](remat_args)"])
        self._events.append(_inlined(trace, f"{number}.", self._calls[number], dying))
        self._follow_storages(number, trace)
        self._references.subtract(storage for tensor in dying for storage in self._storages[tensor])

    def _follow_storages(self, number: int, trace: Trace) -> None:
        arguments, outputs = self._calls[number]
        given = [self._storages[argument.tensor] for argument in arguments]
        found = [
            set[Hashable]().union(*(given[n] if n < len(given) else [(number, n)] for n in storages))
            for storages in storages_of_outputs(trace)
        ]
        involved = set[Hashable]().union(*given, *found)
        self._last_use |= dict.fromkeys(involved, number)
        for output, name, storages in zip(outputs, trace.outputs, found):
            self._storages[output] = storages or involved | self._callers  # such as a constant, which no trace follows
            self._references.update(self._storages[output])
            if name in trace.inputs and (tensor := arguments[trace.inputs.index(name)].tensor) in self._input_of:
                self._input_of[output] = self._input_of[tensor]

    def finish(self, segments: Sequence[Segment]) -> tuple[str, Trace]:
        """A function `call`, of a list of the inputs. It is a generator if it hands gradients over early."""
        codes: list[str] = [result.code for result in self._results]
        names = [tensor and self._input_of.get(tensor, tensor) for _, tensor in self._results]
        for number, positions in self._yields(segments).items():
            tensors = {position: codes[position] for position in positions}
            variables = list(dict.fromkeys(tensors.values()))
            handed = ", ".join(f"{position}: {tensor}" for position, tensor in tensors.items())
            self._lines[number] += [f"remat_handed = {{{handed}}}", f"del {', '.join(variables)}", "yield remat_handed"]
            self._events[number] += handing_over(tensors, variables)
            for position in positions:
                codes[position], names[position] = "None", handed_over(position)
        lines = ["def call(remat_args):", f"[{', '.join(self._inputs)}] = remat_args", "remat_args.clear()"]
        lines += [line for call in self._lines for line in call]
        source = "\n    ".join([*lines, f"return ({''.join(f'{code}, ' for code in codes)})"])
        return source, Trace(self._inputs, [event for events in self._events for event in events], names)

    def _yields(self, segments: Sequence[Segment]) -> dict[int, list[int]]:
        """By the call that they follow, the positions of the gradients that leave.

        A storage that two gradients share leaves with the later, and one of the caller's at the end.
        """
        storages = [self._storages[result.tensor] for result in self._results]
        own = {position: index for index, segment in enumerate(segments) for position in segment.positions}
        leaves_with: dict[Hashable, float] = dict.fromkeys(self._callers, math.inf)
        for position, found in enumerate(storages):
            leaves_with |= {s: max(leaves_with.get(s, 0), own.get(position, math.inf)) for s in found}
        latest = {n: max(map(leaves_with.__getitem__, storages[n]), default=math.inf) for n in own}
        yields, due = defaultdict[int, list[int]](list), 0
        for index, (positions, parameters) in enumerate(segments):
            read = [*(s for position in positions for s in storages[position]), *(self._inputs[n] for n in parameters)]
            due = max([due, *(self._last_use.get(storage, 0) for storage in read)])
            if due < len(self._calls) - 1 and (leaving := [n for n in own if latest[n] == index]):
                yields[due] += leaving
        return yields


def _inlined(trace: Trace, prefix: str, call: Call, dying: list[str]) -> list[Event]:
    """A function's events among its caller's. `prefix` keeps the names of its variables apart."""
    inputs = [Event("alias", prefix + name, 0, [a.tensor]) for name, a in zip(trace.inputs, call.arguments)]
    body = [
        Event(kind, prefix + name, size, [source and prefix + source for source in sources])
        for kind, name, size, sources in trace.events
    ]
    outputs = [Event("alias", own, 0, [name and prefix + name]) for own, name in zip(call.outputs, trace.outputs)]
    is_bound = {event.name: event.kind != "free" for event in (*inputs, *body) if event.kind != "workspace"}
    left = [Event("free", name) for name, bound in is_bound.items() if bound]
    return [*inputs, *(Event("free", name) for name in dying), *body, *outputs, *left]
