"""Calls an op on made-up tensors, so that its workspace can be measured, and says which ops that is safe for."""

import mmap
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from remat.adapter.ops import (
    argument_names,
    has_tag,
    named_arguments,
    negated_view,
    op_name,
    tree_leaves,
    written_arguments,
)
from remat.passes.cost import work
from remat.passes.cost.scatters import adds_at_indices
from remat.passes.fx.libraries import DEQUANTIZATIONS, PURE_OPS, is_known_pure
from remat.passes.fx.nodes import namespace, op_names, tensors_of
from remat.runtime.embedding import ADD_ROWS

# On a GPU, a kernel that rejects its input ruins the process's context. Ops with these words in their names reject
# zeros.
REJECTING_ZEROS = ("assert", "multinomial")
# The threads of these ops would all add at the one place that a grid of zeros points to. They have no workspace.
SAMPLING_BACKWARDS = op_names("grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward")
POINTWISE_IN_STEPS = op_names("ldexp pow")  # Any other pointwise op is one kernel on a GPU, which casts as it reads.
ATTENTION = "aten._scaled_dot_product_"
QUANTIZED = ("bitsandbytes.", "torchao.")  # The integers that these libraries' ops take are packed numbers.
SEEDS = ("philox_seed", "philox_offset")
# All zeros are valid for the integer arguments with these names. Kernels trust offsets, lengths, pivots and seeds.
PLAIN_DATA = {"self", "input", "other", "a", "b", "mat2", "tensors", "src", "source", "value", "values", "exponent"}
PLAIN_DATA |= {"min", "max", "index", "indices", "target", "elements", "test_elements", "boundaries", "sorted_sequence"}
# What these ops allocate depends on their numbers: on how many differ, on a matrix's norm, or on its being singular.
COMPARING, ON_MATRICES = ("unique", "isin"), ("linalg", "cholesky")
VALUE_DEPENDENT = (*COMPARING, *ON_MATRICES, "multinomial")
# A made-up matrix's diagonal is multiplied by this and by its size, since `matrix_exp` takes its longest path only for
# a large norm.
DIAGONAL = 64


def takes_structured_integers(node: fx.Node) -> bool:
    """Return whether an op takes integers such as offsets or lengths, for which zeros could crash its kernel."""
    if op_name(node.target).startswith(QUANTIZED) and op_name(node.target) in PURE_OPS:
        return False
    trusted = PLAIN_DATA.union(SEEDS) if op_name(node.target).startswith(ATTENTION) else PLAIN_DATA
    others = [argument for name, argument in named_arguments(node).items() if name not in trusted]
    tensors = (tensor for other in tree_leaves(others) if isinstance(other, fx.Node) for tensor in tensors_of(other))
    return any(not (t.is_floating_point() or t.is_complex() or t.dtype is torch.bool) for t in tensors)


def may_run(node: fx.Node, tensors: list[torch.Tensor], pure: Collection[str]) -> bool:
    name = op_name(node.target)
    if not tensors or written_arguments(node) or any(tensor.layout is not torch.strided for tensor in tensors):
        return False
    if takes_structured_integers(node) or node.target is ADD_ROWS:
        return False
    is_torchs = namespace(node) in ("aten", "prims") and not node.is_impure(False)
    if all(tensor.is_cpu for tensor in tensors):
        return is_torchs or name in pure or is_known_pure(node)
    if not tensors[0].is_cuda:
        return False
    if name in DEQUANTIZATIONS or name.startswith(ATTENTION):
        return True
    inputs = [tensor for other in node.all_input_nodes for tensor in tensors_of(other)]
    takes_indices = not all(tensor.is_floating_point() or tensor.dtype is torch.bool for tensor in inputs)
    if takes_indices and (not is_torchs or any(statically_known_true(t.numel() == 0) for t in inputs)):
        return False  # Even 0 may then be an invalid index.
    return _is_worth_running_on_a_gpu(node) if is_torchs else name in pure


def _is_worth_running_on_a_gpu(node: fx.Node) -> bool:
    """Return whether one of torch's ops is safe to run on a GPU's zeros, and may have a workspace there.

    Matrix products need no measuring, since cuBLAS has one workspace for all its calls.
    """
    name = op_name(node.target)
    if any(word in name for word in REJECTING_ZEROS) or name in SAMPLING_BACKWARDS or adds_at_indices(node):
        return False
    is_one_kernel = has_tag(node.target, torch.Tag.pointwise) and name not in POINTWISE_IN_STEPS
    return not (is_one_kernel or name in work.MATMULS or node.meta.get("unbacked_bindings"))


class Contents(Enum):
    """What a made-up tensor is filled with."""

    ZEROS = auto()
    # The numbers are distinct, or a mask is all true. Floats are in (0, 1), in case one is used as an index.
    VARIED = auto()
    MATRIX = auto()  # The numbers are varied and the diagonal is large, so that it can be inverted and factored.


