"""The passes that a graph goes through, in their order, and the one function that runs them."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import fx, nn

from remat.adapter.tracing import dump_graph
from remat.passes.analysis.default_dtype import pin_default_dtype
from remat.passes.analysis.weights import stamp_no_grad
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
from remat.passes.joint.unused_outputs import mask_unused_outputs
from remat.passes.joint.writes import remove_copies_for_writes

log = logging.getLogger("remat.passes")

LINTS = False  # The tests set this, to check each graph after each pass.


class Level(Enum):
    DYNAMO = auto()  # This is the forward as Dynamo has traced it.
    JOINT = auto()  # This is the forward and the backward, as AOTAutograd has traced them.


@dataclass(frozen=True)
class Context:
    """What a pass may read beside its graph. Those of Dynamo's graph get the first two fields, and others the rest."""

    model: nn.Module | None = None
    callers: list[nn.Module] = field(default_factory=list)
    num_fwd_outputs: int = 0
    inductor: bool = False
    is_parameter: Callable[[fx.Node], bool] = lambda node: False
    may_hand_over_early: bool = False
    hints: Sizes = field(default_factory=lambda: Sizes({}))


class Pass(NamedTuple):
    name: str
    level: Level
    run: Callable[[fx.GraphModule, Context], Any]
    applies: Callable[[fx.GraphModule, Context], Any] = lambda graph, context: True


def _name_modules(module: fx.GraphModule, context: Context) -> None:
    if context.model is not None:
        name_modules(module, context.model, context.callers)


def _hands_over_early(joint: fx.GraphModule, context: Context) -> bool:
    return context.may_hand_over_early and not why_handed_over_at_the_end(joint, context.num_fwd_outputs)


PASSES = (
    Pass("custom_functions", Level.DYNAMO, lambda graph, _: detach_repeated_results(graph)),
    Pass("autocast", Level.DYNAMO, lambda graph, _: stamp(graph)),
    Pass("no_grad", Level.DYNAMO, lambda graph, _: stamp_no_grad(graph)),
    Pass("4bit_products", Level.DYNAMO, lambda graph, _: split_4bit_products(graph)),
    Pass("module_paths", Level.DYNAMO, _name_modules),
    Pass("default_dtype", Level.JOINT, lambda graph, _: pin_default_dtype(graph)),
    Pass("clean", Level.JOINT, lambda graph, c: clean(graph, c.num_fwd_outputs)),
    Pass("attention_masks", Level.JOINT, lambda graph, _: simplify_masks(graph.graph)),
    Pass("unused_outputs", Level.JOINT, lambda graph, c: mask_unused_outputs(graph, c.inductor)),
    Pass("dead_nodes", Level.JOINT, lambda graph, _: remove_dead_nodes(graph)),
    Pass("writes", Level.JOINT, lambda graph, c: remove_copies_for_writes(graph, c.inductor)),
    Pass(
        "gradient_layouts",
        Level.JOINT,
        lambda graph, c: lay_out_like_parameters(graph, c.num_fwd_outputs, c.is_parameter),
        _hands_over_early,
    ),
    Pass("channels_last", Level.JOINT, lambda graph, _: copy_to_channels_last(graph), lambda _, c: c.inductor),
    Pass("embedding", Level.JOINT, lambda graph, c: add_rows_in_place(graph, c.hints)),
)


def run_passes(level: Level, module: fx.GraphModule, context: Context) -> None:
    for each in PASSES:
        if each.level is level and each.applies(module, context):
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
