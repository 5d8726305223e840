"""Measures what a step really takes: its peak memory, its FLOPs and its time."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.autograd.profiler import profile

from remat.adapter.profiling import Allocation, cpu_allocations, outermost_calls
from remat.plan.cost import flops
from remat.plan.cost.flops import Shape


@dataclass(frozen=True)
class Measurement:
    """What one run of a step took."""

    peak_bytes: int
    """The most tensor memory allocated at once, on top of what was live at the start."""
    flops: int
    """The FLOPs of matrix products, convolutions and attention, forward and backward."""
    seconds: float
    """Wall time, which includes the profiler's few microseconds for each op."""


def measure(step: Callable[[], object]) -> Measurement:
    """Run `step` once, and return its real peak memory, FLOPs and time.

    The peak is that of the CUDA device if the step allocates on one (whose peak statistics are reset), and otherwise
    that of the CPU. Warm up a step that is compiled or uses DTensors, and unset its gradients first. FLOPs are those
    of PyTorch's own kernels, which Inductor calls too; they miss matrix products that it generates under max-autotune,
    and CUDA graph replays.
    """
    cuda_bytes_before = _restart_cuda_peaks()
    with profile(record_shapes=True, profile_memory=True) as profiler:
        start = time.perf_counter()
        step()
        _wait_for_cuda()
        seconds = time.perf_counter() - start
    peak_bytes = _cuda_peak(cuda_bytes_before) or _cpu_peak(cpu_allocations(profiler))
    total_flops = sum(_FLOPS[call.name](*call.arguments) for call in outermost_calls(profiler, _FLOPS))
    return Measurement(peak_bytes, total_flops, seconds)


def _cpu_peak(allocations: Iterable[Allocation]) -> int:
    # A free counts only if the step made the block: the profiler also reports those of blocks from earlier profiles.
    live: dict[int, int] = {}
    total = peak = 0
    for _, address, nbytes in allocations:
        total -= live.pop(address, 0)
        if nbytes > 0:
            live[address] = nbytes
            total += nbytes
            peak = max(peak, total)
    return peak


def cuda_devices() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def _wait_for_cuda() -> None:
    for device in cuda_devices():
        if torch.cuda.memory_reserved(device):  # Waiting for an unused device would make a context on it.
            torch.cuda.synchronize(device)


def _restart_cuda_peaks() -> dict[int, int]:
    _wait_for_cuda()
    for device in cuda_devices():
        torch.cuda.reset_peak_memory_stats(device)
    return {device: torch.cuda.memory_allocated(device) for device in cuda_devices()}


def _cuda_peak(bytes_before: dict[int, int]) -> int:
    rises = (torch.cuda.max_memory_allocated(device) - bytes_before.get(device, 0) for device in cuda_devices())
    return max(rises, default=0)


# The functions below take an op's arguments as the profiler records them: a tensor is given as its shape.


def _product(left: Shape, right: Shape, *_: object) -> int:
    return flops.matmul(left, right)


def _biased_product(_bias: Shape, left: Shape, right: Shape, *_: object) -> int:
    return flops.matmul(left, right)


def _grouped_product(left: Shape, right: Shape, *_: object) -> int:
    return flops.grouped_matmul(left, right)


def _convolution(
    image: Shape,
    weight: Shape,
    _bias: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    *_: object,
) -> int:
    positions = () if transposed else _output_size(image[2:], weight[2:], stride, padding, dilation)
    return flops.convolution(image, weight, (image[0], weight[0], *positions), transposed)


def _output_size(size: Shape, kernel: Shape, *settings: Shape) -> Shape:
    # A setting with one value applies to every dimension.
    per_dimension = (list(setting) * (len(size) // len(setting)) for setting in settings)
    return [
        (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for length, taps, stride, padding, dilation in zip(size, kernel, *per_dimension)
    ]


def _convolution_backward(gradient: Shape, image: Shape, weight: Shape, *settings: Sequence[bool]) -> int:
    _bias, _stride, _padding, _dilation, transposed, _output_padding, _groups, wanted, *_ = settings
    return flops.convolution_backward(image, weight, gradient, bool(transposed), wanted)


def _attention(query: Shape, key: Shape, value: Shape, *_: object) -> int:
    return flops.attention(query, key, value)


def _attention_backward(_gradient: Shape, query: Shape, key: Shape, value: Shape, *_: object) -> int:
    return flops.attention_backward(query, key, value)


_ATTENTION_KERNELS = [
    f"aten::_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]
_FLOPS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::mv", "aten::dot", "aten::_int_mm", "aten::_scaled_mm"], _product),
    **dict.fromkeys(
        ["aten::addmm", "aten::addmm_", "aten::addmv", "aten::addbmm", "aten::baddbmm", "aten::baddbmm_"],
        _biased_product,
    ),
    "aten::_grouped_mm": _grouped_product,
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **dict.fromkeys(_ATTENTION_KERNELS, _attention),
    **{f"{kernel}_backward": _attention_backward for kernel in _ATTENTION_KERNELS},
}
