"""This module sizes the results of `copy` and of scatters of views, which duplicate their first argument's storage.

An input's storage can be larger in any later call, with no guard to say so. So wherever the rest of the storage is not
read, the graph calls an op that leaves it out.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from remat.adapter.ops import op_name
from remat.passes.fx.nodes import is_getitem, namespace, storage_root, val, viewed
from remat.runtime.writes import COMPACT

COPYING = {*COMPACT, torch.ops.aten.as_strided_scatter.default}
# An op whose name starts with one of these reaches, or tells of, the storage outside the tensor that it is given.
ADDRESSING = ("as_strided", "storage_offset", "sym_storage_offset", "resize", "set")


class StorageCopies:
    def __init__(self, graph: fx.Graph, inductor: bool) -> None:
        self.compact: set[fx.Node] = set()  # These nodes run as their op in COMPACT, which copies only the tensor.
        # This maps each of the other copies to the node that first made a storage of its size.
        self.sized_like: dict[fx.Node, fx.Node] = {}
        # Inductor generates code for these ops, which allocates only their elements, unless they are complex.
        copies = [n for n in graph.nodes if _copies_storage(n) and (val(n).is_complex() or not inductor)]
        addressed = _addressed(graph) if copies else set()
        for node in copies:
            base = node.all_input_nodes[0]
            root = storage_root(base)
            may_be_larger = (
                root is not base or root.op == "placeholder" or (root in self.sized_like and root in addressed)
            )
            if may_be_larger and node.target in COMPACT and node not in addressed:
                self.compact.add(node)
            else:
                self.sized_like[node] = self.sized_like.get(root, root)


def _copies_storage(node: fx.Node) -> bool:
    """Return whether the op duplicates its first argument's whole storage.

    An expanded tensor is cloned instead, since its elements cannot be written one by one.
    """
    if node.target not in COPYING or (base := val(node.all_input_nodes[0])).layout is not torch.strided:
        return False
    dimensions = zip(base.shape, base.stride())
    return not any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1) for size, stride in dimensions
    )


def addresses_storage(node: fx.Node) -> bool:
    """Return whether the op's result depends on how a tensor lies in memory."""
    library, _, name = op_name(node.target).partition(".")
    return library in ("aten", "prims") and name.lstrip("_").startswith(ADDRESSING)


def _addressed(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose storage, or a duplicate of it, may be read outside their own elements."""
    addressed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "call_function":
            continue
        if namespace(node) not in ("aten", "prims") and not is_getitem(node):
            addressed.update(node.all_input_nodes)
        elif addresses_storage(node) or (node in addressed and (viewed(node) or node.target in COPYING)):
            addressed.update(node.all_input_nodes[:1])
    return addressed
