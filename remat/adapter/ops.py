"""Facts about ops and tensors. torch keeps the classes of ops, their schemas and fake tensors under private names."""

import re
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["is_dense", "tree_leaves", "tree_map"]

# A kernel from the Hugging Face hub registers its ops under its name, its backend and the hash of its build.
HUB_NAMESPACE = re.compile(r"_(?P<kernel>\w+?)(?:_(?:cpu|cuda|metal|rocm|xpu))?_[0-9a-f]{7,40}(?:_dirty)?")


def op_name(target: object) -> str:
    """Return an op's name without its overload, such as "aten.mm"."""
    if isinstance(target, OpOverload):
        return _operator_name(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return getattr(target, "__name__", str(target))


@cache
def _operator_name(op: OpOverload) -> str:
    return name_of_op(op._schema.name)


def name_of_op(text: str) -> str:
    """Turn a text such as "aten::mm.default" into the name that `op_name` gives.

    Every build of a kernel from the Hugging Face hub gets the same name.
    """
    namespace, *rest = text.replace("::", ".").split(".")[:2]
    built = HUB_NAMESPACE.fullmatch(namespace)
    return ".".join([built["kernel"] if built else namespace, *rest])


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def without_python_frame(target: Any) -> Any:
    """Return the C++ function behind an op, which is faster to call. A schedule makes thousands of calls in a step."""
    return target._op if type(target) is OpOverload else target


def is_operator(target: object) -> bool:
    return isinstance(target, OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)


def has_tag(target: object, tag: torch.Tag) -> bool:
    return isinstance(target, OpOverload) and tag in target.tags


def returns_view(target: object) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def signature(op: OpOverload) -> str:
    """Return an op's schema without its name."""
    return "(" + str(op._schema).partition("(")[2]


def argument_names(op: OpOverload) -> list[str]:
    return list(_defaults(op))


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Return every argument of an operator's call by name, defaults included."""
    if not isinstance(node.target, OpOverload):
        return {}
    defaults = _defaults(node.target)
    return defaults | dict(zip(defaults, node.args)) | node.kwargs


def written_arguments(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
        return []
    given = named_arguments(node)
    written = [given[a.name] for a in node.target._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [argument for argument in tree_leaves(written) if isinstance(argument, fx.Node)]


def inductor_generates(target: object) -> bool:
    """Return whether Inductor writes code for an op or picks its library call, rather than calling the op as it is."""
    from torch._inductor.lowering import fallbacks, lowerings

    return target in lowerings and target not in fallbacks


def convolutions_run_channels_last(module: fx.GraphModule) -> bool:
    from torch._inductor.graph import GraphLowering

    return GraphLowering.decide_layout_opt(module, is_inference=False)


def fake_mode_of(graph: fx.Graph) -> Any:
    values = (value for node in graph.nodes for value in tree_leaves(node.meta.get("val")))
    return next(value.fake_mode for value in values if isinstance(value, FakeTensor))


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors share a storage. `data_ptr` cannot tell, since a fake tensor has no address."""
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


def span_of(tensor: torch.Tensor) -> int:
    """Return how many elements of storage a tensor spans, from its first element to its last."""
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int(1 + sum(steps)) if tensor.numel() else 0


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's memory from its first element to its last, as the widest integers that fit there."""
    start, span = int(tensor.storage_offset()) * tensor.itemsize, span_of(tensor)
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)
    word = next(word for word in words if start % word.itemsize == span * tensor.itemsize % word.itemsize == 0)
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8).view(word)


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view whose negative bit is flipped, for which torch has no public op."""
    return torch._neg_view(tensor)
