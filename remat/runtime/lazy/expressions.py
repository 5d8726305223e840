"""Describes how a lazy tensor is made from real ones, and writes the source of a Python function that makes it."""

import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from remat.adapter.ops import tree_leaves, tree_map
from remat.runtime.lazy.sources import Sources

Autocast = tuple[str, Any, Any]  # These are the device type, whether it is enabled, and its dtype.
CONSTANTS = (type(None), type(...), bool, str, torch.dtype, torch.device, torch.memory_format)
FUNCTION_NAME = "head_and_loss"


class RealOperand:
    """A real tensor, with its place in autograd's graph at the time of the op."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.state = tensor, _state_of(tensor)

    @property
    def is_as_it_was(self) -> bool:
        """Return False after `requires_grad_` or an assignment to `.data`, neither of which changes the version."""
        return _state_of(self.tensor) == self.state

    def detached(self) -> "RealOperand":
        return RealOperand(self.tensor.detach()) if self.tensor.requires_grad else self


def _state_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.requires_grad, tensor.grad_fn, tensor.data_ptr()


@dataclass(eq=False)
class Watch:
    """Tells whether the caller wants the gradient of a lazy tensor itself, which a tiled graph never has whole."""

    tensor: weakref.ref[torch.Tensor] | None = None
    was_asked: bool = False

    @property
    def is_wanted(self) -> bool:
        tensor = self.tensor() if self.tensor else None
        return self.was_asked or (tensor is not None and tensor.retains_grad)


@dataclass(eq=False)
class Expression:
    """One recorded call. Its arguments hold other expressions, real tensors, numbers and constants."""

    # This is the code that names one of torch's functions or methods, or else the function of a model's head.
    function: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: Autocast
    sources: Sources  # The caller could still write to these operands.
    watch: Watch = field(default_factory=Watch)

    @cached_property
    def leaves(self) -> list[Any]:
        return list(tree_leaves((self.args, self.kwargs)))

    @cached_property
    def size(self) -> int:
        """Return how many calls compute the expression, if no result is used twice."""
        return 1 + sum(leaf.size for leaf in self.leaves if isinstance(leaf, Expression))

    def in_order(self) -> list["Expression"]:
        """Return the expressions that this one is made from, each after its own operands, and this one last."""
        inner = (each for leaf in self.leaves if isinstance(leaf, Expression) for each in leaf.in_order())
        return [*dict.fromkeys(inner), self]

    def item(self, number: int) -> "Expression":
        """Return one of the results of a call that has several."""
        return replace(self, function=f"operator.itemgetter({number})", args=(self,), kwargs={}, watch=Watch())

    def operands(self) -> Iterator[RealOperand]:
        return (leaf for each in self.in_order() for leaf in each.leaves if isinstance(leaf, RealOperand))

    def detached(self) -> "Expression":
        """Return the same value with no gradient. It then keeps no graph of autograd's alive."""
        copies: dict[Any, Any] = {operand: operand.detached() for operand in self.operands()}
        for each in self.in_order():
            args, kwargs = tree_map(
                lambda leaf: copies[leaf] if isinstance(leaf, Expression | RealOperand) else leaf,
                (each.args, each.kwargs),
            )
            copies[each] = replace(each, args=args, kwargs=kwargs, watch=Watch())
        return copies[self]  # type: ignore[no-any-return]


def can_be_written(leaf: object) -> bool:
    """Return whether an argument that is no tensor can be part of a function's source."""
    if isinstance(leaf, slice):
        return all(map(can_be_written, (leaf.start, leaf.stop, leaf.step)))
    if isinstance(leaf, torch.Size):
        return True
    return type(leaf) in (int, float, *CONSTANTS)


class Source(NamedTuple):
    """The text of a function that computes an expression, and the heads that it calls.

    Numbers are arguments of the function, so a length or a temperature that changes leaves the text the same.
    """

    text: str
    heads: tuple[Callable[..., Any], ...]

    def function(self, number: int) -> Callable[..., Any]:
        names: dict[str, Any] = {"torch": torch, "device": torch.device, "operator": operator}
        names |= {f"head_{position}": head for position, head in enumerate(self.heads)}
        # Dynamo remembers which sizes have changed by the name of a function's file.
        exec(compile(self.text, f"<recorded ops {number}>", "exec"), names)
        return names[FUNCTION_NAME]  # type: ignore[no-any-return]


def source_of(expression: Expression) -> tuple[Source, list[Any]]:
    """Return a function that computes the expression when autocast is off, and its arguments."""
    arguments: list[Any] = []
    heads: dict[Callable[..., Any], str] = {}
    names: dict[int, str] = {}

    def argument(value: Any) -> str:
        arguments.append(value)
        return f"arg_{len(arguments) - 1}"

    def code(value: Any) -> str:
        if isinstance(value, Expression):
            return names[id(value)]
        if isinstance(value, RealOperand):
            if id(value.tensor) not in names:
                names[id(value.tensor)] = argument(value.tensor)
            return names[id(value.tensor)]
        if isinstance(value, tuple | list):
            items = "".join(f"{code(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, slice):
            return f"slice{code((value.start, value.stop, value.step))}"
        return repr(value) if isinstance(value, CONSTANTS) else argument(value)

    lines = []
    for number, each in enumerate(expression.in_order()):
        function, args = each.function, list(map(code, each.args))
        if not isinstance(function, str):
            function = heads.setdefault(function, f"head_{len(heads)}")
        elif function.startswith("."):
            function = args.pop(0) + function
        args += [f"{name}={code(value)}" for name, value in each.kwargs.items()]
        names[id(each)], (device_type, is_enabled, dtype) = f"value_{number}", each.autocast
        context = f"with torch.autocast({device_type!r}, {dtype}, cache_enabled=False): " if is_enabled else ""
        lines.append(f"{context}value_{number} = {function}({', '.join(args)})")
    signature = f"def {FUNCTION_NAME}({', '.join(f'arg_{number}' for number in range(len(arguments)))}):"
    return Source("\n    ".join([signature, *lines, f"return {names[id(expression)]}"]), tuple(heads)), arguments
