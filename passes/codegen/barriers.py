"""Makes Inductor keep a plan, with two ops that generate no code.

A `barrier` stands between fusion groups, and nothing is fused across it. A `hold` makes Inductor write a value to
memory at that point, where it might otherwise compute it later, inside each reader.
"""

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.adapter.scheduler import barrier, hold
from remat.passes.codegen.emit import COMPUTED_ONCE, FUSION_GROUP, STORED
from remat.passes.codegen.rng import STRIDES_MATTER
from remat.passes.fx.nodes import is_tensor, val, viewed


def add_barriers(module: fx.GraphModule) -> None:
    graph, group = module.graph, None
    for node in [node for node in graph.nodes if node.op == "call_function" and FUSION_GROUP in node.meta]:
        if group not in (None, node.meta[FUSION_GROUP]):
            with graph.inserting_before(node):
                graph.call_function(barrier).meta["val"] = None
        group = node.meta[FUSION_GROUP]
        crosses = node.meta.get(STORED) and any(user.meta.get(FUSION_GROUP) != group for user in node.users)
        if is_tensor(node) and (crosses or node.meta.get(STRIDES_MATTER)) and not node.is_impure(False):
            _hold(node)
    for store in [node for node in graph.nodes if op_name(node.target) == "remat.store"]:
        _hold_while_stored(store)
    module.recompile()


def _hold_while_stored(store: fx.Node) -> None:
    """If Inductor has to copy a value to give it its traced strides, the copy must last until the transfer is over."""
    (value,), (wait,) = store.all_input_nodes, store.users
    with store.graph.inserting_before(store):
        held = store.graph.call_function(hold, (value, "traced"))
    held.meta["val"] = val(value)
    store.update_arg(0, held)
    wait.update_arg(1, held)


def hold_values_computed_once(module: fx.GraphModule) -> None:
    """Inductor would inline these into each reader, and its scalar and vector code can round differently."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in [node for node in part.graph.nodes if node.op == "call_function"]:
                if node.meta.get(COMPUTED_ONCE) and is_tensor(node):
                    _hold(node)
            part.recompile()


def _hold(node: fx.Node) -> None:
    layout = "traced" if node.meta.get(STRIDES_MATTER) else "own" if _is_concatenated(node) else "free"
    with node.graph.inserting_after(node):
        held = node.graph.call_function(hold, (node, layout))
    held.meta["val"] = val(node)
    node.replace_all_uses_with(held, delete_user_cb=lambda user: user is not held)


def _is_concatenated(node: fx.Node) -> bool:
    """Inductor would make such a value inside the concatenation's buffer, and so allocate that early."""
    return any(_is_concatenated(u) if viewed(u) else u.target is torch.ops.aten.cat.default for u in node.users)
