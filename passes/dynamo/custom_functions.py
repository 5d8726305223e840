"""This pass repairs the gradient of a custom `autograd.Function` as torch 2.11 traces it (pytorch#180642).

Dynamo has the forward return its intermediate values too. After an op that returns its own input, as one in place
does, one of those is the real result again. Autograd then sends the gradient to that copy, which the backward ignores.
"""

from typing import Any

from torch import fx

from remat.adapter.ops import op_name
from remat.passes.fx.nodes import bodies_of


def detach_repeated_results(module: fx.GraphModule) -> None:
    """Detach each result that a Function's forward repeats. A later torch repeats none, so its graphs are unchanged."""
    for owner in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for call in owner.graph.nodes:
            if op_name(call.target) == "higher_order.autograd_function_apply":
                _detach_repeats(call, *bodies_of(call, owner))


def _detach_repeats(call: fx.Node, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    output: Any = forward.graph.output_node()
    results, saved = output.args[0]
    if not isinstance(results, tuple | list):
        return
    read = {user.args[1] for user in call.users if user.users}
    read |= {number for number, tangent in enumerate(backward.graph.find_nodes(op="placeholder")) if tangent.users}
    seen, results = set(), list(results)
    for number, node in enumerate(results):
        value: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
        if id(value) in seen and number not in read and hasattr(value, "detach"):
            with forward.graph.inserting_before(output):
                results[number] = forward.graph.call_method("detach", (node,))
            results[number].meta["example_value"] = value.detach()
            output.args = ((tuple(results), saved),)
            forward.recompile()
        seen.add(id(value))
