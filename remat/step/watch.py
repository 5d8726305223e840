"""Follows steps as they run, and shows each new kind of step to the ledger once."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from remat.adapter import autograd
from remat.reporting import latest
from remat.step import notices
from remat.step.compiled import CompiledGraph
from remat.step.ledger import Ledger
from remat.step.outside import Observed, observe
from remat.step.room import Room
from remat.step.sharing import KnownStep
from remat.step.stages import stages_of

MOST_CALLS = 4096  # remembered between two backwards
MOST_KINDS = 64  # of steps


class Watch:
    def __init__(
        self,
        ledger: Ledger,
        on_graph: Callable[[CompiledGraph], None] = lambda graph: None,
        on_step: Callable[[KnownStep], None] = lambda step: None,
    ) -> None:
        self.ledger, self.on_graph, self.on_step = ledger, on_graph, on_step
        self.calls: deque[CompiledGraph] = deque(maxlen=MOST_CALLS)
        self.sizes: deque[dict[Any, int]] = deque(maxlen=MOST_CALLS)  # of each of those calls
        self.thread = threading.get_ident()
        self.backward_id = -1
        self.kinds: dict[tuple[CompiledGraph, ...], tuple[list[CompiledGraph], KnownStep]] = {}
        self.warned: set[str] = set()

    def forward_called(self, graph: CompiledGraph, sizes: dict[Any, int]) -> None:
        graph.latest_sizes = sizes
        self.calls.append(graph)
        self.sizes.append(sizes)
        self.thread = threading.get_ident()

    def backward_called(self, graph: CompiledGraph) -> None:
        """Steps are of one kind if the same calls came before the same first backward."""
        if self.backward_id == (running := autograd.backward_id()):
            return
        self.backward_id, kind = running, (graph, *self.calls)
        seen = self.kinds.get(kind)
        try:
            if seen is None or seen[1].unresolved or seen[1].is_gone():
                seen = self._learn(kind)
        finally:
            self.calls.clear()
            self.sizes.clear()
        if seen:
            latest.publish(lambda: self.ledger.report(*seen))

    def _learn(self, kind: tuple[CompiledGraph, ...]) -> tuple[list[CompiledGraph], KnownStep] | None:
        observed = observe(autograd.running_backward(self.thread), self._graph_of)
        if not observed.graphs:
            return None
        step = self._step_of(observed)
        self.ledger.learn(step)
        self.on_step(step)
        if len(self.kinds) == MOST_KINDS:
            del self.kinds[next(iter(self.kinds))]
        self.kinds[kind] = step.calls, step
        for message in self.ledger.unmet_overrides(step.graphs) + notices.out_of_reach(step):
            # Figures change with the sizes, and the rest need only be said once.
            if (gist := "".join(filter(str.isalpha, message)) if "iB" in message else message) not in self.warned:
                self.warned.add(gist)
                warnings.warn(message, stacklevel=2)
        return self.kinds[kind]

    def _graph_of(self, node: Any) -> CompiledGraph | None:
        compiled = autograd.compiled_backward_of(node)
        return compiled.remat_graph if getattr(compiled, "remat_watch", None) is self else None

    def _step_of(self, observed: Observed) -> KnownStep:
        headrooms = {graph: graph.headroom(graph.latest_sizes) for graph in observed.graphs if graph.latest_sizes}
        for graph, sizes in zip(self.calls, self.sizes):
            if graph in headrooms:
                headrooms[graph] = min(headrooms[graph], graph.headroom(sizes))
        loose = {graph: headroom for graph, headroom in headrooms.items() if graph.bounds and headroom > 1}
        return KnownStep(observed.graphs, stages_of(observed, headrooms), _room_of(observed), observed.is_gone, loose)


def _room_of(observed: Observed) -> Room | None:
    """The first graph saw the device before the step had put anything on it."""
    room = observed.graphs[0].room
    if room is None:
        return None
    if len(observed.graphs) > 1 and room.allocator:
        requests = {graph: graph.requests() for graph in set(observed.graphs)}
        whole = room.with_slack_for([requests[g] for g in observed.graphs], any(g.sizes_change for g in requests))
        # The slack of earlier plans stays, or the plans could change back and forth.
        room = replace(whole, gpu_slack=max(whole.slack, room.slack))
    if observed.sharded:
        return room
    trained = max(room.trained_bytes, observed.trained_bytes)
    return replace(room, in_use=max(room.in_use, trained), trained_bytes=trained)
