"""Symbolic sizes: their values as they were traced, their bounds, and code that computes them.

torch keeps these facts in the `ShapeEnv` behind each size, which has no stable interface.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, is_nested_int
from torch.utils._sympy.printers import PythonPrinter

from remat.adapter.ops import tree_leaves

Symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
EXPRESSIONS_CACHED = 4096
NO_REAL_BOUND = 2**31  # A bound this high only says that an index fits its type.


@dataclass(frozen=True)
class Symbol:
    expr: sympy.Symbol
    source: str  # This says where the symbol comes from in the user's code.
    hint: int | None  # This is the value that it was traced with, or None if it depends on data.
    lower: int | None
    upper: int | None
    is_size: bool  # This is true for a tensor's size, and false for a stride or an integer argument.


def symbols_of(values: Iterable[Any]) -> list[Symbol]:
    found: dict[sympy.Symbol, Any] = {}
    in_shapes: set[sympy.Symbol] = set()
    for value in tree_leaves(list(values)):
        parts = (*value.shape, *value.stride()) if _is_strided(value) else (value,)
        for index, part in enumerate(parts):
            if isinstance(part, Symbolic):
                found.update(dict.fromkeys(free_symbols(part), part.node.shape_env))
                in_shapes.update(free_symbols(part) if _is_strided(value) and index < value.ndim else ())
    # The ragged dimension of a nested tensor is a symbol too, but has no range and sizes no storage.
    ranged = [expr for expr in sorted(found, key=str) if expr.is_integer and expr in found[expr].var_to_range]
    return [_describe(expr, found[expr], expr in in_shapes) for expr in ranged]


def _is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _describe(expr: sympy.Symbol, shape_env: Any, is_size: bool) -> Symbol:
    hint = shape_env.backed_var_to_val.get(expr)
    backed = isinstance(hint, int | sympy.Integer)
    lower, upper = shape_env.var_to_range[expr].lower, shape_env.var_to_range[expr].upper
    sources = shape_env.var_to_sources.get(expr)
    source = sources[0].name if sources else str(expr)
    return Symbol(
        expr,
        source,
        int(hint) if backed else None,
        int(lower) if lower > -NO_REAL_BOUND else None,
        int(upper) if upper < NO_REAL_BOUND else None,
        is_size=is_size,
    )


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, Symbolic) else size


def is_size(value: object) -> bool:
    """Return whether a value is a symbolic integer, other than the ragged dimension of a nested tensor."""
    return isinstance(value, torch.SymInt) and not is_nested_int(value)


def depends_on_data(value: object) -> bool:
    return isinstance(value, Symbolic) and bool(free_unbacked_symbols(value))


def python_code(size: Any, names: Mapping[sympy.Symbol, str] | None = None) -> str:
    """Return code that computes a size. A symbol's variable has its name by default. The code may use `math`."""
    variables = {symbol: sympy.Symbol(name, **symbol.assumptions0) for symbol, name in (names or {}).items()}
    return str(size if type(size) is int else _printed(sympy.sympify(expression(size)).xreplace(variables)))


@lru_cache(maxsize=EXPRESSIONS_CACHED)
def _printed(size: sympy.Expr) -> str:
    return str(PythonPrinter().doprint(size))


def constant_size(value: int) -> torch.SymInt:
    """Return a constant as a symbolic integer.

    AOTAutograd hands a symbolic integer from a forward to its backward untouched, and no saved-tensor hook sees it.
    """
    mode: Any = TracingContext.get().fake_mode
    return torch.SymInt(SymNode(sympy.Integer(value), mode.shape_env, int, value))


def simplified(size: Any) -> Any:
    """Return a size with the symbols that tracing has put in the place of its own.

    Inductor names an input by the symbol that the input has, and not by its replacement.
    """
    return size.node.shape_env.create_symintnode(size.node.expr, hint=size.node.hint)
