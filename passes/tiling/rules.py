"""A rule says how each dimension passes through an op, and is written like an einsum.

Dimensions with the same label are cut alike: a piece of one needs only the same piece of the others. A dimension
labelled None is needed whole. Pointwise ops and reductions are known by torch's tags, and an op that has no rule may be
decomposed.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import fx

from remat.adapter.ops import has_tag, named_arguments, op_name, written_arguments
from remat.passes.analysis.drift import COMPARISONS
from remat.passes.fx.nodes import is_random, is_tensor, namespace, op_names, val
from remat.passes.fx.shapes import Shape, as_size, shape_of, tensor_of

aten = torch.ops.aten
prims = torch.ops.prims

Labels: TypeAlias = tuple[int | None, ...]

TORCH_NAMESPACES = ("aten", "prims")
MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)
MEANS = (aten.mean.default, aten.mean.dim)
SUMS = (aten.sum.default, aten.sum.dim_IntList, *MEANS)
EXTREMES = (aten.amax.default, aten.amin.default)
GROUPED = aten._grouped_mm.default
CONVOLUTION = aten.convolution.default
# This op has a rule only where it computes the weight's gradient alone.
WEIGHT_GRADIENT = aten.convolution_backward.default
VARIANCE = aten.var_mean.correction
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
# The indices of these pools count through the whole of a channel. Those of Inductor's own count within the kernel.
MAX_POOLS = op_names("max_pool2d_with_indices max_pool3d_with_indices")
MAX_POOL_BACKWARDS = op_names("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
POOLS = op_names(
    "avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward prims._low_memory_max_pool_with_offsets"
).union(MAX_POOLS, MAX_POOL_BACKWARDS)
_RESIZED = (
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{kind}_aa" for kind in ("bilinear2d", "bicubic2d")),
)
RESIZES = tuple(getattr(aten, name).default for name in _RESIZED)
RESIZE_BACKWARDS = tuple(getattr(aten, f"{name}_backward").default for name in _RESIZED)
SAMPLERS = (aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
EMBEDDING = aten.embedding.default
# These take their indices as a list, with an entry for each dimension. The others take a dimension and one index.
BY_LISTS = (aten.index.Tensor, aten._unsafe_index.Tensor, aten.index_put.default, aten._unsafe_index_put.default)
GATHERS = (*BY_LISTS[:2], aten.gather.default, aten.index_select.default)
SCATTERS = (*BY_LISTS[2:], aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.index_add.default)
NLL_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
WINDOWS = (aten.slice.Tensor, aten.slice_scatter.default, aten.slice_backward.default)
FILLS = (aten.full.default, aten.zeros.default, aten.ones.default, aten.new_zeros.default)
FROM_NOTHING = (*FILLS, aten.expand.default)  # Each tile makes its own piece of these.
# These keep the order of the elements and nothing else, so they have no labels: see `follow` in rows.py.
RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
NO_REDUCTION, MEAN_REDUCTION, SUM_REDUCTION = 0, 1, 2  # ATen numbers a loss's `reduction` this way.


@dataclass(frozen=True)
class Window:
    """In a slice and the like, one value of the op covers only a part of a dimension of the others."""

    dim: int
    value: int  # This is the shorter value, as an index into the operands followed by the result.
    start: int


@dataclass(frozen=True)
class Rule:
    operands: tuple[Labels, ...]
    result: Labels
    # The results for the pieces of these labels add up to the whole result, or have it as their extreme.
    summed: frozenset[int] = frozenset()
    window: Window | None = None


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Return the node's tensor arguments in order, with repeats."""
    arguments: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), arguments.append)
    return [argument for argument in arguments if tensor_of(argument) is not None]


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def for_each_dim(sizes: int | Sequence[Any], count: int) -> list[Any]:
    """Return a stride or padding for each of `count` spatial dimensions. ATen lets one number stand for them all."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * count if len(given) == 1 else given


def feature_dim(node: fx.Node) -> int:
    """Return the dimension that lies within each row: the channels of a convolution or a resize, or else the last."""
    is_resize = node.target in BY_LISTS[:2] and list(argument(node, 1, "indices")[:2]) == [None, None]
    return 1 if node.target in (CONVOLUTION, *RESIZES, *SAMPLERS) or is_resize else _rank(node) - 1


def rule_of(node: fx.Node) -> Rule | None:
    tensor = tensor_of(node)
    if node.op != "call_function" or tensor is None or tensor.layout != torch.strided:
        return None
    by_kind = _pool if is_pool(node) else _pointwise if is_pointwise(node) else _reduction if _reduces(node) else None
    make = _RULES.get(node.target, by_kind)
    rule = make(node) if make else None
    return rule if rule and _has_the_ranks(rule, node) else None


def _has_the_ranks(rule: Rule, node: fx.Node) -> bool:
    ranks = [len(shape_of(value)) for value in (*operands_of(node), node)]
    return ranks == [len(labels) for labels in (*rule.operands, rule.result)]


def is_pointwise(node: fx.Node) -> bool:
    tagged = namespace(node) in TORCH_NAMESPACES and has_tag(node.target, torch.Tag.pointwise)
    return tagged and not is_random(node) and not written_arguments(node)


def is_pool(node: fx.Node) -> bool:
    return op_name(node.target) in POOLS


def pooled_dims(node: fx.Node) -> int:
    name = op_name(node.target)
    return 2 if "2d" in name else 3 if "3d" in name else len(named_arguments(node)["kernel_size"])


def compares_floats(node: fx.Node) -> bool:
    floats = [operand for operand in set(operands_of(node)) if is_tensor(operand) and val(operand).is_floating_point()]
    return op_name(node.target) in COMPARISONS and len(floats) > 1


def _reduces(node: fx.Node) -> bool:
    return namespace(node) == "aten" and has_tag(node.target, torch.Tag.reduction) and not written_arguments(node)


def _rank(node: fx.Node) -> int:
    return len(shape_of(node))


def _input_rank(node: fx.Node) -> int:
    return _rank(operands_of(node)[0])


def _labels(rank: int, whole: Iterable[int] = ()) -> Labels:
    blocked = {dim % max(rank, 1) for dim in whole}
    return tuple(None if dim in blocked else dim for dim in range(rank))


def _broadcast(shape: Shape, rank: int) -> Labels:
    return tuple(None if size == 1 else dim for dim, size in enumerate(shape, rank - len(shape)))


def _pointwise(node: fx.Node) -> Rule:
    rank = _rank(node)
    return Rule(tuple(_broadcast(shape_of(operand), rank) for operand in operands_of(node)), _labels(rank))


def _fill(node: fx.Node) -> Rule:
    return Rule(tuple((None,) * _rank(operand) for operand in operands_of(node)), _labels(_rank(node)))


def _getitem(node: fx.Node) -> Rule | None:
    producer = node.all_input_nodes[0]
    rule = None if producer.target in NLL_LOSSES else rule_of(producer)
    return rule and Rule((rule.result,), rule.result)


def _transpose(node: fx.Node) -> Rule:
    order = list(range(_rank(node)))
    if node.target is aten.permute.default:
        order = [order[dim] for dim in argument(node, 1, "dims")]
    elif len(order) > 1:
        first, second = argument(node, 1, "dim0", 0), argument(node, 2, "dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Rule((_labels(len(order)),), tuple(order))


def _matmul(node: fx.Node) -> Rule:
    rows, columns, inner, batch = range(4)
    if node.target is aten.bmm.default:
        return Rule(((batch, rows, inner), (batch, inner, columns)), (batch, rows, columns), frozenset([inner]))
    if node.target is aten.addmm.default:
        bias = _broadcast(shape_of(operands_of(node)[0]), 2)
        return Rule((bias, (rows, None), (None, columns)), (rows, columns))
    return Rule(((rows, inner), (inner, columns)), (rows, columns), frozenset([inner]))


def _grouped_matmul(node: fx.Node) -> Rule | None:
    """Cut along the dimension that the offsets divide: the rows, or the inner one for a weight's gradient."""
    ranks = [_rank(operand) for operand in operands_of(node)]
    if ranks == [2, 3, 1]:
        return Rule(((0, None), (None,) * 3, (None,)), (0, None))
    return Rule(((None, 0), (0, None), (None,)), (None,) * 3, frozenset([0])) if ranks == [2, 2, 1] else None


