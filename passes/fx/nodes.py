"""Small questions about the nodes of a joint graph, shared by the passes."""

import operator
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from remat.adapter.ops import (
    has_tag,
    is_higher_order,
    is_operator,
    named_arguments,
    op_name,
    returns_view,
    same_storage,
    tree_leaves,
)

BACKWARD = "remat_backward"  # Under this key, every node's meta says whether it belongs to the backward.
REPEATS = "remat_repeats"  # An op in a tile that repeats a node of the forward has that node's name under this key.
ADDS_IN_PLACE = "remat_adds_in_place"  # This marks an op in a loop's body that adds to one of the loop's sums.
LOOP_NAME = "remat_loop_name"  # A loop keeps under this key the name that it had before it was copied.
IN_MEMORY = "inductor_realize_to_strides"  # This has Inductor store a value inside a body, with its traced strides.
HOISTED = "remat_hoisted"  # This marks an op of the backward that tiling runs in the forward, with a tangent of 1.
STORED_FIRST = "remat_stored_first"  # This marks a value that must be in memory before the op that reads it runs.
SCALES = "remat_scales"  # This marks an op that scales a gradient by a scalar, or zeroes it, and may do so in place.
CHANNELS_LAST = "remat_channels_last"  # This marks a copy that is made for a convolution to read.
# An op in a tile has under this key the dtypes that it gave before it was tiled.
UNTILED_DTYPES = "remat_untiled_dtypes"
SIZE_OPS = ("aten.sym_size", "aten.sym_stride", "aten.sym_numel", "aten.sym_storage_offset")
RESHAPE, UNSAFE_VIEW = torch.ops.aten.reshape.default, torch.ops.aten._unsafe_view.default
NAMES_CACHED = 4096  # This is meant to cover one large model's modules, and to bound what a long process keeps.
COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor", "symm_mem")
# An input has this key in its meta if the model's own checkpointing would save it.
CHECKPOINT_INPUT = "remat_checkpoint_input"


def op_names(names: str, namespace: str = "aten") -> frozenset[str]:
    """Return these names, which spaces separate, as `op_name` gives them. A name with a dot has its own namespace."""
    return frozenset(name if "." in name else f"{namespace}.{name}" for name in names.split())


def val(node: fx.Node) -> Any:
    """Return the node's traced result: fake tensors, symbolic numbers or None."""
    return node.meta.get("val")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(val(node), torch.Tensor)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    if isinstance(value := val(node), torch.Tensor):  # This is the usual case, and flattening is slow.
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def tensors_involved(node: fx.Node) -> list[torch.Tensor]:
    """Return the tensors among the node's results, followed by those among its inputs."""
    return [tensor for other in (node, *node.all_input_nodes) for tensor in tensors_of(other)]


def dtypes_of(result: object) -> list[torch.dtype | None]:
    return [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)]


def device_of(node: fx.Node) -> torch.device:
    """Return the device of the node's first result."""
    return tensors_of(node)[0].device


def in_backward(node: fx.Node) -> bool:
    return bool(node.meta[BACKWARD])


def namespace(node: fx.Node) -> str:
    return op_name(node.target).rpartition(".")[0]


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def producer(node: fx.Node) -> fx.Node:
    """Return the call that made this value. For an element of a tuple, that is the call that made the tuple."""
    return node.all_input_nodes[0] if is_getitem(node) else node


def viewed(node: fx.Node) -> fx.Node | None:
    """Return the node whose storage this one shares, or None if it is not a view."""
    if node.op != "call_function" or not node.args or not isinstance(base := node.args[0], fx.Node):
        return None
    if is_getitem(node):
        return base if viewed(base) else None
    if node.target is RESHAPE:
        return base if same_storage(val(node), val(base)) else None
    is_view = returns_view(node.target) and namespace(node) in ("aten", "prims")
    return base if is_view or node.target is UNSAFE_VIEW else None


def storage_root(node: fx.Node) -> fx.Node:
    while base := viewed(node):
        node = base
    return node


def readers(node: fx.Node) -> Iterable[fx.Node]:
    """Yield the ops that read this value, directly or through any views."""
    for user in node.users:
        yield from readers(user) if viewed(user) is node else (user,)


def is_scalar_expression(node: fx.Node) -> bool:
    """Return whether the node does arithmetic on sizes, or reads a float or a bool from a tensor.

    Such a float or bool cannot be handed to the backward as a number.
    """
    if node.op != "call_function" or is_getitem(node) or is_higher_order(node.target):
        return False
    if node.target is torch.ops.aten._local_scalar_dense.default:
        return not isinstance(val(node), torch.SymInt | int) or isinstance(val(node), bool)
    return not is_operator(node.target) and not any(map(is_tensor, [node, *node.all_input_nodes]))


def computes(node: fx.Node) -> bool:
    """Return whether the node is a call, and neither a view nor arithmetic on sizes."""
    return node.op == "call_function" and not viewed(node) and not is_scalar_expression(node)


def bodies_of(node: fx.Node, owner: fx.GraphModule | None) -> list[fx.GraphModule]:
    """Return the subgraphs of a higher-order op, such as the branches of `cond`. They are attributes of `owner`."""
    attributes = [getattr(owner, str(other.target), None) for other in node.all_input_nodes if other.op == "get_attr"]
    return [attribute for attribute in attributes if isinstance(attribute, fx.GraphModule)]


def is_random(node: fx.Node) -> bool:
    """Return whether the op draws from a generator. Fused attention is tagged so even when it has no dropout."""
    if not has_tag(node.target, torch.Tag.nondeterministic_seeded):
        return False
    return namespace(node) != "aten" or named_arguments(node).get("dropout_p") != 0


def is_collective(node: fx.Node) -> bool:
    return namespace(node) in COLLECTIVES


def source_line(node: fx.Node) -> str:
    return _last_own_frame(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=NAMES_CACHED)
def _last_own_frame(trace: str) -> str:
    frames = [(PurePath(file), line) for file, line in re.findall(r'File "(.*?)", line (\d+)', trace)]
    own = [frame for frame in frames if "torch" not in frame[0].parts] or frames
    return f"{own[-1][0].name}:{own[-1][1]}" if own else ""


def is_checkpoint_input(node: fx.Node) -> bool:
    """Return whether a checkpoint saves this input of the graph, or the model's own would if it were on."""
    return node.op == "placeholder" and (
        CHECKPOINT_INPUT in node.meta or any("ac_graph_id" in reader.meta for reader in readers(node))
    )
