"""This module says which ops Inductor writes code for. A schedule calls any other op as it is."""

import torch
from torch import fx

from remat.adapter.ops import inductor_generates, op_name, written_arguments
from remat.adapter.symbols import depends_on_data
from remat.passes.cost import work
from remat.passes.fx.nodes import SIZE_OPS, bodies_of, namespace, tensors_involved, tensors_of, val
from remat.plan.graph import Fusion


def is_generated(node: fx.Node, tunes_products: bool = False) -> bool:
    """Return whether Inductor writes the code for this op.

    With `tunes_products`, Inductor also picks among kernels of its own for matrix products and convolutions.
    """
    tensors, name = tensors_involved(node), op_name(node.target)
    takes_a_float = any(isinstance(val(source), torch.SymFloat | torch.SymBool) for source in node.all_input_nodes)
    if not tensors_of(node) or takes_a_float or any(tensor.layout is not torch.strided for tensor in tensors):
        return False
    if bodies := bodies_of(node, node.graph.owning_module):
        return _compiles_with_its_bodies(node, bodies)
    if namespace(node) not in ("aten", "prims") or node.meta.get("unbacked_bindings") or "empty" in name:
        return False
    if written_arguments(node) and name != "aten.copy_":
        return False
    if any(tensor.is_complex() for tensor in tensors) or len({tensor.device for tensor in tensors}) > 1:
        return False
    if not inductor_generates(node.target):
        return False
    is_product = name in work.MATMULS or name in work.CONVOLUTIONS
    if is_product and not node.meta.get(work.ADDS_IN_PLACE):
        return tunes_products
    return work.fusion(node) is not Fusion.OPAQUE or not work.calls_a_library(node)


def fusion(node: fx.Node) -> Fusion:
    """Return how the op fuses with its neighbours. One that Inductor writes no code for does not fuse.

    The exception reads a size that follows from the graph's inputs, so its tensor need not be in memory.
    """
    is_known_size = op_name(node.target) in SIZE_OPS and not depends_on_data(val(node))
    return work.fusion(node) if is_known_size or is_generated(node) else Fusion.OPAQUE


def _compiles_with_its_bodies(node: fx.Node, bodies: list[fx.GraphModule]) -> bool:
    """Return whether Inductor can compile a higher-order op together with its bodies.

    The op is compiled apart from its graph, which would learn nothing of a size that a body finds from data.
    """
    modules = (module for body in bodies for module in body.modules() if isinstance(module, fx.GraphModule))
    finds_a_size = any(inner.meta.get("unbacked_bindings") for module in modules for inner in module.graph.nodes)
    return not finds_a_size and not op_name(node.target).endswith(".with_effects")
