"""What no plan of a graph can do better than."""

from remat.plan.graph import Graph, Kind, Op


def least_peak(graph: Graph) -> int:
    """The most that one op has to have in memory by itself. It spares the search for a budget that is far too low."""

    def own_bytes(op: Op) -> int:
        sizes = {v: graph.values[v].bytes for v in (*op.inputs, *op.outputs) if graph.values[v].kind is not Kind.INPUT}
        return op.workspace + sum(sizes.values()) - max((sizes.get(value, 0) for value in op.overwrites), default=0)

    return max((own_bytes(op) for op in graph.ops if op.backward or _has_a_reader(graph, op)), default=0)


def _has_a_reader(graph: Graph, op: Op) -> bool:
    return any(graph.values[value].kind is Kind.OUTPUT or graph.users[value] for value in op.outputs)
