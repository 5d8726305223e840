"""Plain graphs written as data."""

from remat.plan.graph import Action, Graph, Kind, Op, Override, Value


def graph_of(*rows):
    """Return a graph from rows of (name, inputs, bytes, extra fields).

    The input is "x", and names that start with "d" belong to the backward.
    """
    values, ops, number = [Value("x", 0, Kind.INPUT)], [], {"x": 0}
    for index, (name, inputs, size, *extra) in enumerate(rows):
        fields = {"seconds": 1.0, **(extra[0] if extra else {})}
        of_value = {key: fields.pop(key) for key in list(fields) if key in Value.__dataclass_fields__}
        backward = name.startswith("d")
        kind = Kind.GRADIENT if index == len(rows) - 1 else Kind.TEMPORARY if backward else Kind.ACTIVATION
        number[name] = len(values)
        values.append(Value(name, size, **{"kind": kind, **of_value}))
        fields["overwrites"] = tuple(number[source] for source in fields.get("overwrites", "").split())
        ops.append(Op(name, tuple(number[source] for source in inputs.split()), (number[name],), backward, **fields))
    return Graph(tuple(values), tuple(ops), offload_seconds_per_byte=0.01)


def chain(depth, size=4, **first):
    """Return a chain of layers, in which each layer's backward reads that layer's result."""
    forward = [(f"f{i}", f"f{i - 1}" if i else "x", size, {} if i else first) for i in range(depth)]
    backward = [(f"d{i}", f"f{i}" + (f" d{i + 1}" if i < depth - 1 else ""), size) for i in reversed(range(depth))]
    return graph_of(*forward, *backward)


def reruns(graph, plan):
    return [graph.ops[index].name for action, index in plan.schedule if action is Action.RERUN]


def awkward_graph(rng, depth):
    """Return a random graph with ops of several results, outputs, bans, overrides, workspaces and empty values."""
    values, ops = [Value("x", 0, Kind.INPUT), Value("y", 4, Kind.INPUT, volatile=True)], []

    def sometimes(what, chance, otherwise=None):
        return what if rng.random() < chance else otherwise

    def add(inputs, made, **fields):
        inputs, outputs = tuple(dict.fromkeys(inputs)), tuple(range(len(values), len(values) + len(made)))
        values.extend(made)
        overwrites = tuple(v for v in inputs if len(made) == 1 and v > 1 and values[v].bytes == made[0].bytes)
        fields |= {"seconds": rng.choice([0.1, 1, 10]), "workspace": sometimes(6, 0.1, 0), "overwrites": overwrites}
        ops.append(Op(f"op{len(ops)}", inputs, outputs, **fields))
        return outputs

    def result(ban):
        size, keep = rng.choice([0, 1, 4, 4, 8]), sometimes("it is discrete", 0.1)
        if rng.random() < 0.15:
            return Value("out", size, Kind.OUTPUT, keep=keep, volatile=rng.random() < 0.6)
        override = None if ban or keep else sometimes(Override.RECOMPUTE, 0.08)
        return Value("v", size, keep=keep, override=override, offloadable=rng.random() < 0.1)

    for _ in range(depth):
        ban, inputs = sometimes("it has an effect", 0.1), [len(values) - 1, *rng.sample(range(len(values)), 1)]
        made = [result(ban) for _ in range(sometimes(2, 0.3, 1))]
        add(inputs[: rng.randint(1, 2)], made, ban=ban, ordered=bool(ban), state_bytes=sometimes(1, 0.1, 0))
    incoming = ()
    for op in reversed(ops[:]):
        saved = [value for value in op.inputs + op.outputs if rng.random() < 0.6]
        if rng.random() < 0.4:
            add([*incoming, *saved], [Value("dw", 1, Kind.GRADIENT, offloadable=rng.random() < 0.3)], backward=True)
        temporary = Value("d", rng.choice([1, 4]), Kind.TEMPORARY, offloadable=rng.random() < 0.3)
        incoming = add([*incoming, *saved], [temporary], backward=True)
    add([i for i, value in enumerate(values) if value.kind is Kind.GRADIENT], [], backward=True, ordered=True)
    return Graph(tuple(values), tuple(ops), offload_seconds_per_byte=0.5)
