"""Follows steps as they run, and shows each new kind of step to the ledger once."""

import threading
import warnings
from collections import deque
from collections.abc import Hashable
from typing import Any

from remat.adapter import autograd
from remat.report import latest
from remat.report.sizes import size_text
from remat.step.compiled import CompiledGraph
from remat.step.ledger import Ledger
from remat.step.outside import observe
from remat.step.sharing import KnownStep
from remat.step.stages import outside_bytes, stages_of

MOST_CALLS = 4096  # remembered between two backwards
MOST_KINDS = 64  # of steps
WORTH_A_WARNING = 2**20  # bytes


class Watch:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.calls: deque[CompiledGraph] = deque(maxlen=MOST_CALLS)
        self.thread = threading.get_ident()
        self.backward_id = -1
        self.kinds: dict[tuple[CompiledGraph, ...], tuple[list[CompiledGraph], KnownStep]] = {}
        self.warned: set[str] = set()

    def forward_called(self, graph: CompiledGraph) -> None:
        self.calls.append(graph)
        self.thread = threading.get_ident()

    def backward_called(self) -> None:
        if self.backward_id == autograd.backward_id() or not self.calls:
            return
        self.backward_id = autograd.backward_id()
        kind = tuple(self.calls)
        self.calls.clear()
        if kind not in self.kinds and (seen := self._learn()):
            if len(self.kinds) == MOST_KINDS:
                del self.kinds[next(iter(self.kinds))]
            self.kinds[kind] = seen
        if seen := self.kinds.get(kind):
            latest.publish(lambda: self.ledger.report(*seen))

    def _graph_of(self, node: Any) -> CompiledGraph | None:
        compiled = autograd.compiled_backward_of(node)
        return compiled.remat_graph if getattr(compiled, "remat_watch", None) is self else None

    def _learn(self) -> tuple[list[CompiledGraph], KnownStep] | None:
        observed = observe(autograd.running_backward(self.thread), self._graph_of)
        if not observed.graphs:
            return None
        stages = stages_of(observed)
        # Of several compilations of one place, the largest stands for all.
        by_size = sorted(observed.graphs, key=lambda graph: graph.footprint.held_bytes)
        graphs: dict[Hashable, CompiledGraph] = {graph.place: graph for graph in observed.graphs + by_size}
        step = KnownStep(stages, graphs, dict(graphs))
        self.ledger.learn(step)
        for graph in observed.graphs:
            graph.stale = graphs[graph.place].stale
        outside, inside = outside_bytes(stages), sum(graph.baseline.held_bytes for graph in observed.graphs)
        messages = self.ledger.unmet_wishes(observed.graphs)
        if outside > max(inside, WORTH_A_WARNING):
            messages.append(
                f"Most of this step's memory, about {size_text(outside)}, is held by code that remat did not compile, "
                "where it cannot be fitted to the budget. Compile the whole model with its loss, and see "
                "TORCH_LOGS=graph_breaks for code that Dynamo skips."
            )
        for message in messages:
            if message not in self.warned:
                self.warned.add(message)
                warnings.warn(message, stacklevel=2)
        return observed.graphs, step
