"""Finds which ops that add at indices on a GPU Inductor leaves to ATen, and what ATen's kernels allocate.

They are not measured, because made-up indices are all equal, and every thread would wait to add at the same address.
"""

import torch
from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.passes.cost.masks import INDEX, SORTED_COPIES, WRITES
from remat.passes.fx.nodes import is_tensor, op_names, val
from remat.passes.fx.sizes import Sizes
from remat.plan.cost.devices import Device
from remat.plan.memory.allocator import GRAIN, SMALL

LEFT_TO_ATEN = "remat_left_to_aten"  # This marks an op that Inductor would generate for another dtype or card.
MASKED_PUT = "aten._unsafe_masked_index_put_accumulate"
PUTS = (*WRITES, MASKED_PUT)
WITH_ATOMICS = op_names("index_add index_reduce scatter_add scatter_reduce put")
# A radix sort also keeps counts, for each of its blocks and for each digit. They take at most the first number of bytes
# for each index, plus the second.
COUNTS_FOR_AN_INDEX, COUNTS_FOR_A_SORT = 2, 2**15


def mark_scatters_left_to_aten(joint: fx.GraphModule, device: Device) -> None:
    """Mark the scatters that Inductor will not generate, as under deterministic algorithms or without an atomic add.

    Triton adds bf16 atomically only from sm_90, and Inductor does so for neither int64 nor booleans.
    """
    unsupported = {torch.int64, torch.bool, *[torch.bfloat16] * (device.capability < (9, 0))}
    for node in joint.graph.nodes if device.type == "cuda" else ():
        name = op_name(node.target)
        if (name in PUTS or name.startswith("aten.scatter")) and is_tensor(node):
            lacks_atomics = val(node).dtype in unsupported and (name not in PUTS or _accumulates(node))
            if lacks_atomics or torch.are_deterministic_algorithms_enabled():
                node.meta[LEFT_TO_ATEN] = True


def adds_at_indices(node: fx.Node) -> bool:
    """Return whether an op adds at indices, and so cannot be measured on a GPU.

    With deterministic algorithms, the ops that would add atomically sort instead, and can be measured.
    """
    name = op_name(node.target)
    is_atomic = name in WITH_ATOMICS or (name == "aten.scatter" and "reduce" in named_arguments(node))
    return _accumulates(node) if name in PUTS else is_atomic and not torch.are_deterministic_algorithms_enabled()


def _accumulates(put: fx.Node) -> bool:
    return bool(named_arguments(put).get("accumulate", True))


def scatter_bytes(node: fx.Node, sizes: Sizes) -> int:
    """Return the workspace on a GPU of an op that `adds_at_indices`, with each request rounded up."""
    requests = _of_a_put(node, sizes) if op_name(node.target) in PUTS else _of_atomics(node, sizes)
    return sum(map(with_rounding, requests))


def with_rounding(request: int) -> int:
    """Return the most that a request can take from a GPU's allocator."""
    return request and request + (SMALL if request > SMALL else GRAIN)


def _of_a_put(node: fx.Node, sizes: Sizes) -> list[int]:
    """Return the sizes of the buffers that an accumulating `index_put` allocates.

    It sorts flat indices with their positions, and reads the values and writes the result as contiguous rows.
    """
    given = named_arguments(node)
    target, values = val(given["self"]), val(given["values"])
    indices = {dim: val(index) for dim, index in enumerate(given["indices"]) if index is not None}
    count = torch.broadcast_shapes(*map(sizes.shape, indices.values())).numel()
    added = count * torch.Size(size for dim, size in enumerate(sizes.shape(target)) if dim not in indices).numel()
    is_masked, are_adjacent = op_name(node.target) == MASKED_PUT, max(indices) - min(indices) < len(indices)
    values_are_copied = not values.is_contiguous() or sizes.elements(values) != added
    return [
        *[count * INDEX] * SORTED_COPIES,
        count * COUNTS_FOR_AN_INDEX + COUNTS_FOR_A_SORT,
        *(count * INDEX for index in indices.values() if index.dtype is not torch.int64 or is_masked),
        *[added * target.itemsize] * (values_are_copied + is_masked),
        sizes.elements(target) * target.itemsize * (not (target.is_contiguous() and are_adjacent)),
    ]


def _of_atomics(node: fx.Node, sizes: Sizes) -> list[int]:
    """Return the sizes of the buffers that an op which adds atomically allocates.

    Only a mean has any: the counts, a mask of those that are zero, and the ones that are summed to make them.
    """
    given, result = named_arguments(node), val(node)
    if given.get("reduce") != "mean":
        return []
    counts, ones = sizes.elements(result), sizes.elements(val(given.get("src") or given["source"]))
    return [counts * result.itemsize, counts, ones * result.itemsize]
