"""In place of a wide output, such as logits, Dynamo's graph can return the narrow values that it is made from."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx, nn

from remat import errors
from remat.adapter.autograd import local_bytes
from remat.adapter.lazy_tensor import version_of
from remat.adapter.ops import is_fake
from remat.passes.dynamo.autocast import STAMP
from remat.passes.fx.clean import with_ancestors
from remat.passes.fx.nodes import source_line
from remat.runtime.lazy.outputs import LazyOutput
from remat.util.units import size_text

SMALLEST = 2**20  # An output of fewer bytes is never lazy.
WIDENING = 2  # The output has more than this many times the elements of each value that it is made from.
# With gradients off, an input is copied if it takes at most this share of the bytes of the output that it leads to.
COPIED_SHARE = 1 / 8
MOST_OPS = 32  # A lazy output is made by at most this many ops. A head with adapters and a soft cap has about ten.
# The sets that make up PURE name torch's functions, methods and operators that draw no numbers and write to nothing.
PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "einsum"}
# These widen the last layer of models other than language models.
SPATIAL = {"conv1d", "conv2d", "conv3d", "interpolate", "cdist"}
ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "neg", "tanh", "sigmoid", "clamp", "masked_fill"}
CASTS = {"float", "half", "bfloat16", "to", "type_as", "contiguous", "detach"}
VIEWS = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "t", "transpose", "permute"}
PURE = PRODUCTS | SPATIAL | ELEMENTWISE | CASTS | VIEWS | {"softmax", "log_softmax", "getitem", "getattr"}
NAMESPACES = ("torch", "_operator", "builtins")

# Equal heads share a function, so the loss is not compiled again each time that its model is.
_functions: WeakValueDictionary[str, Callable[..., torch.Tensor]] = WeakValueDictionary()


@dataclass(eq=False)
class WideOutput:
    node: fx.Node
    ops: tuple[fx.Node, ...]  # These ops make the output from narrow values and inputs.
    why_not_lazy: str | None
    # This is true if the graph reads the output too, as for a loss, and false if only the caller uses it.
    is_read_inside: bool

    @property
    def bytes(self) -> int:
        return local_bytes(_value(self.node))

    def note(self, is_asked_for: bool) -> str | None:
        size = size_text(self.bytes)
        if self.why_not_lazy:
            return f"An output of {size} is not lazy, because {self.why_not_lazy}." if is_asked_for else None
        if is_asked_for:
            return f"An output of {size} is computed only if it is read."
        return f"With the option lazy_outputs, an output of {size} would be computed only if it is read."

    def note_read(self) -> None:
        """Record the line at which the caller reads the output, for the report and a refusal to name from now on."""
        if not self.why_not_lazy:
            frames = [(PurePath(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(None)]
            own = (f"{path.name}:{line}" for path, line in frames if not _is_internal(path))
            self.why_not_lazy = f"the code at {next(own, 'an unknown line')} reads it whole"


def _is_internal(path: PurePath) -> bool:
    packages = (PurePath(torch.__file__).parent, PurePath(errors.__file__).parent)
    return path == PurePath(__file__) or any(map(path.is_relative_to, packages))


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _elements(node: fx.Node) -> int:
    return local_bytes(_value(node)) // _value(node).itemsize if isinstance(_value(node), torch.Tensor) else 0


def wide_outputs(module: fx.GraphModule, is_followed: bool) -> list[WideOutput]:
    """Return the graph's wide outputs that it also reads itself, as for a loss.

    `is_followed` says that remat can record what the caller does with an output. A head's outputs that only the caller
    uses are then included.
    """
    outputs = module.graph.output_node().all_input_nodes
    large = [node for node in outputs if is_fake(_value(node)) and local_bytes(_value(node)) >= SMALLEST]
    found = ((node, _ops_behind(node)) for node in large if node.op != "placeholder")
    return [
        WideOutput(node, ops, _why_not_lazy(ops, outputs), _is_read_inside(ops))
        for node, ops in found
        if _is_read_inside(ops) or (is_followed and _is_a_head(ops))
    ]


def _is_a_head(ops: tuple[fx.Node, ...]) -> bool:
    """Return whether `ops` start from narrow values and weights, and make nothing larger than their result.

    An op on weights alone may be larger.
    """
    if not ops:
        return False
    activations = [source for source in _sources(ops) if not isinstance(_value(source), nn.Parameter)]
    elements = _elements(ops[-1])
    is_widened = all(WIDENING * _elements(source) < elements for source in activations)
    return is_widened and all(_elements(node) <= elements or _is_of_weights(node) for node in ops)


def _ops_behind(output: fx.Node) -> tuple[fx.Node, ...]:
    """Return the ops that make a wide output from narrow values and inputs.

    The result is empty unless they are few, and widen their inputs by a product, a convolution or a resize.
    """
    ops, pending = set[fx.Node](), [output]
    while pending and len(ops) <= MOST_OPS:
        node = pending.pop()
        if type(_value(node)) in (tuple, list):  # A wide value is one result of several, as from a custom Function.
            return ()
        if node.op not in ("placeholder", "get_attr") and WIDENING * _elements(node) >= _elements(output):
            ops.add(node)
            pending += node.all_input_nodes
        elif _elements(node) and node.op != "placeholder" and _is_of_weights(node):
            ops.update(other for other in with_ancestors([node]) if other.op != "placeholder")
    found, names = () if pending else tuple(sorted(ops)), set(map(_name, ops))
    return found if names & PRODUCTS or (names & SPATIAL and _is_a_head(found)) else ()


def _is_of_weights(node: fx.Node) -> bool:
    """Return whether a value comes from one parameter alone, as its transpose does. That is better made again."""
    while len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node.op == "placeholder" and isinstance(_value(node), nn.Parameter)


def _is_read_inside(ops: tuple[fx.Node, ...]) -> bool:
    return any(user.op != "output" and user not in ops and _elements(user) for node in ops for user in node.users)


def _why_not_lazy(ops: tuple[fx.Node, ...], outputs: list[fx.Node]) -> str | None:
    sources = _sources(ops)
    for node in ops:
        is_torchs = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith(NAMESPACES)
        if not (is_torchs and _name(node) in PURE and "out" not in node.kwargs):
            return f"{_name(node)} at {source_line(node)} is not known to be safe to run later"
    tensors = [_value(node) for node in (*ops, *sources) if isinstance(_value(node), torch.Tensor)]
    if not all(map(is_fake, tensors)) or not _value(ops[-1]).is_contiguous():
        return "it is not a plain, contiguous tensor made from plain ones"
    if any(map(version_of, tensors)) or any("hook" in _name(user) for node in ops for user in node.users):
        return "a value that it is made from is edited in place, or has a hook"
    if sum(node in outputs for node in ops) > 1:
        return "another output may share its memory"
    if len({node.meta["custom"][STAMP] for node in ops if _elements(node)}) > 1:
        return "autocast changes between its ops"
    if _value(ops[-1]).requires_grad and not all(map(_passes_gradients_on, ops)):
        return "only some of its ops record gradients"
    return None


def _passes_gradients_on(node: fx.Node) -> bool:
    *sources, result = (getattr(_value(other), "requires_grad", False) for other in (*node.all_input_nodes, node))
    return result or not any(sources) or _name(node) == "detach"


def _sources(ops: tuple[fx.Node, ...]) -> list[fx.Node]:
    return list({source: None for node in ops for source in node.all_input_nodes if source not in ops})


def leave_out(module: fx.GraphModule, wide: Sequence[WideOutput]) -> list[LazyOutput]:
    """Edit the graph to return its other outputs, followed by what the lazy ones need. Return the lazy ones."""
    graph, by_node = module.graph, {output.node: output for output in wide if not output.why_not_lazy}
    given: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    arguments = graph.find_nodes(op="placeholder")
    values = [*arguments, *(node for node in given if node not in by_node)]

    def position(node: fx.Node) -> int:
        if node not in values:
            values.append(node)
        return values.index(node)

    def size(node: fx.Node, dim: int) -> int:
        if isinstance(found := _value(node).shape[dim], int):
            return found
        with graph.inserting_after(node):
            query = graph.call_method("size", (node, dim))
        query.meta["example_value"] = found
        return ~position(query)

    def unchanging(source: fx.Node, output: WideOutput) -> fx.Node:
        """Return `source`, or with gradients off a copy of it, if it is a small input.

        An evaluation often swaps its weights back before it reads its outputs. A training step has no room for a copy.
        """
        is_copied = source.op == "placeholder" and _elements(source) and not torch.is_grad_enabled()
        if not is_copied or local_bytes(_value(source)) > COPIED_SHARE * output.bytes:
            return source
        with graph.inserting_before(graph.output_node()):
            copy = graph.call_method("clone", (source,))
        copy.meta["example_value"] = _value(source).clone()
        return copy

    lazy = []
    for index, node in enumerate(given):
        if output := by_node.get(node):
            like, sources = _value(node), _sources(output.ops)
            shape, autocast = tuple(size(node, dim) for dim in range(like.ndim)), node.meta["custom"][STAMP]
            function = _function_of(output.ops, sources)
            positions = tuple(position(unchanging(source, output)) for source in sources)
            kind = like.dtype, like.device, like.requires_grad
            lazy.append(LazyOutput(index, function, positions, shape, *kind, autocast, output.note_read))
    if lazy:
        graph.output_node().args = (tuple(values[len(arguments) :]),)
        module.recompile()
    return lazy


def _function_of(ops: tuple[fx.Node, ...], sources: list[fx.Node]) -> Callable[..., torch.Tensor]:
    graph = fx.Graph()
    copies = {source: graph.placeholder(f"source_{number}") for number, source in enumerate(sources)}
    for node in ops:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(copies[ops[-1]])
    module = fx.GraphModule(nn.Module(), graph)
    return _functions.setdefault(module.code, module.forward)
