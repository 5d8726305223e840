import math
import random

import networkx as nx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.suites.optimum import random_graph
from remat.plan.search.cut import Network


def cost_of(graph, needed, saved, save_cost, rerun_cost):
    rerun, wanted = set(), list(needed)
    while wanted:
        value = wanted.pop()
        if value not in saved and graph.producer[value] not in rerun:
            rerun.add(graph.producer[value])
            wanted += graph.ops[graph.producer[value]].inputs
    return sum(save_cost[value] for value in saved) + sum(rerun_cost[op] for op in rerun)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(2, 30))
def test_the_cut_costs_what_the_one_from_networkx_does(seed, depth):
    rng = random.Random(seed)
    graph = random_graph(rng, depth)
    save_cost = np.array([value.bytes for value in graph.values], dtype=float)
    rerun_cost = np.array([math.inf if rng.random() < 0.2 else op.seconds for op in graph.ops])
    needed = {value for op in graph.ops[depth:] for value in op.inputs if value <= depth}

    reference = nx.DiGraph([(value, "sink") for value in needed])
    reference.add_edge("source", 0, capacity=0)
    for index, op in enumerate(graph.ops[:depth]):
        reference.add_edge("source", op.name, **({} if math.isinf(rerun_cost[index]) else {"capacity": op.seconds}))
        reference.add_edge(op.name, op.outputs[0], capacity=save_cost[op.outputs[0]])
        reference.add_edges_from((value, op.name) for value in op.inputs)

    saved = Network(graph, range(depth), needed).saved(save_cost, rerun_cost)
    assert cost_of(graph, needed, saved, save_cost, rerun_cost) == nx.minimum_cut_value(reference, "source", "sink")
