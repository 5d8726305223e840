"""Tests which kernel attention gets: from torch, in an analysis, and once remat has simplified its mask."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import remat
from tests import emulator
from tests.gpu.observing import attention_calls, profile_of_the_card
from tests.gpu.support import error_in_norm

pytestmark = pytest.mark.gpu

NEWEST = torch.__version__ >= "2.14"
# Each entry says how a call differs from the plain one, and which kernel an H100 gives it.
CALLS = {
    "plain": ({}, "cudnn"),
    "causal": ({"is_causal": True}, "cudnn"),
    "causal with more keys": ({"is_causal": True, "keys": 96}, "cudnn"),
    "dropout": ({"dropout_p": 0.1}, "flash" if NEWEST else "cudnn"),
    "dropout in sixteenths": ({"dropout_p": 0.125}, "cudnn"),
    "mask": ({"mask": torch.bool}, "cudnn"),
    "trained bias": ({"mask": torch.bfloat16, "keys": 77}, "efficient"),
    "grouped": ({"heads": 2}, "cudnn"),
    "grouped with a mask": ({"heads": 2, "mask": torch.bool}, "cudnn"),
    "fp32": ({"dtype": torch.float32}, "efficient"),
    "fp32 and grouped": ({"dtype": torch.float32, "heads": 2}, "efficient" if NEWEST else "math"),
    "fp64": ({"dtype": torch.float64}, "math"),
    "odd width": ({"width": 36}, "flash"),
    "odd width with a mask": ({"width": 36, "mask": torch.bool}, "math"),
    "wide": ({"width": 208}, "flash" if NEWEST else "cudnn"),
    "widest": ({"width": 256}, "cudnn"),
    "too wide": ({"width": 320}, "efficient"),
}


def call_of(device, keys=64, heads=4, width=32, dtype=torch.bfloat16, mask=None, **options):
    def tensor(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)

    inputs = [tensor(2, 4, 64, width), tensor(2, heads, keys, width), tensor(2, heads, keys, width)]
    inputs += [tensor(2, 1, 64, keys, dtype=mask)] if mask else []
    return lambda *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=heads != 4, **options).sum(), inputs


@pytest.mark.without_values
@pytest.mark.parametrize("name", CALLS)
def test_an_analysis_names_the_kernel_that_torch_chooses(name):
    (changes, on_an_h100), profile = CALLS[name], profile_of_the_card()
    loss, inputs = call_of("cuda", **changes)
    kernels = {call.kernel for call in attention_calls(lambda: loss(*inputs))} or {"math"}
    assert profile != "h100" or kernels == {on_an_h100}
    if not emulator.state.installed:  # An analysis is the same on either stand-in.
        (graph,) = remat.analyze(*call_of("meta", **changes), device=profile, compiler="eager").graphs
        predicted = re.findall(r"dot_product_([a-z]+)_attention", " ".join(op.target for op in graph.graph.ops))
        assert (set(predicted) or {"math"}) == kernels


def masked(causal, padded, heads_first=False, dropout=0.0, grouped=False):
    def loss(query, key, value, padding):
        if not heads_first:
            query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        positions = torch.arange(query.size(2), device=query.device)
        rows, columns = positions[None, None, :, None], positions[None, None, None]
        mask = columns <= rows if causal else (rows >= 0) & (columns >= 0)
        mask = mask & padding[:, None, None] if padded else mask
        options = {"dropout_p": dropout, "enable_gqa": grouped}
        output = F.scaled_dot_product_attention(query.sin(), key.sin(), value.sin(), mask, **options)
        return (output if heads_first else output.transpose(1, 2)).flatten(2).float().sin().sum()

    return loss


def inputs_of(length, heads=4, heads_first=False):
    shapes = [(2, n, length, 16) if heads_first else (2, length, n, 16) for n in (4, heads, heads)]
    padding = torch.ones(2, length, dtype=torch.bool)
    padding[1, -5:] = False
    return [*(torch.randn(shape).to("cuda", torch.bfloat16).requires_grad_() for shape in shapes), padding.cuda()]


def gradients(run, inputs):
    torch.manual_seed(1)
    return torch.autograd.grad(run(*inputs), inputs[:3])


def compiled(loss, compiler="eager", **settings):
    return torch.compile(loss, backend="remat", options={"compiler": compiler, "recompute": "*"}, **settings)


MOVES = {
    "to the efficient kernel": (SDPBackend.CUDNN_ATTENTION, True, 4, "efficient"),
    "to it with grouped heads": (SDPBackend.CUDNN_ATTENTION, True, 2, "efficient"),
    "to flash": (SDPBackend.EFFICIENT_ATTENTION, False, 4, "flash"),
}


def preferring(kernel):
    if kernel == SDPBackend.EFFICIENT_ATTENTION:
        return sdpa_kernel([kernel, SDPBackend.FLASH_ATTENTION])
    everything = [kernel, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    return nullcontext() if emulator.state.installed else sdpa_kernel(everything, set_priority=True)


@pytest.mark.parametrize(
    ("compiler", "heads_first", "dynamic"),
    [("eager", False, False), ("eager", True, True), pytest.param("inductor", True, False, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("move", MOVES)
def test_a_call_that_moves_to_another_kernel_keeps_its_gradients(move, compiler, heads_first, dynamic):
    first, padded, heads, kernel = MOVES[move]
    loss = masked(True, padded, heads_first, grouped=heads != 4)
    run = compiled(loss, compiler, dynamic=dynamic)
    for length in (21, 27) if dynamic else (21,):
        inputs = inputs_of(length, heads, heads_first)
        with preferring(first):
            found, expected = gradients(run, inputs), gradients(loss, inputs)
            calls = attention_calls(lambda inputs=inputs: gradients(run, inputs))
        assert all(error_in_norm([one], [other]) < 2e-2 for one, other in zip(found, expected))
        assert [(call.kernel, call.is_causal) for call in calls] == [(kernel, True)] * 2  # It is recomputed.


def test_a_call_with_dropout_stays_on_its_kernel_where_it_has_to_draw_eagers_numbers():
    loss, inputs = masked(True, True, dropout=0.25), inputs_of(32)
    run = compiled(loss)
    with preferring(SDPBackend.CUDNN_ATTENTION):
        assert error_in_norm(gradients(run, inputs), gradients(loss, inputs)) < 2e-2
        assert [call.kernel for call in attention_calls(lambda: gradients(run, inputs))] == ["cudnn"] * 2


@pytest.mark.without_values
def test_a_kernel_that_is_turned_off_is_not_moved_to():
    run, inputs = compiled(masked(True, True)), inputs_of(32)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        gradients(run, inputs)
        assert {(call.kernel, call.is_causal) for call in attention_calls(lambda: gradients(run, inputs))} == {
            ("cudnn", False)
        }
