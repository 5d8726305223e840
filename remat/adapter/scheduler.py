"""Inside Inductor's scheduler: barriers that keep fusion groups apart, and a record of what its code allocates.

All hooks are set on the objects of the one graph being compiled, so nothing else in the process sees them.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import custom_graph_pass, ir
from torch._inductor.lowering import make_fallback, register_lowering
from torch._inductor.virtualized import V

from remat.adapter import rng
from remat.adapter.allocations import Recorder, Sizing
from remat.adapter.inductor import InConfig
from remat.adapter.yielding import yield_gradients
from remat.plan.memory.gradients import Segment


def _copy_in_order(value: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device).copy_(value)


_library = torch.library.Library("remat", "FRAGMENT")
_library.define("barrier() -> ()")
_library.define("hold(Tensor(a) value, str layout) -> Tensor(a)")
_library.define("in_order(Tensor value, int[] order) -> Tensor")
_library.impl("in_order", _copy_in_order, "CompositeExplicitAutograd")
_library.impl("barrier", lambda: None, "CompositeExplicitAutograd")
_library.impl("hold", lambda value, layout: torch.ops.aten.alias(value), "CompositeExplicitAutograd")
barrier = torch.fx.node.has_side_effect(torch.ops.remat.barrier.default)
hold = torch.ops.remat.hold.default

make_fallback(rng.run_and_save_rng_state)
make_fallback(rng.run_with_rng_state)

_SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


def _barrier_positions() -> list[int]:
    """For each barrier, how many of Inductor's operations come before it."""
    return vars(V.graph).setdefault("remat_barriers", [])


@register_lowering(barrier, type_promotion_kind=None)
def _lower_barrier() -> None:
    _barrier_positions().append(len(V.graph.operations))


@register_lowering(hold, type_promotion_kind=None)
def _lower_hold(value: Any, layout: str) -> Any:
    """Puts a value in memory here.

    `layout` is "free" (Inductor chooses), "own" (never a part of another buffer) or "traced" (the graph's strides).
    """
    if not isinstance(value, ir.TensorBox):
        return value
    value = ir.TensorBox(ir.ExternKernel.realize_input(value)) if _is_lazy_view(value) else value
    value.realize()
    if layout == "traced":
        strides = [getattr(getattr(s, "node", None), "expr", s) for s in V.graph.current_node.meta["val"].stride()]
        return ir.ExternKernel.require_exact_strides(value, strides)
    if layout == "own" and ir.is_storage_and_layout(value):
        ir.as_storage_and_layout(value, freeze=True)
    return value


@register_lowering(torch.ops.remat.in_order.default, type_promotion_kind=None)
def _lower_in_order(value: Any, order: list[int]) -> Any:
    """Lays a value's dimensions out in this order, the outermost first. That takes a copy only if they are fixed."""
    ranks = [len(order) - 1 - order.index(dim) for dim in range(len(order))]
    return ir.ExternKernel.require_stride_order(value, ranks)


def _is_lazy_view(value: Any) -> bool:
    """Some ops that copy, such as `repeat` or `flip`, are lowered to views that no kernel could be given."""
    return isinstance(value.data, ir.BaseView) and not ir.is_storage_and_layout(value.data.unwrap_view())


def config_for(sizing: Sizing | None, barriers: bool, segments: Sequence[Segment] = ()) -> dict[str, Any]:
    """`sizing` is None for a graph with no backward, whose allocations are not recorded."""
    hook = _Hook(sizing, segments, torch._inductor.config._pre_fusion_custom_pass)
    config: dict[str, Any] = {"_pre_fusion_custom_pass": hook}
    if sizing:
        config["cpp_wrapper"] = False  # the record is read from the lines of the Python wrapper
    # Each of these moves work, or holds memory on, by an estimate that knows nothing of the budget.
    disabled = "reorder_for_peak_memory allow_buffer_reuse combo_kernels triton.reorder_for_reducing_graph_partitions"
    return config | dict.fromkeys(disabled.split(), False) if barriers else config


class _Hook(InConfig, _SchedulerPass):
    """A pass before fusion, which is the first point at which the scheduler can be reached."""

    def __init__(
        self, sizing: Sizing | None, segments: Sequence[Segment], users_pass: Callable[[list[Any]], list[Any]] | None
    ) -> None:
        self.sizing, self.segments, self.users_pass = sizing, segments, users_pass
        self.key = f"{sizing.key} {segments}" if sizing else ""

    def uuid(self) -> Any:
        return None if self.users_pass else super().uuid()

    def __call__(self, nodes: list[Any]) -> list[Any]:
        rng.draw_by_position(V.graph.scheduler)
        rng.keep_draws_in_order(V.graph.scheduler, nodes)
        _protect_what_nested_regions_return()
        if self.sizing and getattr(V.graph, "parent", None) is None:
            if _barrier_positions():
                _keep_fusion_groups_apart(V.graph.scheduler)
            if self.segments:
                yield_gradients(V.graph, self.segments)
            Recorder(V.graph, self.sizing).install()
            _let_remat_wait_for_kernels(V.graph.wrapper_code.prefix._lines)
        _let_remat_build_kernels(V.graph.wrapper_code.header._lines)
        return self.users_pass(nodes) if self.users_pass else nodes


def _let_remat_build_kernels(lines: list[Any]) -> None:
    ours = "from remat.adapter.cpp_kernels import KernelBuilder; async_compile = KernelBuilder()"
    lines[:] = [ours if line == "async_compile = AsyncCompile()" else line for line in lines]


def _let_remat_wait_for_kernels(lines: list[Any]) -> None:
    ours = "from remat.adapter.inductor import wait_for_kernels; wait_for_kernels(async_compile, globals())"
    lines[:] = [ours if line == "async_compile.wait(globals())" else line for line in lines]


def _protect_what_nested_regions_return() -> None:
    """A nested region returns what it saves, its inputs included. Inductor would reuse them as if they were new."""
    for call in V.graph.operations:
        if isinstance(call, ir.InvokeSubgraph):
            parts = [part for part in call.outputs or () if isinstance(part, ir.Buffer)]
            V.graph.never_reuse_buffers.update([*call.get_read_names(), *(part.get_name() for part in parts)])


def _keep_fusion_groups_apart(scheduler: Any) -> None:
    barriers = _barrier_positions()
    groups = {op.get_operation_name(): bisect_right(barriers, index) for index, op in enumerate(V.graph.operations)}
    can_fuse, enter_context = scheduler.can_fuse, scheduler.enter_context

    def group(node: Any) -> int | None:
        return groups.get(node.get_first_name())

    def can_fuse_within_group(first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        return group(first) == group(second) and can_fuse(first, second, *args, **kwargs)

    def enter_group(node: Any) -> None:
        # On a CPU, neighbouring kernels become one call that allocates for all of them first and frees last.
        if scheduler.current_node is not None and group(scheduler.current_node) != group(node):
            scheduler.flush()
        enter_context(node)

    scheduler.can_fuse, scheduler.enter_context = can_fuse_within_group, enter_group
