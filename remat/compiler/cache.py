"""Saves a restarted job from tracing a graph and running its passes again.

The code of the graph's functions is in Inductor's own cache. No plan is kept, since plans are chosen at each call.
"""

import hashlib
import logging
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from remat.adapter import aot_cache, caches, pickling
from remat.compiler.program import Program
from remat.compiler.setting import Setting
from remat.passes.dynamo.module_paths import module_path
from remat.passes.fx.libraries import parameter_positions

log = logging.getLogger("remat")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()


class TraceCache:
    """The cache's entry for one of Dynamo's graphs, which includes the guards that tracing added."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], setting: Setting, name: str) -> None:
        self._inputs, self._setting, self._name, self._store = inputs, setting, name, caches.store()
        self._key = self._key_of(module) if self._store else None

    @property
    def is_on(self) -> bool:
        return self._key is not None

    def _key_of(self, module: fx.GraphModule) -> str | None:
        if not (torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in self._inputs)):
            return None
        try:
            key = aot_cache.key_of(module, self._inputs, self._setting.config or {})
        except aot_cache.NotCacheable as reason:
            log.debug("%s is not kept for a restart: %s", self._name, reason)
            return None
        # The key covers where each node came from, since reports name that, and `keep` and `recompute` match it.
        graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
        nodes = (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))
        origins = [(module_path(node), node.stack_trace, node.meta.get("custom")) for node in nodes]
        options = self._setting.options.model_dump(include={"keep", "recompute", "pure", "offload"})
        setting = self._setting
        facts = setting.shared_inputs, setting.checkpoint_inputs, setting.why_at_the_end, setting.hidden_sizes
        return _digest((key, origins, options, facts, sorted(parameter_positions(module, self._inputs))))

    def read(self) -> tuple[Program, Any] | None:
        """Return the program and the code that AOTAutograd runs around it, or None if no usable entry is cached."""
        found = self._store.read("trace of a graph", self._key, pickle.loads) if self._store and self._key else None
        try:
            kept = found and aot_cache.assume(found[0], self._inputs) and pickling.loads(found[1])
        except ValueError as reason:
            log.debug("What is kept of %s is of no use: %s", self._name, reason)
            return None
        if not (kept and kept[0].resume(self._setting)):
            return None
        log.debug("%s comes from the cache", self._name)
        return kept  # type: ignore[no-any-return]

    def write(self, program: Program, traced: Callable[..., Any]) -> None:
        if self._store and self._key:
            try:
                content = pickling.dumps((program, aot_cache.entry_of(traced)))
            except pickle.PicklingError as reason:
                log.debug("%s is not kept for a restart: %s", self._name, reason)
            else:
                self._store.write(
                    "trace of a graph", self._key, pickle.dumps((aot_cache.guards_on(self._inputs), content))
                )
