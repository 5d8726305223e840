"""A guard that sees all the inputs of Dynamo's graph at once, where each of Dynamo's own sees one.

torch has no public way for a backend to add a guard.
"""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import GlobalStateSource, is_from_global_source, is_from_local_source
from torch._guards import Guard, TracingContext


def guard_inputs(module: fx.GraphModule, holds: Callable[..., bool], reason: str) -> bool:
    """Have Dynamo reuse the frame's code only while `holds` is true of the graph's inputs.

    `holds` gets None for each input that is not one of the frame's tensors. Return False, and add no guard, for a graph
    whose inputs do not come from a frame, such as a piece that DDP has cut.
    """
    arguments: list[Any] = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
    if not (all(arguments) and (context := TracingContext.try_get())):
        return False
    names = [argument.source.name if _is_a_frames_tensor(argument) else "None" for argument in arguments]

    def install(builder: Any, _: Guard) -> None:
        scope = {**_get_closure_vars(), "___remat_holds": holds}
        builder.add_python_lambda_leaf_guard_to_root([f"___remat_holds({', '.join(names)})"], [reason], scope)

    context.guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))
    return True


def _is_a_frames_tensor(argument: Any) -> bool:
    """Return whether an input is a tensor that a guard can find in the frame.

    Dynamo makes some inputs itself, such as a tensor for a Python number.
    """
    is_reachable = is_from_local_source(argument.source) or is_from_global_source(argument.source)
    return bool(argument.is_tensor and not argument.pass_arg_as_tensor and is_reachable)
