"""Which saved values the backward may write over."""

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.adapter.triton import is_triton_kernel
from remat.passes.fx.nodes import is_tensor, namespace, producer, readers, storage_root, val
from remat.runtime.loops import LOOP


def may_be_donated(saved: object) -> bool:
    """Only memory that is surely new: a custom op may return a tensor that it keeps, and a nested region its input."""
    if not isinstance(saved, fx.Node) or not is_tensor(saved) or val(saved).layout is not torch.strided:
        return False
    root = storage_root(saved)
    call = producer(root)
    is_ours = call.target is LOOP or op_name(call.target) == "remat.snapshot"
    is_new = namespace(call) in ("aten", "prims") or is_triton_kernel(call) or is_ours
    return is_new and all(op_name(reader.target) != "higher_order.invoke_subgraph" for reader in readers(root))
