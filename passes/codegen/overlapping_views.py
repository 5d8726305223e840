"""Inductor must not write in place to a view whose elements share memory, such as a result of `expand`.

It makes a scatter in place if nothing else reads its input, and does not look at that input's strides.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from remat.adapter.ops import fake_mode_of, op_name
from remat.passes.fx.nodes import val

aten = torch.ops.aten
SCATTERS = (
    "aten.index_put",
    "aten._unsafe_index_put",
    "aten.slice_scatter",
    "aten.select_scatter",
    "aten.diagonal_scatter",
)


def copy_overlapping_targets(module: fx.GraphModule) -> None:
    """Give each scatter a copy of a target whose elements may share memory.

    The scatter then writes to the copy, so it takes no more memory than it would out of place.
    """
    graph = module.graph
    for node in [node for node in graph.nodes if op_name(node.target) in SCATTERS]:
        target = node.all_input_nodes[0]
        if _may_overlap(val(target)):
            with graph.inserting_before(node), fake_mode_of(graph):
                copied = graph.call_function(aten.clone.default, (target,), {"memory_format": torch.contiguous_format})
                copied.meta["val"] = val(target).clone(memory_format=torch.contiguous_format)
            node.update_arg(0, copied)
    module.recompile()


def _may_overlap(tensor: torch.Tensor) -> bool:
    """Return whether some of a tensor's elements are known to share memory.

    A broadcast dimension has a stride of 0, and the windows of `unfold` have more elements than their storage.
    """
    dimensions = zip(tensor.shape, tensor.stride())
    is_broadcast = any(
        statically_known_true(step == 0) and not statically_known_true(size == 1) for size, step in dimensions
    )
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return is_broadcast or statically_known_true(span < tensor.numel())
