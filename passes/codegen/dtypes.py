"""Each recomputed op is annotated with its original's dtype, and checked to give that dtype without autocast."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat.adapter.ops import is_operator, op_name, tree_leaves
from remat.adapter.tracing import faking
from remat.passes.dynamo.autocast import Autocast, autocast_decides, autocast_of
from remat.passes.fx.libraries import FUNCTIONALIZED
from remat.passes.fx.nodes import (
    REPEATS,
    UNTILED_DTYPES,
    bodies_of,
    computes,
    dtypes_of,
    in_backward,
    is_getitem,
    tensors_of,
    val,
)
from remat.plan.check import InvalidPlanError


@dataclass(frozen=True)
class Recomputed:
    """The annotation that every node which repeats work of the forward has in `node.meta["remat"]`."""

    original: str  # This is the name of the node that is repeated.
    region: int  # Recomputations that run together, before one op of the backward, share a number.
    autocast: Autocast  # The original ran under this state.
    dtype: torch.dtype | None  # The original's first tensor has this dtype.


def annotation(original: fx.Node, runs_in_backward: bool, region: int = 0) -> Recomputed | None:
    """Return None unless running this node of the joint graph repeats work of the forward."""
    if not (computes(original) and (REPEATS in original.meta or (runs_in_backward and not in_backward(original)))):
        return None
    dtype = next(filter(None, original.meta.get(UNTILED_DTYPES) or dtypes_of(val(original))), None)
    return Recomputed(original.meta.get(REPEATS, original.name), region, autocast_of(original), dtype)


class DtypeChecker:
    """The checker runs ops on fake tensors. Calls that differ only in their sizes run once."""

    def __init__(self, joint: fx.GraphModule) -> None:
        self._joint = joint
        self._dtypes: dict[Hashable, list[torch.dtype | None]] = {}
        self._checked_bodies: set[fx.GraphModule] = set()

    def check(self, node: fx.Node, note: Recomputed) -> None:
        """Raise unless the node gives the forward's dtypes, and its annotation agrees with them."""
        self._check(node, note.original, self._joint)
        dtype = next((tensor.dtype for tensor in tensors_of(node)), None)
        if dtype != note.dtype:
            raise InvalidPlanError(f"recomputing {note.original} would give {dtype}, but it is annotated {note.dtype}")
        # Autocast leaves fp64 and integers alone.
        is_cast = note.autocast.enabled and dtype and dtype.is_floating_point and dtype != torch.float64
        if is_cast and autocast_decides(node) and dtype != note.autocast.dtype:
            raise InvalidPlanError(f"recomputing {note.original} would give {dtype} under autocast {note.autocast}")

    def _check(self, node: fx.Node, name: str, owner: fx.GraphModule) -> None:
        for body in bodies_of(node, owner):
            if body not in self._checked_bodies:
                self._checked_bodies.add(body)
                for inner in filter(computes, body.graph.nodes):
                    self._check(inner, f"{inner.name} in {name}", body)
        # Anything else that is recomputed is a body, checked above, or a Triton kernel, whose results other ops
        # allocate.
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
    """Return what type promotion looks at. It treats a tensor with no dimensions almost as a Python number."""
    leaves = tree_leaves(val(argument))
    return [(leaf.dtype, leaf.ndim, leaf.device) if isinstance(leaf, torch.Tensor) else type(leaf) for leaf in leaves]


def _run(node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), val)
    with faking(tensors_of(node)[0]):
        return node.target(*args, **kwargs)  # type: ignore[operator]
