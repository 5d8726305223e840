"""A graph attention network over a list of edges, in the ops that graph libraries use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _sum_by(index: Tensor, values: Tensor, rows: int) -> Tensor:
    spread = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values.new_zeros(rows, *values.shape[1:]).scatter_add_(0, spread, values)


def _softmax_by(index: Tensor, scores: Tensor, rows: int) -> Tensor:
    """Over the edges that end at each node."""
    spread, largest = index[:, None].expand_as(scores), scores.new_zeros(rows, scores.size(1))
    largest.scatter_reduce_(0, spread, scores.detach(), "amax", include_self=False)
    weights = (scores - largest.index_select(0, index)).exp()
    return weights / _sum_by(index, weights, rows).index_select(0, index)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)
        self.source, self.target = (nn.Parameter(torch.randn(heads, width // heads) / width) for _ in range(2))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        values = self.project(nodes).unflatten(1, self.source.shape)
        leaving, arriving = (values * self.source).sum(-1), (values * self.target).sum(-1)
        scores = F.leaky_relu(leaving.index_select(0, source) + arriving.index_select(0, target), 0.2)
        messages = values.index_select(0, source) * _softmax_by(target, scores, len(nodes)).unsqueeze(-1)
        return F.elu(_sum_by(target, messages, len(nodes)).flatten(1))


class GraphAttention(nn.Module):
    def __init__(self, layers: int, width: int, heads: int = 4, classes: int = 8) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, classes)

    def forward(self, nodes: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        for layer in self.layers:
            nodes = layer(nodes, edges)
        return F.cross_entropy(self.head(nodes), labels)
