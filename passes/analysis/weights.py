"""A weight that eager's backward would not read may be written to before the backward. This module finds those.

A write through `.data` or by a fused optimizer changes no version, so autograd's own check does not notice it. A
recomputation therefore reads such a weight from a copy, or else its fingerprint is checked when the backward starts.
"""

from collections.abc import Collection, Container, Iterable, Mapping
from itertools import groupby
from statistics import median_low
from typing import Any

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.autograd import local_bytes, set_grad_enabled
from remat.adapter.ops import named_arguments, op_name
from remat.passes.analysis.drift import FILLS
from remat.passes.analysis.tangents import tangents_behind, tangents_of
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import (
    CHANNELS_LAST,
    LOOP_NAME,
    computes,
    in_backward,
    is_checkpoint_input,
    is_tensor,
    readers,
    storage_root,
    val,
)

# This key goes in a node's "custom" meta, which follows the node from Dynamo's graph into the joint graph.
NO_GRAD = "remat_no_grad"
# A weight whose fingerprint is to be checked has its position among the inputs under this key of its meta.
CHECKED = "remat_checked"
# Copies of weights may take this share of the gradients and one activation, which nearly every plan holds at once.
COPIED_SHARE = 0.004
COPIED_ANYWAY = 2**10  # Copies may always take this many bytes.


def stamp_no_grad(module: fx.GraphModule) -> None:
    """Mark the ops of Dynamo's graph that run with gradients off."""
    is_enabled: object = torch.is_grad_enabled()
    for node in module.graph.nodes:
        if node.target is set_grad_enabled:
            is_enabled = node.args[0]
        elif not is_enabled and node.op.startswith("call_"):
            node.meta["custom"] = node.meta.get("custom", {}) | {NO_GRAD: True}


def protect_weights(
    joint: fx.GraphModule, num_fwd_outputs: int, weights: Collection[fx.Node]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """Mark the weights whose fingerprints are to be checked, and return two sets that may be read only from a copy.

    The first set has the small weights. The second has those that are read only with gradients off, as a teacher
    model's are, whose results a plan can save for less than a copy.
    """
    behind, every = tangents_behind(joint.graph), {node.name for node in tangents_of(joint.graph)}
    unread = {weight for weight in weights if _tangents_meeting(weight, behind) != every}
    if aot.is_nested_region(joint):  # A nested region's inputs are not those of a call, so they cannot be checked.
        return unread, set()
    for weight in unread:
        weight.meta[CHECKED] = aot.input_position(weight)
    small = _smallest(unread, joint, num_fwd_outputs)
    return small, {w for w in unread - small if all(r.meta.get("custom", {}).get(NO_GRAD) for r in readers(w))}


def _tangents_meeting(weight: fx.Node, behind: Mapping[fx.Node, frozenset[str]]) -> set[str]:
    """Return the tangents for which eager reads the weight again, in its backward or in a checkpoint."""
    if is_checkpoint_input(weight):
        return set().union(*behind.values())
    found, seen, pending = set[str](), set(), [weight]
    while pending:
        source = pending.pop()
        for reader in readers(source):
            is_eagers = in_backward(reader) or reader.meta.get(CHANNELS_LAST)
            if is_eagers and reader.op != "output" and reader not in seen and _reads_numbers(reader, source):
                seen.add(reader)
                found |= behind[reader]
                pending += [] if behind[reader] else [reader]
    return found


def _reads_numbers(reader: fx.Node, source: fx.Node) -> bool:
    """Return whether `reader` needs the numbers in `source`, and not only its shape.

    A norm's or a convolution's backward takes a bias only for its shape, and a weight only for the input's gradient.
    """
    given = named_arguments(reader)
    unread = [given.get("self")] if op_name(reader.target) in FILLS else []
    if "output_mask" in given:
        unread = [given.get("bias"), None if given["output_mask"][0] else given.get("weight")]
    return not any(isinstance(node, fx.Node) and storage_root(node) is source for node in unread)


def _smallest(weights: set[fx.Node], joint: fx.GraphModule, num_fwd_outputs: int) -> set[fx.Node]:
    """Return the weights that can be copied at little cost. Those of one size go together, to keep layers equal."""
    made = [_bytes(node) for node in joint.graph.nodes if is_tensor(node) and in_backward(node) and computes(node)]
    returned: list[Any] = results(joint.graph)[num_fwd_outputs:]
    gradients = sum(_bytes(node) for node in returned if is_tensor(node))
    room, small = max(COPIED_SHARE * (gradients + median_low(made or [0])), COPIED_ANYWAY), set()
    for size, group in groupby(sorted(weights, key=_bytes), _bytes):
        equal = list(group)
        if (room := room - size * len(equal)) >= 0:
            small.update(equal)
    return small


def _bytes(node: fx.Node) -> int:
    return local_bytes(val(node))


def checked_weights(nodes: Iterable[fx.Node], in_memory: Container[fx.Node]) -> set[int]:
    """Return the positions, among the forward's inputs, of the marked weights that a backward recomputes from.

    `nodes` are the ops that it runs. Only weights that they read `in_memory` count, and not those that were copied.
    """
    recomputing = (node for node in nodes if LOOP_NAME in node.meta or not in_backward(node))
    roots = (storage_root(source) for node in recomputing for source in node.all_input_nodes)
    return {root.meta[CHECKED] for root in roots if root in in_memory and root.meta.get(CHECKED) is not None}
