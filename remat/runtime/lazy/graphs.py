"""Compiles a head together with the ops that were recorded on its output, once for each sequence of ops."""

from collections.abc import Callable
from typing import Any

import torch

from remat.adapter import dynamo
from remat.runtime.lazy.expressions import Source

MOST_FUNCTIONS = 64  # A caller whose ops differ in every step would otherwise compile in every step.
MOST_COMPILATIONS = 32  # Each function serves training and evaluation, at several sizes, and heads of several models.


class RecordedGraphs:
    def __init__(self, backend: Callable[..., Any]) -> None:
        self.backend = backend
        self.compiled: dict[Source, Callable[..., Any] | None] = {}

    def run(self, source: Source, arguments: list[Any]) -> Any:
        """Call the compiled function of `source`. Return None if it has a graph break, or too many are compiled."""
        if source not in self.compiled and len(self.compiled) < MOST_FUNCTIONS:
            self.compiled[source] = torch.compile(source.function(len(self.compiled)), backend=self.backend)
        if not (compiled := self.compiled.get(source)):
            return None
        try:
            with dynamo.allowing_compilations(MOST_COMPILATIONS), dynamo.without_cuts_at_buckets():
                return dynamo.call_as_one_graph(compiled, *arguments)
        except dynamo.GraphBreak:
            self.compiled[source] = None
            return None
