"""Plain graphs written as data."""

from remat.plan.graph import Action, Graph, Kind, Op, Value


def graph_of(*rows):
    """Rows of (name, inputs, bytes, extra fields). Names that start with "d" are the backward's; "x" is the input."""
    values, ops, number = [Value("x", 0, Kind.INPUT)], [], {"x": 0}
    for place, (name, inputs, size, *extra) in enumerate(rows):
        fields = {"seconds": 1.0, **(extra[0] if extra else {})}
        of_value = {key: fields.pop(key) for key in list(fields) if key in Value.__dataclass_fields__}
        backward = name.startswith("d")
        kind = Kind.GRADIENT if place == len(rows) - 1 else Kind.TEMPORARY if backward else Kind.ACTIVATION
        number[name] = len(values)
        values.append(Value(name, size, **{"kind": kind, **of_value}))
        fields["overwrites"] = tuple(number[source] for source in fields.get("overwrites", "").split())
        ops.append(Op(name, tuple(number[source] for source in inputs.split()), (number[name],), backward, **fields))
    return Graph(tuple(values), tuple(ops), offload_seconds_per_byte=0.01)


def chain(depth, size=4, **first):
    """Each layer's backward reads the layer's result."""
    forward = [(f"f{i}", f"f{i - 1}" if i else "x", size, {} if i else first) for i in range(depth)]
    backward = [(f"d{i}", f"f{i}" + (f" d{i + 1}" if i < depth - 1 else ""), size) for i in reversed(range(depth))]
    return graph_of(*forward, *backward)


def reruns(graph, plan):
    return [graph.ops[index].name for action, index in plan.steps if action is Action.RERUN]
