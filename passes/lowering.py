"""Turns a joint FX graph into the planner's graph of values and ops, which has no torch objects in it."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import is_dense, is_higher_order, op_name, tree_leaves, written_arguments
from remat.adapter.rng import state_bytes
from remat.adapter.symbols import expression
from remat.adapter.triton import is_triton_kernel, kernel_name, written_tensors
from remat.passes.analysis import generated
from remat.passes.analysis.legality import Legality, is_unknown
from remat.passes.analysis.storages import COPYING, StorageCopies
from remat.passes.analysis.tangents import tangents_of
from remat.passes.analysis.weights import CHECKED
from remat.passes.cost import work
from remat.passes.cost.workspace import Usage, Workspaces
from remat.passes.dynamo.autocast import autocast_of
from remat.passes.dynamo.module_paths import module_path
from remat.passes.fx.clean import must_run, results, with_ancestors
from remat.passes.fx.equal_calls import first_equal_calls
from remat.passes.fx.nodes import (
    ADDS_IN_PLACE,
    SCALES,
    in_backward,
    is_collective,
    is_getitem,
    is_random,
    is_scalar_expression,
    is_tensor,
    producer,
    readers,
    source_line,
    storage_root,
    tensors_of,
    val,
    viewed,
)
from remat.passes.fx.sizes import Sizes
from remat.passes.joint.gradients import gradients_of
from remat.plan.cost.devices import Device
from remat.plan.graph import Fusion, Graph, Kind, Op, Override, Unit, Value
from remat.runtime.fingerprints import gpu_workspace
from remat.runtime.loops import LOOP
from remat.runtime.products import IN_PLACE, SCALE
from remat.runtime.writes import COMPACT

SMALLEST_OFFLOAD = 2**16  # A transfer of fewer bytes than this costs its latency and saves little.
SMALLEST_ACCUMULATION = 2**16  # Adding in place takes a call into Python, which a smaller sum is not worth.


@dataclass(frozen=True)
class Facts:
    """What the earlier passes found, and the device and options to plan for."""

    num_fwd_outputs: int
    legality: Legality
    overrides: dict[fx.Node, Override]
    workspaces: Workspaces
    device: Device
    device_type: str  # Only tensors on this type of device count against the budget.
    offload: bool = False
    # Each gradient that can leave before the backward ends maps to the inputs that a hook may then update.
    early: Mapping[fx.Node, list[fx.Node]] = field(default_factory=dict)


class _OpCost(NamedTuple):
    """The facts about an op that are the same for all equal calls of it."""

    fusion: Fusion
    flops: int
    unit: Unit
    arithmetic: int
    ordered: bool
    bytes_read: list[int]  # Each input has an entry.


class Lowering:
    """Numbers the storages and ops of a joint graph. The numbers do not depend on its sizes.

    Views and arithmetic on sizes get none: they are emitted again wherever they are needed.
    """

    def __init__(self, joint: fx.GraphModule, facts: Facts) -> None:
        self.joint, self.facts = joint, facts
        self.copies = StorageCopies(joint.graph, facts.workspaces.inductor)
        self.value_nodes: list[fx.Node] = []
        self.value_of: dict[fx.Node, int] = {}
        self._reads: dict[fx.Node, dict[int, None]] = {}  # This has the values behind each node, as an ordered set.
        self._outputs: dict[fx.Node, list[int]] = {}
        for node in joint.graph.nodes:
            self._number(node)
        outputs = [node for node in results(joint.graph) if isinstance(node, fx.Node)]
        self.returned = [n for n in results(joint.graph)[: facts.num_fwd_outputs] if isinstance(n, fx.Node)]
        self.gradients = outputs[len(self.returned) :]
        self.tangents = [n for n in joint.graph.find_nodes(op="placeholder") if in_backward(n)]
        self._first_equal = first_equal_calls(joint.graph)
        self._like = {node: _first_equal_value(node, self._first_equal) for node in self.value_nodes}
        self._described: dict[fx.Node, Op] = {}
        self._values: dict[fx.Node, Value] = {}
        ops = list(self._outputs)
        # None stands for autograd's own work: making the tangents, and taking over the gradients.
        self.op_nodes = [*(n for n in ops if not in_backward(n)), None, *filter(in_backward, ops), None]

    def _number(self, node: fx.Node) -> None:
        if node.op == "output":
            return
        if node.op == "get_attr" or viewed(node) or is_scalar_expression(node):
            self._reads[node] = {value: None for other in node.all_input_nodes for value in self._reads[other]}
            return
        call = node
        while is_getitem(call):
            call = call.args[0]  # type: ignore[assignment]
        outputs = self._outputs.setdefault(call, []) if node.op == "call_function" else []
        self._reads[node] = {}
        if not isinstance(val(node), list | tuple | dict) and (val(node) is not None or node.users):
            self.value_of[node] = len(self.value_nodes)
            self._reads[node] = {len(self.value_nodes): None}
            outputs.append(len(self.value_nodes))
            self.value_nodes.append(node)

    def at(self, sizes: Sizes, absent_tangents: Container[str] = ()) -> Graph:
        """Return the planner's graph at these sizes.

        Each of the `absent_tangents`, whose output the loss does not use, takes only the memory of a single zero.
        """
        first_equal = self._first_equal
        costs = {node: self._cost(node, sizes) for node in dict.fromkeys(map(first_equal.__getitem__, self._outputs))}
        usages = {node: self.facts.workspaces.usage(node, sizes) for node in costs}
        usages = {node: usages[first_equal[node]] for node in self._outputs}
        kinds = {storage_root(node): Kind.GRADIENT for node in self.gradients if in_backward(storage_root(node))}
        kinds |= {storage_root(node): Kind.OUTPUT for node in self.returned}
        untraced = set() if self.facts.workspaces.inductor else _with_untraced_strides(usages, sizes)
        sized = cache(partial(self._sized, sizes, usages, absent_tangents))
        values = tuple(self._value(node, kinds.get(node), *sized(self._like[node])) for node in self.value_nodes)
        early = {self.value_of[n]: inputs for n, inputs in self.facts.early.items() if producer(n) not in untraced}
        values = tuple(
            replace(value, parameters=tuple(map(self.value_of.__getitem__, early[index]))) if index in early else value
            for index, value in enumerate(values)
        )
        tangents = tuple(self.value_of[n] for n in self.tangents if n in self.value_of)
        at_the_start, at_the_end = self._fingerprint_bytes(sizes)
        first = Op("tangents", (), tangents, True, workspace=at_the_start, ordered=True)
        handed_over = [*self.gradients, *(node for node in tangents_of(self.joint.graph) if is_held(node))]
        inputs = tuple({value: None for node in handed_over for value in self._reads[node]})
        workspace = max(self.delivery_bytes(sizes, untraced), at_the_end)
        last = Op("gradients", inputs, (), True, workspace=workspace, ordered=True, reads=(0,) * len(inputs))
        autograd = iter((first, last))
        ops = (
            self._op(n, values, sizes, usages[n], costs[first_equal[n]]) if n else next(autograd) for n in self.op_nodes
        )
        return Graph(values, tuple(ops))

    def _fingerprint_bytes(self, sizes: Sizes) -> tuple[int, int]:
        """Return the workspace for checking weights as the backward starts, and frozen ones again as it ends."""
        legality = self.facts.legality
        trained = {primal for primal, _ in gradients_of(self.joint, self.facts.num_fwd_outputs).values()}
        needs = {
            node: self.allocation(gpu_workspace(sizes.span_bytes(val(node))), val(node).device)
            for node in self.joint.graph.find_nodes(op="placeholder")
            if node.meta.get(CHECKED) is not None and val(node).device.type != "cpu"
            if node not in legality.volatile or node in legality.teachers
        }
        return max(needs.values(), default=0), max((needs[node] for node in needs.keys() - trained), default=0)

    def allocation(self, size: int, device: torch.device) -> int:
        return self.facts.device.allocation(size) if device.type == self.facts.device_type else 0

    def _sized(
        self, sizes: Sizes, usages: dict[fx.Node, Usage], absent_tangents: Container[str], node: fx.Node
    ) -> tuple[int, tuple[int, ...]]:
        """Return a value's bytes and its shape."""
        if not isinstance(tensor := val(node), torch.Tensor):
            return 0, ()
        size = tensor.itemsize if node.name in absent_tangents else self._bytes(node, sizes, usages)
        return self.allocation(size, tensor.device), sizes.shape(tensor)

    def _value(self, node: fx.Node, kind: Kind | None, size: int, shape: tuple[int, ...]) -> Value:
        if node not in self._values:
            self._values[node] = self._unsized_value(node, kind)
        return replace(self._values[node], bytes=size, shape=shape)

    def _unsized_value(self, node: fx.Node, kind: Kind | None) -> Value:
        facts, tensor = self.facts, val(node)
        if node.op == "placeholder" and not in_backward(node):
            kind = Kind.INPUT
        kind = kind or (Kind.TEMPORARY if in_backward(node) else Kind.ACTIVATION)
        if not isinstance(tensor, torch.Tensor):
            return Value(node.name, 0, kind, keep="it is not a tensor")
        override = facts.overrides.get(node) if kind is Kind.ACTIVATION else None
        hints = facts.workspaces.hints
        movable = facts.offload and kind not in (Kind.INPUT, Kind.OUTPUT) and _fills_its_storage(tensor, hints)
        stored = facts.legality.stored.get(node)
        if node in facts.legality.bans and any(user in facts.overrides for user in node.users):
            # If it were inlined, the kernel that the user wants recomputed would be banned from that too.
            stored = True
        if len(node.users) == 1 and all(map(self.scales_in_place, [node, *node.users])):
            stored = False  # The search delays one op at a time, so the two must count as one.
        return Value(
            node.name,
            0,
            kind,
            dtype=str(tensor.dtype).removeprefix("torch."),
            volatile=node in facts.legality.volatile,
            keep=facts.legality.kept.get(node),
            override=override,
            offloadable=movable and (hints.may_reach(tensor, SMALLEST_OFFLOAD) or override is Override.OFFLOAD),
            stored=stored,
        )

    def _bytes(self, node: fx.Node, sizes: Sizes, usages: dict[fx.Node, Usage]) -> int:
        tensor = val(node)
        if node.op == "placeholder":
            return sizes.span_bytes(tensor)
        if written_arguments(node) or node.meta.get(ADDS_IN_PLACE):
            return 0
        if node in self.copies.compact:
            return sizes.span_bytes(tensor)
        if first := self.copies.sized_like.get(node):
            made = first.op == "call_function" and not written_arguments(first)
            return self._bytes(first, sizes, usages) if made else sizes.storage_bytes(val(first))
        call = producer(node)
        measured = usages[call].result_bytes if call in usages else ()
        if measured and len(measured) == len(tensors_of(call)) and not call.meta.get("unbacked_bindings"):
            index = [leaf is not None for leaf in val(call)[: node.args[1]]].count(True) if is_getitem(node) else 0
            if index < len(measured):
                return measured[index]
        # Generated code allocates a result from its first element to its last, whatever storage tracing gave it.
        is_compact = self.facts.workspaces.inductor and generated.is_generated(call)
        return sizes.span_bytes(tensor) if is_compact else sizes.storage_bytes(tensor)

    def _cost(self, node: fx.Node, sizes: Sizes) -> _OpCost:
        workspaces = self.facts.workspaces
        read = [sizes.elements(val(n)) * val(n).itemsize if is_tensor(n) else 0 for n in node.all_input_nodes]
        if op_name(node.target) in work.GATHERS:
            read = [min(size, sizes.span_bytes(val(node))) for size in read]
        return _OpCost(
            generated.fusion(node) if workspaces.inductor else Fusion.OPAQUE,
            work.flops(node, sizes),
            work.unit(node),
            work.arithmetic(node, sizes),
            must_run(node) or is_collective(node) or is_unknown(node, workspaces.pure),
            read,
        )

    def _op(self, node: fx.Node, values: tuple[Value, ...], sizes: Sizes, usage: Usage, cost: _OpCost) -> Op:
        if node not in self._described:
            self._described[node] = self._unsized_op(node, cost)
        op = self._described[node]
        reads = dict.fromkeys(op.inputs, 0)
        for source, size in zip(node.all_input_nodes, cost.bytes_read):
            for value in reads.keys() & self._reads[source]:
                reads[value] = min(reads[value] + size, values[value].bytes)
        unread = 0
        if op.fusion is Fusion.OPAQUE and not is_tensor(node):
            made = sum(usage.result_bytes) or sum(map(sizes.span_bytes, tensors_of(node)))
            unread = made - sum(values[value].bytes for value in op.outputs)
        workspace = self.facts.device.allocation(usage.workspace + max(unread, 0))
        return replace(op, workspace=workspace, flops=cost.flops, arithmetic=cost.arithmetic, reads=(*reads.values(),))

    def _unsized_op(self, node: fx.Node, cost: _OpCost) -> Op:
        written, tensors, ban = written_arguments(node), tensors_of(node), self.facts.legality.bans.get(node)
        sources = (source for source in node.all_input_nodes if source not in written)
        return Op(
            node.name,
            tuple({value: None for source in sources for value in self._reads[source]}),
            tuple(self._outputs[node]),
            backward=in_backward(node),
            ban=ban,
            ordered=cost.ordered,
            mutates=tuple(self.value_of[storage_root(target)] for target in written),
            state_bytes=state_bytes(node.target, tensors[0].device) if is_random(node) and not ban and tensors else 0,
            fusion=cost.fusion,
            overwrites=self._overwritable(node, cost.fusion),
            unit=cost.unit,
            target=kernel_name(node) if is_triton_kernel(node) else op_name(node.target),
            module=module_path(node),
            source=source_line(node),
            autocast=str(autocast_of(node)),
        )

    def values_behind(self, node: fx.Node) -> Iterable[int]:
        """Return the values that reading a node reads: its own, or those that it is a view or a size of."""
        return self._reads[node]

    def target_of(self, node: fx.Node) -> Any:
        """Return the op to call for a node. Some have one that takes less memory than the traced op does."""
        if node in self.copies.compact:
            return COMPACT[node.target]
        if node.meta.get(ADDS_IN_PLACE) or self._accumulates_in_place(node):
            return IN_PLACE[node.target]
        if not self.scales_in_place(node):
            return node.target
        return SCALE if in_backward(node) and not in_backward(node.all_input_nodes[0]) else IN_PLACE[node.target]

    def scales_in_place(self, node: fx.Node) -> bool:
        """Return whether an op that scales a gradient can do so in place. Inductor arranges that by itself."""
        if not node.meta.get(SCALES) or self.facts.workspaces.inductor:
            return False
        gradient = node.all_input_nodes[0]
        root = storage_root(gradient)
        is_whole = is_dense(val(gradient)) and str(val(root).numel()) == str(val(gradient).numel())
        # An op that the factor is computed from has read the gradient by then.
        others = {reader for reader in readers(root) if reader is not node}
        return is_whole and root.op == "call_function" and others <= with_ancestors(node.all_input_nodes[1:])

    def _accumulates_in_place(self, node: fx.Node) -> bool:
        """Return whether an addition of gradients writes over the first, as autograd's own does in plain eager."""
        if self.facts.workspaces.inductor or node.target is not torch.ops.aten.add.Tensor or node.kwargs:
            return False
        total, tensor = node.args[0], val(node)
        if not (in_backward(node) and isinstance(total, fx.Node) and len(node.all_input_nodes) == 2):
            return False
        root = storage_root(total)
        if not (in_backward(root) and self._is_own(root) and list(readers(root)) == [node]):
            return False
        is_plain = type(val(total)) is type(tensor) and tensor.is_floating_point() and tensor.layout is torch.strided
        return (
            is_plain
            and self.facts.workspaces.hints.may_reach(tensor, SMALLEST_ACCUMULATION)
            and root is not storage_root(node.all_input_nodes[1])
            and (val(total).dtype, _indexing(val(total))) == (tensor.dtype, _indexing(tensor))
            and all(_is_whole(val(each)) and _elements(val(each)) == _elements(tensor) for each in (root, total))
        )

    def _overwritable(self, node: fx.Node, fusion: Fusion) -> tuple[int, ...]:
        """Return the inputs of which each element is read only where the result's is written.

        A kernel may write over such an input if their dtypes are equal too, whatever casts lie in between.
        """
        in_place = self.scales_in_place(node) or self._accumulates_in_place(node)
        if in_place or op_name(node.target).endswith((".wait_tensor", "remat.add_rows")):
            return tuple(self._reads[node.all_input_nodes[0]])  # The op returns its input.
        if is_triton_kernel(node):
            roots = [storage_root(leaf) for leaf in tree_leaves(node.kwargs) if isinstance(leaf, fx.Node)]
            written = map(storage_root, written_tensors(node))
            return tuple(self.value_of[root] for root in written if roots.count(root) == 1 and self._is_own(root))
        if fusion is not Fusion.INLINE or not work.is_elementwise(node):
            return ()
        layout, aligned = _indexing(val(node)), dict[int, bool]()
        for source in filter(is_tensor, node.all_input_nodes):
            root, tensor = storage_root(source), val(source)
            if root in self.value_of:
                is_whole = root is source or (_is_whole(val(root)) and _elements(val(root)) == _elements(tensor))
                same = _indexing(tensor) == layout and _is_whole(tensor) and is_whole and self._is_own(root)
                aligned[self.value_of[root]] = same and aligned.get(self.value_of[root], True)
        return tuple(value for value, same in aligned.items() if same)

    def _is_own(self, root: fx.Node) -> bool:
        """Return whether only the graph can refer to this memory.

        A custom op may keep a tensor or return one that it keeps, a body may return its input, and a collective reads
        its input until it is waited for.
        """

        def lets_go(call: fx.Node) -> bool:
            if call.target is LOOP or is_triton_kernel(call) or "flex_attention" in op_name(call.target):
                return True
            is_foreign = is_higher_order(call.target) or is_unknown(call, self.facts.workspaces.pure)
            return not (is_foreign or is_collective(call) or written_arguments(call) or call.meta.get(ADDS_IN_PLACE))

        is_complete = op_name(producer(root).target).endswith(".wait_tensor")
        is_new = root.op == "call_function" and (is_complete or lets_go(producer(root)))
        return is_new and all(lets_go(r) or op_name(r.target) == "aten.copy_" for r in readers(root))

    def delivery_bytes(self, sizes: Sizes, untraced_strides: Container[fx.Node] = ()) -> int:
        """Return the bytes that autograd allocates to set `.grad`.

        It copies a gradient that something else holds, or whose strides are not the parameter's. A copy that frees its
        source is transient, so only the largest of those counts.
        """
        primals = [node for node in self.joint.graph.find_nodes(op="placeholder") if not in_backward(node)]
        gradients = results(self.joint.graph)[self.facts.num_fwd_outputs :]
        sharers = Counter(map(storage_root, self.gradients))
        lasting, transient = 0, 0
        for index, node in enumerate(gradients):
            if not isinstance(node, fx.Node) or not is_tensor(node):
                continue
            tensor, root = val(node), storage_root(node)
            size = self.allocation(sizes.elements(tensor) * tensor.itemsize, tensor.device)
            owner = val(primals[index]) if len(primals) == len(gradients) else tensor
            is_known = isinstance(owner, torch.Tensor) and producer(root) not in untraced_strides
            if is_known and _strides(owner, sizes) == _strides(tensor, sizes):
                lasting += size * (gradients[index + 1 :].count(node) > 0 if sharers[root] > 1 else 0)
            elif sharers[root] > 1 or sizes.storage_bytes(tensor) < size:
                lasting += size
            else:
                transient = max(transient, size)
        return lasting + transient


