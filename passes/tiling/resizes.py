"""This pass over Dynamo's graph keeps torch's own kernels for the resizes that could start no tiled region.

torch traces a linear or cubic resize as a gather for each neighbour, and its backward as a scatter for each. Tiles can
cut those along any dimension. Untiled, they take several times the memory that eager's one kernel does.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from remat.adapter.tracing import interpolate_undecomposed
from remat.passes.tiling.growth import MIN_INNER_BYTES, MIN_WIDENING

MODES = ("linear", "bilinear", "trilinear", "bicubic")


def keep_resize_kernels(module: fx.GraphModule, may_tile: bool) -> None:
    for owner in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        resizes = owner.graph.find_nodes(op="call_function", target=F.interpolate)
        for node in (found := [node for node in resizes if _is_better_whole(node, may_tile)]):
            node.target = interpolate_undecomposed
        if found:
            owner.recompile()


def _is_better_whole(node: fx.Node, may_tile: bool) -> bool:
    arguments = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs).arguments
    values: list[Any] = [each.meta.get("example_value") for each in (arguments["input"], node)]
    source, result = values
    if arguments.get("mode") not in MODES or arguments.get("antialias") or not all(map(_is_static, values)):
        return False
    if torch.are_deterministic_algorithms_enabled() and not source.is_cpu:
        return False  # Some of a GPU's kernels would raise, where the gathers have a deterministic backward.
    return not (may_tile and result.nbytes >= max(MIN_INNER_BYTES, MIN_WIDENING * source.nbytes))


def _is_static(value: Any) -> bool:
    """Return whether this is a tensor of fixed sizes. One of symbolic sizes may be worth tiling in a later call."""
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)
