"""Looks into autograd's graph and into the backward that is running.

torch has no public way to ask which backward or node is running, what a node has saved, or in what order nodes were
made, or to run code as a backward ends.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import Node, _engine_run_backward
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# A node of this type sets the `.grad` of its `variable`.
LeafNode = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

set_grad_enabled = torch._C._set_grad_enabled  # Dynamo's graph calls this in the place of `no_grad`.
# torch has no public way to check a tensor's value without waiting for the device.
assert_on_device = torch._assert_async
backward_id = torch._C._current_graph_task_id
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
# Each thread numbers its autograd nodes as it makes them, and this returns the next number.
next_sequence_number = torch._C._autograd._get_sequence_nr
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
# This returns whether the running backward will run a node. It raises a RuntimeError for a leaf's node whose gradient
# `autograd.grad` takes.
will_run = torch._C._will_engine_execute_node
# This returns a parameter's hooks that run once its `.grad` is set. torch has no public way to list them.
hooks_of = attrgetter("_post_accumulate_grad_hooks")
# This has an action run as the running backward ends. If the backward fails, the action is dropped.
at_end_of_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Call a custom Function without the checks for functorch, which take longer than a small call's own work."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def in_backward() -> bool:
    return backward_id() != -1


def in_a_forward() -> bool:
    """Return whether the forward of a custom Function is running, which turns forward-mode autograd off.

    AOTAutograd runs a compiled backward inside such a forward when `create_graph` is set.
    """
    return not torch._C._is_fwd_grad_enabled()


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` as the running backward ends, after the callbacks in which DDP and FSDP finish communicating."""
    at_end_of_backward(partial(at_end_of_backward, action))


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def local_bytes(tensor: torch.Tensor) -> int:
    """Return a tensor's bytes. A DTensor counts as this rank's shard, and a symbolic size has its traced value."""
    local = getattr(tensor, "_local_tensor", tensor)
    shape: Any = () if local.is_nested else local.shape
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in shape) * local.itemsize


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors that a subclass, such as a quantized weight, holds, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for part in inner if isinstance(part, torch.Tensor) for plain in plain_parts(part)]


def stored_bytes(tensor: torch.Tensor) -> int:
    """Return a tensor's bytes as `local_bytes` does, but count a subclass as the tensors that it holds."""
    return sum(map(local_bytes, [tensor] if tensor.is_nested else plain_parts(tensor)))


def running_backward() -> list[Node]:
    """Return the nodes of the backward that this thread is in, in the order in which the forward made them.

    The backward's roots are read from the frame that started it. On a GPU that frame is on another thread's stack.
    """
    running, stacks = torch._C._current_autograd_node(), sys._current_frames()
    # A frame that refers to itself would keep its callers' tensors alive until the next garbage collection.
    del stacks[threading.get_ident()]
    for stack in [sys._getframe(1), *stacks.values()]:
        frame: FrameType | None = stack
        while frame and frame.f_code is not _engine_run_backward.__code__:
            frame = frame.f_back
        if frame and running in (nodes := nodes_under(frame.f_locals["t_outputs"])):
            return sorted(nodes, key=lambda node: node._sequence_nr())
    return []


def nodes_under(roots: Iterable[Any]) -> dict[Node, None]:
    """Return the nodes that a backward from `roots` can reach, as an ordered set. A root is a tensor or an edge."""
    edges = (torch.autograd.graph.get_gradient_edge(root) if isinstance(root, torch.Tensor) else root for root in roots)
    pending: list[Node | None] = [edge.node for edge in edges]
    nodes: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = None
            pending += [following for following, _ in reversed(node.next_functions)]
    return nodes


def leaf_of(node: Node | None) -> torch.Tensor | None:
    """Return the tensor whose `.grad` this node sets, if it sets one."""
    return node.variable if type(node) is LeafNode else None  # type: ignore[union-attr]


def leaves_under(roots: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors that a backward from `roots` would give a `.grad`."""
    return [leaf for leaf in map(leaf_of, nodes_under(roots)) if leaf is not None]


def saved_sizes(node: object) -> Sequence[Any]:
    """Return the numbers that AOTAutograd keeps in the node of a compiled call. Any other node has none."""
    return getattr(node, "symints", ())


def saved_tensors(node: Node) -> Iterator[torch.Tensor]:
    """Yield the tensors that a node holds for its backward, without calling any saved-tensor hook."""
    for name in dir(type(node)):
        try:
            slot = getattr(node, name) if name.startswith("_raw_saved_") else ()
            saved = [one.data for one in (slot if isinstance(slot, tuple) else (slot,)) if one]
        except RuntimeError:  # The node has run, and has freed its tensors.
            return
        yield from (tensor for tensor in saved if isinstance(tensor, torch.Tensor))


def node_since(start: int, values: Iterable[Any], is_wanted: Callable[[Node], bool]) -> Node | None:
    """Find a wanted node in the autograd graph behind `values`, among those with a sequence number from `start` on."""
    for value in values:
        pending = [getattr(value, "grad_fn", None)]
        for node in pending:
            if node and node._sequence_nr() >= start:
                if is_wanted(node):
                    return node  # type: ignore[no-any-return]
                pending += [following for following, _ in node.next_functions]
    return None