def _distances(node: fx.Node) -> Rule:
    """`cdist` takes two sets of points. Its backward takes the gradient before them and the distances after."""
    rank = _rank(node)
    pairs, batch = _labels(rank), _labels(rank - 2)
    first, second = (*batch, rank - 2, None), (*batch, rank - 1, None)
    if node.target is aten._cdist_backward.default:
        return Rule((pairs, first, second, pairs), first, frozenset([rank - 1]))
    return Rule((first, second), pairs)


def _convolution(node: fx.Node) -> Rule | None:
    """A convolution can be cut along the batch, and along a spatial dimension in which it reads no neighbours."""
    given, rank = named_arguments(node), _rank(node)
    kernel = shape_of(given["weight"])[2:]
    steps = [for_each_dim(given[name], rank - 2) for name in ("stride", "padding", "output_padding")]
    mixed = [dim for dim, sizes in enumerate(zip(kernel, *steps), 2) if sizes != (1, 1, 0, 0)]
    labels, weight = _labels(rank, whole=[1, *mixed]), (None,) * rank
    if node.target is CONVOLUTION:
        return Rule((labels, weight, *[(None,)] * (given["bias"] is not None)), labels)
    summed = frozenset(label for label in labels if label is not None)
    return (
        Rule((labels, labels, weight), weight, summed) if list(given["output_mask"]) == [False, True, False] else None
    )


