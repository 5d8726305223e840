"""An op that has no rule for tiles is replaced by torch's decomposition of it, whose ops may have rules.

The op itself could not simply run on a tile: what it derives from its input's size, such as a mean's divisor, would
change. In the decomposition those are numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from remat.adapter.ops import written_arguments
from remat.adapter.tracing import decomposition_of, has_decomposition
from remat.passes.cost import work
from remat.passes.dynamo.autocast import exempt_from_autocast
from remat.passes.fx.clean import has_effect
from remat.passes.fx.editing import insert
from remat.passes.fx.nodes import computes, in_backward, is_getitem, is_tensor, tensors_of, val
from remat.passes.fx.shapes import as_size, memory_order
from remat.passes.tiling.builder import VALUE_KEYS
from remat.passes.tiling.rules import CONVOLUTION, NLL_LOSSES, WEIGHT_GRADIENT, aten, for_each_dim, rule_of

# These have rules, but not for the dimension that they work along. Their parts are sums, maxima and gathers, which do.
ACROSS_ROWS = (
    *NLL_LOSSES,
    aten.nll_loss_backward.default,
    aten.logsumexp.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
)


def is_replaceable(node: fx.Node) -> bool:
    """Return whether remat has its own decomposition of this op, in which every op has a rule."""
    return node.target in _OWN


def can_decompose(node: fx.Node) -> bool:
    """Return whether to try decomposing this op. Fused attention is not: its parts take far more memory than it."""
    is_plain = not (has_effect(node) or work.is_attention(node) or node.meta.get("unbacked_bindings"))
    return (
        (is_replaceable(node) or has_decomposition(node.target))
        and is_plain
        and bool(tensors_of(node))
        and (node.target in (*ACROSS_ROWS, aten.new_zeros.default) or not rule_of(node))
    )


def decompose(node: fx.Node) -> bool:
    """Replace `node` by its decomposition, and return whether that was possible.

    The ops that follow rely on each result's dtype and strides, so those are kept.
    """
    sources, own = node.all_input_nodes, _OWN.get(node.target)

    def call(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(sources, values)).__getitem__)
        return (own or node.target)(*args, **kwargs)  # type: ignore[operator]

    parts = decomposition_of(None if own else node.target, call, list(map(val, sources)), tensors_of(node)[0])
    if parts is None or any(n.op == "get_attr" or written_arguments(n) for n in parts.nodes):
        return False
    if not own and any(part.target is node.target for part in parts.nodes):
        return False
    result: Any = parts.output_node().args[0]
    pairs = [(node, result)] if is_tensor(node) else [(user, result[user.args[1]]) for user in node.users]
    if not all((old is node or is_getitem(old)) and _can_stand_for(new, old) for old, new in pairs):
        return False
    graph, copies = node.graph, dict(zip(parts.find_nodes(op="placeholder"), sources))
    marks = {key: value for key, value in node.meta.items() if key not in VALUE_KEYS}
    with graph.inserting_before(node):
        for part in parts.nodes:
            if part.op == "call_function":
                copies[part] = copy = graph.node_copy(part, copies.__getitem__)
                copy.meta = marks | {"val": val(part)}
                if own:
                    exempt_from_autocast(copy)
    for old, new in pairs:
        old.replace_all_uses_with(_laid_out_like(old, copies[new], node))
        graph.erase_node(old)
    if not is_tensor(node):
        graph.erase_node(node)
    return True


def _can_stand_for(new: Any, old: fx.Node) -> bool:
    if not is_tensor(new) or new.op == "placeholder":
        return False
    ours, theirs = _layout(val(new)), _layout(val(old))
    # The stride of a vector, such as a diagonal, matters only to its views and to the caller.
    is_free = val(old).ndim == 1 and all(computes(user) for user in old.users)
    return ours == theirs or (ours[:2] == theirs[:2] and (is_free or memory_order(val(old)) is not None))


def _laid_out_like(old: fx.Node, new: fx.Node, before: fx.Node) -> fx.Node:
    if _layout(val(new)) == _layout(val(old)) or (order := memory_order(val(old))) is None:
        return new
    call = partial(insert, new, before, in_backward(new))
    copy = call(aten.clone.default, call(aten.permute.default, new, order), memory_format=torch.contiguous_format)
    return call(aten.permute.default, copy, [order.index(dim) for dim in range(len(order))])


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    sizes = list(map(as_size, tensor.shape))
    return tensor.dtype, sizes, [as_size(stride) for size, stride in zip(sizes, tensor.stride()) if size != 1]


def _convolution_backward(gradient: torch.Tensor, source: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    """Compute each gradient by itself, since the input's has rows and the others are sums over them."""
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    steps = (for_each_dim(sizes, weight.ndim - 2) for sizes in (stride, padding, dilation))
    sizes = zip(source.shape[2:], gradient.shape[2:], weight.shape[2:], *steps)
    unread = [0 if transposed else n - ((m - 1) * s - 2 * p + d * (k - 1) + 1) for n, m, k, s, p, d in sizes]
    results: list[torch.Tensor | None] = [None] * 3
    if wanted[0]:
        results[0] = CONVOLUTION(gradient, weight, None, stride, padding, dilation, not transposed, unread, groups)
    if wanted[1]:
        results[1] = WEIGHT_GRADIENT(gradient, source, weight, *options[:-1], [False, True, False])[1]
    if wanted[2]:
        results[2] = gradient.sum([0, *range(2, gradient.ndim)])
    return results


