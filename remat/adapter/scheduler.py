"""What remat adds to Inductor as it compiles a function, through the two scheduler passes that its config offers.

Inductor has no public way to lower a new op, to add a line to its code, or to tell what a kernel reads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import custom_graph_pass, ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.lowering import make_fallback, register_lowering
from torch._inductor.virtualized import V

from remat.adapter import rng
from remat.adapter.allocations import RecordLine
from remat.adapter.inductor import InConfig

_library = torch.library.Library("remat", "FRAGMENT")
_library.define("write(Tensor(a!) target, Tensor value) -> ()")
torch.library.register_fake("remat::write", lambda target, value: None, lib=_library)
WRITE = torch.ops.remat.write.default

make_fallback(rng.run_and_save_rng_state)
make_fallback(rng.run_with_rng_state)

_SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


@register_lowering(WRITE, type_promotion_kind=None)
def _lower_write(target: Any, value: Any) -> None:
    """Lower `write` to a kernel that computes the value straight into the target.

    Inductor's own `copy_` may put the value in a buffer first, in case it is computed from the target.
    """
    loader, sizes = value.make_loader(), target.get_size()
    kernel: Any = ir.Pointwise.create(
        device=target.get_device(), dtype=target.get_dtype(), inner_fn=loader, ranges=sizes
    )
    ir.MutationLayoutSHOULDREMOVE.realize_into(kernel, target.data, unsafe_alias=True)
    vars(V.graph)["remat_writer"] = kernel.data.data


def passes() -> dict[str, Any]:
    """Return the changes to Inductor's config. Any passes of the user's own still run."""
    config = torch._inductor.config
    return {
        "_pre_fusion_custom_pass": _SchedulerHook(_before_fusion, config._pre_fusion_custom_pass),
        "_post_fusion_custom_pass": _SchedulerHook(_after_fusion, config._post_fusion_custom_pass),
    }


class _SchedulerHook(InConfig, _SchedulerPass):
    def __init__(self, action: Callable[[list[Any]], None], users_pass: Any) -> None:
        self.action, self.users_pass = action, users_pass

    def uuid(self) -> Any:
        return None if self.users_pass else super().uuid()

    def __call__(self, nodes: list[Any]) -> list[Any]:
        nodes = self.users_pass(nodes) if self.users_pass else nodes
        self.action(nodes)
        return nodes


def _before_fusion(_: list[Any]) -> None:
    rng.draw_by_position(V.graph.scheduler)
    # A nested region returns what it saves, its inputs included. Inductor would reuse them as if they were new.
    for call in V.graph.operations:
        if isinstance(call, ir.InvokeSubgraph):
            parts = [part for part in call.outputs or () if isinstance(part, ir.Buffer)]
            V.graph.never_reuse_buffers.update([*call.get_read_names(), *(part.get_name() for part in parts)])


def _after_fusion(nodes: list[Any]) -> None:
    if getattr(V.graph, "parent", None) is None:
        wrapper = V.graph.wrapper_code
        wrapper.header.writeline("from remat.adapter.cpp_kernels import KernelBuilder; async_compile = KernelBuilder()")
        wrapper.writeline(RecordLine(V.graph, _may_be_written_over(nodes)))


def _may_be_written_over(nodes: list[Any]) -> list[int]:
    """Return the positions of the inputs that may also be passed as the target of `write`.

    Inductor takes such an input and the target for different tensors. That is safe if every read of the input is over
    before the writing kernel starts, or is of the very elements that it writes.
    """
    buffer = vars(V.graph).get("remat_writer")
    found = [(fused, node) for fused in nodes for node in fused.get_nodes() if node.node is buffer]
    if buffer is None or not found:
        return []
    ((kernel, writer),) = found
    (write,) = writer.read_writes.writes
    unsafe = set()
    for fused in nodes:
        for node in fused.get_nodes():
            is_earlier = node is writer or node.get_name() in writer.ancestors
            for read in node.read_writes.reads:
                if not is_earlier or (fused is kernel and not _same_elements(read, write)):
                    unsafe.add(read.name)
    return [position for position, name in enumerate(V.graph.graph_input_names) if name not in unsafe]


def _same_elements(read: Any, write: Any) -> bool:
    if not (isinstance(read, MemoryDep) and isinstance(write, MemoryDep)) or read.is_indirect():
        return False
    first, second = read.normalize(), write.normalize()
    return bool(first.index == second.index and first.size == second.size)
