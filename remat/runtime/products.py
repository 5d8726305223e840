"""Matrix products that are added to a running sum in place. Inductor would make a second sum for each."""

from functools import partial
from typing import Any

import torch

aten = torch.ops.aten

IN_PLACE: dict[Any, Any] = {}  # for `addmm` and `baddbmm`

# Each writes to `total`, and yet declares only a view, so that whatever reads the sum depends on the op and nothing
# else has to keep its order. That is sound only if nothing else reads `total`.
_library = torch.library.Library("remat", "FRAGMENT")


def _add_product(op: Any, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return aten.alias(op(total, left, right))


for _name in ("addmm", "baddbmm"):
    _library.define(
        f"{_name}(Tensor(a) total, Tensor left, Tensor right) -> Tensor(a)", tags=[torch.Tag.flexible_layout]
    )
    _library.impl(_name, partial(_add_product, getattr(aten, f"{_name}_").default), "CompositeExplicitAutograd")
    torch.library.register_fake(f"remat::{_name}", lambda total, *_: aten.alias(total), lib=_library)
    IN_PLACE[getattr(aten, _name).default] = getattr(torch.ops.remat, _name).default
