"""Records the ops that the caller applies to a lazy output.

An op with a *narrow* result, such as a loss, runs the head and all the recorded ops as one compiled graph.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from remat.adapter import autograd
from remat.adapter.dynamo import untraced
from remat.adapter.lazy_tensor import LazyTensor, deferring, is_transformed, on_meta, without_torch_function
from remat.adapter.ops import same_storage, tree_leaves, tree_map
from remat.runtime.lazy.expressions import Expression, RealOperand, Source, can_be_written, source_of
from remat.runtime.lazy.functions import ASK_FOR_GRADIENTS, DATA, KEEP_THE_SHAPE, MAY_ALIAS, RECORDED
from remat.runtime.lazy.gradients import connected
from remat.runtime.lazy.sources import Sources

NARROWING = 8  # A narrow result has at most an eighth of the output's elements.
COPIED_SHARE = 1 / 16  # An operand of up to this share of the output's bytes is copied, so the caller may edit it.
MOST_CALLS = 64  # A lazy tensor is made by at most this many recorded calls.
MOST_GRAPHS = 8  # Each graph computes the head again, so after this many it is faster to read the output.


@dataclass(eq=False)
class Origin:
    """The lazy output of one call, which is shared by all the lazy tensors that are made from it."""

    elements: int
    bytes: int
    run: Callable[[Source, list[Any]], Any]  # This returns None if the function cannot be compiled.
    on_read: Callable[[], None]
    # This many compiled graphs have run on the output so far.
    graphs: int = 0


class RecordingTensor(LazyTensor):
    """A lazy tensor that records the ops which are applied to it.

    Every op also runs on it as usual, with lazy results, so autograd has the graph that eager would have.
    """

    origin: Origin
    expression: Expression | None = None
    recorded_node: torch.autograd.graph.Node | None = None

    def follow(self, expression: Expression, origin: Origin) -> None:
        self.expression = expression if self.requires_grad else expression.detached()
        self.expression.watch.tensor = weakref.ref(self)
        with without_torch_function():
            self.origin, self.recorded_node = origin, self.grad_fn

    def is_followed(self) -> bool:
        """Return whether the tensor's expression still describes it.

        It does not once the tensor is computed, or once a custom Function or `detach_` has given it another node.
        """
        has_its_node = self.grad_fn is self.recorded_node and self.requires_grad == (self.grad_fn is not None)
        return self.expression is not None and has_its_node and not self.is_computed()

    @classmethod
    @untraced
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if function == DATA:
            return _data_of(*args)
        with without_torch_function():
            if function in ASK_FOR_GRADIENTS:
                for tensor in _lazy_among((args, kwargs)):
                    if tensor.expression:
                        tensor.expression.watch.was_asked = True
            if all(kind in (cls, torch.Tensor) for kind in types):
                return _call(function, args, kwargs)
            # Another subclass has to have its turn, and is given plain tensors.
            args, kwargs = tree_map(lambda leaf: leaf.view_as(leaf) if isinstance(leaf, cls) else leaf, (args, kwargs))
        return function(*args, **kwargs)


def _lazy_among(tree: Any) -> list[RecordingTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, RecordingTensor)]


def _data_of(tensor: RecordingTensor) -> Any:
    with without_torch_function():
        data = tensor.data
        if tensor.expression and isinstance(data, RecordingTensor):
            data.follow(tensor.expression, tensor.origin)
        return data


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in RECORDED and _can_record(function, args, kwargs):
        origin = max((tensor.origin for tensor in _lazy_among((args, kwargs))), key=lambda origin: origin.elements)
        likes = _results_on_meta(function, args, kwargs)
        if likes and any(like.numel() * NARROWING > origin.elements for like in likes):
            return _deferred(function, args, kwargs, origin)
        if likes and (result := _narrow(function, args, kwargs, origin, likes)) is not None:
            return result
    unread = [tensor for tensor in _lazy_among((args, kwargs)) if tensor.expression and not tensor.is_computed()]
    result = function(*args, **kwargs)
    for tensor in unread:
        if tensor.is_computed():
            tensor.origin.on_read()
    return result


def _can_record(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    # A checkpoint's second forward has to save what its first did, whatever has been read in between.
    if autograd.has_saved_tensor_hooks() or autograd.in_backward() or is_transformed():
        return False
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        return False
    if function in MAY_ALIAS and not (args and isinstance(args[0], RecordingTensor)):
        return False
    lazy = _lazy_among((args, kwargs))
    if not (lazy and all(tensor.is_followed() for tensor in lazy)):
        return False
    is_small = sum(tensor.expression.size for tensor in lazy if tensor.expression) < MOST_CALLS
    return is_small and all(map(_is_plain, tree_leaves((args, kwargs))))


def _is_plain(leaf: Any) -> bool:
    if type(leaf) in (torch.Tensor, nn.Parameter):
        return leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized or leaf.is_complex())
    return isinstance(leaf, RecordingTensor) or can_be_written(leaf)


def _results_on_meta(function: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return an op's results on meta tensors, or no results if the op cannot be recorded.

    It cannot if its shapes depend on data, if the call is wrong, or if it is a narrow view. The real op then runs, and
    raises any error of its own. A view has to share the memory of its base, so taking one is a read.
    """
    if function in KEEP_THE_SHAPE:
        return [args[0]]
    args_on_meta, kwargs_on_meta = on_meta((args, kwargs))
    try:
        results = list(tree_leaves(function(*args_on_meta, **kwargs_on_meta)))
    except (RuntimeError, ValueError, IndexError, TypeError):
        return []
    if not (results and all(isinstance(result, torch.Tensor) for result in results)):
        return []
    is_view = function in MAY_ALIAS and same_storage(results[0], args_on_meta[0])
    return [] if is_view and max(each.numel() for each in results) * NARROWING <= args[0].origin.elements else results