def _new_zeros(like: torch.Tensor, size: list[int], **options: Any) -> Any:
    """Return `new_zeros` as a `full`. The op takes only the dtype and device of `like`, which need not exist whole."""
    return aten.full.default(
        size, 0, dtype=options.get("dtype") or like.dtype, device=options.get("device") or like.device
    )


def _replication_pad_backward(gradient: torch.Tensor, source: torch.Tensor, widths: list[int]) -> Any:
    """Add each position's gradient to the position that it repeats."""
    for dim, before, after in zip(reversed(range(source.ndim)), widths[::2], widths[1::2]):
        if before or after:
            positions = torch.arange(-before, source.size(dim) + after, device=source.device)
            zeros = _new_zeros(gradient, [*gradient.shape[:dim], source.size(dim), *gradient.shape[dim + 1 :]])
            indices = [*[None] * dim, positions.clamp(0, source.size(dim) - 1)]
            gradient = aten.index_put.default(zeros, indices, gradient, True)
    return gradient


def _eye(rows: int, columns: int | None = None, **options: Any) -> Any:
    """Compare positions of 64 bits. torch's decomposition takes an unsigned dtype, for which eager has no `arange`."""
    down, across = (torch.arange(n, device=options.get("device")) for n in (rows, rows if columns is None else columns))
    return (down[:, None] == across).to(options.get("dtype") or torch.get_default_dtype())


def _on_the_diagonal(matrix: torch.Tensor, offset: int = 0, *dims: int) -> torch.Tensor:
    """Return each row's column on the main diagonal, as an index for a gather or a scatter."""
    if matrix.ndim != 2 or offset or matrix.size(0) > matrix.size(1):
        raise NotImplementedError("only a main diagonal that has an element in every row is tiled")
    return torch.arange(matrix.size(0), device=matrix.device)[:, None]


def _diagonal(matrix: torch.Tensor, *options: Any) -> Any:
    return matrix.gather(1, _on_the_diagonal(matrix, *options)).squeeze(1)


def _diagonal_scatter(matrix: torch.Tensor, diagonal: torch.Tensor, *options: Any) -> Any:
    return matrix.scatter(1, _on_the_diagonal(matrix, *options), diagonal[:, None].to(matrix.dtype))


def _scatter_reduce(
    into: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Make a sum or a mean from sums over the source's rows, which tiles can add up."""
    if reduce not in ("sum", "mean") or not into.is_floating_point():
        raise NotImplementedError(reduce)
    total = _new_zeros(into, list(into.shape)).scatter_add(dim, index, source)
    ones = torch.ones((), dtype=torch.float32, device=into.device).expand(index.shape)
    count = _new_zeros(ones, list(into.shape)).scatter_add(dim, index, ones)
    if include_self:
        total, count = total + into, count + 1
    return torch.where(count > 0, (total / count).to(into.dtype) if reduce == "mean" else total, into)


_OWN: dict[object, Callable[..., Any]] = {
    **{getattr(aten, f"replication_pad{dims}d_backward").default: _replication_pad_backward for dims in (1, 2, 3)},
    WEIGHT_GRADIENT: _convolution_backward,
    aten.new_zeros.default: _new_zeros,
    aten.diagonal.default: _diagonal,
    aten.diagonal_copy.default: _diagonal,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.eye.default: _eye,
    aten.eye.m: _eye,
    aten.scatter_reduce.two: _scatter_reduce,
}
