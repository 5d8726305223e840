"""The passes that a graph goes through, in their order, and the one function that runs them."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from torch import fx, nn

from remat.adapter.tracing import dump_graph
from remat.compiler.setting import Setting
from remat.passes.analysis.default_dtype import pin_default_dtype
from remat.passes.analysis.weights import stamp_no_grad
from remat.passes.cost.scatters import mark_scatters_left_to_aten
from remat.passes.dynamo.autocast import stamp
from remat.passes.dynamo.custom_functions import detach_repeated_results
from remat.passes.dynamo.module_paths import name_modules
from remat.passes.fx.clean import clean, remove_dead_nodes
from remat.passes.fx.libraries import split_4bit_products
from remat.passes.fx.nodes import BACKWARD
from remat.passes.fx.sizes import Sizes
from remat.passes.joint.attention import simplify_masks
from remat.passes.joint.embedding import add_rows_in_place
from remat.passes.joint.gradients import lay_out_like_parameters, why_handed_over_at_the_end
from remat.passes.joint.layouts import copy_to_channels_last
from remat.passes.joint.padding import pad_products
from remat.passes.joint.unused_outputs import mask_unused_outputs
from remat.passes.joint.writes import remove_copies_for_writes
from remat.passes.tiling.resizes import keep_resize_kernels
from remat.plan.cost.devices import Device

log = logging.getLogger("remat.passes")

LINTS = False  # The tests set this, to check each graph after each pass.


class DynamoContext(NamedTuple):
    """What a pass over Dynamo's forward graph may read, apart from that graph."""

    model: nn.Module | None
    callers: list[nn.Module]
    may_tile: bool


class JointContext(NamedTuple):
    """What a pass over AOTAutograd's joint graph may read, apart from that graph."""

    num_fwd_outputs: int
    setting: Setting
    hints: Sizes
    device: Device
    device_type: str  # Offline, a GPU's tensors are fake ones on the CPU.


Context = TypeVar("Context")


@dataclass(frozen=True)
class Pass(Generic[Context]):
    name: str
    run: Callable[[fx.GraphModule, Context], Any]
    applies: Callable[[fx.GraphModule, Context], Any] = lambda graph, context: True


def _name_modules(module: fx.GraphModule, context: DynamoContext) -> None:
    if context.model is not None:
        name_modules(module, context.model, context.callers)


def _hands_over_early(joint: fx.GraphModule, context: JointContext) -> bool:
    return not (context.setting.why_at_the_end or why_handed_over_at_the_end(joint, context.num_fwd_outputs))


def _may_pad(_: fx.GraphModule, context: JointContext) -> bool:
    return context.setting.inductor and "shape_padding" not in context.setting.options.inductor


DYNAMO_PASSES: tuple[Pass[DynamoContext], ...] = (
    Pass("custom_functions", lambda graph, _: detach_repeated_results(graph)),
    Pass("autocast", lambda graph, _: stamp(graph)),
    Pass("no_grad", lambda graph, _: stamp_no_grad(graph)),
    Pass("4bit_products", lambda graph, _: split_4bit_products(graph)),
    Pass("resizes", lambda graph, c: keep_resize_kernels(graph, c.may_tile)),
    Pass("module_paths", _name_modules),
)
JOINT_PASSES: tuple[Pass[JointContext], ...] = (
    Pass("default_dtype", lambda graph, _: pin_default_dtype(graph)),
    Pass("clean", lambda graph, c: clean(graph, c.num_fwd_outputs)),
    Pass("attention_masks", lambda graph, c: simplify_masks(graph.graph, c.setting.device, c.setting.inductor)),
    Pass("unused_outputs", lambda graph, c: mask_unused_outputs(graph, c.setting.inductor)),
    Pass("dead_nodes", lambda graph, _: remove_dead_nodes(graph)),
    Pass("writes", lambda graph, c: remove_copies_for_writes(graph, c.setting.inductor)),
    Pass(
        "gradient_layouts",
        lambda graph, c: lay_out_like_parameters(graph, c.num_fwd_outputs, c.setting.is_parameter),
        _hands_over_early,
    ),
    Pass("channels_last", lambda graph, _: copy_to_channels_last(graph), lambda _, c: c.setting.inductor),
    Pass("embedding", lambda graph, c: add_rows_in_place(graph, c.hints)),
    Pass("scatters", lambda graph, c: mark_scatters_left_to_aten(graph, c.device)),
    Pass("padding", lambda graph, c: pad_products(graph, c.hints, c.device, c.device_type), _may_pad),
)


def run_passes(passes: Sequence[Pass[Context]], module: fx.GraphModule, context: Context) -> None:
    for each in passes:
        if each.applies(module, context):
            start = time.perf_counter()
            each.run(module, context)
            after_pass(each.name, module, start)


def after_pass(name: str, module: fx.GraphModule, start: float) -> None:
    """Log the time of a pass that began at `start`, and give its result to `TORCH_TRACE`."""
    log.debug("%s took %.3f s", name, time.perf_counter() - start)
    dump_graph(f"remat_after_{name}", module)
    if LINTS:
        module.graph.lint()
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        if len({BACKWARD in node.meta for node in calls}) > 1:
            raise AssertionError(f"the pass {name} has added a node to neither the forward nor the backward")
