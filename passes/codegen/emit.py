"""This module writes one plan as a forward and a backward graph, for `remat.partitioner` and for a nested region."""

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import fake_mode_of, written_arguments
from remat.passes.codegen import rng
from remat.passes.codegen.dtypes import DtypeChecker, annotation
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import (
    IN_MEMORY,
    in_backward,
    is_getitem,
    is_scalar_expression,
    storage_root,
    val,
)
from remat.passes.lowering import Lowering
from remat.plan.fuse import Kernel
from remat.plan.graph import Action, Graph, Plan
from remat.runtime import transfers  # noqa: F401 (it defines the ops)


def emit(lowering: Lowering, kernels: list[Kernel], graph: Graph, plan: Plan) -> tuple[fx.GraphModule, fx.GraphModule]:
    emitter = _Emitter(lowering)
    for action, subject in plan.schedule:
        if action in (Action.RUN, Action.RERUN):
            emitter.run(subject, kernels[subject], set(graph.ops[subject].inputs), action is Action.RERUN)
        elif action is Action.SAVE_STATE:
            emitter.states[subject] = None
        elif action is Action.BEGIN_BACKWARD:
            emitter.begin_backward()
        else:
            assert action is Action.COPY, "neither caller offloads"
            emitter.copy_value(subject)
    return emitter.finish()


class _Emitter:
    """The emitter builds one joint graph in the plan's order, in which each recomputation is a node of its own."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.dtypes = DtypeChecker(lowering.joint)
        self.graph = fx.Graph()
        self.placeholders = {n: self.graph.node_copy(n) for n in lowering.joint.graph.find_nodes(op="placeholder")}
        # These two map a value's number to the node that made it last, and to the node that made it first.
        self.latest = {lowering.value_of[n]: new for n, new in self.placeholders.items() if n in lowering.value_of}
        self.first = dict(self.latest)
        # Each random op that is replayed has its saved generator state here.
        self.states: dict[int, fx.Node | None] = {}
        self.backward = {new for node, new in self.placeholders.items() if in_backward(node)}
        self.returned: list[Any] | None = None  # These are the forward's outputs, once the backward has begun.
        self.region = 0
        self.made_in_pass: dict[fx.Node, fx.Node] = {}

    def run(self, index: int, kernel: Kernel, leaves: set[int], is_rerun: bool) -> None:
        original = self.lowering.op_nodes[kernel.members[-1]]
        if original is None:
            return
        resolved: dict[fx.Node, fx.Node] = {}
        for stored in filter(None, map(self.lowering.op_nodes.__getitem__, kernel.also_stored)):
            self._bind(stored, self._resolve(stored, leaves, resolved, self.latest), is_rerun)
        # A write goes to the input itself, never to the copy that was taken for the backward.
        written = {node: self._resolve(node, self.first, {}, self.first) for node in written_arguments(original)}
        node = self._copy(original, lambda n: written.get(n) or self._resolve(n, leaves, resolved, self.latest))
        if index in self.states and is_rerun:
            rng.replay(node, self.states[index])  # type: ignore[arg-type]
        elif index in self.states:
            self.states[index], node = rng.saving_state(node)
        self._bind(original, node, is_rerun)
        self.region += kernel.backward

    def _bind(self, original: fx.Node, node: fx.Node, is_rerun: bool) -> None:
        """Record the values that `node` makes. A tuple is unpacked at once, so that each part can be freed alone."""
        if original in self.lowering.value_of:
            if not (is_rerun and original in self.lowering.facts.legality.kept):
                value = self.lowering.value_of[original]
                self.latest[value] = node
                node.meta[IN_MEMORY] = bool(self.lowering.facts.legality.stored.get(original))
                self.first.setdefault(value, node)
            return
        for user in filter(is_getitem, original.users):
            self._bind(user, self._copy(user, lambda _: node), is_rerun)

    def _resolve(
        self, node: fx.Node, leaves: Container[int], resolved: dict[fx.Node, fx.Node], instances: dict[int, fx.Node]
    ) -> fx.Node:
        """Return the new node for an input. Unless it is among the `leaves`, which are in memory, it is made here."""
        value = self.lowering.value_of.get(node)
        if value is not None and value in leaves:
            return instances[value]
        if node.op == "placeholder":
            return self.placeholders[node]
        if known := resolved.get(node) or self.made_in_pass.get(node):
            return known
        inputs = {other: self._resolve(other, leaves, resolved, instances) for other in node.all_input_nodes}
        made = self._copy(node, inputs.__getitem__)
        # A node that defines a symbol may do so only once in a graph.
        once = node.op == "get_attr" or is_scalar_expression(node) or node.meta.get("unbacked_bindings")
        (self.made_in_pass if once else resolved)[node] = made
        return made

    def _copy(self, original: fx.Node, argument: Any) -> fx.Node:
        node = self._added(self.graph.node_copy(original, argument))
        for key in ("recompute", "ac_graph_id"):
            node.meta.pop(key, None)
        if note := annotation(original, self.returned is not None, self.region):
            node.meta["remat"] = note
            self.dtypes.check(node, note)
        node.target = self.lowering.target_of(original)
        return node

    def _call(self, op: Any, *args: Any) -> fx.Node:
        node = self._added(self.graph.call_function(op, args))
        with fake_mode_of(self.graph):
            node.meta["val"] = op(*fx.map_arg(args, val))
        return node

    def _added(self, node: fx.Node) -> fx.Node:
        if self.returned is not None:
            self.backward.add(node)
        return node

    def copy_value(self, value: int) -> None:
        self.latest[value] = self._call(torch.ops.remat.snapshot.default, self.latest[value])

    def _results(self, outputs: list[Any], instances: dict[int, fx.Node]) -> list[Any]:
        resolved: dict[fx.Node, fx.Node] = {}
        return list(fx.map_arg(outputs, lambda node: self._resolve(node, instances, resolved, instances)))

    def begin_backward(self) -> None:
        count = self.lowering.facts.num_fwd_outputs
        self.returned = self._results(results(self.lowering.joint.graph)[:count], self.first)
        self.made_in_pass = {}

    def finish(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        joint, count = self.lowering.joint, self.lowering.facts.num_fwd_outputs
        gradients = self._results(results(joint.graph)[count:], self.latest)
        self.graph.output([*(self.returned or ()), *gradients]).meta = dict(joint.graph.output_node().meta)
        read = {source for node in self.backward for source in node.all_input_nodes} | set(gradients)
        saved = [node for node in self.graph.nodes if node in read and node not in self.backward]
        for node in saved:
            if node.op != "placeholder" and storage_root(node).op != "placeholder":
                node.meta.pop(aot.UNCHECKED, None)
        return aot.split(aot.module_of(joint, self.graph), self.backward, saved, count)
