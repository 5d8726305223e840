"""Ops that write over a running sum or a saved gradient, where the plain op would make a second one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from remat.adapter.autograd import graph_is_retained

aten = torch.ops.aten

IN_PLACE: dict[Any, Any] = {}  # This maps each plain op to its version that works in place.

# Each of these ops writes to `total`, and yet declares only a view, so that whatever reads the sum depends on the op
# and nothing else has to keep its order. That is sound only if nothing else reads `total`.
_library = torch.library.Library("remat", "FRAGMENT")


def _add(op: Any, total: torch.Tensor, *terms: torch.Tensor) -> torch.Tensor:
    return aten.alias(op(total, *terms))


def _define_in_place(name: str, terms: str, kernel: Callable[..., torch.Tensor]) -> Any:
    _library.define(f"{name}(Tensor(a) total, {terms}) -> Tensor(a)", tags=[torch.Tag.flexible_layout])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"remat::{name}", lambda total, *_: aten.alias(total), lib=_library)
    return getattr(torch.ops.remat, name).default


for _op, _in_place, _terms in (
    (aten.add.Tensor, aten.add_, "Tensor part"),
    (aten.mul.Tensor, aten.mul_, "Tensor factor"),
    (aten.masked_fill.Scalar, aten.masked_fill_, "Tensor mask, Scalar value"),
    (aten.maximum.default, aten.clamp_min_, "Tensor part"),
    (aten.minimum.default, aten.clamp_max_, "Tensor part"),
    (aten.addmm.default, aten.addmm_, "Tensor left, Tensor right"),
    (aten.baddbmm.default, aten.baddbmm_, "Tensor left, Tensor right"),
):
    IN_PLACE[_op] = _define_in_place(_op.overloadpacket.__name__, _terms, partial(_add, _in_place))


def _addmm_in_fp32(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.addmm(total, left, right, out_dtype=total.dtype)


def _addmm_in_fp32_in_place(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return aten.alias(torch.addmm(total, left, right, out_dtype=total.dtype, out=total))


# A GPU adds a product of half-precision factors to an fp32 sum directly. torch 2.11 cannot trace its own op for that.
_library.define("addmm_in_fp32(Tensor total, Tensor left, Tensor right) -> Tensor")
_library.impl("addmm_in_fp32", _addmm_in_fp32, "CompositeExplicitAutograd")
torch.library.register_fake("remat::addmm_in_fp32", lambda total, *_: torch.empty_like(total), lib=_library)
ADDMM_IN_FP32 = torch.ops.remat.addmm_in_fp32.default
IN_PLACE[ADDMM_IN_FP32] = _define_in_place("add_product", "Tensor left, Tensor right", _addmm_in_fp32_in_place)


def _scale(gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Scale a saved gradient that nothing else reads. This is done in place, unless the backward may run again."""
    return gradient * factor if graph_is_retained() else aten.alias(gradient.mul_(factor))


_library.define("scale(Tensor(a) gradient, Tensor factor) -> Tensor(a)")
_library.impl("scale", _scale, "CompositeExplicitAutograd")
torch.library.register_fake("remat::scale", lambda gradient, _: aten.alias(gradient), lib=_library)
SCALE = torch.ops.remat.scale.default
