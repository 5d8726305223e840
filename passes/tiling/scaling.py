"""Gradients that the forward made for a tangent of 1 are scaled by the real tangent, which may not be finite.

Eager's backward masks a tangent before it multiplies by it, so an ignored label has a gradient of 0 even if the
tangent is infinite. A product afterwards would give NaN there. So such a tangent leaves zeros as they are, and makes
every other element infinite. If there is no other element, a trial run of the masks on NaN tells whether eager's
gradients would have been zeros too.
"""

import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.passes.fx.clean import with_ancestors
from remat.passes.fx.editing import all_zero, insert, trace_views_again
from remat.passes.fx.nodes import SCALES, in_backward, is_tensor, op_names, val
from remat.passes.tiling.rules import rule_of

aten = torch.ops.aten

NLL_BACKWARDS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
# These ops can leave out every element of the gradient that they read, depending on the data.
MASKS = op_names(
    "where masked_fill index_put scatter gather index index_select nll_loss_backward nll_loss2d_backward "
    "threshold_backward hardtanh_backward hardshrink_backward softshrink_backward hardsigmoid_backward "
    "hardswish_backward"
)


def _may_mask(node: fx.Node) -> bool:
    """Return whether the op may leave out all of its gradient. An `index_put` that accumulates leaves nothing out."""
    rule = rule_of(node) if node.target is aten.index_put.default else None
    return op_name(node.target) in MASKS and not (rule and rule.summed)


def masked_nan(tangent: fx.Node, linear: Sequence[fx.Node], end: fx.Node) -> fx.Node:
    """Add a scalar to the forward before `end`: 0 if the `linear` ops would mask all of a NaN `tangent`, or else NaN.

    Each trial op comes just before the real one, so that a tile never holds both results.
    """
    like = val(tangent)
    masking = with_ancestors(node for node in linear if _may_mask(node)).intersection(linear)
    # The new ops may be recomputed, so they need an origin that has an autocast state, which a tangent lacks.
    origin = next((node for node in linear if is_tensor(node) and node.meta.get("custom")), tangent)
    nan = insert(origin, tangent, False, aten.full.default, [], math.nan, dtype=like.dtype, device=like.device)
    trials, sums = {tangent: nan}, [nan] if tangent.users.keys() - masking else []
    for node in filter(masking.__contains__, linear):
        arguments: Any = fx.map_arg((node.args, node.kwargs), lambda source: trials.get(source, source))
        args, kwargs = arguments
        call = partial(insert, origin, node, False)
        if node.target in NLL_BACKWARDS and masking.isdisjoint(node.users):
            # Its labels alone decide what it masks, so the trial needs no tile.
            is_counted = call(aten.ne.Scalar, args[2], args[5])
            trials[node] = call(aten.where.self, is_counted, args[0], call(aten.zeros_like.default, args[0]))
        else:
            trials[node] = call(node.target, *args, **kwargs)
            trials[node].meta = node.meta | {"val": val(trials[node])}
        if is_tensor(node) and node.users.keys() - masking:
            sums.append(call(aten.sum.default, trials[node]))
    return reduce(partial(insert, origin, end, False, aten.add.Tensor), sums)


def scale(gradients: Sequence[fx.Node], tangent: fx.Node, if_all_zero: fx.Node) -> None:
    """Make the backward's ops read the `gradients` scaled by the `tangent`."""
    readers = {gradient: [u for u in gradient.users if u.op == "output" or in_backward(u)] for gradient in gradients}
    start = min(map(min, readers.values()))
    call, are_zero = partial(insert, tangent, start, True), all_zero(gradients, start)

    @cache
    def factors(dtype: torch.dtype) -> tuple[fx.Node, fx.Node]:
        """Return the two factors that scale a gradient of this dtype.

        If the tangent is not finite, both are the largest power of two, which overflows any normal number and makes no
        NaN of a zero. If all the gradients are zeros too, the first is `if_all_zero`.
        """
        full = partial(call, aten.full.default, [], dtype=dtype, device=val(tangent).device)
        huge = full(2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 1))
        real, fallback = (call(torch.ops.prims.convert_element_type.default, n, dtype) for n in (tangent, if_all_zero))
        is_finite = call(aten.lt.Scalar, call(aten.abs.default, real), math.inf)
        first = call(aten.where.self, is_finite, real, call(aten.where.self, are_zero, fallback, huge))
        return first, call(aten.where.self, is_finite, full(1), huge)

    for gradient in gradients:
        product = gradient
        for factor in factors(torch.promote_types(val(gradient).dtype, torch.float32)):
            product = insert(gradient, min(readers[gradient]), True, aten.mul.Tensor, product, factor)
            product.meta[SCALES] = True
        for reader in readers[gradient]:
            reader.replace_input_with(gradient, product)
        trace_views_again(product)
