"""Each node gets the path of the module that it was traced in, as the compiled model's `named_modules()` has it."""

import re
from collections.abc import Sequence
from functools import lru_cache

from torch import fx, nn

from remat.passes.fx.nodes import NAMES_CACHED

# Under this key, a node's meta maps the id of each module that the node is in to Dynamo's source and the class.
STACK = "nn_module_stack"


def name_modules(module: fx.GraphModule, model: nn.Module, callers: Sequence[nn.Module]) -> None:
    """Give the nodes of Dynamo's graph their paths in `model`. `callers` are the modules that the whole graph is in.

    Dynamo's own paths say how the code reached each module, which may be from the middle of the model after a graph
    break, or by an alias.
    """
    paths = {str(id(found)): (f"L['self'].{path}", type(found)) for path, found in model.named_modules()}
    outer = [str(id(caller)) for caller in callers]
    graphs = (owner.graph for owner in module.modules() if isinstance(owner, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op.startswith("call_")):
        # Dynamo appends "@1" to the id for a module's second call.
        keys = [*outer, *(key.partition("@")[0] for key in node.meta.get(STACK, ()))]
        if stack := {key: paths[key] for key in keys if key in paths}:
            node.meta[STACK] = stack


def module_path(node: fx.Node) -> str:
    stack = node.meta.get(STACK) or node.meta.get(f"fwd_{STACK}")
    if not stack:
        return ""
    # A global module that a layer calls, such as one of transformers' kernels, counts as a part of that layer.
    sources = [source for source, _ in stack.values()]
    root = sources[0].partition("]")[0]
    return _dotted(next(source for source in reversed(sources) if "G[" not in source or root in source))


@lru_cache(maxsize=NAMES_CACHED)
def _dotted(source: str) -> str:
    """Turn a source such as Dynamo's `L['self']._modules['layers'][0]` into `layers.0`."""
    path = re.sub(r"^[LG]\['(self|fn)'\]|^L\['args'\]\[0\]|^[LG](?=\[)", "", source.replace("getattr(", ""))
    path = re.sub(r"\['(.*?)'\]|\[(-?\d+)\]|, '(.*?)'\)", lambda match: "." + "".join(match.groups("")), path)
    return ".".join(part for part in path.split(".") if part not in ("", "_modules", "__dict__", "_orig_mod"))
