"""Symbolic sizes: their values at this call, their bounds, and guards on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.printers import PythonPrinter

from remat.adapter.ops import tree_leaves

Symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
NO_REAL_BOUND = 2**31  # a bound this high only says that an index fits its type


@dataclass(frozen=True)
class Symbol:
    expr: sympy.Symbol
    source: str  # where it comes from in the user's code
    hint: int | None  # its value in this call; None if it depends on data
    lower: int | None
    upper: int | None
    backed: bool  # Dynamo knows its value, so a guard can test it
    declared: bool  # the user gave its maximum
    is_size: bool  # it is a tensor's size, and not just an integer argument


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
        backed=backed,
        declared=bool(sources) and any(_is_constrained(shape_env, s.name) for s in sources),
        is_size=is_size,
    )


def _is_constrained(shape_env: Any, source: str) -> bool:
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for dim, constraint in enumerate(constraints):
            if hasattr(constraint, "vr") and source == f"{tracked.source.name}.size()[{dim}]":
                return True
    return False


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, Symbolic) else size


def python_code(size: Any, names: Mapping[sympy.Symbol, str]) -> str:
    """That computes a size from variables with these names. It may use `math` and `torch`."""
    variables = {symbol: sympy.Symbol(name, **symbol.assumptions0) for symbol, name in names.items()}
    return str(PythonPrinter().doprint(sympy.sympify(expression(size)).xreplace(variables)))


def guard_at_most(values: Iterable[Any], bounds: dict[sympy.Expr, int]) -> None:
    """Makes Dynamo compile again when a symbol, or its negative, outgrows its bound."""
    sizes = (size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else (value,)))
    shape_env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    for symbol, bound in bounds.items():
        assert shape_env is not None
        shape_env.evaluate_expr(sympy.Le(symbol, bound))


def simplified(size: Any) -> Any:
    """With the symbols that tracing has put in the place of its own. Inductor names an input by the one that it has."""
    return size.node.shape_env.create_symintnode(size.node.expr, hint=size.node.hint)
