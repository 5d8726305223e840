"""Writes into the graph the copies that Inductor makes to run convolutions channels last, so that the plan has them."""

from collections.abc import Sequence

import torch
from torch import fx

from remat.adapter import aot
from remat.adapter.ops import convolutions_run_channels_last, fake_mode_of, named_arguments, written_arguments
from remat.passes.analysis.storages import addresses_storage
from remat.passes.cost import work
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import BACKWARD, CHANNELS_LAST, in_backward, is_tensor, storage_root, val, viewed
from remat.passes.fx.shapes import memory_order, product, shape_of

OTHER_LAYOUT = "remat_other_layout"  # in the meta of an image that may not be channels last, so can't be reused
CONVOLUTION = torch.ops.aten.convolution.default
CONVOLUTION_BACKWARD = torch.ops.aten.convolution_backward.default


def copy_to_channels_last(joint: fx.GraphModule) -> set[str]:
    """Returns the names of the inputs that autograd saved, and whose copies the backward now reads instead."""
    convolutions = [
        node for node in joint.graph.find_nodes(op="call_function", target=CONVOLUTION) if val(node).ndim == 4
    ]
    if not convolutions or not convolutions_run_channels_last(joint):
        return set()
    _write_reshapes_as_views(joint.graph)
    if any(map(addresses_storage, joint.graph.nodes)):  # it would read other elements in another layout
        return set()
    read_by_backward = set()
    for convolution in convolutions:
        for source in convolution.args[:2]:
            if _needs_copy(source):
                readers = [user for user in source.users if user.target in (CONVOLUTION, CONVOLUTION_BACKWARD)]
                read_by_backward |= {storage_root(source).name} if any(map(in_backward, readers)) else set()
                _copy_for(source, readers)
    _mark_other_layouts(joint.graph)
    return read_by_backward


def restore_layouts(forward: fx.GraphModule, positions: Sequence[int]) -> None:
    """Of the outputs at these positions. Inductor traces again, and finds all after a copy channels last."""
    graph, outputs = forward.graph, results(forward.graph)
    if not any(node.meta.get(CHANNELS_LAST) for node in graph.nodes):
        return
    roots = (storage_root(node) for node in map(outputs.__getitem__, positions) if isinstance(node, fx.Node))
    for root in dict.fromkeys(roots):
        if root.op == "call_function" and is_tensor(root) and val(root).ndim > 1 and not written_arguments(root):
            users, order = list(root.users), val(root).dim_order()
            with graph.inserting_after(root):
                restored = graph.call_function(torch.ops.remat.in_order.default, (root, list(order)))
            restored.meta = dict(root.meta)
            for user in users:
                user.replace_input_with(root, restored)


def _write_reshapes_as_views(graph: fx.Graph) -> None:
    """Where `as_strided` only reshapes, as in a group norm's decomposition. A view is the same in any layout."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        source, has_offset = node.all_input_nodes[0], named_arguments(node)["storage_offset"] is not None
        is_as_large = product(shape_of(source)) == product(shape_of(node))
        if is_as_large and not has_offset and _is_contiguous(source) and _is_contiguous(node):
            with graph.inserting_before(node):
                view = graph.call_function(torch.ops.aten.view.default, node.args[:2])
            view.meta = {key: value for key, value in node.meta.items() if key != "eager_input_vals"}
            node.replace_all_uses_with(view)
            graph.erase_node(node)


def _is_contiguous(node: fx.Node) -> bool:
    """Without a guard on its sizes."""
    order = memory_order(val(node))
    dims = [dim for dim in order or () if shape_of(node)[dim] != 1]
    return order is not None and dims == sorted(dims)


def _needs_copy(node: fx.Node) -> bool:
    is_input = storage_root(node).op == "placeholder" and not aot.is_backward_input(storage_root(node))
    return is_input and not val(node).is_contiguous(memory_format=torch.channels_last)


def _copy_for(source: fx.Node, readers: list[fx.Node]) -> None:
    first, graph = min(readers), source.graph
    with graph.inserting_before(first), fake_mode_of(graph):
        copied = graph.call_function(torch.ops.aten.clone.default, (source,), {"memory_format": torch.channels_last})
        copied.meta = first.meta | {"val": val(source).clone(memory_format=torch.channels_last)}
    copied.meta |= {BACKWARD: in_backward(first), CHANNELS_LAST: True}
    for reader in readers:
        reader.replace_input_with(source, copied)


def _mark_other_layouts(graph: fx.Graph) -> None:
    """Marks the images that come from a reshape, a scatter or the caller, and what is computed from them."""
    for node in graph.nodes:
        if not is_tensor(node) or val(node).ndim != 4:
            continue
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        if viewed(node):
            node.meta[OTHER_LAYOUT] = True
        elif work.is_elementwise(node):
            whole = [source for source in sources if str(val(source).shape) == str(val(node).shape)]
            node.meta[OTHER_LAYOUT] = any(source.meta.get(OTHER_LAYOUT) for source in whole)
        else:
            node.meta[OTHER_LAYOUT] = node.op == "placeholder" or work.scatters(node)
