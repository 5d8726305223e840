"""Ops that replace a part of a tensor, and copy only that tensor. ATen's copy the whole storage that it views."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from remat.adapter.ops import op_name, signature

aten = torch.ops.aten
# Each of these ops gives a copy of a tensor with one view of it replaced, and maps to the op that takes that view.
VIEW_OF: dict[Any, Any] = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
# This maps each of those ops, and `copy`, to an op whose result has the same values and strides, at offset 0.
COMPACT: dict[Any, Any] = {}

_library = torch.library.Library("remat", "FRAGMENT")


def _scatter(view: Callable[..., Any], base: torch.Tensor, source: torch.Tensor, *where: Any) -> torch.Tensor:
    result = _copy(base, base)
    view(result, *where).copy_(source)
    return result


def _copy(base: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return _like(base).copy_(source, non_blocking)


def _like(base: torch.Tensor, *_: Any) -> torch.Tensor:
    return base.new_empty_strided(base.shape, base.stride())


for _op, _kernel in [(aten.copy.default, _copy), *((op, partial(_scatter, view)) for op, view in VIEW_OF.items())]:
    _name = op_name(_op).removeprefix("aten.")
    _library.define(_name + signature(_op))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"remat::{_name}", _like, lib=_library)
    COMPACT[_op] = getattr(torch.ops.remat, _name).default
