"""An output that the loss does not use must not affect the gradients. Eager never runs that output's backward.

Autograd gives a compiled backward zeros for such an output. Alone, that would turn a gradient of None into zeros, and
an infinite derivative of that output into NaN in gradients that it shares with the loss.
"""

from functools import cache, partial, reduce
from typing import Any

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import is_dense
from remat.passes.analysis.tangents import tangents_behind, tangents_of
from remat.passes.fx.clean import results
from remat.passes.fx.editing import all_zero, insert, trace_views_again
from remat.passes.fx.nodes import SCALES, is_tensor, storage_root, tensors_of, val

aten = torch.ops.aten


def outputs_behind_gradients(joint: fx.GraphModule, num_fwd_outputs: int) -> dict[int, frozenset[int]]:
    """Return for each gradient, by its position among the backward's results, the outputs that it comes from.

    One that is made from no tangent, as that of a rounding may be, is taken to come from them all.
    """
    behind, numbers = tangents_behind(joint.graph), aot.outputs_of_tangents(joint, num_fwd_outputs)
    returned: list[Any] = results(joint.graph)[num_fwd_outputs:]
    return {
        position: frozenset(numbers[name] for name in behind[returned[position]] & numbers.keys() or numbers)
        for position in aot.inputs_of_gradients(joint, num_fwd_outputs)
        if is_tensor(returned[position])
    }


def mask_unused_outputs(joint: fx.GraphModule, inductor: bool) -> None:
    """Where the gradients from several outputs meet, replace by zeros any whose tangents are all zeros."""
    tangents, behind = {node.name: node for node in tangents_of(joint.graph)}, tangents_behind(joint.graph)
    if len(tangents) < 2:
        return
    calls = [node for node in joint.graph.nodes if node.op == "call_function" and behind[node]]
    is_zero = cache(lambda name: all_zero([tangents[name]], calls[0]))
    may_be_nan: set[fx.Node] = set()  # These gradients may hold NaN even if their tangents are zeros.
    meeting: dict[fx.Node, None] = {}
    for node in calls:
        for source in node.all_input_nodes:
            is_factor = not behind[source] and any(t.is_floating_point() or t.is_complex() for t in tensors_of(source))
            if is_factor or (source in may_be_nan and behind[source] == behind[node]):
                may_be_nan.add(node)
            elif source in may_be_nan:
                meeting[storage_root(source)] = None
    # Only for a dense tensor does the result have the same strides, on which views rely.
    for gradient in (node for node in meeting if is_tensor(node) and is_dense(val(node))):
        readers = list(gradient.users)
        call = partial(insert, gradient, min(readers), True)
        unused = reduce(partial(call, aten.logical_and.default), map(is_zero, sorted(behind[gradient])))
        if inductor or not val(gradient).is_contiguous():
            zero = call(aten.full.default, [], 0, dtype=val(gradient).dtype, device=val(gradient).device)
            masked = call(aten.where.self, unused, zero, gradient)
        else:
            masked = call(aten.masked_fill.Scalar, gradient, unused, 0)
            masked.meta[SCALES] = True
        for reader in readers:
            reader.replace_input_with(gradient, masked)
        trace_views_again(masked)
