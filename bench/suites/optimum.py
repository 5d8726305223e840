"""This suite measures how far the planner is from the exact optimum on small random graphs.

The optimum comes from an integer program in the manner of Checkmate (Jain et al., 2020). Each op of the backward has a
stage, in which any forward op may run again before it. The planner may also reorder the backward, and so may win.

The program is only solvable on graphs far smaller than a model's, and the planner tries harder on small graphs. So
each graph is planned with every effort, including those that a model's graph gets.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import lil_array

from bench.harness import tables
from bench.harness.results import Row, Settings, Suite
from remat.plan.graph import Graph, Kind, Op, Value
from remat.plan.search.frontier import (
    LARGE_GRAPH_EFFORT,
    MEDIUM_GRAPH_EFFORT,
    MOST_RECOMPUTATION,
    SMALL_GRAPH_EFFORT,
    Frontier,
)

GRAPHS = 50
Terms = dict[Hashable, float]
EFFORTS = {"large": LARGE_GRAPH_EFFORT, "medium": MEDIUM_GRAPH_EFFORT, "small": SMALL_GRAPH_EFFORT}


def random_graph(rng: random.Random, depth: int) -> Graph:
    """Return a random chain with skips, and its backward. Value `i + 1` is the result of op `i`."""
    values, ops = [Value("input", 0, Kind.INPUT)], []

    def add(name: str, inputs: list[int], size: int, seconds: float, kind: Kind) -> int:
        ops.append(Op(name, tuple(dict.fromkeys(inputs)), (len(values),), kind is not Kind.ACTIVATION, seconds))
        values.append(Value(name, size, kind))
        return len(values) - 1

    for layer in range(depth):
        skip = [rng.randrange(layer)] if layer > 1 and rng.random() < 0.3 else []
        add(f"f{layer}", [layer, *skip], rng.randint(1, 8), rng.randint(1, 10), Kind.ACTIVATION)
    incoming: list[int] = []
    for layer in reversed(range(depth)):
        saved = [value for value in ops[layer].inputs if rng.random() < 0.85]
        saved += [layer + 1] if layer == depth - 1 or rng.random() < 0.3 else []
        kind = Kind.TEMPORARY if layer else Kind.GRADIENT
        incoming = [add(f"b{layer}", incoming + saved, rng.randint(1, 4), 2 * ops[layer].seconds, kind)]
    return Graph(tuple(values), tuple(ops))


class _Schedules:
    """The variable ("run", stage, op) says that an op runs, and ("live", stage, op, value) what is live after it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.columns: dict[Hashable, int] = defaultdict(lambda: len(self.columns))
        self.rows: list[tuple[Terms, float, float]] = []
        self.time: Terms = {}
        forward = list(range(graph.boundary))
        slots = [(-1, op) for op in forward]
        slots += [(stage, op) for stage in range(graph.boundary, len(graph.ops)) for op in [*forward, stage]]
        for before, slot in zip([None, *slots], slots):
            self._constrain(before, *slot)
        for value in (index for index, value in enumerate(graph.values) if value.kind is Kind.GRADIENT):
            self.rows.append(({("live", *slots[-1], value): 1}, 1, 1))

    def _constrain(self, before: tuple[int, int] | None, stage: int, index: int) -> None:
        graph, run = self.graph, ("run", stage, index)
        op = graph.ops[index]
        self.time[run] = op.seconds
        if stage in (-1, index):
            self.rows.append(({run: 1}, 1, 1))
        memory: Terms = {run: graph.values[op.outputs[0]].bytes, "peak": -1}
        for value in range(1, len(graph.values)):
            was_live: Terms = {("live", *before, value): -1} if before else {}
            self.rows.append(({("live", stage, index, value): 1, run: -(value in op.outputs), **was_live}, -np.inf, 0))
            if value in op.inputs:
                self.rows.append(({run: 1, **was_live}, -np.inf, 0))
            memory |= dict.fromkeys(was_live, graph.values[value].bytes)
        self.rows.append((memory, -np.inf, 0))

    def minimise(self, objective: Terms, *limits: tuple[Terms, float]) -> float:
        rows = self.rows + [(terms, -np.inf, most) for terms, most in limits]
        entries = [
            (row, self.columns[name], factor) for row, (t, _, _) in enumerate(rows) for name, factor in t.items()
        ]
        matrix = lil_array((len(rows), len(self.columns)))
        for row, column, factor in entries:
            matrix[row, column] = factor
        names = list(self.columns)
        result = milp(
            [objective.get(name, 0) for name in names],
            constraints=LinearConstraint(matrix.tocsr(), [low for _, low, _ in rows], [high for _, _, high in rows]),
            integrality=[name[0] == "run" for name in names],  # type: ignore[index]
            bounds=Bounds(0, [np.inf if name == "peak" else 1 for name in names]),
        )
        assert result.success, result.message
        return result.fun


def optimal_seconds(graph: Graph, budget: int) -> float:
    schedules = _Schedules(graph)
    return schedules.minimise(schedules.time, ({"peak": 1}, budget))


def optimal_floor(graph: Graph) -> int:
    """Return the lowest peak within the recomputation that the planner allows itself."""
    schedules = _Schedules(graph)
    allowed = sum(op.seconds * (1 if op.backward else 1 + MOST_RECOMPUTATION) for op in graph.ops)
    return round(schedules.minimise({"peak": 1}, (schedules.time, allowed)))


def compare(seed: int) -> dict[str, float | None]:
    """For each effort, return the plan's time over the optimum's, or None if the planner refuses the budget.

    The budget is in the tightest third of what is feasible.
    """
    rng = random.Random(seed)
    while True:
        graph = random_graph(rng, rng.randint(6, 9))
        floor, top = optimal_floor(graph), Frontier(graph).baseline.peak_bytes
        if top - floor >= 3:
            break
    budget = rng.randint(floor, floor + (top - floor) // 3)
    optimum = optimal_seconds(graph, budget)
    plans = {name: Frontier(graph, effort=effort).within(budget) for name, effort in EFFORTS.items()}
    return {name: plan.seconds / optimum if plan else None for name, plan in plans.items()}


def bound_over_optimum(seed: int) -> tuple[float, float]:
    """Return the lower bound on the added seconds, and the optimum's, at a budget that calls for some."""
    rng = random.Random(seed)
    while True:
        graph = random_graph(rng, rng.randint(4, 7))
        frontier = Frontier(graph, effort=LARGE_GRAPH_EFFORT)
        if frontier.lowest.peak_bytes < frontier.baseline.peak_bytes:
            break
    budget, once = rng.randrange(frontier.lowest.peak_bytes, frontier.baseline.peak_bytes), frontier.baseline.seconds
    return Frontier(graph).bound.seconds(budget) - once, optimal_seconds(graph, budget) - once


def measure(settings: Settings) -> list[Row]:
    results, rows = [compare(seed) for seed in range(2 if settings.small else GRAPHS)], []
    for name in EFFORTS:
        excess = [max(ratio - 1, 0) for result in results if (ratio := result[name]) is not None]
        figures = {"mean": statistics.mean(excess), "worst": max(excess), "refused": len(results) - len(excess)}
        rows.append({"name": name, "graphs": len(results), **figures})
    return rows


def table(rows: Sequence[Row]) -> str:
    columns: tables.Columns = {
        "graphs": ("graphs", str),
        "mean": ("mean time over the optimum", "{:.2%}".format),
        "worst": ("worst", tables.percent),
        "refused": ("budgets refused", str),
    }
    return tables.table_of(rows, "searched as if", columns)


SUITE = Suite("the planner beside an exact optimum", measure, table)
