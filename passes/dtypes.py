"""Checks that a recomputed op gives the dtypes that it gave in the forward, though the backward has no autocast."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from remat.adapter.ops import is_operator, op_name, tree_leaves
from remat.adapter.tracing import faking
from remat.passes.legality import FUNCTIONALIZED
from remat.passes.nodes import UNTILED_DTYPES, bodies_of, computes, dtypes_of, is_getitem, tensors_of, val
from remat.plan.check import InvalidPlanError


class DtypeChecker:
    """Runs ops on fake tensors. Calls that differ only in their sizes, as those of repeated layers do, run once."""

    def __init__(self, joint: fx.GraphModule) -> None:
        self._joint = joint
        self._dtypes: dict[Hashable, list[torch.dtype | None]] = {}
        self._checked_bodies: set[fx.GraphModule] = set()

    def check(self, node: fx.Node, name: str) -> None:
        """`name` is that of the forward's node, for the error."""
        self._check(node, name, self._joint)

    def _check(self, node: fx.Node, name: str, owner: fx.GraphModule) -> None:
        for body in bodies_of(node, owner):
            if body not in self._checked_bodies:
                self._checked_bodies.add(body)
                for inner in filter(computes, body.graph.nodes):
                    self._check(inner, f"{inner.name} in {name}", body)
        # What else can be recomputed is a body, checked above, or a Triton kernel, whose results other ops allocate.
        can_run = is_operator(node.target) or is_getitem(node) or op_name(node.target) in FUNCTIONALIZED
        if not can_run or not tensors_of(node):
            return
        expected = node.meta.get(UNTILED_DTYPES) or dtypes_of(val(node))
        key = (node.target, repr(fx.map_arg((node.args, node.kwargs), _describe)), len(expected))
        if key not in self._dtypes:
            self._dtypes[key] = dtypes_of(_run(node))
        if self._dtypes[key] != expected:
            raise InvalidPlanError(f"recomputing {name} would give {self._dtypes[key]}, not {expected}")


def _describe(argument: fx.Node) -> Any:
    """What type promotion looks at. It treats a tensor with no dimensions almost as a Python number."""
    leaves = tree_leaves(val(argument))
    return [(leaf.dtype, leaf.ndim, leaf.device) if isinstance(leaf, torch.Tensor) else type(leaf) for leaf in leaves]


def _run(node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), val)
    with faking(tensors_of(node)[0]):
        return node.target(*args, **kwargs)  # type: ignore[operator]