def _pool(node: fx.Node) -> Rule:
    labels = _labels(_rank(node), whole=range(-pooled_dims(node), 0))
    return Rule((labels,) * len(operands_of(node)), labels)


def _resize(node: fx.Node) -> Rule:
    labels = _labels(_rank(node), whole=range(2, _rank(node)))
    return Rule((labels,), labels)


def _by_sample(node: fx.Node) -> Rule:
    """The op can be cut only along the batch, which is the first dimension of all its values."""
    labels = _labels(_rank(node), whole=range(1, _rank(node)))
    return Rule((labels,) * len(operands_of(node)), labels)


def _embedding(node: fx.Node) -> Rule:
    *tokens, features = labels = _labels(_rank(node))
    return Rule(((None, features), tuple(tokens)), labels)


def _embedding_backward(node: fx.Node) -> Rule | None:
    """The table's gradient is a sum over the tokens, unless it is scaled by how often each occurs among them all."""
    *tokens, features = labels = _labels(_input_rank(node))
    rule = Rule((labels, tuple(tokens)), (None, features), frozenset(range(len(tokens))))
    return None if named_arguments(node)["scale_grad_by_freq"] else rule


def is_indexed(node: fx.Node, dim: int) -> bool:
    """Return whether the op gathers from, or scatters into, this dimension of its first operand."""
    if node.target not in BY_LISTS:
        return node.target in (*GATHERS, *SCATTERS) and argument(node, 1, "dim") % _input_rank(node) == dim
    indices = argument(node, 1, "indices")
    has_masks = any(val(index).dtype in (torch.bool, torch.uint8) for index in indices if index)
    return not has_masks and dim < len(indices) and indices[dim] is not None


def _reduction(node: fx.Node) -> Rule:
    rank = _input_rank(node)
    dims = named_arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    kept = _labels(rank, whole=dims)
    result = kept if _rank(node) == rank else tuple(label for label in kept if label is not None)
    # A tile of a dynamic length may be empty, and then has no variance.
    is_static = all(isinstance(size, int) for size, label in zip(shape_of(operands_of(node)[0]), kept) if label is None)
    has_variance = node.target is VARIANCE and is_static and (named_arguments(node)["correction"] or 0) in (0, 1)
    if node.target in SUMS or has_variance or (node.target in EXTREMES and val(node).is_floating_point()):
        return Rule((_labels(rank),), result, frozenset(dim for dim in range(rank) if kept[dim] is None))
    return Rule((kept,), result)


def _along(position: int, default: int = 0) -> Callable[[fx.Node], Rule]:
    """Return the maker of rules for an op that mixes elements along the dimension that argument `position` names."""

    def make(node: fx.Node) -> Rule:
        labels = _labels(_rank(node), whole=[argument(node, position, "dim", default)])
        return Rule((labels,) * len(operands_of(node)), labels)

    return make


