"""This pass removes the copies that tracing makes for a write to a part of a tensor, such as `cache[i] = x`.

Tracing turns that into `copy_(cache, select_scatter(cache, copy(select(cache, 0, i), x), 0, i))`, in which both the
`copy` and the scatter duplicate all of `cache`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from remat.adapter import aot
from remat.adapter.ops import fake_mode_of, named_arguments, op_name, written_arguments
from remat.passes.fx.clean import remove_dead_nodes, with_ancestors
from remat.passes.fx.nodes import STORED_FIRST, in_backward, is_getitem, is_tensor, op_names, storage_root, val, viewed
from remat.runtime.writes import VIEW_OF

aten = torch.ops.aten
SCATTERS = op_names("select_scatter slice_scatter diagonal_scatter as_strided_scatter index_put _unsafe_index_put")


class Write(NamedTuple):
    # The outermost scatter comes first, and the view of each is taken from the view of the one before.
    scatters: tuple[fx.Node, ...]
    source: fx.Node


def written_inputs(module: fx.GraphModule) -> set[int]:
    """Return the positions, among the inputs of Dynamo's graph, of those that a traced graph writes to."""
    written = [storage_root(target) for node in module.graph.nodes for target in written_arguments(node)]
    positions = map(aot.input_position, [*written, *aot.mutated_after_the_graph(module)])
    return {position for position in positions if position is not None}


def remove_copies_for_writes(joint: fx.GraphModule, inductor: bool) -> None:
    graph = joint.graph
    if not inductor:
        for node in graph.find_nodes(op="call_function", target=aten._foreach_copy.default):
            _copy_one_by_one(node)
    written = {storage_root(target) for node in graph.nodes for target in written_arguments(node)}
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        _scatter_its_source(copy, written)
    remove_dead_nodes(joint)
    for write_back in graph.find_nodes(op="call_function", target=aten.copy_.default):
        _write_in_place(write_back, written, inductor)
    remove_dead_nodes(joint)
    for write_back in graph.find_nodes(op="call_function", target=aten.copy_.default) if inductor else ():
        _store_what_overlaps(write_back.args[1], storage_root(write_back.all_input_nodes[0]))


def _store_what_overlaps(value: Any, target: fx.Node) -> None:
    """Have each part that the scatters behind `value` take from `target` be copied before they run.

    Inductor drops the user's own clone, and scatters in place. `x[1:] = x[:-1].clone()` would then read its own writes.
    """
    while isinstance(value, fx.Node) and value.op == "call_function" and value.all_input_nodes:
        base, *sources = value.all_input_nodes
        if op_name(value.target) in SCATTERS:
            for source in (node for node in sources if is_tensor(node) and target in with_ancestors([node])):
                copy = _call_before(value, aten.clone.default, source)
                copy.meta[STORED_FIRST] = True
                value.replace_input_with(source, copy)
        elif not viewed(value):
            return
        value = base


def _copy_one_by_one(foreach: fx.Node) -> None:
    """Replace a `_foreach_copy` by a `copy` for each tensor, which can then be removed or sized like any other.

    Its kernel does no more than those copies.
    """
    targets: Any = foreach.args[0]
    sources: Any = foreach.args[1]
    for item in list(filter(is_getitem, foreach.users)):
        pair = targets[item.args[1]], sources[item.args[1]]
        item.replace_all_uses_with(_call_before(foreach, aten.copy.default, *pair, *foreach.args[2:]))


def _scatter_its_source(copy: fx.Node, written: set[fx.Node]) -> None:
    """Replace a `copy` that only scatters read by a cast and a broadcast, since they need only its values."""
    source: Any = copy.args[1]
    if not is_tensor(source) or val(source).device != val(copy).device or storage_root(source) in written:
        return
    if any(u.target not in VIEW_OF or u.args[0] is copy or in_backward(u) != in_backward(copy) for u in copy.users):
        return
    same_shape = statically_known_true(sym_eq(val(source).shape, val(copy).shape))
    if not (same_shape or all(isinstance(size, int) for size in val(copy).shape)):
        return
    if val(source).dtype != val(copy).dtype:
        source = _call_before(copy, torch.ops.prims.convert_element_type.default, source, val(copy).dtype)
    if not same_shape:
        source = _call_before(copy, aten.expand.default, source, list(val(copy).shape))
    copy.replace_all_uses_with(source)


def _write_in_place(write_back: fx.Node, written: set[fx.Node], inductor: bool) -> None:
    """Write only the parts of an input that change, if nothing else reads its new value."""
    target: Any = write_back.args[0]
    replaced: set[fx.Node] = set()
    writes = _writes(write_back.args[1], lambda node: node is target, replaced)
    if not writes or write_back.users or target.op != "placeholder":
        return
    if any(
        in_backward(node) != in_backward(write_back) or node.users.keys() - replaced - {write_back} for node in replaced
    ):
        return
    # Inductor removes clones and other ops that change no value, and a source could so come to overlap its target.
    if inductor and not written.isdisjoint(with_ancestors(write.source for write in writes)):
        return
    for scatters, source in writes:
        root = storage_root(source)
        # The writes come last. By then an input may have changed, and a small view would have kept a large tensor.
        is_part = root.op != "placeholder" and not statically_known_true(val(root).numel() <= val(source).numel())
        if root in written or is_part:
            source = _call_before(scatters[-1], aten.clone.default, source)
        view = target
        for scatter in scatters:
            view = _call_before(write_back, VIEW_OF[scatter.target], view, *_place(scatter))
        _call_before(write_back, aten.copy_.default, view, source)
    write_back.graph.erase_node(write_back)


def _writes(value: Any, is_start: Callable[[fx.Node], bool], replaced: set[fx.Node]) -> list[Write] | None:
    """Return the writes that make `value` from a node that `is_start`, or None. Add their nodes to `replaced`."""
    scatters = []
    while not is_start(value):
        if value.target not in VIEW_OF:
            return None
        scatters.append(value)
        value = value.args[0]
    replaced.update(scatters)
    if storage_root(value) is not value and storage_root(value).op != "placeholder":
        replaced.add(value)
    writes = []
    for scatter in reversed(scatters):
        source = scatter.args[1]
        inner = _writes(source, lambda node: _is_view_of(node, scatter), replaced)  # noqa: B023 (it is called at once)
        writes += [Write((scatter, *path), each) for path, each in ([Write((), source)] if inner is None else inner)]
    return writes


def _is_view_of(node: fx.Node, scatter: fx.Node) -> bool:
    """Return whether `node` is the part of the scatter's base that the scatter replaces."""
    return (
        node.target is VIEW_OF[scatter.target] and node.args[0] is scatter.args[0] and _place(node) == _place(scatter)
    )


def _place(node: fx.Node) -> list[Any]:
    return [argument for name, argument in named_arguments(node).items() if name not in ("self", "src")]


def _call_before(node: fx.Node, op: Any, *args: Any) -> fx.Node:
    """Add a call before `node`, in the same pass, module and checkpoint."""
    with node.graph.inserting_before(node), fake_mode_of(node.graph):
        call = node.graph.call_function(op, args)
        call.meta = node.meta | {"val": op(*fx.map_arg(args, val))}
    call.meta.pop("tensor_meta", None)
    return call
