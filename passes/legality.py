"""Says what the backward may compute again, and what it may read. Where that can't be proved, the value is saved."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import is_higher_order, is_operator, named_arguments, op_name, tree_leaves, written_arguments
from remat.passes.clean import has_effect, results
from remat.passes.nodes import (
    in_backward,
    is_collective,
    is_getitem,
    is_random,
    is_scalar_expression,
    is_tensor,
    namespace,
    storage_root,
    val,
    viewed,
)

KNOWN_NAMESPACES = ("aten", "prims", "inductor")
TRANSPARENT_CALLS = ("higher_order.cond", "higher_order.invoke_subgraph", "higher_order.flex_attention")
FUNCTIONALIZED = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")
COMPARISONS = {f"aten.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
ROUNDINGS = {f"aten.{name}" for name in ("round", "floor", "ceil", "trunc", "sign", "floor_divide")}
SEEDED = ("prims.inductor_random", "prims.inductor_randint")
CASTS = ("prims.convert_element_type", "aten._to_copy")

UNKNOWN = "it is a custom op that is not known to be safe to run again (name it in `pure` if it is)"


@dataclass
class Legality:
    bans: dict[fx.Node, str] = field(default_factory=dict)  # ops that run once
    kept: dict[fx.Node, str] = field(default_factory=dict)  # values that the backward takes from the forward
    stored: dict[fx.Node, bool] = field(default_factory=dict)  # values that must, or should not, be in memory
    volatile: set[fx.Node] = field(default_factory=set)  # values that the backward reads only through a copy


def find_legality(
    joint: fx.GraphModule, num_fwd_outputs: int, parameters: set[fx.Node], pure: Collection[str], replay_rng: bool
) -> Legality:
    legality = Legality()
    for node in joint.graph.nodes:
        if node.op == "call_function" and not in_backward(node) and (ban := _ban(node, joint, pure, replay_rng)):
            legality.bans[node] = ban
    _guard_against_mutation(joint, num_fwd_outputs, parameters, legality)
    _guard_against_drift(joint.graph, legality)
    return legality


def called_op(node: fx.Node) -> str:
    return op_name(node.args[0] if op_name(node.target) in FUNCTIONALIZED else node.target)


def is_unknown(node: fx.Node, pure: Collection[str]) -> bool:
    if not is_operator(node.target) and op_name(node.target) not in FUNCTIONALIZED:
        return False
    name = called_op(node)
    return name.rpartition(".")[0] not in KNOWN_NAMESPACES and name not in pure and not is_collective(node)


def _ban(node: fx.Node, owner: fx.GraphModule, pure: Collection[str], replay_rng: bool) -> str | None:
    name = op_name(node.target)
    if is_getitem(node) or is_scalar_expression(node):
        return None
    if is_collective(node):
        return "it communicates with other ranks"
    if is_random(node) and not node.is_impure(impure_random=False):
        return _random_ban(node, replay_rng)
    if has_effect(node):
        return "it has a side effect"
    if node.meta.get("unbacked_bindings") or not any(isinstance(v, torch.Tensor) for v in tree_leaves(val(node))):
        return "a size is read from its result"
    if is_unknown(node, pure):
        return UNKNOWN
    if name in TRANSPARENT_CALLS:
        bodies = [getattr(owner, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
        inner = [(n, body) for body in bodies if isinstance(body, fx.GraphModule) for n in body.graph.nodes]
        bans = (_ban(n, body, pure, replay_rng=False) for n, body in inner if n.op == "call_function")
        return next((f"of an op inside it, {ban}" for ban in bans if ban), None)
    if name not in FUNCTIONALIZED and (is_higher_order(node.target) or not is_operator(node.target)):
        return "remat cannot see what it does"
    return None


def _random_ban(node: fx.Node, replay_rng: bool) -> str | None:
    if op_name(node.target) == "prims.inductor_seeds":
        return "it draws the seeds from which masks are made again"
    if named_arguments(node).get("generator") is not None:
        return "it draws from a generator of its own"
    tensors = [value for value in tree_leaves(val(node)) if isinstance(value, torch.Tensor)]
    if not replay_rng or not tensors or tensors[0].device.type not in ("cpu", "cuda"):
        return "it is random, and its generator cannot be rewound here"
    return None


def _readers(node: fx.Node) -> Iterable[fx.Node]:
    """The ops that read a storage, through any views."""
    for user in node.users:
        yield from _readers(user) if viewed(user) is node else (user,)


def _aliases(node: fx.Node) -> Iterable[fx.Node]:
    yield node
    for user in node.users:
        yield from _aliases(user) if viewed(user) is node else ()


def _autograd_keeps(node: fx.Node) -> bool:
    """If so, the caller cannot edit it before the backward in eager either."""
    return any(
        reader.op != "output" and (in_backward(reader) or (node.op == "placeholder" and "ac_graph_id" in reader.meta))
        for reader in _readers(node)
    )


def _guard_against_mutation(
    joint: fx.GraphModule, num_fwd_outputs: int, parameters: set[fx.Node], legality: Legality
) -> None:
    written = [(storage_root(target), in_backward(n)) for n in joint.graph.nodes for target in written_arguments(n)]
    overwritten = {root for root, late in written if not late} | set(aot.mutated_after_the_graph(joint))
    changed_later = {root for root, late in written if late}
    inputs = [node for node in joint.graph.find_nodes(op="placeholder") if is_tensor(node) and not in_backward(node)]
    for node in inputs:
        if any(alias.meta.get(aot.UNCHECKED) for alias in _aliases(node)):
            node.meta[aot.UNCHECKED] = True
            changed_later.add(node)
        if node in overwritten or not (node in parameters or node in changed_later or _autograd_keeps(node)):
            legality.volatile.add(node)
        elif node in changed_later:
            for reader in _readers(node):
                legality.bans.setdefault(reader, "it reads an input that may change before the backward ends")
    for output in results(joint.graph)[:num_fwd_outputs]:
        root = storage_root(output) if isinstance(output, fx.Node) and is_tensor(output) else None
        if root and root.op == "call_function" and not _autograd_keeps(root):
            legality.volatile.add(root)


def _guard_against_drift(graph: fx.Graph, legality: Legality) -> None:
    """A recomputed float may differ in its last bit, so no decision is taken again from one."""
    inexact: set[fx.Node] = set()  # floats that depend on data, and not on seeds and constants alone
    for node in graph.nodes:
        name, sources = op_name(node.target), [n for n in node.all_input_nodes if n in inexact]
        if name in SEEDED or (name in CASTS and legality.stored.get(storage_root(node.args[0])) is False):
            # Inductor compares the unrounded number in the forward; a stored bf16 copy would give another mask.
            legality.stored[node] = False
        if (node.op == "placeholder" or sources) and (not is_tensor(node) or val(node).is_floating_point()):
            if node.op != "placeholder" or is_tensor(node):
                inexact.add(node)
            if name not in ROUNDINGS:
                continue
        if not sources or viewed(node) or namespace(node) == "" and not is_getitem(node):
            continue
        if not in_backward(node) and not _tests_for_infinity(node):
            legality.kept[node] = "it is a discrete choice, which a recomputation might make otherwise"
        elif in_backward(node) and name in COMPARISONS and len(sources) == 2:
            for source in sources:
                _keep_operand(storage_root(source), legality)
    for node in graph.nodes:
        if is_scalar_expression(node) or (viewed(node) and node.meta.get("unbacked_bindings")):
            for source in filter(is_tensor, node.all_input_nodes):
                legality.kept[storage_root(source)] = "a number or a size is read from it"
                legality.stored[storage_root(source)] = True


def _tests_for_infinity(node: fx.Node) -> bool:
    is_infinite = (isinstance(argument, float) and math.isinf(argument) for argument in node.args)
    return op_name(node.target) in ("aten.isnan", "aten.isinf", "aten.isneginf") or any(is_infinite)


def _keep_operand(node: fx.Node, legality: Legality) -> None:
    if in_backward(node):
        for source in filter(is_tensor, node.all_input_nodes):
            _keep_operand(storage_root(source), legality) if op_name(node.target) in CASTS else None
    elif node.op == "call_function":
        legality.kept[node] = "the backward compares it with another value, so both must be the forward's own"
        legality.stored[node] = True