def _window(node: fx.Node) -> Rule:
    position = 1 if node.target is aten.slice.Tensor else 2  # The arguments dim, start, end and step begin here.
    value = 0 if node.target is aten.slice_backward.default else 1
    values = [*operands_of(node), node]
    rank = _rank(node)
    dim = argument(node, position, "dim", 0) % rank
    start = argument(node, position + 1, "start") or 0
    whole_length = shape_of(values[1 - value])[dim]
    if isinstance(start, int) and start < 0:
        start = max(whole_length + start, 0) if isinstance(whole_length, int) else None
    if not isinstance(start, int) or argument(node, position + 3, "step", 1) != 1:
        return _along(position)(node)
    covers_all = shape_of(values[value])[dim] == whole_length and start == 0
    return Rule(
        (_labels(rank),) * (len(values) - 1), _labels(rank), window=None if covers_all else Window(dim, value, start)
    )


def _pad(node: fx.Node) -> Rule:
    padded = [-1 - side // 2 for side, width in enumerate(argument(node, 1, "pad")) if width != 0]
    labels = _labels(_rank(node), whole=padded)
    return Rule((labels,), labels)


def _index(node: fx.Node) -> Rule | None:
    """The indexed dimensions are needed whole. The result has the indices' dimensions in their place."""
    given = [dim for dim, index in enumerate(node.args[1]) if index is not None]  # type: ignore[arg-type]
    first, last, operands = given[0], given[-1], operands_of(node)[1:]
    if last - first >= len(given) or any(val(index).dtype in (torch.bool, torch.uint8) for index in operands):
        return None
    end = first + max(map(_rank, operands))
    around = (*range(first), *[None] * len(given), *range(end, _rank(node)))
    return Rule((around, *(_broadcast(shape_of(index), end) for index in operands)), _labels(_rank(node)))


def _index_put(node: fx.Node) -> Rule | None:
    """`index_put` can be cut along the dimensions that are not indexed. If it accumulates, it sums over the indices."""
    _, *indices, values = operands_of(node)
    given = [dim for dim, index in enumerate(node.args[1]) if index is not None]  # type: ignore[arg-type]
    if given[-1] - given[0] >= len(given) or any(val(index).dtype in (torch.bool, torch.uint8) for index in indices):
        return None
    end = given[0] + max(map(_rank, indices))
    rank = end + _rank(node) - given[-1] - 1
    labels = (*range(given[0]), *[None] * len(given), *range(end, rank))
    operands = (labels, *(_broadcast(shape_of(index), end) for index in indices), _broadcast(shape_of(values), rank))
    return Rule(operands, labels, frozenset(range(given[0], end) if argument(node, 3, "accumulate", False) else ()))


def _gather(node: fx.Node) -> Rule:
    labels = _labels(_rank(node))
    return Rule((_labels(_rank(node), whole=[argument(node, 1, "dim")]), labels), labels)


def _scatter_add(node: fx.Node) -> Rule:
    dim, labels = argument(node, 1, "dim") % max(_rank(node), 1), _labels(_rank(node))
    into = _labels(_rank(node), whole=[dim])
    return Rule((into, (dim,) if node.target is aten.index_add.default else labels, labels), into, frozenset([dim]))


def _index_select(node: fx.Node) -> Rule:
    dim, rank = argument(node, 1, "dim") % max(_rank(node), 1), _rank(node)
    return Rule((_labels(rank, whole=[dim]), (dim,)), _labels(rank))


def _select_scatter(node: fx.Node) -> Rule:
    """The last operand is one slice of the result. `select_backward` has no other, and fills the rest with zeros."""
    labels = _labels(_rank(node), whole=[argument(node, 2, "dim")])
    part = tuple(label for label in labels if label is not None)
    return Rule((part,) if node.target is aten.select_backward.default else (labels, part), labels)


def _flip(node: fx.Node) -> Rule:
    labels = _labels(_rank(node), whole=argument(node, 1, "dims"))
    return Rule((labels,), labels)


def _stack(node: fx.Node) -> Rule:
    labels = _labels(_rank(node), whole=[argument(node, 1, "dim", 0)])
    return Rule((tuple(label for label in labels if label is not None),) * len(operands_of(node)), labels)


def _nll_labels(node: fx.Node, scores: int) -> tuple[Labels, Labels, tuple[Labels, ...]]:
    """Return the labels of the scores, of the targets and, if there are any, of the class weights."""
    labels = _labels(_rank(operands_of(node)[scores]), whole=[1])
    weights: tuple[Labels, ...] = () if node.args[scores + 2] is None else ((None,),)
    return labels, labels[:1] + labels[2:], weights


def _nll_loss(node: fx.Node) -> Rule:
    """The loss counts as a sum even with no reduction, since its second result never has rows."""
    scores, targets, weights = _nll_labels(node, scores=0)
    summed = frozenset(label for label in targets if label is not None)
    return Rule((scores, targets, *weights), (None,) * _rank(node), summed)


def _nll_loss_backward(node: fx.Node) -> Rule:
    scores, targets, weights = _nll_labels(node, scores=1)
    gradient = targets if node.args[4] == NO_REDUCTION else ()
    return Rule((gradient, scores, targets, *weights, ()), scores)


def size_query(node: fx.Node) -> Any:
    """Return the size that `node` reads off a tensor, or None if it does something else."""
    asks = node.target in (aten.sym_size.int, aten.sym_numel.default)
    return as_size(node.meta["val"]) if asks else None


_UNTAGGED_POINTWISE = (
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.copy.default,
    aten.detach.default,
    aten.elu_backward.default,
    aten.empty_like.default,
    aten.expand.default,
    aten.fill.Scalar,
    aten.full_like.default,
    aten.gelu.default,
    aten.gelu_backward.default,
    aten.hardswish.default,
    aten.hardswish_backward.default,
    aten.hardtanh_backward.default,
    aten.leaky_relu_backward.default,
    aten.masked_fill.Tensor,
    aten.mish_backward.default,
    aten.ones_like.default,
    aten.softplus_backward.default,
    aten.zeros_like.default,
    prims.convert_element_type.default,
)
_ALONG_SECOND_ARGUMENT = (
    aten._log_softmax.default,
    aten._softmax.default,
    aten.cat.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.cumprod.default,
    aten.cumsum.default,
    aten.logcumsumexp.default,
    aten.scatter.src,
    aten.scatter.value,
)
_ALONG_THIRD_ARGUMENT = (
    aten._log_softmax_backward_data.default,
    aten._softmax_backward_data.default,
    *SPLITS,
)
_RULES: dict[object, Callable[[fx.Node], Rule | None]] = {
    **dict.fromkeys(_UNTAGGED_POINTWISE, _pointwise),
    **dict.fromkeys((aten.select.int, aten.unbind.int, aten.median.dim, aten.kthvalue.default, VARIANCE), _reduction),
    **dict.fromkeys(_ALONG_SECOND_ARGUMENT, _along(1)),
    **dict.fromkeys(_ALONG_THIRD_ARGUMENT, _along(2)),
    **dict.fromkeys(FILLS, _fill),
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys(NLL_LOSSES, _nll_loss),
    **dict.fromkeys(TRANSPOSES, _transpose),
    **dict.fromkeys(WINDOWS, _window),
    **dict.fromkeys((*RESIZES, *RESIZE_BACKWARDS), _resize),
    aten.constant_pad_nd.default: _pad,
    GROUPED: _grouped_matmul,
    aten.flip.default: _flip,
    prims.rev.default: _flip,
    **dict.fromkeys(BY_LISTS[:2], _index),
    **dict.fromkeys(BY_LISTS[2:], _index_put),
    **dict.fromkeys((aten.scatter_add.default, aten.index_add.default), _scatter_add),
    **dict.fromkeys(
        (aten._euclidean_dist.default, aten._cdist_forward.default, aten._cdist_backward.default), _distances
    ),
    **dict.fromkeys((CONVOLUTION, WEIGHT_GRADIENT), _convolution),
    aten.gather.default: _gather,
    EMBEDDING: _embedding,
    aten.embedding_dense_backward.default: _embedding_backward,
    **dict.fromkeys(
        (*SAMPLERS, aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default), _by_sample
    ),
    **dict.fromkeys((aten.adaptive_max_pool2d.default, aten.adaptive_max_pool2d_backward.default), _by_sample),
    **dict.fromkeys((aten.adaptive_max_pool3d.default, aten.adaptive_max_pool3d_backward.default), _by_sample),
    aten.index_select.default: _index_select,
    **dict.fromkeys((aten.select_scatter.default, aten.select_backward.default), _select_scatter),
    aten.stack.default: _stack,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.sort.default: _along(1, default=-1),
    aten.sort.stable: _along(1, default=-1),
    aten.topk.default: _along(2, default=-1),
    operator.getitem: _getitem,
}
