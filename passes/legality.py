"""Says what the backward may compute again, and what it may read. Where that can't be proved, the value is saved."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import is_higher_order, is_operator, named_arguments, op_name, tree_leaves, written_arguments
from remat.passes import drift
from remat.passes.clean import has_effect, results
from remat.passes.nodes import (
    in_backward,
    is_collective,
    is_getitem,
    is_random,
    is_scalar_expression,
    is_tensor,
    storage_root,
    val,
    viewed,
)

KNOWN_NAMESPACES = ("aten", "prims", "inductor")
TRANSPARENT_CALLS = ("higher_order.cond", "higher_order.invoke_subgraph", "higher_order.flex_attention")
FUNCTIONALIZED = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")

UNKNOWN = "it is a custom op that is not known to be safe to run again (name it in `pure` if it is)"
DISCRETE = "it is a discrete choice, which a recomputation might make otherwise"
COMPARED = "the backward compares it with another value, so both must be the forward's own"
READ_AS_NUMBER = "a number or a size is read from it"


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
    _guard_inputs(joint, parameters, legality)
    _guard_outputs(results(joint.graph)[:num_fwd_outputs], legality)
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


def _guard_inputs(joint: fx.GraphModule, parameters: set[fx.Node], legality: Legality) -> None:
    written = [(storage_root(target), in_backward(n)) for n in joint.graph.nodes for target in written_arguments(n)]
    overwritten = {root for root, late in written if not late} | set(aot.mutated_after_the_graph(joint))
    changed_later = {root for root, late in written if late}
    for node in joint.graph.find_nodes(op="placeholder"):
        if not is_tensor(node) or in_backward(node):
            continue
        if node in parameters and node not in changed_later:
            # Dynamo takes a weight that a custom Function saves for one that it stashes. An edit of either raises.
            for alias in _aliases(node):
                alias.meta.pop(aot.UNCHECKED, None)
        elif any(alias.meta.get(aot.UNCHECKED) for alias in _aliases(node)):
            node.meta[aot.UNCHECKED] = True
            changed_later.add(node)
        if node in overwritten or not (node in parameters or node in changed_later or _autograd_keeps(node)):
            legality.volatile.add(node)
            for view in filter(_addresses_storage, _aliases(node)):
                _ban_readers(view, "it reads an input's storage by offset, which a copy would not preserve", legality)
        elif node in changed_later:
            _ban_readers(node, "it reads an input that may change before the backward ends", legality)


def _addresses_storage(node: fx.Node) -> bool:
    return op_name(node.target) == "aten.as_strided"


def _ban_readers(node: fx.Node, reason: str, legality: Legality) -> None:
    for reader in _readers(node):
        legality.bans.setdefault(reader, reason)


def _guard_outputs(outputs: list[object], legality: Legality) -> None:
    roots = (storage_root(output) for output in outputs if isinstance(output, fx.Node) and is_tensor(output))
    legality.volatile.update(root for root in roots if root.op == "call_function" and not _autograd_keeps(root))


def _guard_against_drift(graph: fx.Graph, legality: Legality) -> None:
    legality.stored |= dict.fromkeys(drift.unrounded_draws(graph), False)
    legality.kept |= dict.fromkeys(drift.decisions(graph), DISCRETE)
    for nodes, reason in ((drift.compared_values(graph), COMPARED), (drift.read_as_numbers(graph), READ_AS_NUMBER)):
        legality.kept |= dict.fromkeys(nodes, reason)
        legality.stored |= dict.fromkeys(nodes, True)
