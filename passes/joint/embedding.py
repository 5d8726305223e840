"""This pass makes an embedding's gradient without a second table.

Tracing sums the tokens' gradients in a table of zeros, which under Inductor is fp32, and then casts that, or adds it to
the gradient of a tied head. Here they are summed in a row for each token, and added in place to the one table.
"""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from remat.adapter.ops import named_arguments, op_name
from remat.adapter.tracing import faking
from remat.passes.cost import work
from remat.passes.cost.estimates import add_rows_bytes
from remat.passes.fx.clean import remove_dead_nodes
from remat.passes.fx.nodes import in_backward, is_tensor, op_names, val, viewed
from remat.passes.fx.sizes import Sizes
from remat.runtime.embedding import ADD_ROWS

aten = torch.ops.aten

SMALLEST_TABLE = 2**20  # A table of fewer bytes saves too little to pay for a sort.
CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
# Inductor's decomposition of `embedding_dense_backward` ends in one of these, depending on the version of torch.
PUTS = ("aten._unsafe_masked_index_put_accumulate", "aten._unsafe_index_put")
# These always give new memory. Inductor removes `clone` and its like, which would leave their input to be written to.
ALLOCATING = {*work.MATMULS, *PUTS, op_name(ADD_ROWS), *op_names("embedding_dense_backward add mul where masked_fill")}


class Lookup(NamedTuple):
    """The backward of one lookup in a table."""

    sums: fx.Node  # Tracing sums the gradients in this table.
    rows: fx.Node  # This has the gradient of each token.
    indices: fx.Node
    mask: fx.Node | None = None  # This picks the tokens that count. A decomposition leaves out the padding this way.
    padding_idx: int = -1
    scale_grad_by_freq: bool = False


def add_rows_in_place(joint: fx.GraphModule, sizes: Sizes) -> bool:
    """Return whether the graph was changed. `sizes` decide only whether a rewrite pays; it is right at any size."""
    changed = False
    for node in list(joint.graph.nodes):
        if (lookup := _lookup(node)) and _pays(lookup, sizes) and _rewrite(lookup):
            remove_dead_nodes(joint)
            changed = True
    return changed


def _lookup(node: fx.Node) -> Lookup | None:
    name = op_name(node.target)
    if name not in (*PUTS, "aten.embedding_dense_backward") or not node.users or not in_backward(node):
        return None
    # ATen's kernels round as they sum a narrower dtype. Sums in fp32 would no longer have eager's bits.
    if val(node).dtype not in (torch.float32, torch.float64) or val(node).ndim != 2:
        return None
    given = named_arguments(node)
    if name in PUTS:
        return _decomposed(node, given)
    return Lookup(node, given["grad_output"], given["indices"], None, given["padding_idx"], given["scale_grad_by_freq"])


def _decomposed(put: fx.Node, given: dict[str, Any]) -> Lookup | None:
    """Return the lookup that a decomposed backward stands for, or None unless it adds whole rows to zeros."""
    zeros, rows, mask = given["self"], given["values"], given.get("mask")
    indices, *others = given["indices"]
    if zeros.target is not aten.full.default or zeros.args[1] != 0 or not given.get("accumulate", True):
        return None
    if others or not is_tensor(indices) or val(indices).dtype not in (torch.int32, torch.int64):
        return None
    tokens = val(indices).shape
    if not _has_shape(rows, (*tokens, val(put).size(1))) or (mask and not _has_shape(mask, (*tokens, 1))):
        return None
    alike = val(rows).dtype == val(put).dtype and val(rows).device == val(indices).device == val(put).device
    return Lookup(put, rows, indices, mask) if alike else None


def _has_shape(node: fx.Node, shape: tuple[Any, ...]) -> bool:
    return val(node).ndim == len(shape) and statically_known_true(sym_eq(tuple(val(node).shape), shape))


def _pays(lookup: Lookup, sizes: Sizes) -> bool:
    """Return whether the rewrite saves memory. The rows count against it, since Inductor would have inlined them."""
    rows, saved = val(lookup.rows), sizes.span_bytes(val(lookup.sums))
    added = sizes.elements(rows) * rows.itemsize + add_rows_bytes(val(_rounded(lookup.sums)), rows, sizes)
    return saved >= SMALLEST_TABLE and sizes.elements(rows) > 0 and added < saved


def _rounded(sums: fx.Node) -> fx.Node:
    """Return the table in its weight's dtype."""
    user = _only_user(sums)
    return user if user and user.target is CASTS[0] and val(user).dtype in (torch.bfloat16, torch.float16) else sums


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _rewrite(lookup: Lookup) -> bool:
    gradient = _rounded(lookup.sums)
    if not val(gradient).is_contiguous():
        return False
    if table := _added_to(gradient):
        (replaced,) = gradient.users
    elif gradient is not lookup.sums and op_name(lookup.sums.target) in PUTS:
        zeros = named_arguments(lookup.sums)["self"]
        replaced, options = gradient, {**zeros.kwargs, "dtype": val(gradient).dtype}
        table = _call_before(replaced, lookup, aten.full.default, *zeros.args, **options)
    else:
        return False
    arguments = table, lookup.rows, lookup.indices, lookup.mask, lookup.padding_idx, lookup.scale_grad_by_freq
    replaced.replace_all_uses_with(_call_before(replaced, lookup, ADD_ROWS, *arguments))
    return True


def _added_to(gradient: fx.Node) -> fx.Node | None:
    """Return the table that this gradient is only added to, if that table may be written over."""
    add = _only_user(gradient)
    if not add or add.target is not aten.add.Tensor or add.kwargs or len(add.all_input_nodes) != 2:
        return None
    (table,) = (node for node in add.all_input_nodes if node is not gradient)
    if not is_tensor(table) or not _has_shape(table, tuple(val(gradient).shape)):
        return None
    alike = val(table).dtype == val(gradient).dtype and val(table).is_contiguous() and val(add).is_contiguous()
    return table if alike and _is_private(table) else None


def _is_private(node: fx.Node) -> bool:
    """Return whether the backward allocates a value for one reader, so it is no tangent, saved value or gradient."""
    if node.op != "call_function" or not in_backward(node) or not _only_user(node):
        return False
    if base := viewed(node):
        return is_tensor(base) and statically_known_true(val(base).numel() == val(node).numel()) and _is_private(base)
    if node.target in CASTS:
        return bool(val(node).dtype != val(node.all_input_nodes[0]).dtype)
    return op_name(node.target) in ALLOCATING


def _call_before(node: fx.Node, lookup: Lookup, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call before `node`, in the same pass and module as the lookup."""
    with node.graph.inserting_before(node), faking(val(node)):
        call = node.graph.call_function(op, args, kwargs)
        call.meta = lookup.sums.meta | {"val": op(*fx.map_arg(args, val), **kwargs)}
    for key in ("tensor_meta", "eager_input_vals"):
        call.meta.pop(key, None)
    return call
