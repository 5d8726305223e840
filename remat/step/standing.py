"""What the call being compiled tells of the step that it belongs to."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from remat.adapter import dynamo
from remat.adapter.ops import tree_leaves
from remat.step.compiled import CompiledGraph, Standing
from remat.step.outside import local_bytes


def meet(module: fx.GraphModule, inputs: Sequence[Any]) -> CompiledGraph:
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    parameters = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
    arguments = [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
    trained = sum(local_bytes(parameter) for parameter in parameters if parameter.requires_grad)
    callers = dynamo.calling_modules()
    in_model = sum(local_bytes(p) for p in callers[0].parameters() if p.requires_grad) if callers else 0
    if dynamo.is_fragment(module) or any(tensor.grad_fn for tensor in arguments):
        standing = Standing.PART
    elif _returns_a_loss(module):
        standing = Standing.WHOLE
    else:
        unsure = in_model > trained or _could_feed_itself(module, arguments)
        standing = Standing.UNSURE if unsure else Standing.WHOLE
    _warn_of_model_checkpointing(callers)
    code = dynamo.frame_code()
    # Sizes and integer arguments come and go between compilations; names of parameters and their shapes do not.
    names = [node.name for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs) if _is_state(value)]
    shapes = tuple(str(parameter.shape) for parameter in parameters)
    place = (code, tuple(names), shapes, sum(tensor.requires_grad for tensor in tensors))
    name = getattr(code, "co_qualname", "graph")
    if callers and standing is not Standing.PART:
        name = type(getattr(callers[-1], "_orig_mod", callers[-1])).__name__
    return CompiledGraph(place, name, standing, sum(map(local_bytes, tensors)), max(trained, in_model))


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
