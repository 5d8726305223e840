"""The minimum cut that chooses between saving values and rerunning ops."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from remat.plan.graph import Graph

# SciPy's capacities are 32-bit. All finite ones are scaled to add up to well under the infinite one.
INFINITE = 2**30
# The network's nodes are numbered: the source, the sink, the values, and then the ops.
SOURCE, SINK, FIRST_VALUE = 0, 1, 2


class Network:
    """A flow network over `ops`, for a backward that reads the values in `needed`.

    source -(rerun cost)-> op -(save cost)-> value -(infinite)-> its users, and the sink if it is needed.

    What falls on the sink's side exists in the backward. A value there is saved if its op is on the source's side.
    """

    def __init__(self, graph: Graph, ops: Sequence[int], needed: Iterable[int]) -> None:
        self.ops = np.array(ops, dtype=np.int64)
        self.first_op = FIRST_VALUE + len(graph.values)
        self.size = self.first_op + len(graph.ops)
        # A value that cannot be recomputed hangs from the source itself, so only saving it cuts its path.
        self.producers = np.full(len(graph.values), SOURCE)
        for index in ops:
            recomputable = [value for value in graph.ops[index].outputs if not graph.values[value].keep]
            self.producers[recomputable] = self.first_op + index
        uses = [(FIRST_VALUE + value, self.first_op + index) for index in ops for value in graph.ops[index].inputs]
        uses += [(FIRST_VALUE + value, SINK) for value in set(needed)]
        tails, heads = np.array(uses, dtype=np.int64).reshape(-1, 2).T
        self.tails = np.concatenate([self.producers, np.full(len(ops), SOURCE), tails])
        self.heads = np.concatenate([FIRST_VALUE + np.arange(len(graph.values)), self.first_op + self.ops, heads])

    def saved(self, save_cost: np.ndarray, rerun_cost: np.ndarray) -> set[int]:
        """Return the values to save for the least total cost. Each value and each op has a cost, which may be inf."""
        return set(np.flatnonzero(self.cut(save_cost, rerun_cost)[1]).tolist())

    def cut(self, save_cost: np.ndarray, rerun_cost: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the least total cost, rounded down; whether each value is saved; and whether each op runs again."""
        costs = np.concatenate([save_cost, rerun_cost[self.ops]])
        finite = np.isfinite(costs)
        capacities = np.full(len(self.tails), INFINITE, dtype=np.int32)
        scale = INFINITE / 2 / (costs[finite].sum() or 1)
        capacities[: len(costs)][finite] = np.ceil(costs[finite] * scale)
        capacity = csr_array((capacities, (self.tails, self.heads)), shape=(self.size, self.size))
        flow = maximum_flow(capacity, SOURCE, SINK)
        residual = (capacity - flow.flow) > 0
        # The smallest sink side reruns least among the cuts of equal cost.
        in_backward = np.zeros(self.size, dtype=bool)
        in_backward[breadth_first_order(residual.T.tocsr(), SINK, return_predecessors=False)] = True
        saved = in_backward[FIRST_VALUE : self.first_op] & ~in_backward[self.producers]
        return max(flow.flow_value - len(costs), 0) / scale, saved, in_backward[self.first_op :]
