"""At long lengths, no card holds attention's whole mask, whichever kernel torch chooses on it."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import remat
from tests.gpu.observing import attention_calls, profile_of_the_card
from tests.gpu.support import peak_of
from tests.nullgpu.support import MIB, backward_of, compiled, decoder, empty

pytestmark = [pytest.mark.gpu, pytest.mark.cuda_build]
both_compilers = pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])

MASKS = {
    "causal": lambda rows, columns, padding: columns <= rows,
    "padded": lambda rows, columns, padding: (rows >= 0) & padding,
    "causal and padded": lambda rows, columns, padding: (columns <= rows) & padding,
    "window": lambda rows, columns, padding: (columns <= rows) & (columns > rows - 512) & padding,
}


def attention(name, dropout=0.0):
    def loss(query, key, value, padding):
        positions = torch.arange(query.size(1), device="cuda")
        mask = MASKS[name](positions[None, None, :, None], positions[None, None, None], padding[:, None, None])
        heads = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(*heads, mask, dropout).transpose(1, 2).flatten(2).tanh().sum()

    return loss


def inputs_of(length):
    return [*(empty(2, length, 4, 64) for _ in range(3)), torch.ones(2, length, dtype=torch.bool, device="cuda")]


def kernel_for(name):
    """Return the kernel that a call should get. With no bias left, or only one row of it, that is torch's choice."""
    query = empty(2, 4, 64, 64)
    row = torch.ones(2, 1, 1, 64, dtype=torch.bool, device="cuda") if name == "padded" else None
    (call,) = attention_calls(lambda: F.scaled_dot_product_attention(query, query, query, row))
    return "efficient" if name == "causal and padded" else call.kernel


@both_compilers
@pytest.mark.parametrize("name", ["causal", "padded", "causal and padded"])
def test_a_simple_mask_becomes_at_most_a_row_on_a_kernel_that_takes_it(name, compiler):
    length = 8191
    step = backward_of(compiled(attention(name), compiler, budget="8GiB"), *inputs_of(length))
    assert peak_of(step) <= remat.report().peak_bytes < length * length * 2
    (call,) = attention_calls(step)
    assert call == (kernel_for(name), length, "causal" in name, "padded" in name)


@pytest.mark.slow
def test_under_inductor_a_call_with_dropout_loses_its_mask_too():
    step = backward_of(compiled(attention("causal and padded", 0.125), budget="8GiB"), *inputs_of(8192))
    assert peak_of(step) <= remat.report().peak_bytes < 8192 * 8192 * 2
    assert attention_calls(step) == [("efficient", 8192, True, True)]


@both_compilers
@pytest.mark.parametrize("length", [12288, 12001])
def test_any_other_mask_is_made_in_strips(length, compiler):
    step = backward_of(compiled(attention("window"), compiler, budget="300MiB"), *inputs_of(length))
    assert peak_of(step) <= 300 * MIB
    assert max(call.queries for call in attention_calls(step)) < length


def test_one_graph_serves_a_declared_range_of_lengths():
    run = compiled(attention("causal and padded"), budget="300MiB")
    for length, stance in (
        (12001, "default"),
        (12001, "default"),
        (12288, "fail_on_recompile"),
        (1030, "fail_on_recompile"),
    ):
        inputs = inputs_of(length)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 1, min=1024, max=12288)
        with torch.compiler.set_stance(stance):
            assert peak_of(backward_of(run, *inputs)) <= 300 * MIB


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, attention_mask=ids, labels=ids).loss


def tokens():
    return torch.ones(2, 16384, dtype=torch.long, device="cuda")


def test_a_padded_llama_gets_the_kernel_and_the_peak_that_an_analysis_predicts():
    model, options = Loss(decoder()), {"budget": "min", "compiler": "eager"}
    step = backward_of(compiled(model, **options), tokens())
    assert peak_of(step) <= remat.report().peak_bytes < 512 * MIB  # The mask alone would take 1 GiB.
    assert remat.report().extra_flops > 0
    assert set(attention_calls(step)) == {("efficient", 16384, True, True)}
    live, predicted = remat.report(), remat.analyze(model, tokens(), device=profile_of_the_card(), **options)
    assert "aten._scaled_dot_product_efficient_attention" in {op.target for op in predicted.graphs[0].graph.ops}
    assert predicted.peak_bytes == pytest.approx(live.peak_bytes, rel=0.1)


@both_compilers
def test_a_padded_model_with_a_sliding_window_runs_in_strips(compiler):
    model = Loss(decoder(transformers.MistralConfig, sliding_window=1024))
    step = backward_of(compiled(model, compiler, budget="min"), tokens())
    assert peak_of(step) <= remat.report().peak_bytes < 1024 * MIB
    assert max(call.queries for call in attention_calls(step)) < 16384