def _expression(function: Any, args: Any, kwargs: dict[str, Any], origin: Origin, waits: bool) -> tuple[Any, ...]:
    """Return a call's arguments, with the small tensors copied, and its expression.

    If the call `waits` to be computed later, the expression can tell whether the other tensors have changed since.
    """
    large: list[torch.Tensor] = []

    def kept(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, RecordingTensor):
            return leaf
        if leaf.nbytes <= COPIED_SHARE * origin.bytes:
            return leaf.clone()
        large.append(leaf)
        return leaf

    def recorded(leaf: Any) -> Any:
        if isinstance(leaf, RecordingTensor):
            return leaf.expression
        return RealOperand(leaf) if isinstance(leaf, torch.Tensor) else leaf

    args, kwargs = tree_map(kept, (args, kwargs))
    device_type = _lazy_among((args, kwargs))[0].device.type
    autocast = device_type, torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    sources = Sources(large if waits else ())
    expression = Expression(RECORDED[function], tree_map(recorded, args), tree_map(recorded, kwargs), autocast, sources)
    return args, kwargs, expression


def _deferred(function: Any, args: Any, kwargs: dict[str, Any], origin: Origin) -> Any:
    args, kwargs, expression = _expression(function, args, kwargs, origin, waits=True)
    with deferring(expression.sources.require_unchanged):
        result = function(*args, **kwargs)
    lazy = _lazy_among((args, kwargs))
    if any(tensor.is_computed() for tensor in lazy):
        origin.on_read()
        return result
    parts = [(part, expression.item(n)) for n, part in enumerate(result)] if type(result) is tuple else None
    for tensor, described in parts or [(result, expression)]:
        # A cast that has nothing to do returns its operand, and a graph is planned for one device.
        if isinstance(tensor, RecordingTensor) and not tensor.expression and tensor.device == lazy[0].device:
            tensor.follow(described, origin)
    return result


def _narrow(function: Any, args: Any, kwargs: dict[str, Any], origin: Origin, likes: list[torch.Tensor]) -> Any:
    """Return the result of the compiled graph, or None if the output has to be read."""
    args, kwargs, expression = _expression(function, args, kwargs, origin, waits=False)
    if origin.graphs >= MOST_GRAPHS or not all(operand.is_as_it_was for operand in expression.operands()):
        return None
    has_gradient = torch.is_grad_enabled() and any(like.is_floating_point() for like in likes)
    expression = expression if has_gradient else expression.detached()
    if any(each.watch.is_wanted for each in expression.in_order()):
        return None
    for sources in {each.sources for each in expression.in_order()}:
        sources.require_unchanged()
    device_type, is_enabled, dtype = expression.autocast
    with torch.autocast(device_type, enabled=False), torch.set_grad_enabled(has_gradient):
        result = origin.run(*source_of(expression))
    if result is None:
        return None
    origin.graphs += 1
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    blanks = tree_map(lambda leaf: RealOperand if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs))

    def in_eager(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        rest = iter(operands)
        args, kwargs = tree_map(lambda leaf: next(rest) if leaf is RealOperand else leaf, blanks)
        with torch.autocast(device_type, dtype, is_enabled, cache_enabled=False):
            return list(tree_leaves(function(*args, **kwargs)))

    results = iter(connected(tree_leaves(result), in_eager, operands, [each.watch for each in expression.in_order()]))
    return tree_map(lambda _: next(results), result)
