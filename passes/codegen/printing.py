"""This module writes the nodes of a joint graph as Python expressions over the variables that hold its values."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx

from remat.adapter.ops import without_python_frame
from remat.adapter.symbols import expression, is_size, python_code
from remat.passes.fx.nodes import val


class Printer:
    """A printer of expressions. Views and arithmetic on sizes have no variables, and are written out at each read."""

    def __init__(self, target_of: Callable[[fx.Node], Any]) -> None:
        self._target_of = target_of
        self.scope: dict[str, Any] = {"math": math, "torch": torch}  # The printed code needs these globals.
        self._names: dict[int, str] = {}
        self.symbols: set[sympy.Symbol] = set()  # These symbols are variables from the start, under their own names.

    def constant(self, value: object) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"k{len(self._names)}"
            self.scope[self._names[id(value)]] = value
        return self._names[id(value)]

    def size(self, size: Any) -> str:
        return python_code(size)

    def sizes(self, sizes: Iterable[Any]) -> str:
        return "(" + "".join(f"{self.size(size)}, " for size in sizes) + ")"

    def knows(self, value: object) -> bool:
        return is_size(value) and sympy.sympify(expression(value)).free_symbols <= self.symbols

    def expression(self, value: Any, variables: Mapping[fx.Node, str]) -> str:
        if isinstance(value, fx.Node):
            return self._node(value, variables)
        if isinstance(value, list | tuple):
            items = "".join(f"{self.expression(item, variables)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.expression(item, variables)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self.expression((value.start, value.stop, value.step), variables)}"
        if isinstance(value, torch.SymInt):
            return self.size(value)
        return repr(value) if type(value) in (int, bool, type(None)) else self.constant(value)

    def _node(self, node: fx.Node, variables: Mapping[fx.Node, str]) -> str:
        if self.knows(val(node)):
            return f"({self.size(val(node))})"
        if node in variables:
            return variables[node]
        if node.op == "get_attr":
            return self.constant(reduce(getattr, str(node.target).split("."), node.graph.owning_module))
        return "None" if node.op == "placeholder" else self.call(node, variables)

    def call(self, node: fx.Node, variables: Mapping[fx.Node, str]) -> str:
        return f"{self.constant(without_python_frame(self._target_of(node)))}({self.arguments(node, variables)})"

    def arguments(self, node: fx.Node, variables: Mapping[fx.Node, str]) -> str:
        positional = (self.expression(argument, variables) for argument in node.args)
        named = (f"{name}={self.expression(argument, variables)}" for name, argument in node.kwargs.items())
        return ", ".join([*positional, *named])


def symbols_in(code: str, value: object, known: Container[sympy.Symbol] = ()) -> dict[sympy.Symbol, str]:
    """Return the code that reads each symbol out of a number or a tensor, whose code is `code` and example `value`."""
    places: list[tuple[Any, str]] = [(value, code)]
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        places = [(size, f"{code}.size({dim})") for dim, size in enumerate(value.shape)]
        places += [(size, f"{code}.stride({dim})") for dim, size in enumerate(value.stride())]
        places.append((value.storage_offset(), f"{code}.storage_offset()"))
    found: dict[sympy.Symbol, str] = {}
    for size, place in places:
        if isinstance(size, torch.SymInt) and is_size(size):
            factor, symbol = expression(size).as_coeff_Mul()
            if symbol.is_Symbol and factor.is_Integer and symbol not in known:
                found.setdefault(symbol, place if factor == 1 else f"{place} // {factor}")
    return found
