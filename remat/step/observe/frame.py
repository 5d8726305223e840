"""Finds what the frame that Dynamo is compiling tells of its model and its step, before any step has run."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import fx, nn

from remat.adapter import dynamo
from remat.adapter.autograd import hooks_of, local_bytes, nodes_under, saved_sizes, saved_tensors, stored_bytes
from remat.adapter.ops import tree_leaves
from remat.passes.fx.libraries import parameter_positions
from remat.step.model_call import ModelCall, storages_of

LOGITS_UNDER_A_LOSS = 4  # An uncompiled loss holds the logits, their softmax, and the gradient of each.


class Scope(Enum):
    """How much of its step a graph seems to be."""

    WHOLE = auto()
    UNKNOWN = auto()  # The graph could be the whole step, or one block of several.
    PART = auto()


@dataclass(frozen=True)
class Frame:
    """The piece of a model that Dynamo has handed over. It becomes a new graph each time that it is traced."""

    key: Hashable  # The key is the same for every graph that is traced from this frame.
    name: str
    scope: Scope
    # This is the size of the frame's arguments, or of the whole model's parameters and buffers if that is more.
    resident_bytes: int = 0
    parameter_bytes: int = 0  # The parameters among the frame's arguments take this much.
    trained_bytes: int = 0  # The parameters that need gradients take this much, in the whole model if that is known.
    # Each trained parameter has its number of elements and the bytes of an element here.
    trained_sizes: tuple[tuple[int, int], ...] = ()
    trained: tuple[int, ...] = ()  # These are the positions of the trained parameters among its arguments.
    shared_inputs: frozenset[int] = frozenset()  # Every block of a stack gets the arguments at these positions.
    checkpoint_inputs: tuple[int, ...] = ()  # The model's own checkpointing would save these of its arguments.
    returns_logits: bool = False  # The frame runs a model's head, and leaves the loss to uncompiled code.


@dataclass(frozen=True)
class RestOfStep:
    """Estimates what a step takes around a call, before any step has run. Only `remat.compile` knows enough."""

    calls: int  # The step makes this many calls of the graph, from this one on.
    held_bytes: int  # Uncompiled code holds this much so far.
    later_bytes: int  # Uncompiled code takes this much after the last of those calls, as for a head with its loss.
    gradient_bytes: int  # The gradients of the whole model take this much.
    # Uncompiled code may take this much more, as TRL's fused head does. That can rule out the fastest plan, but it is
    # too uncertain to rule out compiling by blocks.
    possible_bytes: int = 0


def observe_frame(
    module: fx.GraphModule, inputs: Sequence[Any], callers: list[nn.Module], call: ModelCall | None = None
) -> Frame:
    """Describe the frame being compiled. `callers` are the modules whose forward is under way, the outermost first."""
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    parameters = [inputs[position] for position in sorted(parameter_positions(module, inputs))]
    in_model = [*callers[0].parameters(), *callers[0].buffers()] if callers else []
    trained = {index: value for index, value in enumerate(inputs) if _is_parameter(value) and value.requires_grad}
    sizes = _trained_sizes(in_model) or _trained_sizes(parameters)
    by_blocks = call if call and not call.strategy.is_whole else None
    shared = {id(tensor) for tensor in call.shared_inputs} if call else set()
    return Frame(
        _key(module, inputs),
        _name(callers),
        Scope.PART if by_blocks else _scope(module, tensors, callers, compiled_model(callers, call)),
        resident_bytes=max(sum(map(stored_bytes, tensors)), sum(map(stored_bytes, in_model))),
        parameter_bytes=sum(map(stored_bytes, parameters)),
        trained_bytes=sum(elements * itemsize for elements, itemsize in sizes),
        trained_sizes=sizes,
        trained=tuple(trained),
        shared_inputs=frozenset(index for index, value in enumerate(inputs) if id(value) in shared),
        checkpoint_inputs=tuple(index for index, value in enumerate(inputs) if call and value is call.checkpoint_input),
        returns_logits=bool(call and not _returns_a_loss(module))
        and any(local_bytes(output) >= call.logits_bytes for output in _outputs(module)),  # type: ignore[union-attr]
    )


def compiled_model(callers: list[nn.Module], call: ModelCall | None) -> nn.Module | None:
    return call.model if call else dynamo.compiled_model(callers)


def rest_of_step(frame: Frame, args: Sequence[Any], call: ModelCall) -> RestOfStep:
    later, tensors = 0, [value for value in args if isinstance(value, torch.Tensor)]
    if not call.is_head_compiled:
        later = LOGITS_UNDER_A_LOSS * call.logits_bytes
    elif frame.returns_logits:
        later = (LOGITS_UNDER_A_LOSS - 1) * call.logits_bytes
    # A weight that two modules share is counted twice, since autograd holds one of its gradients while the other is
    # made. One with a hook is left out, since that may free its gradient.
    parameters = (p for _, p in call.model.named_parameters(remove_duplicate=False) if not hooks_of(p))
    gradients = _trained_bytes(parameters) if torch.is_grad_enabled() else 0
    return RestOfStep(call.calls_left, _saved_bytes(tensors, call), later, gradients, call.fused_head_bytes)


def _saved_bytes(tensors: list[torch.Tensor], call: ModelCall) -> int:
    """Return the bytes that uncompiled code holds for the backward of all that led to these tensors."""
    activations = [tensor for tensor in tensors if tensor.grad_fn]
    # The outputs of a compiled call are left out, since its plan counts them.
    made = [tensor for tensor in activations if not saved_sizes(tensor.grad_fn)]
    saved = storages_of([*made, *(t for node in nodes_under(activations) for t in saved_tensors(node))])
    weights = storages_of([*call.model.parameters(), *call.model.buffers()])
    return sum(storage.nbytes() for storage in (saved - weights) | call.hidden_storages())


def _trained_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local_bytes(tensor) for tensor in tensors if tensor.requires_grad and _is_parameter(tensor))


def _trained_sizes(tensors: Iterable[torch.Tensor]) -> tuple[tuple[int, int], ...]:
    return tuple((size // t.itemsize, t.itemsize) for t in tensors if (size := _trained_bytes([t])))


def _scope(
    module: fx.GraphModule, tensors: list[torch.Tensor], callers: list[nn.Module], model: nn.Module | None
) -> Scope:
    """Guess how much of its step a graph is."""
    arguments = [tensor for tensor in tensors if not _is_parameter(tensor)]
    if dynamo.is_fragment(module) or any(tensor.grad_fn for tensor in arguments):
        return Scope.PART
    if _returns_a_loss(module):
        return Scope.WHOLE
    if model is not None and model in callers[:-1]:
        # The compiled model's own forward goes on around this graph. If the graph has most of the parameters, it cannot
        # be one block of many.
        return Scope.UNKNOWN if 2 * _trained_bytes(tensors) > _trained_bytes(model.parameters()) else Scope.PART
    if callers and (in_model := _trained_bytes(callers[0].parameters())) > _trained_bytes(tensors):
        # The model has parameters that this graph lacks. If they are all in the innermost module, the graph may be
        # whole and just not use them.
        return Scope.PART if in_model > _trained_bytes(callers[-1].parameters()) else Scope.UNKNOWN
    return Scope.UNKNOWN if _could_feed_itself(module, arguments) else Scope.WHOLE


def _key(module: fx.GraphModule, inputs: Sequence[Any]) -> Hashable:
    """Return a key that is the same for every compilation of a frame.

    Sizes and integer arguments come and go between compilations, but the parameters' names and shapes do not.
    """
    named = zip(module.graph.find_nodes(op="placeholder"), inputs)
    parameters = tuple((node.name, str(value.shape)) for node, value in named if _is_parameter(value))
    differentiable = sum(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs)
    return dynamo.frame_code(), parameters, differentiable


def _name(callers: list[nn.Module]) -> str:
    function = getattr(dynamo.frame_code(), "co_qualname", "graph")
    if resumed := re.search(f"{dynamo.RESUMED}_(.*)_at_(\\d+)$", function):
        return f"{resumed[1]} after line {resumed[2]}"
    return dynamo.class_name(callers[-1]) if callers else function


def _is_parameter(value: object) -> bool:
    return isinstance(value, nn.Parameter)


def _outputs(module: fx.GraphModule) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes])
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def _returns_a_loss(module: fx.GraphModule) -> bool:
    return any(output.ndim == 0 for output in _outputs(module))


def _could_feed_itself(module: fx.GraphModule, arguments: list[torch.Tensor]) -> bool:
    """Return whether the graph returns something shaped like what it takes, as a block in a stack does."""
    nodes = module.graph.find_nodes(op="placeholder")
    taken = [node.meta.get("example_value") for node in nodes]
    shapes = {
        str(v.shape) for v in taken if isinstance(v, torch.Tensor) and v.is_floating_point() and not _is_parameter(v)
    }
    return bool(arguments) and any(str(output.shape) in shapes for output in _outputs(module))


def has_own_checkpointing(callers: list[nn.Module]) -> bool:
    modules = callers[0].modules() if callers else ()
    return any(module.training and getattr(module, "gradient_checkpointing", False) is True for module in modules)
