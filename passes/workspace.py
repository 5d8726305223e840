"""What an op allocates beyond its results: measured by running it once on scratch tensors, or else estimated."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.adapter.ops import is_higher_order, is_operator, op_name, tree_leaves, written_arguments
from remat.adapter.probe import allocated_by
from remat.adapter.symbols import Symbolic
from remat.passes import work
from remat.passes.nodes import is_getitem, is_tensor, namespace, val, viewed
from remat.passes.sizes import Sizes

Layout = tuple[tuple[int, ...], tuple[int, ...]]
MOST_GROWTH = 4  # an op is not run at sizes that need more than this many times its memory in the current call
# On a GPU, a kernel that rejects its input poisons the context, so only ops that take any numbers are run.
HARMLESS = work.MATMULS - {"aten._grouped_mm"} | work.CONVOLUTIONS | {"aten.sort", "aten.topk", "aten.cumsum"}


class Scratch(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> torch.Tensor:
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride)) + 1
        return torch.zeros(max(span, 0), dtype=self.dtype, device=self.device).as_strided(self.shape, self.stride)


class Usage(NamedTuple):
    workspace: int
    result_bytes: tuple[int, ...] = ()  # of each tensor returned, where measured: fake tensors are sometimes wrong


@dataclass(frozen=True)
class Workspaces:
    hints: Sizes  # the sizes of the call being compiled
    pure: Collection[str]
    inductor: bool
    run_ops: bool  # False where there is no device, or no memory, to run them on

    def usage(self, node: fx.Node, sizes: Sizes, layouts: list[Layout] | None = None) -> Usage:
        """`layouts` come from generated code, which has shown that the op is a library call."""
        if is_higher_order(node.target) and is_operator(node.args[0]):
            return self.usage(_unwrapped(node), sizes, layouts) if "rng" in op_name(node.target) else Usage(0)
        if is_higher_order(node.target):
            return Usage(max((_body_bytes(body, sizes) for body in _bodies(node)), default=0))
        if self.inductor and layouts is None and not work.calls_a_library(node):
            return Usage(0)
        if self.run_ops and self._may_run(node):
            growth = max(sizes.span_bytes(t) / max(self.hints.span_bytes(t), 1) for t in _tensors(node))
            if growth <= MOST_GROWTH and (usage := self._measure(node, sizes, layouts)):
                return usage
            if usage := self._measure(node, self.hints, None):
                return Usage(int(usage.workspace * growth))
        return Usage(estimate(node, sizes))

    def _may_run(self, node: fx.Node) -> bool:
        name, tensors = op_name(node.target), _tensors(node)
        if not tensors or written_arguments(node) or any(t.layout is not torch.strided for t in tensors):
            return False
        if all(tensor.device.type == "cpu" for tensor in tensors):
            return (namespace(node) in ("aten", "prims") and not node.is_impure(False)) or name in self.pure
        return tensors[0].is_cuda and (name in HARMLESS or (namespace(node) == "aten" and work.is_attention(node)))

    def _measure(self, node: fx.Node, sizes: Sizes, layouts: list[Layout] | None) -> Usage | None:
        remaining = list(layouts or ())

        def describe(argument: fx.Node) -> Any:
            value = val(argument)
            if not isinstance(value, torch.Tensor):
                return sizes(value) if isinstance(value, torch.SymInt) else 1.0 if isinstance(value, Symbolic) else None
            shape, stride = sizes.shape(value), tuple(map(sizes, value.stride()))
            if remaining and remaining[0][0] == shape and len(remaining[0][1]) == len(shape):
                stride = remaining.pop(0)[1]
            elif self.inductor and op_name(node.target) in work.CONVOLUTIONS and value.is_cpu and len(shape) == 4:
                stride = (shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1])  # channels last
            return Scratch(shape, stride, value.dtype, value.device)

        args, kwargs = fx.map_arg(node.args, describe), fx.map_arg(node.kwargs, describe)
        return _measured(node.target, _Call(args, kwargs), _tensors(node)[0].device, torch.get_num_threads())


class _Call:
    """Arguments that are equal when they read the same."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.args, self.kwargs, self.text = args, kwargs, repr((args, kwargs))

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self.text == other.text


def _real(argument: Any) -> Any:
    if isinstance(argument, Scratch):
        return argument.make()
    return [_real(item) for item in argument] if isinstance(argument, list | tuple) else argument


@lru_cache(maxsize=8192)
def _measured(op: Any, call: _Call, device: torch.device, threads: int) -> Usage | None:
    """`threads` is in the key because CPU kernels have scratch space for each."""

    def prepare() -> Callable[[], Any]:
        args, kwargs = _real(call.args), {name: _real(value) for name, value in call.kwargs.items()}
        return lambda: op(*args, **kwargs)

    try:
        peak, results = allocated_by(prepare, device)
    except (RuntimeError, IndexError, ValueError, TypeError):  # zeros are not valid input for every op
        return None
    return Usage(max(peak - sum(results), 0), tuple(results))


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = tree_leaves([val(other) for other in (node, *node.all_input_nodes)])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _unwrapped(node: fx.Node) -> fx.Node:
    """The random op inside a call that saves or replays its generator's state."""
    args = node.args[1:] if is_operator(node.args[1]) else node.args
    inner = fx.Graph().call_function(args[0])  # type: ignore[arg-type]
    inner._args, inner._kwargs, inner.meta = args[1:], node.kwargs, node.meta  # without becoming a user of its inputs
    return inner


def estimate(node: fx.Node, sizes: Sizes) -> int:
    """From how the libraries work, for when an op cannot be run."""
    name = op_name(node.target)
    inputs = [val(other) for other in node.all_input_nodes if is_tensor(other)]
    if name in work.CONVOLUTIONS:
        # Weights are repacked; a backward also repacks their gradient, and a GPU may transpose an activation.
        weight = sizes.span_bytes(inputs[2 if "backward" in name else 1])
        return weight * (2 if "backward" in name else 1) + (0 if inputs[0].is_cpu else sizes.span_bytes(inputs[0]))
    if work.is_attention(node) and "backward" in name:
        if not inputs[0].is_cpu:
            return sizes.elements(inputs[0]) * 4  # an fp32 accumulator for the query's gradient
        # The CPU kernel wants the incoming gradient with its heads innermost.
        return 0 if inputs[0].ndim != 4 or inputs[0].transpose(1, 2).is_contiguous() else sizes.span_bytes(inputs[0])
    if node.meta.get("unbacked_bindings") or name in ("aten.sort", "aten.multinomial"):
        return sum(map(sizes.span_bytes, _tensors(node)))
    return 0


def _bodies(node: fx.Node) -> list[fx.GraphModule]:
    owner = node.graph.owning_module
    bodies = [getattr(owner, str(n.target), None) for n in node.all_input_nodes if n.op == "get_attr"]
    return [body for body in bodies if isinstance(body, fx.GraphModule) and "flex" not in op_name(node.target)]


def _body_bytes(body: fx.GraphModule, sizes: Sizes) -> int:
    """An upper bound: every value of a subgraph at once, but for those that it returns."""
    made = [n for n in body.graph.nodes if n.op == "call_function" and not viewed(n) and not is_getitem(n)]
    inner = [value for n in made if all(u.op != "output" for u in n.users) for value in tree_leaves(val(n))]
    return sum(sizes.span_bytes(value) for value in inner if isinstance(value, torch.Tensor))
