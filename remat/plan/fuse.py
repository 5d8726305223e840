"""This module groups ops into kernels, by choosing which values stay in memory and which their users compute inline.

Each kernel is compiled as a function of its own, so the planner reasons about the buffers that will exist.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from remat.plan.cost.devices import Device
from remat.plan.cost.seconds import arithmetic_seconds, bytes_read
from remat.plan.graph import Fusion, Graph, Kind, Op, Override
from remat.plan.order import freeing_early
from remat.plan.search.cut import Network

# Inlining a value past a library call keeps its inputs live instead of it. That pays while they are about as small.
SMALL_ENOUGH = 1.25
SMALL_RESULT = 1 / 16  # Beside a kernel's own result, a value that is no larger than this hardly adds to a peak.
MOST_SHARED_READS = 4  # Inductor stores a shared value that reads more than this many others.
MOST_INLINED_OPS = 48  # Inductor stores a value whose expression is much longer than this.
# The next three are what saving a value for the backward costs, in passes over its bytes.
SAVE_PASSES = 4  # This is more than the real write and read, since memory is what remat is short of.
COPY_PASSES = 2  # A volatile value is copied, so it is read and written once more.
# Saving a value that must be inlined is prohibitive, but finite, since the cut may have no other way.
FORBIDDEN_PASSES = 100


@dataclass(frozen=True)
class Kernel:
    """Ops that run as one function. The outputs of the last are stored, and so are those of the `also_stored`."""

    members: tuple[int, ...]
    backward: bool
    also_stored: tuple[int, ...] = ()

    @property
    def inlined(self) -> list[int]:
        return [member for member in self.members[:-1] if member not in self.also_stored]


def choose_kernels(graph: Graph, device: Device) -> list[Kernel]:
    chooser = _KernelChooser(graph, device)
    chooser.store_what_pays(range(graph.boundary), set())
    saved = chooser.cheapest_to_save()
    forward = chooser.forward_order(saved)
    # Saving stores more values, and may move ops into the forward, so the forward is decided again.
    chooser.stored |= saved
    chooser.store_what_pays(forward, set())
    kernels = chooser.kernels(forward, chooser.stored, backward=False)
    early = {value for index in forward for value in graph.ops[index].outputs}
    backward = [i for i in range(graph.boundary, len(graph.ops)) if early.isdisjoint(graph.ops[i].outputs)]
    chooser.store_what_pays(backward, early - saved)
    kernels += chooser.kernels(backward, saved | (chooser.stored - early), backward=True)
    kernels = _clustered(graph, kernels)
    return [kernels[index] for index in freeing_early(fuse(graph, kernels))]


def unfused(graph: Graph) -> list[Kernel]:
    """Return a kernel for each op, except that an op whose value is not to be stored joins its one reader."""
    kernels, inlined = [], dict[int, tuple[int, ...]]()
    for index, op in enumerate(graph.ops):
        members = (*(member for value in op.inputs for member in inlined.get(value, ())), index)
        if op.backward and len(op.outputs) == 1 and graph.values[op.outputs[0]].stored is False and op.overwrites:
            inlined[op.outputs[0]] = members
        else:
            kernels.append(Kernel(members, op.backward))
    return kernels


def fuse(graph: Graph, kernels: list[Kernel]) -> Graph:
    """Return the graph with one op for each kernel.

    Values keep their numbers, and inlined ones have no producer or user.
    """
    return Graph(graph.values, tuple(_fused_op(graph, kernel) for kernel in kernels))


def _fused_op(graph: Graph, kernel: Kernel) -> Op:
    members = [graph.ops[index] for index in kernel.members]
    root = members[-1]
    dtype = graph.values[root.outputs[-1]].dtype if root.fusion is Fusion.INLINE else None
    if len(members) == 1 and root.backward == kernel.backward and not (dtype and root.overwrites):
        return root
    may_take = {value for op in members for value in op.inputs if dtype in (None, graph.values[value].dtype)}
    inner = {value for op in members[:-1] for value in op.outputs}
    inlined = sorted(value for index in kernel.inlined for value in graph.ops[index].outputs)
    reduced = [value for value in inlined if graph.ops[graph.producer[value]].fusion is Fusion.ROOT]
    reads: dict[int, int] = {}
    # These are read at other indices than the result is written at, so they are not safe to overwrite.
    misaligned: set[int] = set()
    needed: set[int] = set()  # The result's own expression reads these.
    for op in reversed(members):
        for value, size in zip(op.inputs, bytes_read(graph, op)):
            if value not in inner:
                reads[value] = max(size, reads.get(value, 0))
            # A reduction ends before the kernel's result is written, and the compiled code has the last word on that.
            if op is root or (op.fusion is not Fusion.ROOT and not needed.isdisjoint(op.outputs)):
                needed.add(value)
                if value not in op.overwrites or not misaligned.isdisjoint(op.outputs):
                    misaligned.add(value)
    return replace(
        root,
        backward=kernel.backward,
        inputs=tuple(reads),
        outputs=(*(value for index in kernel.also_stored for value in graph.ops[index].outputs), *root.outputs),
        reads=tuple(reads.values()),
        overwrites=tuple(filter(((needed & may_take) - misaligned).__contains__, reads)),
        workspace=max(op.workspace for op in members) + sum(graph.values[value].bytes for value in reduced),
        arithmetic=sum(op.arithmetic for op in members),
        ban=next((op.ban for op in reversed(members) if op.ban), None)
        or next((graph.values[value].keep for value in inlined if graph.values[value].keep), None),
    )


def _clustered(graph: Graph, kernels: list[Kernel]) -> list[Kernel]:
    """Join a reduction to the neighbours that read its result, as a norm's scaling does, since one launch serves them.

    All of a cluster's results but the last are small or are read only inside it, so no plan would gain from running
    its kernels apart.
    """
    fused = fuse(graph, kernels)
    clusters: list[list[int]] = []
    for index in reversed(range(len(kernels))):
        if clusters and _may_join(fused, index, clusters[-1]):
            clusters[-1].insert(0, index)
        else:
            clusters.append([index])
    joined = []
    for cluster in reversed(clusters):
        *earlier, last = map(kernels.__getitem__, cluster)
        members = sorted({member for kernel in earlier for member in kernel.members} | {*last.members[:-1]})
        is_read = (any(set(fused.users[v]) - {*cluster} for v in fused.ops[index].outputs) for index in cluster[:-1])
        stored = tuple(kernel.members[-1] for kernel, is_stored in zip(earlier, is_read) if is_stored)
        joined.append(Kernel((*members, last.members[-1]), last.backward, stored))
    return joined


def _may_join(fused: Graph, index: int, later: list[int]) -> bool:
    op, last = fused.ops[index], fused.ops[later[-1]]
    if op.backward != last.backward or Fusion.OPAQUE in (op.fusion, last.fusion):
        return False
    if any(each.ban or each.ordered or not each.outputs or not each.inputs for each in (op, last)):
        return False
    results = [fused.values[value] for value in (*op.outputs, *last.outputs)]
    is_plain = not any(v.keep or v.override or v.stored or v.kind is Kind.GRADIENT for v in results[:-1])
    is_plain &= not any(v.kind is Kind.OUTPUT or not v.bytes for v in results[:-1]) and not results[-1].keep
    others = {value for each in later for value in fused.ops[each].inputs}
    if last.fusion is Fusion.INLINE:
        small = SMALL_RESULT * results[-1].bytes
    else:  # Two reductions gain only if they pass over one value, as those of a softmax do.
        small = SMALL_RESULT * max((fused.values[value].bytes for value in others & {*op.inputs}), default=0)
    readers = {user for value in op.outputs for user in fused.users[value]}
    is_private = readers <= set(later)
    is_small = sum(value.bytes for value in results[:-1]) <= small
    # The search can put off an op of the backward only if it has one result.
    is_read = bool(readers) and (is_private or not (op.backward or readers.isdisjoint(later)))
    # What the earlier kernel alone reads would have to stay in memory while the later one's result is made.
    extra = sum(fused.values[v].bytes for v in op.inputs if v not in others and fused.values[v].kind is not Kind.INPUT)
    is_inlined = is_private and op.fusion is Fusion.ROOT and last.fusion is Fusion.INLINE and others >= {*op.inputs}
    return is_plain and is_read and (is_inlined or (is_small and extra <= small))


class _KernelChooser:
    def __init__(self, graph: Graph, device: Device) -> None:
        self.graph, self.device = graph, device
        self.stored = {index for index in range(len(graph.values)) if self._must_be_stored(index)}

    def _must_be_stored(self, index: int) -> bool:
        graph, value = self.graph, self.graph.values[index]
        if index not in graph.producer or value.kind in (Kind.OUTPUT, Kind.GRADIENT) or value.stored:
            return True
        op = graph.ops[graph.producer[index]]
        return op.fusion is not Fusion.INLINE or any(graph.ops[u].fusion is Fusion.OPAQUE for u in graph.users[index])

    def store_what_pays(self, order: range | list[int], also_inlined: set[int]) -> None:
        """Store those values of the forward or backward that would cost more time or memory if inlined.

        `also_inlined` are the forward's values that the backward computes inside its own kernels.
        """
        graph = self.graph
        calls_before = dict(zip(order, accumulate(graph.ops[i].fusion is Fusion.OPAQUE for i in order)))
        # These give, for each inlined value's whole expression, the stored values that it reads, its number of ops, and
        # its arithmetic.
        leaves: dict[int, set[int]] = {}
        length: dict[int, int] = {}
        work: dict[int, int] = {}
        for index in [*sorted(graph.producer[value] for value in also_inlined), *order]:
            op = graph.ops[index]
            if op.fusion is not Fusion.INLINE:
                continue
            (value,) = op.outputs
            if index in calls_before and value in self.stored:
                continue
            read = set().union(*(leaves.get(v, {v}) for v in op.inputs))
            count = 1 + sum(length.get(v, 0) for v in op.inputs)
            if index in calls_before and graph.values[value].stored is None:
                delayed = any(calls_before.get(user, 0) > calls_before[index] for user in graph.users[value])
                kept_alive = sum(graph.values[v].bytes for v in read if graph.values[v].kind is not Kind.INPUT)
                if count > MOST_INLINED_OPS or (delayed and kept_alive > SMALL_ENOUGH * graph.values[value].bytes):
                    self.stored.add(value)
                    continue
            leaves[value], length[value] = read, count
            work[value] = op.arithmetic + sum(work.get(v, 0) for v in op.inputs)
        self._store_shared(order, leaves, work)

    def _store_shared(self, order: range | list[int], leaves: dict[int, set[int]], work: dict[int, int]) -> None:
        """Store each value that several kernels use, if computing it in each takes longer than a write and a read."""
        graph = self.graph
        kernels_of: dict[int, set[int]] = {}
        for index in reversed(order):
            outputs = graph.ops[index].outputs
            kernels_of[index] = {index}
            if len(outputs) != 1 or outputs[0] in self.stored:
                continue
            value = graph.values[outputs[0]]
            kernels = set().union(*(kernels_of.get(user, ()) for user in graph.users[outputs[0]]))
            repeated = arithmetic_seconds(work[outputs[0]], self.device) * (len(kernels) - 1)
            expensive = repeated > 2 * value.bytes / self.device.bytes_per_second
            pays = len(kernels) > 1 and (expensive or len(leaves[outputs[0]]) > MOST_SHARED_READS)
            if value.stored is None and pays and not self._widens_a_storable_value(index, order):
                self.stored.add(outputs[0])
            else:
                kernels_of[index] = kernels

    def _widens_a_storable_value(self, index: int, order: Container[int]) -> bool:
        """Return whether an op casts a value to a wider dtype, so that storing that value instead takes fewer bytes."""
        graph, op = self.graph, self.graph.ops[index]
        if op.target != "prims.convert_element_type" or len(op.inputs) != 1 or op.inputs[0] in self.stored:
            return False
        source, result = graph.values[op.inputs[0]], graph.values[op.outputs[0]]
        return source.stored is None and source.bytes < result.bytes and graph.producer[op.inputs[0]] in order

    def cheapest_to_save(self) -> set[int]:
        """Return the values that the backward reads from memory. It computes the rest inside its own kernels."""
        graph = self.graph
        early = list(range(graph.boundary))
        known = {index for index, value in enumerate(graph.values) if value.kind is Kind.INPUT}
        known.update(value for index in early for value in graph.ops[index].outputs)
        needed: set[int] = set()
        rerun_cost = np.full(len(graph.ops), math.inf)
        for index, op in enumerate(graph.ops):
            inlinable = op.fusion is Fusion.INLINE and not op.ban and not op.ordered
            if op.backward and inlinable and known.issuperset(op.inputs) and self._can_join_forward(op):
                early.append(index)
                known.update(op.outputs)
            elif op.backward:
                needed.update(known.intersection(op.inputs))
            if inlinable:  # The 1 keeps an op with no arithmetic from being free.
                rerun_cost[index] = arithmetic_seconds(op.arithmetic + 1, self.device)
        in_memory = {v for v in needed if any(self._is_backward_call(user) for user in graph.users[v])}
        rerun_cost[[graph.producer[value] for value in in_memory if value in graph.producer]] = math.inf
        save_cost = np.array([self._save_cost(index, index in in_memory) for index in range(len(graph.values))])
        return Network(graph, early, needed).saved(save_cost, rerun_cost)

    def _is_backward_call(self, index: int) -> bool:
        return self.graph.ops[index].backward and self.graph.ops[index].fusion is Fusion.OPAQUE

    def _can_join_forward(self, op: Op) -> bool:
        """A backward op that reads no gradient may run in the forward, if it makes a mask smaller than its input."""
        (value,) = op.outputs
        smaller = any(self.graph.values[v].bytes > self.graph.values[value].bytes for v in op.inputs)
        overridden = any(self.graph.values[v].override for v in op.inputs)
        # Fused with the forward, a comparison could see one operand rounded and the other not.
        from_memory = any(self.graph.values[v].stored for v in op.inputs)
        return (
            smaller
            and not (overridden or from_memory)
            and value not in self.stored
            and self.graph.values[value].dtype == "bool"
        )

    def _save_cost(self, index: int, saved_anyway: bool) -> float:
        value = self.graph.values[index]
        if saved_anyway or (value.kind in (Kind.INPUT, Kind.OUTPUT) and not value.volatile):
            return 0.0
        if value.override is Override.OFFLOAD:
            return 0.0
        extra_write = index not in self.stored
        passes = SAVE_PASSES + extra_write + COPY_PASSES * value.volatile + FORBIDDEN_PASSES * (value.stored is False)
        return passes * value.bytes / self.device.bytes_per_second

    def forward_order(self, saved: set[int]) -> list[int]:
        """Return the forward's ops in order. A backward op that joins them comes right after the last that it reads."""
        graph = self.graph
        moved = self._ancestors([graph.producer[v] for v in saved if v in graph.producer], range(graph.boundary))
        position = {index: index for index in range(graph.boundary)}
        for index in moved:
            inputs = graph.ops[index].inputs
            position[index] = max((position[graph.producer[v]] for v in inputs if v in graph.producer), default=-1)
        return sorted(position, key=lambda index: (position[index], index))

    def _ancestors(self, ops: list[int], stop: Container[int]) -> list[int]:
        graph, found = self.graph, set()
        while ops:
            index = ops.pop()
            if index not in found and index not in stop:
                found.add(index)
                ops += [graph.producer[value] for value in graph.ops[index].inputs if value in graph.producer]
        return sorted(found)

    def kernels(self, order: list[int], in_memory: set[int], backward: bool) -> list[Kernel]:
        graph = self.graph
        stop = {graph.producer[value] for value in in_memory if value in graph.producer}
        kernels = []
        for index in order:
            op = graph.ops[index]
            if op.fusion is not Fusion.INLINE or index in stop:
                feeders = [graph.producer[v] for v in op.inputs if v in graph.producer and v not in in_memory]
                kernels.append(Kernel((*self._ancestors(feeders, stop), index), backward))
        return kernels
