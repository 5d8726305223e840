"""This pass runs convolutions channels last where Inductor would, and writes the copies for that into the graph.

Each function is compiled apart, so the graph's fake values have to say how every value lies in memory.
"""

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import convolutions_run_channels_last, is_dense, named_arguments, op_name, same_storage
from remat.adapter.tracing import faking
from remat.passes.analysis.storages import addresses_storage
from remat.passes.cost import work
from remat.passes.fx.clean import has_effect
from remat.passes.fx.editing import evaluate, insert
from remat.passes.fx.equal_calls import layout_of
from remat.passes.fx.nodes import (
    CHANNELS_LAST,
    RESHAPE,
    SIZE_OPS,
    UNSAFE_VIEW,
    in_backward,
    is_getitem,
    is_tensor,
    storage_root,
    tensors_of,
    val,
    viewed,
)
from remat.passes.fx.shapes import memory_order, product, shape_of
from remat.plan.graph import Fusion

aten = torch.ops.aten

# This gives how many of each op's first arguments are laid out channels last.
IMAGES = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
RESHAPES = (aten.view.default, UNSAFE_VIEW, RESHAPE)


def copy_to_channels_last(joint: fx.GraphModule) -> None:
    graph = joint.graph
    if not any(map(_convolves, graph.nodes)) or not convolutions_run_channels_last(joint):
        return
    _write_reshapes_as_views(graph)
    if not any(map(addresses_storage, graph.nodes)):  # Such an op would read other elements in another layout.
        layouts = _Layouts()
        for node in list(graph.nodes):
            layouts.visit(node)


def inputs_read_through_copies(graph: fx.Graph) -> set[fx.Node]:
    """Return the inputs that autograd saved, and whose copies the backward now reads instead."""
    copies = (node for node in graph.nodes if node.meta.get(CHANNELS_LAST) and any(map(in_backward, node.users)))
    return {root for copy in copies if (root := storage_root(copy.all_input_nodes[0])).op == "placeholder"}


def _convolves(node: fx.Node) -> bool:
    return node.target in IMAGES and val(node.all_input_nodes[0]).ndim == 4


class _Layouts:
    def __init__(self) -> None:
        self.traced: dict[fx.Node, object] = {}  # These nodes had these values before they were laid out anew.
        self.copies: dict[fx.Node, fx.Node] = {}
        self.restored: dict[fx.Node, fx.Node] = {}

    def visit(self, node: fx.Node) -> None:
        moved = [source for source in node.all_input_nodes if source in self.traced]
        if _convolves(node):
            for position, image in enumerate(node.args[: IMAGES[node.target]]):  # type: ignore[index]
                node.update_arg(position, self._channels_last(image, node))  # type: ignore[arg-type]
            self._evaluate(node)
        elif moved and _takes_any_layout(node):
            self._evaluate(node)
        elif moved and op_name(node.target) not in ("aten.sym_size", "aten.sym_numel"):
            for source in moved:
                node.replace_input_with(source, self._as_traced(source))

    def _evaluate(self, node: fx.Node) -> None:
        before = val(node)
        with faking(tensors_of(node.all_input_nodes[0])[0] if is_getitem(node) else tensors_of(node)[0]):
            node.meta["val"] = evaluate(node)
        node.meta.pop("eager_input_vals", None)
        after = list(map(layout_of, tensors_of(node)))
        node.meta["val"], now = before, val(node)
        if viewed(node) or is_getitem(node) or after != list(map(layout_of, tensors_of(node))):
            node.meta["val"], self.traced[node] = now, before

    def _channels_last(self, image: fx.Node, reader: fx.Node) -> fx.Node:
        order = memory_order(val(image))
        if order is not None and [dim for dim in order if shape_of(image)[dim] != 1] == [
            dim for dim in (0, 2, 3, 1) if shape_of(image)[dim] != 1
        ]:
            return image
        if image not in self.copies:
            options = {"memory_format": torch.channels_last}
            copy = self.copies[image] = insert(
                reader, reader, in_backward(reader), aten.clone.default, image, **options
            )
            copy.meta |= {key: reader.meta[key] for key in ("recompute", "ac_graph_id") if key in reader.meta}
            copy.meta[CHANNELS_LAST] = not aot.is_backward_input(storage_root(image))
        return self.copies[image]

    def _as_traced(self, node: fx.Node) -> fx.Node:
        """Return a node with the same elements, which lie in memory as they were traced."""
        if node not in self.traced:
            return node
        if node not in self.restored:
            self.restored[node] = self._view_as_traced(node) if viewed(node) else self._copy_as_traced(node)
        return self.restored[node]

    def _view_as_traced(self, node: fx.Node) -> fx.Node:
        base = self._as_traced(node.all_input_nodes[0])
        args, kwargs = (base, *node.args[1:]), node.kwargs
        return insert(node, max(node, base).next, in_backward(node), node.target, *args, **kwargs)

    def _copy_as_traced(self, node: fx.Node) -> fx.Node:
        traced = self.traced[node]
        assert isinstance(traced, torch.Tensor)
        if layout_of(traced) == layout_of(val(node)):
            return node
        order, place = list(memory_order(traced) or range(traced.ndim)), node.next
        while is_getitem(place):
            place = place.next
        dense = insert(node, place, in_backward(node), aten.permute.default, node, order)
        dense = insert(node, place, in_backward(node), aten.clone.default, dense, memory_format=torch.contiguous_format)
        return insert(
            node, place, in_backward(node), aten.permute.default, dense, list(map(order.index, sorted(order)))
        )


def _takes_any_layout(node: fx.Node) -> bool:
    """Return whether the op gives the same elements however its inputs lie in memory, without copying them."""
    if is_getitem(node):
        return bool(tensors_of(node))
    if node.op == "output" or has_effect(node) or node.meta.get("unbacked_bindings") or not tensors_of(node):
        return False
    if node.target in RESHAPES:
        with faking(val(node)):
            reshaped = RESHAPE(*fx.map_arg(node.args, val))
        return viewed(node) is not None and same_storage(reshaped, val(node.all_input_nodes[0]))
    if viewed(node):
        return is_tensor(node) and val(node).dtype == val(node.all_input_nodes[0]).dtype
    is_generated = work.fusion(node) is not Fusion.OPAQUE and op_name(node.target) not in SIZE_OPS
    has_gaps = not all(map(is_dense, tensors_of(node)))
    return (is_generated or "pool" in op_name(node.target)) and not (has_gaps or work.scatters(node))


def _write_reshapes_as_views(graph: fx.Graph) -> None:
    """Replace each `as_strided` that only reshapes by a view, which means the same in any layout.

    A group norm's decomposition reshapes that way.
    """
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source, has_offset = node.all_input_nodes[0], named_arguments(node)["storage_offset"] is not None
        is_as_large = product(shape_of(source)) == product(shape_of(node))
        if is_as_large and not has_offset and _is_contiguous(source) and _is_contiguous(node):
            with graph.inserting_before(node):
                view = graph.call_function(aten.view.default, node.args[:2])
            view.meta = {key: value for key, value in node.meta.items() if key != "eager_input_vals"}
            node.replace_all_uses_with(view)
            graph.erase_node(node)


def _is_contiguous(node: fx.Node) -> bool:
    """Return whether the value is contiguous, without adding a guard on its sizes."""
    order = memory_order(val(node))
    dims = [dim for dim in order or () if shape_of(node)[dim] != 1]
    return order is not None and dims == sorted(dims)
