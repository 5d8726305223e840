"""What the call being compiled tells of the step that it belongs to."""

import re
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import fx, nn

from remat.adapter import dynamo
from remat.adapter.autograd import local_bytes
from remat.adapter.ops import tree_leaves
from remat.step.compiled import CompiledGraph, Standing


def meet(module: fx.GraphModule, inputs: Sequence[Any]) -> CompiledGraph:
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    parameters = [tensor for tensor in tensors if _is_state(tensor)]
    callers = dynamo.calling_modules()
    _warn_of_model_checkpointing(callers)
    in_model = [*callers[0].parameters(), *callers[0].buffers()] if callers else []
    return CompiledGraph(
        _place(module, inputs),
        _name(callers),
        _standing(module, tensors, callers),
        input_bytes=sum(map(local_bytes, tensors)),
        parameter_bytes=sum(map(local_bytes, parameters)),
        model_bytes=sum(map(local_bytes, in_model)),
        trained_bytes=_trained_bytes(in_model) or _trained_bytes(parameters),
        on_stale=dynamo.retirement(),
    )


def _trained_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local_bytes(tensor) for tensor in tensors if tensor.requires_grad and _is_state(tensor))


def _standing(module: fx.GraphModule, tensors: list[torch.Tensor], callers: list[nn.Module]) -> Standing:
    arguments = [tensor for tensor in tensors if not _is_state(tensor)]
    if dynamo.is_fragment(module) or any(tensor.grad_fn for tensor in arguments):
        return Standing.PART
    if _returns_a_loss(module):
        return Standing.WHOLE
    if callers and (in_model := _trained_bytes(callers[0].parameters())) > _trained_bytes(tensors):
        return Standing.PART if in_model > _trained_bytes(callers[-1].parameters()) else Standing.UNSURE
    return Standing.UNSURE if _could_feed_itself(module, arguments) else Standing.WHOLE


def _place(module: fx.GraphModule, inputs: Sequence[Any]) -> Hashable:
    """Sizes and integer arguments come and go between compilations; names of parameters and their shapes do not."""
    named = zip(module.graph.find_nodes(op="placeholder"), inputs)
    parameters = tuple((node.name, str(value.shape)) for node, value in named if _is_state(value))
    differentiable = sum(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs)
    return dynamo.frame_code(), parameters, differentiable


def _name(callers: list[nn.Module]) -> str:
    function = getattr(dynamo.frame_code(), "co_qualname", "graph")
    if resumed := re.search(f"{dynamo.RESUMED}_(.*)_at_(\\d+)$", function):
        return f"{resumed[1]} after line {resumed[2]}"
    return dynamo.class_name(callers[-1]) if callers else function


def _is_state(value: object) -> bool:
    return isinstance(value, nn.Parameter)


def _outputs(module: fx.GraphModule) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes])
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def _returns_a_loss(module: fx.GraphModule) -> bool:
    return any(output.ndim == 0 for output in _outputs(module))


def _could_feed_itself(module: fx.GraphModule, arguments: list[torch.Tensor]) -> bool:
    """A block that is stacked returns something shaped like what it takes."""
    nodes = module.graph.find_nodes(op="placeholder")
    taken = [node.meta.get("example_value") for node in nodes]
    shapes = {str(v.shape) for v in taken if isinstance(v, torch.Tensor) and v.is_floating_point() and not _is_state(v)}
    return bool(arguments) and any(str(output.shape) in shapes for output in _outputs(module))


def _warn_of_model_checkpointing(callers: list[nn.Module]) -> None:
    modules = callers[0].modules() if callers else ()
    if any(module.training and getattr(module, "gradient_checkpointing", False) is True for module in modules):
        warnings.warn(
            "This model still has its own gradient checkpointing on. It recomputes every block whatever the budget, "
            "and can keep blocks from reaching remat. Call model.gradient_checkpointing_disable().",
            stacklevel=2,
        )
