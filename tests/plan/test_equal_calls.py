"""Calls that do the same work are costed once."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from remat.passes.fx.equal_calls import first_equal_calls


def test_calls_are_equal_only_with_the_same_op_constants_and_layouts():
    def sums(x):
        a, b = x.sin(), x.cos()
        return a.sum(0), b.sum(0), a.amax(0), a.sum(1), a.t().sum(0), a.double().sum(0), a[:2].sum(0), x.sum(0)

    graph = make_fx(sums, tracing_mode="fake")(torch.ones(4, 4)).graph
    first, (one, equal, *others) = first_equal_calls(graph), graph.output_node().args[0]
    assert first[equal] is first[one] is one
    assert [first[other] for other in others] == others