def depends_on_values(node: fx.Node, pure: Collection[str]) -> bool:
    """Return whether an op may need less memory for zeros than for other numbers, as any custom op may."""
    name = op_name(node.target)
    return name in pure or (namespace(node) == "aten" and any(word in name for word in VALUE_DEPENDENT))


def varied_contents(node: fx.Node, argument: torch.Tensor) -> Contents:
    """Return the contents, other than zeros where that is safe, to give one argument of an op.

    Integers stay zero since they may be indices, except for the ops that only compare them.
    """
    name = op_name(node.target) if namespace(node) == "aten" else ""
    if argument.is_floating_point() or argument.is_complex():
        return Contents.MATRIX if any(word in name for word in ON_MATRICES) else Contents.VARIED
    is_safe = argument.dtype is torch.bool or any(word in name for word in COMPARING)
    return Contents.VARIED if is_safe else Contents.ZEROS


class Scratch(NamedTuple):
    """The description of a made-up tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    contents: Contents = Contents.ZEROS
    is_conj: bool = False  # Most kernels copy a tensor that is lazily conjugated or negated.
    is_neg: bool = False

    @property
    def span_bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride))
        return max(last + 1, 1) * self.dtype.itemsize


class ScratchCall:
    """An op with a `Scratch` for each tensor. Calls that print alike are equal, so a result can be cached."""

    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        self.op, self.args, self.kwargs, self.text = op, args, kwargs, repr((op, args, kwargs))

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScratchCall) and self.text == other.text

    def prepare(self, result_strides: list[tuple[int, ...]]) -> Callable[[], Any]:
        """Make the arguments, and return a function that calls the op and fills `result_strides`.

        On a CPU, zeros that are only read take no memory. On a GPU, all arguments of zeros are views of one buffer.
        """
        scratches, shared = _scratches([*self.args, *self.kwargs.values()]), None
        if on_gpu := [scratch for scratch in scratches if scratch.device.type != "cpu"]:
            # complex128 is the widest dtype, so the bytes can be viewed as any other.
            words = -(-max(scratch.span_bytes for scratch in on_gpu) // torch.complex128.itemsize)
            shared = torch.zeros(words, dtype=torch.complex128, device=on_gpu[0].device).view(torch.uint8)
        args, kwargs = _real(self.args, shared), {name: _real(value, shared) for name, value in self.kwargs.items()}
        if SEEDS[0] in (names := argument_names(self.op)):
            args, kwargs = [], _with_real_seeds(self.op, dict(zip(names, args)) | kwargs)

        def run() -> Any:
            result = self.op(*args, **kwargs)
            result_strides[:] = [leaf.stride() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            return result

        return run


def _real(argument: Any, shared: Any) -> Any:
    """Return an argument with a real tensor in place of each `Scratch`.

    As a closure this would refer to itself, and keep `shared` on the GPU until garbage is next collected.
    """
    if not isinstance(argument, Scratch):
        return [_real(each, shared) for each in argument] if isinstance(argument, list | tuple) else argument
    if argument.contents is not Contents.ZEROS:
        tensor = _varied(argument)
    else:
        zeros = _untouched_zeros(argument.span_bytes) if argument.device.type == "cpu" else shared
        tensor = zeros.view(argument.dtype).as_strided(argument.shape, argument.stride)
    tensor = tensor.conj() if argument.is_conj else tensor
    return negated_view(tensor) if argument.is_neg else tensor


def _untouched_zeros(size: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)


def _varied(scratch: Scratch) -> torch.Tensor:
    tensor = torch.empty(scratch.span_bytes // scratch.dtype.itemsize, dtype=scratch.dtype, device=scratch.device)
    if scratch.dtype is torch.bool:
        return tensor.fill_(True).as_strided(scratch.shape, scratch.stride)
    if not (scratch.dtype.is_floating_point or scratch.dtype.is_complex):
        return torch.arange(len(tensor), out=tensor).as_strided(scratch.shape, scratch.stride)
    tensor = torch.linspace(0.25, 0.75, len(tensor), out=tensor).as_strided(scratch.shape, scratch.stride)
    if scratch.contents is Contents.MATRIX and tensor.ndim > 1 and all(scratch.stride):
        tensor.diagonal(0, -2, -1).mul_(DIAGONAL * tensor.shape[-1])
    return tensor


def _scratches(arguments: Any) -> Iterator[Scratch]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from [argument] if isinstance(argument, Scratch) else _scratches(argument)


def _with_real_seeds(backward: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of attention's backward, with seeds from a real run of its forward.

    Only a real forward shows on which device the backward reads them. Its fake results do not.
    """
    forward = getattr(torch.ops.aten, op_name(backward).removeprefix("aten.").removesuffix("_backward")).default
    known = given | {"compute_log_sumexp": True}
    results = forward(**{name: known[name] for name in argument_names(forward) if name in known})
    integers = [result for result in results if isinstance(result, torch.Tensor) and not result.is_floating_point()]
    return given | dict(zip(SEEDS, integers[-2:]))
