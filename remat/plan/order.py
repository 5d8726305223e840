"""This module orders the backward's kernels, so that a gradient which several of them share is freed soon.

A residual block's two norms read one gradient, and autograd runs a convolution's backward between them. Inductor would
fuse the two. Here they are separate functions, so the later one moves up to run beside the earlier.
"""

from remat.plan.graph import Fusion, Graph, Kind, Op, Unit


def freeing_early(graph: Graph) -> list[int]:
    """Return the ops of a fused graph in the order in which to run them."""
    order = list(range(len(graph.ops)))
    for index in range(graph.boundary, len(graph.ops)):
        for value in graph.ops[index].outputs if _is_movable(graph.ops[index]) else ():
            if len(graph.users[value]) > 1 and all(_is_movable(graph.ops[user]) for user in graph.users[value]):
                order = _with_readers_together(graph, order, value)
    return order


def _is_movable(op: Op) -> bool:
    return op.fusion is not Fusion.OPAQUE and not (op.ordered or op.mutates)


def _with_readers_together(graph: Graph, order: list[int], value: int) -> list[int]:
    """Move the later readers of a value ahead of a convolution before them, if that frees more than it makes."""
    readers = set(graph.users[value])
    positions = [position for position, index in enumerate(order) if index in readers]
    span = range(positions[0], positions[-1] + 1)
    start = next((position for position in span if not _is_movable(graph.ops[order[position]])), span.stop)
    moved = [index for index in order[start : span.stop] if index in readers]
    passed = [index for index in order[start : span.stop] if index not in readers]
    # Elsewhere the order stays autograd's, since moving kernels also changes which plans the search finds.
    if not any(graph.ops[index].unit is Unit.CONVOLUTION for index in passed):
        return order
    reads = {source for index in moved for source in graph.ops[index].inputs}
    if any(op.ordered or op.mutates or not reads.isdisjoint(op.outputs) for op in map(graph.ops.__getitem__, passed)):
        return order
    done = {*order[:start], *moved}
    freeable = (source for source in reads if graph.values[source].kind in (Kind.ACTIVATION, Kind.TEMPORARY))
    freed = sum(graph.values[source].bytes for source in freeable if done.issuperset(graph.users[source]))
    made = sum(graph.values[result].bytes for index in moved for result in graph.ops[index].outputs)
    return [*order[:start], *moved, *passed, *order[span.stop :]] if freed > made else order
