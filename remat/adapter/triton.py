"""Looks into, and launches, the user's own Triton kernels in a traced graph.

torch traces a launch as a private op, which returns a dict with a new version of each tensor that is written.
"""

from collections.abc import Container
from typing import Any

from torch import fx
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch._prims_common import clone_preserve_strides


def is_triton_kernel(node: fx.Node) -> bool:
    return node.target is wrap.triton_kernel_wrapper_functional


def _kernel(node: fx.Node) -> Any:
    return wrap.kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]


def kernel_name(node: fx.Node) -> str:
    kernel = _kernel(node)
    return f"triton.{getattr(kernel, 'base_fn', kernel.fn).__name__}"


def written_tensors(node: fx.Node) -> list[fx.Node]:
    arguments: Any = node.kwargs
    return [arguments["kwargs"][name] for name in arguments["tensors_to_clone"]]


def triton_ir(node: fx.Node) -> str | None:
    """Return the IR of the kernel and all that it calls, as Triton sees them at this call, or None if that fails."""
    if "remat_triton_ir" not in node.meta:
        call: Any = node.kwargs
        constants = wrap.kernel_side_table.get_constant_args(call["constant_args_idx"])
        arguments = {**fx.map_arg(call["kwargs"], lambda argument: argument.meta["val"]), **constants}
        try:
            module, _ = wrap.generate_ttir(_kernel(node), arguments, call["tma_descriptor_metadata"])
            node.meta["remat_triton_ir"] = str(module)
        except Exception:  # Triton's front end raises many kinds of error.
            node.meta["remat_triton_ir"] = None
    return node.meta["remat_triton_ir"]


def launch(in_place: Container[str], *, kwargs: dict[str, Any], tensors_to_clone: list[str], **call: Any) -> Any:
    """Do as the traced call does, but let the kernel write to the tensors named `in_place` with no copy."""
    written = {
        name: kwargs[name] if name in in_place else clone_preserve_strides(kwargs[name]) for name in tensors_to_clone
    }
    wrap.triton_kernel_wrapper_mutation(kwargs=kwargs | written, **call)
    return written
