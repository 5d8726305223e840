"""The autograd graph of the backward that is running."""

import math
import sys
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import Node, _engine_run_backward

LEAF_NODE_NAME = "torch::autograd::AccumulateGrad"  # the name of the node that sets a leaf's `.grad`

backward_id = torch._C._current_graph_task_id
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def in_backward() -> bool:
    return backward_id() != -1


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def local_bytes(tensor: torch.Tensor) -> int:
    """A tensor's bytes: for a DTensor those of this rank's shard, and for a symbolic one at this call's sizes."""
    local = getattr(tensor, "_local_tensor", tensor)
    shape: Any = () if local.is_nested else local.shape
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in shape) * local.itemsize


def running_backward(thread: int) -> list[Node]:
    """The nodes of the backward that `thread` started, in the forward's order. Empty if it started none."""
    frame: FrameType | None = sys._current_frames().get(thread)
    while frame and frame.f_code is not _engine_run_backward.__code__:
        frame = frame.f_back
    roots = frame.f_locals["t_outputs"] if frame else ()
    pending = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes: dict[Node, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes[node] = None
            pending += [following for following, _ in node.next_functions]
    return sorted(nodes, key=lambda node: node._sequence_nr())


def compiled_backward_of(node: Node | None) -> Any:
    """What the backend's compiler returned for the backward that this node runs, if it runs one."""
    return getattr(getattr(node, "_forward_cls", None), "compiled_bw", None)


def result_bytes(node: Node, index: int | None = None) -> int:
    """The size of one result of the node's forward, or of them all."""
    results = node._input_metadata if index is None else [node._input_metadata[index]]
    results = [meta for meta in results if not meta.is_nested_tensor and all(type(s) is int for s in meta.shape)]
    return sum(torch.Size(meta.shape).numel() * meta.dtype.itemsize for meta in results)


def _slots(node: Node, for_results: bool) -> list[str]:
    """The attributes in which this type of node saves its results, or else its inputs."""
    names = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
    return [name for name in names if name.startswith(("_raw_saved_result", "_raw_saved_output")) == for_results]


def saves_its_result(node: Node) -> bool:
    return bool(_slots(node, for_results=True))


def may_save_its_inputs(node: Node) -> bool:
    return bool(_slots(node, for_results=False))


def saved_inputs(node: Node) -> list[torch.Tensor] | None:
    """What a node that has yet to run holds, read without calling any hook. None if that cannot be told."""
    try:
        slots = [getattr(node, name) for name in _slots(node, for_results=False)]
        saved = [one.data for slot in slots for one in (slot if isinstance(slot, tuple) else (slot,)) if one]
    except RuntimeError:  # it has run
        return None
    return [tensor for tensor in saved if isinstance(tensor, torch.Tensor)]


def is_activation_without_gradient(tensor: torch.Tensor) -> bool:
    """Whether it is, say, a mask or indices, for which the autograd graph has no node."""
    base = tensor if tensor._base is None else tensor._base
    return not (tensor.requires_grad or isinstance(base, torch.nn.Parameter)) and tensor.layout is torch.strided


def pass_unused_gradients_as_none(outputs: Any, backward_marker: object) -> None:
    """Stops autograd from making zeros for the outputs of this call that the loss does not use."""
    pending = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    for node in [*pending, *(source for last in pending if last for source, _ in last.next_functions[:1])]:
        if getattr(compiled_backward_of(node), "remat_graph", None) is backward_marker:
            node.materialize_grads = False  # type: ignore[union-attr]
            return


def leaves_under(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward from `roots` would give a `.grad`."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    seen: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in reversed(node.next_functions)]
    return [node.variable for node in seen if node.name() == LEAF_NODE_NAME]
