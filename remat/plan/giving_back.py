"""This module finds the plans that a call can move to after its forward has run, by dropping values that it saved."""

from collections.abc import Container
from dataclasses import replace

from remat.plan.graph import Graph, Override

GONE = "a value that it is made from has not been saved"


def restricted(
    graph: Graph, saved: Container[int], offloaded: Container[int], states: Container[int], unchecked: Container[int]
) -> Graph:
    """Return the graph in which a plan can save only what a call still has.

    The call has the values that are `saved` or `offloaded`, and the generator's state for the ops in `states`. The
    `unchecked` ops read a weight of which it took no fingerprint.
    """
    values = [replace(value, offloadable=False) if value.offloadable else value for value in graph.values]
    ops = list(graph.ops)
    restorable = {index for index in range(len(values)) if index in saved or index in offloaded}
    for index, op in enumerate(graph.ops[: graph.boundary]):
        has_state = not op.state_bytes or index in states
        if op.ban or not (has_state and index not in unchecked and restorable.issuperset(op.inputs)):
            ops[index] = replace(op, ban=op.ban or GONE, state_bytes=0)
        else:
            restorable.update(value for value in op.outputs if not values[value].keep)
        for value in op.outputs:
            if value in offloaded:
                values[value] = replace(values[value], override=Override.OFFLOAD, offloadable=True)
            else:
                values[value] = replace(values[value], override=None if value in saved else Override.RECOMPUTE)
    for value in (value for op in graph.ops[graph.boundary :] for value in op.outputs):
        values[value] = graph.values[value]  # The backward's own values can still be offloaded.
    return replace(graph, values=tuple(values), ops=tuple(ops))
