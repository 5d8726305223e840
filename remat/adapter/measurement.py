"""Ties a recorder's events to the calls of compiled graphs, from the first call to the end of the backward."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from remat.adapter import autograd
from remat.adapter.recorder import Recorder
from remat.plan.memory.measured import Call, Mark, Recording, Span


class Measurement:
    """Knows a call by the sequence number that autograd had reached as the call began."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.starts: list[int] = []
        self.calls: list[tuple[object, Call]] = []  # each with its graph
        self.nodes_alive = 0
        # Storages from before the first call: their bytes, and whether the step is known to have made them.
        self.earlier: dict[weakref.ref[torch.UntypedStorage], tuple[int, bool]] = {}

    def forward(self, graph: object, call: Call, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not self.calls:
            tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
            self._add_earlier(tensor for tensor in tensors if tensor.grad_fn or not call.takes_the_batch)
        self.calls.append((graph, call))
        self.starts.append(autograd.next_sequence_number())
        self.nodes_alive += 1
        node = None
        try:
            with self.recorder.span(Span.FORWARD, self.starts[-1]):
                outputs = compiled(*args)
            node = autograd.node_of_call(outputs, graph)
            return outputs
        finally:
            weakref.finalize(node, self._node_freed) if node else self._node_freed()

    def _node_freed(self) -> None:
        self.nodes_alive -= 1
        if not self.nodes_alive:  # no backward can come
            self.recorder.close()

    def backward(self) -> AbstractContextManager[None]:
        """For the backward of a compiled graph to run in."""
        return self.recorder.span(Span.BACKWARD, self._start_of(autograd.running_sequence_number()))

    def _start_of(self, sequence_number: int | None) -> int | None:
        """Of the call that made a node."""
        index = bisect_right(self.starts, sequence_number or 0)
        return self.starts[index - 1] if index else None

    def starts_of(self, nodes: list[Node], owner: object) -> list[int] | None:
        """Of a backward's calls, if all were recorded. Also counts what its nodes from before them have saved."""
        recorded = {start: graph for start, (graph, _) in zip(self.starts, self.calls)}
        starts = []
        for node in nodes:
            if graph := autograd.graph_of(node, owner):
                if (start := self._start_of(node._sequence_nr())) is None or recorded.pop(start, None) is not graph:
                    return None
                starts.append(start)
            elif not starts:
                self._add_earlier(autograd.saved_tensors(node))
        return starts

    def _add_earlier(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            base = tensor if tensor._base is None else tensor._base
            if self.recorder.sees(tensor) and not isinstance(base, nn.Parameter):
                storage = tensor.untyped_storage()
                self.earlier.setdefault(weakref.ref(storage), (storage.nbytes(), base.grad_fn is not None))

    def recording(self, starts: list[int]) -> Recording | None:
        """Of the step that those calls make up, once its backward has ended. None if another profiler cut it short."""
        events, first = self.recorder.events, Mark(Span.FORWARD, True, starts[0])
        if first not in events:
            return None
        indices: dict[int | None, int] = {start: index for index, start in enumerate(starts)}
        calls = {start: call for start, (_, call) in zip(self.starts, self.calls)}
        return Recording(
            [e._replace(call=indices.get(e.call)) if isinstance(e, Mark) else e for e in events[events.index(first) :]],
            [calls[start] for start in starts],
            # One that outlives the backward, such as a buffer or the batch, was there before the step.
            sum(size for storage, (size, is_made) in self.earlier.items() if is_made or storage() is None),
            self.recorder.real,
        )
