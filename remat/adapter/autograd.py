"""The autograd graph of the backward that is running."""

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

# The type of the node that sets the `.grad` of its `variable`.
LeafNode = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

set_grad_enabled = torch._C._set_grad_enabled  # what `no_grad` becomes in Dynamo's graph
assert_on_device = torch._assert_async  # torch has no public check of a tensor that does not wait for the device
backward_id = torch._C._current_graph_task_id
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
next_sequence_number = torch._C._autograd._get_sequence_nr  # each thread numbers its nodes as it makes them
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
# Whether the running backward will run a node. It raises a RuntimeError if `autograd.grad` takes its gradient.
will_run = torch._C._will_engine_execute_node
hooks_of = attrgetter("_post_accumulate_grad_hooks")  # a parameter's, of the kind that run once its `.grad` is set
# Runs an action as the running backward ends. If the backward fails, the action is dropped.
at_end_of_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Call a custom Function without the checks for functorch, which take longer than a small call's own work."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def in_backward() -> bool:
    return backward_id() != -1


def in_a_forward() -> bool:
    """Of a custom Function, which is where AOTAutograd runs a backward that has `create_graph` set."""
    return not torch._C._is_fwd_grad_enabled()


def after_backward(action: Callable[[], None]) -> None:
    """Runs `action` as the running backward ends, after the callbacks in which DDP and FSDP finish communicating."""
    at_end_of_backward(partial(at_end_of_backward, action))


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def local_bytes(tensor: torch.Tensor) -> int:
    """A tensor's bytes: for a DTensor those of this rank's shard, and for a symbolic one at this call's sizes."""
    local = getattr(tensor, "_local_tensor", tensor)
    shape: Any = () if local.is_nested else local.shape
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in shape) * local.itemsize


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors that a subclass, such as a quantized weight, holds, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for part in inner if isinstance(part, torch.Tensor) for plain in plain_parts(part)]


def stored_bytes(tensor: torch.Tensor) -> int:
    """As `local_bytes`, but a subclass counts as the tensors that it holds."""
    return sum(map(local_bytes, [tensor] if tensor.is_nested else plain_parts(tensor)))


def running_backward() -> list[Node]:
    """The nodes of the backward that this thread is in, in the forward's order. Another thread starts a GPU's."""
    running, stacks = torch._C._current_autograd_node(), sys._current_frames()
    del stacks[threading.get_ident()]  # a frame that refers to itself keeps its callers' tensors until a collection
    for stack in [sys._getframe(1), *stacks.values()]:
        frame: FrameType | None = stack
        while frame and frame.f_code is not _engine_run_backward.__code__:
            frame = frame.f_back
        if frame and running in (nodes := nodes_under(frame.f_locals["t_outputs"])):
            return sorted(nodes, key=lambda node: node._sequence_nr())
    return []


def nodes_under(roots: Iterable[Any]) -> dict[Node, None]:
    """An ordered set. A root is a tensor or a gradient edge."""
    edges = (torch.autograd.graph.get_gradient_edge(root) if isinstance(root, torch.Tensor) else root for root in roots)
    pending: list[Node | None] = [edge.node for edge in edges]
    nodes: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = None
            pending += [following for following, _ in reversed(node.next_functions)]
    return nodes


def leaf_of(node: Node | None) -> torch.Tensor | None:
    """The tensor whose `.grad` this node sets, if it sets one."""
    return node.variable if type(node) is LeafNode else None  # type: ignore[union-attr]


def leaves_under(roots: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors that a backward from `roots` would give a `.grad`."""
    return [leaf for leaf in map(leaf_of, nodes_under(roots)) if leaf is not None]


def saved_sizes(node: object) -> Sequence[Any]:
    """Return the numbers that AOTAutograd keeps in the node of a compiled call. Any other node has none."""
    return getattr(node, "symints", ())


def saved_tensors(node: Node) -> Iterator[torch.Tensor]:
    """What a node holds for its backward, read without calling any hook."""
    for name in dir(type(node)):
        try:
            slot = getattr(node, name) if name.startswith("_raw_saved_") else ()
            saved = [one.data for one in (slot if isinstance(slot, tuple) else (slot,)) if one]
        except RuntimeError:  # it has run, and freed them
            return
        yield from (tensor for tensor in saved if isinstance(tensor, torch.Tensor))


def node_since(start: int, values: Iterable[Any], is_wanted: Callable[[Node], bool]) -> Node | None:
    """Find a node that has been made since that sequence number, behind the outputs or the arguments of a call."""
    for value in values:
        pending = [getattr(value, "grad_fn", None)]
        for node in pending:
            if node and node._sequence_nr() >= start:
                if is_wanted(node):
                    return node  # type: ignore[no-any-return]
                pending += [following for following, _ in node.next_functions]
    return None
