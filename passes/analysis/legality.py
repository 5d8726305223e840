"""This module says what the backward may read or compute again. A value that is not proved safe is saved."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import is_higher_order, is_operator, named_arguments, op_name, written_arguments
from remat.adapter.triton import is_triton_kernel, triton_ir
from remat.passes.analysis import drift
from remat.passes.analysis.default_dtype import reads_default_dtype
from remat.passes.analysis.storages import addresses_storage
from remat.passes.analysis.weights import protect_weights
from remat.passes.fx.clean import has_effect, results
from remat.passes.fx.libraries import FUNCTIONALIZED, called_op, is_known_pure
from remat.passes.fx.nodes import (
    STORED_FIRST,
    bodies_of,
    device_of,
    in_backward,
    is_checkpoint_input,
    is_collective,
    is_getitem,
    is_random,
    is_scalar_expression,
    is_tensor,
    producer,
    readers,
    storage_root,
    tensors_of,
    val,
    viewed,
)

KNOWN_NAMESPACES = ("aten", "prims", "inductor")  # These are torch's own ops, which declare their effects.
# These may be recomputed if every op in their bodies may.
TRANSPARENT_CALLS = ("higher_order.cond", "higher_order.invoke_subgraph", "higher_order.flex_attention")
SEED_DRAWS = ("prims.inductor_seeds", "prims.inductor_rand_eager_offsets")
# If Triton's IR has one of these strings, the kernel is more than a function of its arguments.
TRITON_EFFECTS = {
    "tt.atomic_": "uses atomics, whose order changes from run to run",
    "tt.int_to_ptr": "makes a pointer from a number",
    "!tt.ptr<!tt.ptr": "reads pointers from memory",
    "isVolatile = true": "makes a volatile load",
    "pure = false": "calls assembly or a library function that has side effects",
    "tt.print": "prints",
}

UNKNOWN = "it is a custom op that is not known to be safe to run again (name it in `pure` if it is)"
DISCRETE = "it is a discrete choice, which a recomputation might make otherwise"
COMPARED = "the backward compares it with another value, so both must be the forward's own"
READ_AS_NUMBER = "a number or a size is read from it"


@dataclass(frozen=True)
class Replay:
    """The kinds of random op that give the same numbers when they run again."""

    from_state: bool = True  # Torch's random ops can run again from a saved generator state.
    from_seed: bool = True  # Inductor's own can run again from their seed.


@dataclass
class Legality:
    bans: dict[fx.Node, str] = field(default_factory=dict)  # These ops must not be recomputed, for the reasons given.
    kept: dict[fx.Node, str] = field(default_factory=dict)  # These values must be saved, for the reasons given.
    # A value that maps to True must be in memory. One that maps to False is better inlined.
    stored: dict[fx.Node, bool] = field(default_factory=dict)
    # These values may be edited after the forward, so the backward reads them only from a copy.
    volatile: set[fx.Node] = field(default_factory=set)
    # These volatile weights are read only with gradients off, as a teacher model's are. Tiles may read them without a
    # copy, since a fingerprint of them is then checked.
    teachers: set[fx.Node] = field(default_factory=set)

    def may_recompute(self, node: fx.Node) -> bool:
        return node not in self.kept and node not in self.bans and producer(node) not in self.bans


def find_legality(
    joint: fx.GraphModule,
    num_fwd_outputs: int,
    parameters: set[fx.Node],
    pure: Collection[str],
    replay: Replay,
    shared: Collection[fx.Node] = (),
) -> Legality:
    """Return what the backward of this graph may recompute and read.

    Many calls get the same `shared` inputs, so those are read where they are, as a large parameter is.
    """
    legality = Legality()
    for node in joint.graph.nodes:
        if node.op == "call_function" and not in_backward(node) and (ban := _ban(node, joint, pure, replay)):
            legality.bans[node] = ban
    _protect_inputs(joint, num_fwd_outputs, parameters | set(shared), shared, legality)
    _protect_outputs(results(joint.graph)[:num_fwd_outputs], legality)
    _protect_from_drift(joint.graph, legality)
    legality.stored |= {node: True for node in joint.graph.nodes if node.meta.get(STORED_FIRST)}
    return legality


def is_unknown(node: fx.Node, pure: Collection[str]) -> bool:
    """Return whether the node calls a custom op that remat does not know, and the user has not named in `pure`."""
    if not is_operator(node.target) and op_name(node.target) not in FUNCTIONALIZED:
        return False
    name = called_op(node)
    return not (
        name.rpartition(".")[0] in KNOWN_NAMESPACES or name in pure or is_collective(node) or is_known_pure(node)
    )


def _ban(node: fx.Node, owner: fx.GraphModule, pure: Collection[str], replay: Replay) -> str | None:
    name = op_name(node.target)
    if is_getitem(node) or is_scalar_expression(node):
        return None
    if name == "remat.snapshot":  # A nested region has been planned already, and may make this copy of an input.
        return None
    if is_collective(node):
        return "it communicates with other ranks"
    if reads_default_dtype(node):
        return "its dtype is the default one, which may change before the backward"
    if is_random(node) and not node.is_impure(impure_random=False):
        return _random_ban(node, replay)
    if name in drift.SEEDED and not replay.from_seed:
        return "it is random, and this compiler is not known to draw the same numbers again"
    if has_effect(node):
        return "it has a side effect"
    if node.meta.get("unbacked_bindings") or not tensors_of(node):
        return "a size is read from its result"
    if is_unknown(node, pure):
        return UNKNOWN
    if is_triton_kernel(node):
        return None if called_op(node) in pure else _triton_ban(node)
    if name in TRANSPARENT_CALLS:
        inner = [(n, body) for body in bodies_of(node, owner) for n in body.graph.nodes]
        bans = (_ban(n, body, pure, replace(replay, from_state=False)) for n, body in inner if n.op == "call_function")
        return next((f"of an op inside it, {ban}" for ban in bans if ban), None)
    if name not in FUNCTIONALIZED and (is_higher_order(node.target) or not is_operator(node.target)):
        return "remat cannot see what it does"
    return None


def _random_ban(node: fx.Node, replay: Replay) -> str | None:
    if op_name(node.target) in SEED_DRAWS:
        return "it draws the seeds from which masks are made again"
    if named_arguments(node).get("generator") is not None:
        return "it draws from a generator of its own"
    # An op draws on the device that its `device` argument names, or else on that of its first tensor.
    first = next((device_of(source) for source in node.all_input_nodes if is_tensor(source)), None)
    rewound = torch.device(node.kwargs.get("device") or first or "meta").type  # type: ignore[arg-type]
    if not (replay.from_state and tensors_of(node) and device_of(node).type == rewound in ("cpu", "cuda")):
        return "it is random, and its generator cannot be rewound here"
    return None


def _triton_ban(node: fx.Node) -> str | None:
    code = triton_ir(node)
    effects = ["cannot be inspected"] if code is None else [does for op, does in TRITON_EFFECTS.items() if op in code]
    return f"it is a Triton kernel that {effects[0]} (name it in `pure` if it is safe)" if effects else None


def _aliases(node: fx.Node) -> Iterable[fx.Node]:
    yield node
    for user in node.users:
        yield from _aliases(user) if viewed(user) is node else ()


def _autograd_keeps(node: fx.Node) -> bool:
    """Return whether eager autograd would save this value, so that the caller may not edit it before the backward."""
    return is_checkpoint_input(node) or any(reader.op != "output" and in_backward(reader) for reader in readers(node))


def _is_checked_by_autograd(node: fx.Node) -> bool:
    return _autograd_keeps(node) and not any(alias.meta.get(aot.UNCHECKED) for alias in _aliases(node))


def _protect_inputs(
    joint: fx.GraphModule,
    num_fwd_outputs: int,
    parameters: set[fx.Node],
    shared: Collection[fx.Node],
    legality: Legality,
) -> None:
    written = [(storage_root(target), in_backward(n)) for n in joint.graph.nodes for target in written_arguments(n)]
    overwritten = {root for root, by_backward in written if not by_backward} | set(aot.mutated_after_the_graph(joint))
    changed_later = {root for root, by_backward in written if by_backward}
    inputs = [node for node in joint.graph.find_nodes(op="placeholder") if is_tensor(node) and not in_backward(node)]
    # A plain tensor may serve as a weight too.
    weights = {n for n in inputs if n in parameters or (val(n).is_floating_point() and _is_checked_by_autograd(n))}
    small, teachers = protect_weights(joint, num_fwd_outputs, weights - changed_later)
    legality.teachers, copied = teachers - overwritten, (small | teachers) - set(shared)
    for node in inputs:
        if node in parameters and node not in changed_later:
            # Dynamo marks a weight that a custom Function saves as exempt from autograd's check for edits.
            # Without the mark an edit raises, so it is safe to recompute from the weight.
            for alias in _aliases(node):
                alias.meta.pop(aot.UNCHECKED, None)
        elif any(alias.meta.get(aot.UNCHECKED) for alias in _aliases(node)):
            node.meta[aot.UNCHECKED] = True
            changed_later.add(node)
        is_readable = node in parameters or node in changed_later or _autograd_keeps(node)
        if node in overwritten or node in copied or not is_readable:
            legality.volatile.add(node)
            by_offset = "it reads an input's storage by offset, which a copy would not preserve"
            for view in filter(addresses_storage, _aliases(node)):
                _ban_readers(view, by_offset, legality)
            for reader in readers(node):
                if addresses_storage(reader):
                    legality.bans.setdefault(reader, by_offset)
                if op_name(reader.target) == "aten.native_dropout" and device_of(reader).type == "cuda":
                    legality.bans.setdefault(reader, "its mask depends on its input's alignment, which a copy loses")
        elif node in changed_later:
            _ban_readers(node, "it reads an input that may change before the backward ends", legality)


def _ban_readers(node: fx.Node, reason: str, legality: Legality) -> None:
    for reader in readers(node):
        legality.bans.setdefault(reader, reason)


def _protect_outputs(outputs: list[object], legality: Legality) -> None:
    roots = (storage_root(output) for output in outputs if isinstance(output, fx.Node) and is_tensor(output))
    legality.volatile.update(root for root in roots if root.op == "call_function" and not _autograd_keeps(root))


def _protect_from_drift(graph: fx.Graph, legality: Legality) -> None:
    legality.stored |= dict.fromkeys(drift.unrounded_draws(graph), False)
    legality.kept |= dict.fromkeys(drift.decisions(graph), DISCRETE)
    for nodes, reason in ((drift.compared_values(graph), COMPARED), (drift.read_as_numbers(graph), READ_AS_NUMBER)):
        legality.kept |= dict.fromkeys(nodes, reason)
        legality.stored |= dict.fromkeys(nodes, True)
