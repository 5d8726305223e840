"""Triton kernels in autograd Functions, written as libraries of fused layers write them."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gate_forward(gate, up, out, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    g = tl.load(gate + at)
    tl.store(out + at, g * tl.sigmoid(g) * tl.load(up + at))


@triton.jit
def _gate_backward(incoming, gate, up, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    d, g, u = tl.load(incoming + at), tl.load(gate + at), tl.load(up + at)
    s = tl.sigmoid(g)
    tl.store(gate + at, d * u * (s + g * s * (1 - s)))
    tl.store(up + at, d * g * s)


class Gate(torch.autograd.Function):
    """SwiGLU, whose backward writes the gradients over what it saved."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        _gate_forward[(len(gate),)](gate, up, out := torch.empty_like(gate), gate.shape[1])
        return out

    @staticmethod
    def backward(ctx, incoming):
        gate, up = ctx.saved_tensors
        _gate_backward[(len(gate),)](incoming.contiguous(), gate, up, gate.shape[1])
        return gate, up


@triton.jit
def _norm_forward(x, out, scales, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(x + at)
    scale = 1 / tl.sqrt(tl.sum(row * row, 0) / width + 1e-6)
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + at, row * scale)


class Norm(torch.autograd.Function):
    """RMS norm, with two results."""

    @staticmethod
    def forward(ctx, x):
        out, scales = torch.empty_like(x), x.new_empty(len(x), 1)
        _norm_forward[(len(x),)](x, out, scales, x.shape[1])
        ctx.save_for_backward(out, scales)
        return out

    @staticmethod
    def backward(ctx, incoming):
        out, scales = ctx.saved_tensors
        return scales * (incoming - out * (incoming * out).mean(1, keepdim=True))


@triton.jit
def _double(x, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    tl.store(x + at, 2 * tl.load(x + at))


class DoubleInPlace(torch.autograd.Function):
    """A kernel that writes to its input without saying so, as fused rotary embeddings do."""

    @staticmethod
    def forward(ctx, x):
        _double[(len(x),)](x, x.shape[1])
        return x.view_as(x)

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming


@triton.jit
def _add_rows(x, total, width: tl.constexpr):
    columns = tl.arange(0, width)
    tl.atomic_add(total + columns, tl.load(x + tl.program_id(0) * width + columns))


class AtomicSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.rows = len(x)
        _add_rows[(len(x),)](x, total := x.new_zeros(x.shape[1]), x.shape[1])
        return total

    @staticmethod
    def backward(ctx, incoming):
        return incoming.expand(ctx.rows, -1)


@torch.library.triton_op("exact::gate", mutates_args=())
def gate_op(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(gate)
    torch.library.wrap_triton(_gate_forward)[(gate.shape[0],)](gate, up, out, gate.shape[1])
    return out