def _first_equal_value(node: fx.Node, first_equal: Mapping[fx.Node, fx.Node]) -> fx.Node:
    """Return the first node whose value is as large at every size. A copy of a storage is as large as that storage."""
    return node if node.target in COPYING else first_equal[node]


def _indexing(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *map(expression, (*tensor.shape, *tensor.stride())), tensor.device


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and is_dense(tensor) and expression(tensor.storage_offset()) == 0


def _elements(tensor: torch.Tensor) -> object:
    return sympy.expand(math.prod(map(expression, tensor.shape)))


def is_held(tangent: fx.Node) -> bool:
    """Return whether a tangent stays alive throughout the backward, as a loss's does because the caller holds it."""
    return val(tangent).ndim == 0 or not aot.TANGENTS_ARE_FREED


def _strides(tensor: torch.Tensor, sizes: Sizes) -> list[int] | None:
    if tensor.layout is not torch.strided:
        return None
    return [sizes(stride) for size, stride in zip(sizes.shape(tensor), tensor.stride()) if size > 1]


def _with_untraced_strides(usages: dict[fx.Node, Usage], sizes: Sizes) -> set[fx.Node]:
    """Return the ops whose real results have other strides than were traced, and elementwise ops that pass them on."""
    found: set[fx.Node] = set()
    for node, usage in usages.items():
        differs = any(
            size > 1 and sizes(traced) != real
            for tensor, strides in zip(tensors_of(node), usage.result_strides)
            for size, traced, real in zip(sizes.shape(tensor), tensor.stride(), strides)
        )
        sources = (producer(storage_root(source)) for source in node.all_input_nodes)
        if differs or (work.is_elementwise(node) and not found.isdisjoint(sources)):
            found.add(node)
    return found


def _fills_its_storage(tensor: torch.Tensor, sizes: Sizes) -> bool:
    if tensor.layout is not torch.strided or not is_dense(tensor):
        return False
    return sizes.storage_bytes(tensor) == sizes.span_bytes(tensor) > 0
