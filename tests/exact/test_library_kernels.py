"""Quantized weights and well-known kernels are recomputed without `pure`, wherever that gives the same result."""

import importlib.util
from functools import cache

import bitsandbytes as bnb
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

import remat
from bench.workloads.models import WORKLOADS
from remat.plan.graph import Action
from tests.exact.checks import (
    assert_close,
    assert_identical,
    both_compilers,
    ignore_overruled,
    instructions_of,
    recomputing_all,
    step,
)
from tests.support import WithLoss, compiled, recomputed_ops

WIDTH = 64


def four_bits(inner=WIDTH, outer=WIDTH, nested=False):
    return bnb.nn.Linear4bit(inner, outer, quant_type="nf4", compress_statistics=nested).to("cpu")


def eight_bits():
    layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to("cpu")
    layer(torch.ones(1, WIDTH))  # The layer's first call moves its scales.
    return layer


def torchao_int8():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


class TorchaoNF4(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH) / 8, 64, 16), requires_grad=False)

    def forward(self, x):
        return linear_nf4(x, self.weight)


LAYERS = {
    "nf4": four_bits,
    "nf4 with quantized scales": lambda: four_bits(nested=True),
    "int8": eight_bits,
    "torchao int8": torchao_int8,
    "torchao nf4": TorchaoNF4,
}


def tower(make, depth=2):
    return WithLoss(nn.Sequential(*(part for _ in range(depth) for part in (make(), nn.Tanh())))).requires_grad_(False)


@both_compilers
@pytest.mark.filterwarnings("error:The .* is overruled")
@pytest.mark.parametrize("kind", LAYERS)
def test_a_quantized_layer_is_recomputed_from_its_weights_as_they_are(kind, compiler):
    model, x = tower(LAYERS[kind]), torch.randn(32, WIDTH, requires_grad=True)
    expected = step(model, x)
    assert_close(step(recomputing_all(model, compiler), x), expected)
    assert sum("mm" in op for op in recomputed_ops()) == 2
    biases = sum(name.endswith("bias") for name, _ in model.named_parameters())
    # Only `x` and the biases are copied, and no weight or scale.
    assert len(instructions_of(Action.COPY)) == 1 + biases
    assert "not counted" not in str(remat.report())


def test_a_4_bit_block_is_priced_and_tiled_like_any_other():
    blocks = [nn.Sequential(four_bits(WIDTH, 1024), nn.SiLU(), four_bits(1024, WIDTH), nn.Tanh()) for _ in range(2)]
    model, x = WithLoss(nn.Sequential(*blocks)).requires_grad_(False), torch.randn(512, WIDTH, requires_grad=True)
    expected, plain = step(model, x), remat.measure(lambda: model(x).backward())
    run = compiled(model, budget="min")
    assert_close(step(run, x), expected)
    x.grad = None
    measured, report = remat.measure(lambda: run(x).backward()), remat.report()
    assert report.graphs[0].tiles and measured.peak_bytes <= report.peak_bytes < plain.peak_bytes / 3
    assert report.extra_flops == pytest.approx(measured.flops / plain.flops - 1) and report.extra_flops > 0


@pytest.mark.filterwarnings("error:The pure op")
def test_a_known_op_may_still_be_named_in_pure():
    step(recomputing_all(tower(four_bits), pure="bitsandbytes::gemm_4bit"), torch.randn(8, WIDTH, requires_grad=True))
    assert "bitsandbytes.dequantize_4bit" in recomputed_ops()


def test_an_edit_of_the_scales_before_the_backward_is_an_error():
    model, x = tower(four_bits), torch.randn(32, WIDTH, requires_grad=True)
    loss = recomputing_all(model)(x)
    model.body[0].weight.quant_state.absmax.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_decoding_keeps_the_fused_4_bit_product():
    model, x = tower(four_bits), torch.randn(1, WIDTH)
    with torch.no_grad():
        run = compiled(model)
        assert_identical(run(x), model(x))
        with torch.profiler.profile() as profile:
            run(x)
    assert "bitsandbytes::gemm_4bit" in {event.name for event in profile.events()}


@cache
def flash_attention():
    """Return a stand-in for flash-attn, which needs a GPU to build.

    Its ops have the library's names, its first arguments and its undeclared dropout.
    """
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("the real library has these names")

    def attend(q, k, v):
        return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2).contiguous()

    inputs = "Tensor q, Tensor k, Tensor v"
    written = "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv"

    @torch.library.custom_op(
        "flash_attn::_flash_attn_forward", mutates_args=(), schema=f"({inputs}, float dropout_p) -> Tensor"
    )
    def forward(q, k, v, dropout_p):
        return F.dropout(attend(q, k, v), dropout_p)

    @torch.library.custom_op(
        "flash_attn::_flash_attn_backward",
        mutates_args=("dq", "dk", "dv"),
        schema=f"(Tensor dout, {inputs}, Tensor out, {written}, float dropout_p) -> ()",
    )
    def backward(dout, q, k, v, out, dq, dk, dv, dropout_p):
        # This is no true gradient, but it reads all that one does.
        for gradient, other in zip((dq, dk, dv), (k, v, q)):
            gradient.copy_(dout * out * other)

    forward.register_fake(lambda q, k, v, dropout_p: q.new_empty(q.shape))

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, dropout):
            out, ctx.dropout = forward(q, k, v, dropout), dropout
            ctx.save_for_backward(q, k, v, out)
            return out

        @staticmethod
        def backward(ctx, dout):
            gradients = [torch.empty_like(tensor) for tensor in ctx.saved_tensors[:3]]
            backward(dout, *ctx.saved_tensors, *gradients, ctx.dropout)
            return *gradients, None

    return Attention.apply


@ignore_overruled
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_flash_attention_is_recomputed_unless_it_has_dropout(dropout):
    attention, x = flash_attention(), torch.randn(2, 16, 2, 8, requires_grad=True)

    def model(x):
        return attention(x.sin(), x.cos(), x.tanh(), dropout).sin().sum()

    expected, run = step(model, x), recomputing_all(model)
    assert_identical(step(run, x), expected)
    assert "aten.sin" in recomputed_ops()
    assert ("flash_attn._flash_attn_forward" in recomputed_ops()) == (not dropout)
    # The forward has 2 products, and the backward has 5.
    assert remat.report().graphs[0].flops == (2 + 5) * 2 * x.numel() * x.size(1)


def test_the_experts_of_a_mixture_are_recomputed_at_their_real_cost():
    workload = WORKLOADS["moe"](small=True)
    plain = remat.measure(workload.step)
    expected = [weight.grad for weight in workload.model.parameters()]
    workload.model.compile(backend="remat", options={"compiler": "eager", "budget": "1GiB", "recompute": "*.experts"})
    workload.step()
    measured = remat.measure(workload.step)
    assert_close([weight.grad for weight in workload.model.parameters()], expected)
    assert "transformers.grouped_mm_fallback" in recomputed_ops()
    assert sum(graph.extra_flops for graph in remat.report().graphs) == pytest.approx(
        measured.flops - plain.flops, 0.01
    )
