"""Ops that write over a running sum or a saved gradient, where the plain op would make a second one."""

from functools import partial
from typing import Any

import torch

from remat.adapter.autograd import graph_is_retained

aten = torch.ops.aten

IN_PLACE: dict[Any, Any] = {}  # by the plain op

# Each writes to `total`, and yet declares only a view, so that whatever reads the sum depends on the op and nothing
# else has to keep its order. That is sound only if nothing else reads `total`.
_library = torch.library.Library("remat", "FRAGMENT")


def _add(op: Any, total: torch.Tensor, *terms: torch.Tensor) -> torch.Tensor:
    return aten.alias(op(total, *terms))


for _op, _in_place, _terms in (
    (aten.add.Tensor, aten.add_, "Tensor part"),
    (aten.mul.Tensor, aten.mul_, "Tensor factor"),
    (aten.masked_fill.Scalar, aten.masked_fill_, "Tensor mask, Scalar value"),
    (aten.maximum.default, aten.clamp_min_, "Tensor part"),
    (aten.minimum.default, aten.clamp_max_, "Tensor part"),
    (aten.addmm.default, aten.addmm_, "Tensor left, Tensor right"),
    (aten.baddbmm.default, aten.baddbmm_, "Tensor left, Tensor right"),
):
    _name = _op.overloadpacket.__name__
    _library.define(f"{_name}(Tensor(a) total, {_terms}) -> Tensor(a)", tags=[torch.Tag.flexible_layout])
    _library.impl(_name, partial(_add, _in_place), "CompositeExplicitAutograd")
    torch.library.register_fake(f"remat::{_name}", lambda total, *_: aten.alias(total), lib=_library)
    IN_PLACE[_op] = getattr(torch.ops.remat, _name).default


def _scale(gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """For a saved gradient that nothing else reads, unless the backward is to run again."""
    return gradient * factor if graph_is_retained() else aten.alias(gradient.mul_(factor))


_library.define("scale(Tensor(a) gradient, Tensor factor) -> Tensor(a)")
_library.impl("scale", _scale, "CompositeExplicitAutograd")
torch.library.register_fake("remat::scale", lambda gradient, _: aten.alias(gradient), lib=_library)
SCALE = torch.ops.remat.scale.default
