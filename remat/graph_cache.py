"""Spares a restart the tracing, the passes and the compiling of a graph, and not the choice of its plan.

The joint graph is kept, with what the passes made of it, under the key of Dynamo's graph. Its plan is chosen afresh,
for the device and the step as they are now. The code is kept under the key of that plan, and is audited as new code
is. If the job had to compile the graph again once its step was known, the plan that it came to is kept too, for a
restart to begin with.
"""

import hashlib
import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from remat.adapter import aot_cache, caches, dynamo, pickling
from remat.adapter.aot import PartitionFn
from remat.compiler.program import Program, Setting
from remat.compilers import Code, InductorCompiler
from remat.passes.dynamo.module_paths import module_path
from remat.passes.fx.libraries import parameter_positions
from remat.step.records import LastRun
from remat.util.store import Store

log = logging.getLogger("remat")

MOST_BACKWARDS = 128  # for which a restart passes over faster plans; enough to accumulate a first batch


class CachingCompiler(InductorCompiler):
    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], partition: PartitionFn) -> Callable[..., Any]:
        if not (store := caches.store()) or not (key := self._key(module, inputs)):
            return super().compile(module, inputs, partition)
        entries, attempts = _Entries(store, key, inputs, self.graph.frame.name), self.graph.attempts
        self._recall_last_run(store, key)
        parameters = parameter_positions(module, inputs)
        setting = self.setting(parameters, dynamo.unbacked_inputs(module))
        program_key = repr((setting, sorted(parameters)))
        if (program := entries.read("program", program_key)) and self._plan(program, setting):
            last_run = self.graph.decision.last_run
            plan_key = last_run.plan_key if last_run else self._plan_key()
            if found := entries.read("code", self._code_key(plan_key)):
                self._keep_for_next_run(store, key, plan_key)
                log.debug("%s comes from the cache", self.graph.frame.name)
                return aot_cache.compiled_from(found[0], inputs, *self.resume(found[1]))
        self.graph.attempts, self.coordinator.progress.phase, self.with_an_entry = attempts, "tracing", True
        compiled = super().compile(module, inputs, partition)
        if self.graph.attempts and entries.write("program", program_key, lambda: self.graph.program):
            plan_key = self._plan_key()
            entries.write("code", self._code_key(plan_key), lambda: (aot_cache.entry_of(compiled), self.code()))
            self._keep_for_next_run(store, key, plan_key)
        return compiled

    def _plan(self, program: Program, setting: Setting) -> bool:
        self.coordinator.progress.phase = "planning"
        with aot_cache.as_when_partitioning(self.config):
            if is_of_use := program.resume(setting):
                self.coordinator.plan(self.graph, program)
        return is_of_use

    def _recall_last_run(self, store: Store, key: str) -> None:
        """It is put back once a review has kept it, so a plan that runs out of memory does so only once."""
        history, frame = self.coordinator.history(self.graph.frame), self.graph.frame
        if not (history.first_keys or history.step):
            model = frame.resident_bytes, frame.trained_sizes
            history.first_keys = key, _digest((self.coordinator.options, model, _job()))
            if last_run := store.read("last run", repr(history.first_keys), pickle.loads):
                store.remove("last run", repr(history.first_keys))
                history.last_run = last_run

    def _keep_for_next_run(self, store: Store, key: str, plan_key: str) -> None:
        graph, gradients = self.graph, self.coordinator.job.gradients
        history, last_run = self.coordinator.history(graph.frame), graph.decision.last_run
        if not (keys := history.first_keys) or keys[0] != key or not (history.step or last_run):
            return
        if history.retained or history.all_outputs_used:  # no later run would find out that these no longer hold
            return
        (variant, plan), sizes, setting = graph.choice, graph.record.range, graph.program.setting
        ops = tuple(op.name for op in variant.graph.ops)
        learned = graph.record.budget.baseline_peak, setting.whole_step
        backwards = last_run.backwards if last_run else min(gradients.backwards + 1, MOST_BACKWARDS)
        this_run = LastRun(variant.number, ops, plan, sizes.sizes, sizes.bounds, *learned, backwards, plan_key)
        graph.on_kept = cache(lambda: store.write("last run", repr(keys), pickle.dumps(this_run)))

    def _key(self, module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
        if not (torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)):
            return None
        try:
            if self._uses_cuda_graphs:
                raise aot_cache.NotCacheable("it runs as a CUDA graph")
            key = aot_cache.key_of(module, inputs, self.config)
        except aot_cache.NotCacheable as reason:
            log.debug("%s is not kept for a restart: %s", self.graph.frame.name, reason)
            return None
        # Reports name these, and `keep` and `recompute` match them.
        graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
        nodes = (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))
        return _digest((key, [(module_path(node), node.stack_trace, node.meta.get("custom")) for node in nodes]))

    def _plan_key(self) -> str:
        variant, plan = self.graph.choice
        return _digest((variant.graph, variant.tiles, plan, self.graph.sizes.key, self.barriers))

    def _code_key(self, plan_key: str) -> str:
        program = self.graph.program
        facts = sorted(program.absent_tangents), program.why_at_the_end, program.workspaces.key, program.device
        return repr((plan_key, facts, self.coordinator.options))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()


def _job() -> object:
    """What tells a restart from another job that runs the same graph: the command, and the lines that led here."""
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None)]
    return sys.argv, os.environ.get("RANK"), os.environ.get("WORLD_SIZE"), lines


class _Entries:
    """Of one graph of Dynamo's. Each comes with the guards that had been added by the time it was made."""

    def __init__(self, store: Store, key: str, inputs: Sequence[Any], name: str) -> None:
        self.store, self.key, self.inputs, self.name = store, key, inputs, name

    def read(self, kind: str, question: str) -> Any:
        guards, value = self.store.read(kind, self.key + question, pickle.loads) or (None, None)
        try:
            return value and aot_cache.assume(guards, self.inputs) and pickling.loads(value)
        except ValueError as reason:
            log.debug("The kept %s of %s is of no use: %s", kind, self.name, reason)
            return None

    def write(self, kind: str, question: str, value: Callable[[], Program | tuple[Any, Code]]) -> bool:
        """Returns whether it is of a kind that can be kept."""
        try:
            content = pickle.dumps((aot_cache.guards_on(self.inputs), pickling.dumps(value())))
        except pickle.PicklingError as reason:
            log.debug("%s is not kept for a restart: %s", self.name, reason)
            return False
        self.store.write(kind, self.key + question, content)
        return True
