"""Tells which inputs of a call overlap in memory.

A graph that writes to an input is right only for the overlaps that it was traced with, and Dynamo has no guard on
those.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import Any

import torch

from remat.adapter import dynamo
from remat.adapter.autograd import plain_parts
from remat.adapter.input_guards import guard_inputs
from remat.adapter.ops import is_fake, span_of
from remat.errors import RematError

CHANGED = (
    "An input that this graph writes to overlaps another in memory, and not as it did when the graph was compiled. "
    "A piece that DDP has cut cannot be compiled again for that. Clone one of the two."
)


def overlaps(inputs: Sequence[Any], written: Collection[int]) -> list[tuple[int, int, int, int]]:
    """Return the positions and byte offsets of each two inputs that overlap, if one of the two is `written` to."""
    found = []
    for group in _sharing_a_storage(inputs):
        pairs = combinations(group, 2) if any(position in written for position, _ in group) else ()
        for (one, first), (other, second) in pairs:
            (start, end), (other_start, other_end) = _bytes_of(first), _bytes_of(second)
            if (one in written or other in written) and start < other_end and other_start < end:
                found.append((one, other, start, other_start))
    return found


def _sharing_a_storage(inputs: Sequence[Any]) -> list[list[tuple[int, torch.Tensor]]]:
    groups = defaultdict(list)
    for position, value in enumerate(inputs):
        for part in plain_parts(value) if isinstance(value, torch.Tensor) else ():
            if part.layout is torch.strided:
                groups[part.untyped_storage()].append((position, part))
    return [group for group in groups.values() if len(group) > 1]


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + span_of(tensor)) * tensor.itemsize


def guard_overlaps(
    compiled: Callable[..., Any], module: torch.fx.GraphModule, inputs: Sequence[Any], written: set[int]
) -> Callable[..., Any]:
    """Have Dynamo compile the frame again for inputs that do not overlap as these do, and return what to call.

    Where no guard can be added, the returned function raises for such inputs instead.
    """
    if not written:
        return compiled
    # AOTAutograd merges inputs that overlap into one, which does not tell which of them is written to.
    written = written | {position for pair in overlaps(inputs, written) for position in pair[:2]}
    traced = overlaps(inputs, written)

    def is_as_traced(*args: Any) -> bool:
        return overlaps(args, written) == traced

    if guard_inputs(module, is_as_traced, "the inputs that the graph writes to overlap as they did"):
        return compiled

    def checked(*args: Any) -> Any:
        if not any(map(is_fake, args)) and not is_as_traced(*args):
            raise RematError(CHANGED)
        return compiled(*args)

    return dynamo.untraced(checked)
