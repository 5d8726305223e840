"""Some values must be saved, because a recomputed float may differ from the forward's in its last bit.

Such drift is harmless in smooth functions, but can flip an index, a mask, a rounding or a test for equality.
"""

import math

from torch import fx

from remat.adapter.ops import named_arguments, op_name
from remat.passes.fx.nodes import (
    SIZE_OPS,
    in_backward,
    is_getitem,
    is_scalar_expression,
    is_tensor,
    op_names,
    storage_root,
    val,
    viewed,
)

COMPARISONS = op_names("eq ne lt le gt ge")
INFINITY_TESTS = op_names("isnan isinf isneginf isposinf isfinite")
# These ops give floats, which nonetheless jump when their input barely moves.
DISCONTINUOUS = op_names("round floor ceil trunc sign sgn floor_divide heaviside frac fmod remainder bernoulli poisson")
# These take only a shape and a dtype from their first argument.
FILLS = op_names(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided new_zeros "
    "new_ones new_full uniform normal_functional exponential"
).union(SIZE_OPS)
SEEDED = ("prims.inductor_random", "prims.inductor_randint")
FUSED_ATTENTION = ("aten._scaled_dot_product_", "aten._flash_attention_", "aten._efficient_attention_")
CASTS = ("prims.convert_element_type", "aten._to_copy")


def decisions(graph: fx.Graph) -> list[fx.Node]:
    """Return the forward's discrete results, such as indices, masks and roundings, that come from computed floats."""
    floats = _floats_from_data(graph)
    return [
        node
        for node in graph.nodes
        if is_tensor(node) and not in_backward(node) and not viewed(node) and _is_discrete(node)
        if any(source in floats and storage_root(source).op != "placeholder" for source in _data_of(node))
        if not _tests_for_infinity(node)
    ]


def compared_values(graph: fx.Graph) -> set[fx.Node]:
    """Return the forward's values that the backward compares with one another, as the backward of `amax` does."""
    floats, gradients = _floats_from_data(graph), _gradients(graph)
    pending = []
    for node in graph.nodes:
        if op_name(node.target) in COMPARISONS and in_backward(node):
            operands = [source for source in node.all_input_nodes if source in floats]
            pending += operands if len(operands) == 2 else []
    found = set()
    while pending:  # The backward may cast or gather a value before it compares it.
        node = storage_root(pending.pop())
        if node in floats and node not in gradients and node not in found:
            found.add(node)
            pending += _data_of(node) if in_backward(node) else []
    return {node for node in found if node.op == "call_function" and not in_backward(node) and is_tensor(node)}


def read_as_numbers(graph: fx.Graph) -> set[fx.Node]:
    """Return the values from which a Python number or a data-dependent size is read."""
    readers = (n for n in graph.nodes if is_scalar_expression(n) or (viewed(n) and n.meta.get("unbacked_bindings")))
    return {storage_root(source) for node in readers for source in node.all_input_nodes if is_tensor(source)}


def unrounded_draws(graph: fx.Graph) -> set[fx.Node]:
    """Return Inductor's random numbers, and the casts of them.

    Its forward compares them unrounded, so a stored bf16 copy would give another mask.
    """
    draws: set[fx.Node] = set()
    for node in graph.nodes:
        name = op_name(node.target)
        if name in SEEDED or (name in CASTS and storage_root(node.all_input_nodes[0]) in draws):
            draws.add(node)
    return draws


def _data_of(node: fx.Node) -> list[fx.Node]:
    """Return the inputs whose numbers, and not only whose sizes, make the result."""
    name, inputs = op_name(node.target), node.all_input_nodes
    is_dropout_mask = is_getitem(node) and op_name(inputs[0].target) == "aten.native_dropout" and node.args[1] == 1
    is_attention_seed = is_getitem(node) and op_name(inputs[0].target).startswith(FUSED_ATTENTION) and _is_integer(node)
    takes_a_shape = name in FILLS or (name == "aten.bernoulli" and "p" in named_arguments(node))
    if is_dropout_mask or is_attention_seed or takes_a_shape:
        return inputs[1:]
    return inputs


def _is_discrete(node: fx.Node) -> bool:
    name = op_name(node.target)
    rounds = name in DISCONTINUOUS or (name == "aten.div" and node.kwargs.get("rounding_mode") is not None)
    return rounds or not _is_float(node)


def _is_float(node: fx.Node) -> bool:
    return is_tensor(node) and (val(node).is_floating_point() or val(node).is_complex())


def _is_integer(node: fx.Node) -> bool:
    return is_tensor(node) and not _is_float(node)


def _floats_from_data(graph: fx.Graph) -> set[fx.Node]:
    """Return the floats that depend on a float input, and not on seeds, sizes and constants alone.

    Their views and the tuples that are computed from them are included.
    """
    floats: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            floats.update(filter(_is_float, [node]))
        elif not floats.isdisjoint(_data_of(node)) and (_is_float(node) or not is_tensor(node) or viewed(node)):
            floats.add(node)
    return floats


def _gradients(graph: fx.Graph) -> set[fx.Node]:
    gradients: set[fx.Node] = set()
    for node in graph.nodes:
        if (node.op == "placeholder" and in_backward(node)) or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
    return gradients


def _tests_for_infinity(node: fx.Node) -> bool:
    """Return whether the op tests for infinity or NaN. That finds masked elements, which drift does not move."""
    name = op_name(node.target)
    against_infinity = any(isinstance(argument, float) and math.isinf(argument) for argument in node.args)
    return name in INFINITY_TESTS or (name in COMPARISONS and against_infinity)
