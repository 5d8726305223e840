"""Custom ops that count their runs, draw random numbers or write to their arguments."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.effects import EffectType

RUNS: Counter[str] = Counter()


def _counting_copy(name):
    @torch.library.custom_op(f"exact::{name}", mutates_args=())
    def op(x: Tensor) -> Tensor:
        # remat may also run a pure op on zeros to measure its workspace, which must not count.
        RUNS[name] += bool(x.any())
        return x.clone()

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda context, gradient: gradient)
    return op


def _noise(name, *tags):
    @torch.library.custom_op(f"exact::{name}", mutates_args=(), tags=tags)
    def op(x: Tensor) -> Tensor:
        return 1.5 - torch.rand_like(x)

    op.register_fake(torch.empty_like)
    return op


counting_copy = _counting_copy("counting_copy")
effectful_copy = _counting_copy("effectful_copy")
effectful_copy.register_effect(EffectType.ORDERED)
declared_noise = _noise("declared_noise", torch.Tag.nondeterministic_seeded)
secret_noise = _noise("secret_noise")


@torch.library.custom_op("exact::accumulate_sine_", mutates_args=["total"])
def accumulate_sine_(total: Tensor, x: Tensor) -> None:
    total += x.sin()


@torch.library.custom_op("exact::jittery_copy", mutates_args=())
def jittery_copy(x: Tensor) -> Tensor:
    """Imitate a kernel whose last bits differ from run to run."""
    RUNS["jittery_copy"] += 1
    columns = torch.arange(x.shape[-1]) + RUNS["jittery_copy"]
    return x * (1 + (columns * 2.4).sin() * 2**-20)


jittery_copy.register_fake(torch.empty_like)
jittery_copy.register_autograd(lambda context, gradient: gradient)


def swiglu_forward(x, gate_weight, up_weight):
    gate, up = x @ gate_weight, x @ up_weight
    return F.silu(gate) * up, gate, up


def swiglu_backward(gradient, x, gate_weight, up_weight, gate, up):
    to_gate, to_up = torch.ops.aten.silu_backward(gradient * up, gate), gradient * F.silu(gate)
    return to_gate @ gate_weight.T + to_up @ up_weight.T, x.T @ to_gate, x.T @ to_up


@torch.library.custom_op("exact::swiglu", mutates_args=())
def swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    RUNS["swiglu"] += bool(x.any())
    return swiglu_forward(x, gate_weight, up_weight)


swiglu.register_fake(swiglu_forward)
swiglu.register_autograd(
    lambda context, gradient, *_: swiglu_backward(gradient, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output[1:]),
)
torch.library.register_autocast("exact::swiglu", "cpu", torch.bfloat16)
