"""The path of the module that a node was traced in."""

import re
from functools import lru_cache

from torch import fx

from remat.passes.nodes import NAMES_CACHED


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    # A global module that a layer calls, such as one of transformers' kernels, counts as a part of that layer.
    sources = [source for source, _ in stack.values()]
    root = sources[0].partition("]")[0]
    return _dotted(next(source for source in reversed(sources) if "G[" not in source or root in source))


@lru_cache(maxsize=NAMES_CACHED)
def _dotted(source: str) -> str:
    """From Dynamo's `L['self']._modules['layers'][0]` to `layers.0`."""
    path = re.sub(r"^[LG]\['(self|fn)'\]|^L\['args'\]\[0\]|^[LG](?=\[)", "", source.replace("getattr(", ""))
    path = re.sub(r"\['(.*?)'\]|\[(-?\d+)\]|, '(.*?)'\)", lambda match: "." + "".join(match.groups("")), path)
    return ".".join(part for part in path.split(".") if part not in ("", "_modules", "__dict__", "_orig_mod"))
