"""This module writes the two graphs that AOTAutograd is given, which are the same under every plan.

The forward is one call, which returns the outputs and a *ticket*: a number that leads to what that call has saved. The
backward is one call, which takes that ticket and the gradients of the outputs. AOTAutograd still handles mutation,
aliasing and subclasses around them.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from remat.adapter import aot
from remat.adapter.symbols import constant_size
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import val


def signatures(
    joint: fx.GraphModule, num_fwd_outputs: int, run_backward: Callable[..., Any]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return the forward and the backward.

    Neither is run, except that compiled autograd runs the backward. `run_backward` then gets the ticket and the
    backward's inputs.
    """
    graph, outputs = fx.Graph(), results(joint.graph)
    inputs = [graph.node_copy(node) for node in joint.graph.find_nodes(op="placeholder")]

    def unpacked(call: fx.Node, originals: list[Any]) -> list[Any]:
        items = []
        for position, original in enumerate(originals):
            if isinstance(original, fx.Node):
                items.append(graph.call_function(operator.getitem, (call, position)))
                items[-1].meta["val"] = val(original)
            else:
                items.append(original)
        return items

    call = graph.call_function(_forward, tuple(node for node in inputs if not aot.is_backward_input(node)))
    returned = unpacked(call, outputs[:num_fwd_outputs])
    ticket = graph.create_node("call_function", operator.getitem, (call, -1), name="ticket")
    ticket.meta["val"] = constant_size(0)
    forward = set(graph.nodes)
    call = graph.call_function(run_backward, (ticket, *filter(aot.is_backward_input, inputs)))
    graph.output([*returned, *unpacked(call, outputs[num_fwd_outputs:])]).meta = dict(joint.graph.output_node().meta)
    backward = {node for node in graph.nodes if node not in forward or aot.is_backward_input(node)}
    # The split would also save each symbol that it finds in the sizes of a tangent, but the ticket has those already.
    hidden = {node.name: node.meta.pop("val") for node in inputs if aot.is_backward_input(node) and "val" in node.meta}
    modules = aot.split(aot.module_of({}, graph), backward, [ticket], num_fwd_outputs)
    for node in modules[1].graph.find_nodes(op="placeholder"):
        if node.name in hidden:
            node.meta = node.meta | {"val": hidden[node.name]}
    return modules


def _forward(*primals: Any) -> Any:
    raise NotImplementedError("this graph only stands for the forward, whose plan is chosen at each call")
