"""Tests what `remat.compile` traces, and that the results and the budget hold, block by block or whole."""

import copy
import gc
import inspect
import io
import weakref
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import remat
from bench.harness.stock import graphs_compiled
from remat.api.blocks.structure import structure_of
from tests.api.blocks.models import (
    Gpt,
    LanguageModel,
    calls,
    llama,
    lowest_peak_of_the_whole,
    padded,
    peak,
    step,
    tokens,
    train_beside_its_copy,
)
from tests.step.models import UNIT, WIDTH, Block
from tests.support import WithLoss, mlp, recomputed_ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning:remat")
ROOMY = "16GiB"
COMPILERS = ["eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_block_and_the_head_are_each_traced_once_for_all_lengths(lora, compiler):
    batches = [padded(length) for length in (24, 16, 40, 32)]  # 16 is also a head's size, and 32 is the width.
    assert train_beside_its_copy(llama(lora=lora), batches, compiler, budget=ROOMY) == [2, 0, 0, 0]
    assert sorted(calls().values()) == [1, 3] and calls()["LlamaDecoderLayer"] == 3


@pytest.mark.parametrize("compiler", COMPILERS)
def test_blocks_and_a_tiled_head_hold_a_tight_budget_from_the_first_step(compiler):
    model, batch, budget = LanguageModel(vocabulary=2048), tokens(), 36 * UNIT  # The logits take 64 units.
    train_beside_its_copy(model, [batch], compiler, budget=budget)
    assert remat.report().measured_peak_bytes <= budget
    step(model, batch)
    assert peak(model, batch) <= budget and calls()["Block"] == 6 and recomputed_ops()


def test_a_length_that_never_changes_is_planned_for_as_it_is():
    model, batch = LanguageModel(), tokens(132)
    train_beside_its_copy(model, [batch] * 2, budget=ROOMY)
    budget = int(1.02 * peak(model, batch))
    train_beside_its_copy(model, [batch] * 2, budget=budget)
    assert peak(model, batch) <= budget and calls()["Block"] == 6 and remat.report().extra_flops == 0


@pytest.mark.parametrize("options", [{"budget": "min"}, {"budget": ROOMY, "offload": "folder"}], ids=["min", "offload"])
def test_options_that_ask_for_the_last_byte_take_the_whole_graph(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train_beside_its_copy(LanguageModel(), [tokens()] * 2, **options) == [1, 0]
    assert calls() == {"LanguageModel": 1}


class Counting(LanguageModel):
    """A model that changes a buffer, an attribute and the generator before its first block."""

    def __init__(self):
        super().__init__(depth=12)
        self.norm, self.seen = nn.BatchNorm1d(128), []

    def forward(self, ids):
        self.seen.append(len(self.seen))
        return self.norm(torch.rand(2, 128)).square().mean() + super().forward(ids)


def test_a_budget_that_only_the_whole_graph_meets_holds_at_once_and_the_dropped_forward_leaves_no_trace():
    model, batch = Counting(), tokens()
    budget = lowest_peak_of_the_whole(model, batch)
    train_beside_its_copy(model, [batch], budget=budget)
    assert calls() == {"Counting": 1} and recomputed_ops() and model.seen == [0]
    assert remat.report().measured_peak_bytes <= budget and "compiled whole" in " ".join(remat.report().notes)


def test_a_forward_that_has_changed_its_arguments_is_not_run_again():
    class Popping(LanguageModel):
        def forward(self, batch):
            return super().forward(batch.pop("ids"))

    model, plain, batch = Popping(depth=12), LanguageModel(depth=12), tokens()
    plain.load_state_dict(model.state_dict())
    remat.compile(model, budget=(budget := lowest_peak_of_the_whole(plain, batch)), compiler="eager")
    with pytest.warns(UserWarning) as caught:
        torch.testing.assert_close(step(model, {"batch": dict(batch)}), step(plain, batch))
    assert any("From the next step on" in str(warning.message) for warning in caught)
    step(model, {"batch": dict(batch)})
    assert calls() == {"Popping": 1} and remat.report().measured_peak_bytes <= budget


def test_a_refusal_names_the_whole_graphs_lowest_peak_which_then_holds():
    model, batch = LanguageModel(depth=12), tokens()
    lowest = lowest_peak_of_the_whole(model, batch)
    with pytest.raises(remat.BudgetError) as refusal:
        step(remat.compile(model, budget=UNIT, compiler="eager"), batch)
    assert refusal.value.lowest_peak_bytes == lowest
    train_beside_its_copy(model, [batch] * 2, budget=lowest)
    assert peak(model, batch) <= lowest


def test_a_longer_batch_that_blocks_cannot_fit_takes_the_whole_graph_in_that_step():
    model, long = LanguageModel(depth=12), tokens(256)
    budget = lowest_peak_of_the_whole(model, long)
    train_beside_its_copy(model, [tokens(16)] * 2, budget=budget)
    assert calls()["Block"] == 12
    step(model, long)
    assert calls() == {"LanguageModel": 1} and remat.report().measured_peak_bytes <= budget


def test_a_share_that_blocks_cannot_meet_is_not_refused():
    model, batch = LanguageModel(depth=12), tokens()
    lowest = lowest_peak_of_the_whole(model, batch)
    step(remat.compile(twin := copy.deepcopy(model), budget=1.0, compiler="eager", tile=False), batch)
    share = 1.05 * lowest / remat.report().baseline_peak_bytes
    del twin
    with pytest.warns(UserWarning, match="From the next step on, the model is compiled whole"):
        train_beside_its_copy(model, [batch] * 3, budget=share)
    assert calls() == {"LanguageModel": 1} and peak(model, batch) <= remat.report().budget_bytes


@pytest.mark.parametrize(("budget", "graphs"), [(ROOMY, {"Block": 6}), (36 * UNIT, {"Gpt": 1})], ids=["roomy", "tight"])
def test_a_loop_that_shares_a_forward_with_its_head_is_compiled_whole_if_the_logits_matter(budget, graphs):
    train_beside_its_copy(Gpt(vocabulary=2048), [tokens()], budget=budget)
    assert calls() == graphs and remat.report().measured_peak_bytes <= remat.report().budget_bytes


def test_an_evaluation_whose_uncompiled_logits_would_not_fit_is_compiled_whole():
    model, batch = Gpt(vocabulary=2048), tokens()
    with torch.no_grad():
        expected = model(**batch)
        torch.testing.assert_close(remat.compile(model, budget=36 * UNIT, compiler="eager")(**batch), expected)
        assert remat.measure(lambda: model(**batch)).peak_bytes <= 36 * UNIT


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def flat():
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())))


@pytest.mark.parametrize("make", [encoder, lambda: mlp(6, WIDTH, nn.GELU), flat], ids=["encoder", "blocks", "flat"])
def test_torchs_own_containers_are_compiled(make):
    model, x = make(), torch.randn(8, 64, WIDTH)

    def measured():
        model.zero_grad()
        return remat.measure(lambda: model(x).sum().backward()).peak_bytes

    budget = int(0.8 * measured())
    remat.compile(model, budget=budget, compiler="eager")
    for _ in range(3):
        model(x).sum().backward()
    assert measured() <= budget and recomputed_ops()


def test_torchs_encoder_evaluates_a_padded_batch():
    model = nn.TransformerEncoder(encoder().layers[0], 2).eval()
    batch = {"src": torch.randn(2, 8, WIDTH), "src_key_padding_mask": torch.arange(8) >= torch.tensor([[5], [8]])}
    with torch.no_grad():
        expected = model(**batch)
        torch.testing.assert_close(remat.compile(model, budget=ROOMY, compiler="eager")(**batch), expected)


@pytest.mark.parametrize("length", [20, 256])  # The short one's mask is as small as the weights that a plan copies.
def test_a_padded_batch_holds_its_mask_once(length):
    held = []
    model, batch = remat.compile(llama(lora=True), budget=ROOMY, compiler="eager"), padded(length)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: held.append(tensor) or tensor, lambda tensor: tensor):
        step(model, batch)
    masks = {t.untyped_storage().data_ptr(): t.dtype for t in held if t.shape[-2:] == (length, length)}
    assert list(masks.values()) == [torch.bool]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_blocks_that_recompute_attention_make_no_copy_of_the_mask(attention):
    model, held = llama(attn_implementation=attention), []
    train_beside_its_copy(model, [batch := padded(256)], budget=ROOMY, recompute="*")
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: held.append(tensor) or tensor, lambda tensor: tensor):
        step(model, batch)
    assert len({t.untyped_storage().data_ptr() for t in held if t.shape[-2:] == (256, 256)}) == 1 and recomputed_ops()


def test_patterns_that_name_one_block_apply_to_it_alone():
    train_beside_its_copy(LanguageModel(), [tokens()], budget=ROOMY, recompute="backbone.blocks.2")
    found = sorted((graph.calls, graph.extra_flops > 0) for graph in remat.report().graphs if graph.name == "Block")
    assert found == [(1, True), (5, False)]


def test_the_default_cache_is_left_out_of_training_and_never_in_silence():
    model, ids = llama(), torch.randint(100, (1, 8))
    expected = model(ids[:, 4:], cache=model(ids[:, :4]).cache).logits
    remat.compile(model, budget=ROOMY, compiler="eager")
    with pytest.raises(AttributeError, match="use_cache=True"):
        model(ids[:, 4:], cache=model(ids[:, :4]).cache)
    with torch.no_grad():
        torch.testing.assert_close(model(ids[:, 4:], cache=model(ids[:, :4]).cache).logits, expected)
    torch.testing.assert_close(model(ids[:, 4:], cache=model(ids[:, :4], use_cache=True).cache).logits, expected)


def test_the_models_own_checkpointing_is_turned_off_even_if_it_is_turned_on_later():
    model = remat.compile(llama().train(), budget=ROOMY, compiler="eager")
    model.activation_checkpointing_enable()
    step(model, padded(16))
    assert not model.is_activation_checkpointing and calls()["LlamaDecoderLayer"] == 3


def test_a_checkpoint_in_the_models_code_runs_its_block_again_on_the_same_graph():
    class Checkpointing(Gpt):
        def forward(self, ids):
            x = self.parts.embedding(ids)
            for block in self.parts.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x.square().mean()

    assert train_beside_its_copy(Checkpointing(), [tokens()] * 2, budget=ROOMY) == [1, 0]


def test_a_part_of_the_model_that_is_called_directly_runs_compiled():
    model = remat.compile(LanguageModel(), budget=ROOMY, compiler="eager")
    model.backbone(**tokens()).sum().backward()
    assert calls() == {"Block": 6}


def test_copies_and_pickles_are_plain_and_the_model_can_be_freed():
    model, batch, file = LanguageModel(), tokens(), io.BytesIO()
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    expected = step(remat.compile(model, budget=ROOMY, compiler="eager"), batch)
    assert (inspect.signature(model.forward), list(model.state_dict())) == (signature, keys)
    torch.save(model, file)
    assert b"remat.api.blocks" not in file.getvalue()
    copies, before = (
        [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)],
        graphs_compiled(),
    )
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    for twin in copies:
        torch.testing.assert_close(step(twin, batch), expected)
    assert graphs_compiled() == before


def test_verify_and_analyze_take_a_compiled_model():
    model, batch = remat.compile(LanguageModel(), budget=ROOMY, compiler="eager"), tokens()
    assert remat.verify(model, batch, compiler="eager").extra_flops > 0
    assert remat.analyze(model, batch, budget="min", compiler="eager").extra_flops > 0
    step(model, batch)
    assert calls()["Block"] == 6


def test_verify_at_a_budget_that_blocks_cannot_meet_leaves_the_model_compiled_by_blocks():
    model, x = remat.compile(WithLoss(mlp()), budget=ROOMY, compiler="eager"), torch.randn(256, 32)

    def graphs():
        model.zero_grad()
        model(x).backward()
        return [(graph.name, graph.calls) for graph in remat.report().graphs]

    graphs()
    before = graphs()
    with pytest.warns(UserWarning, match="compiled whole"):
        assert remat.verify(model, (x,), budget="70%", compiler="eager").peak_bytes <= 224 * 2**10
    assert graphs() == before and max(calls for _, calls in before) > 1


def test_mistakes_are_refused_before_the_model_is_changed():
    with pytest.raises(remat.RematError, match="unknown option 'budgte'"):
        remat.compile(model := LanguageModel(), budgte="1GiB")
    assert "forward" not in vars(model)
    with pytest.raises(remat.RematError, match=r"use torch\.compile"):
        remat.compile(torch.sin)


def paths(model):
    structure, names = structure_of(model), {module: name for name, module in model.named_modules()}
    return names[structure.top], [names[m] for m in structure.backbones], [names[m] for m in structure.blocks]


def test_blocks_are_found_in_any_module():
    pairs = nn.ModuleList(nn.ModuleList([Block(), WithLoss(Block())]) for _ in range(2))
    assert paths(WithLoss(pairs)) == ("", [], ["body.0.0", "body.0.1", "body.1.0", "body.1.1"])
    numbered = nn.Module()
    numbered.stem, numbered.block1, numbered.block2 = Block(), Block(), Block()
    assert paths(numbered) == ("", [], ["block1", "block2"])
    assert paths(WithLoss(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))) == ("", [], [])
    top = "base_model.model"
    assert paths(llama(2, lora=True)) == (top, [f"{top}.model"], [f"{top}.model.layers.{n}" for n in range(2)])
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(d_model=16, vocab_size=64))
    assert paths(bart)[:2] == ("", ["model", "model.encoder", "model.decoder"])
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(d_model=16, d_ff=32, num_layers=3))
    assert paths(t5)[:2] == ("", ["encoder", "decoder"]) and len(paths(t5)[2]) == 6


def test_bf16_layers_use_their_whole_budget_though_eager_saves_none_of_their_inputs():
    model, batch = llama(layers=12).bfloat16(), padded(128)
    hidden_state, budget = 2 * 128 * 32 * 2, peak(model, batch) // 3
    remat.compile(model, budget=budget, compiler="eager")
    for _ in range(3):
        step(model, batch)
    assert budget - 3 * hidden_state < peak(model, batch) <= budget
    assert calls()["LlamaDecoderLayer"] == 12 and recomputed_ops()


@pytest.mark.parametrize("has_a_switch", [False, True])
def test_a_blocks_input_may_be_edited_afterwards_unless_its_own_checkpointing_rules_that_out(has_a_switch):
    class Doubling(Block):
        def forward(self, x):
            return super().forward(2 * x)

    class InPlace(LanguageModel):
        def forward(self, ids):
            x = self.backbone.embedding(ids)
            for block in self.backbone.blocks:
                x += block(x) / 8
            return self.head(x).square().mean()

    if has_a_switch:
        Doubling.gradient_checkpointing = False
    options = {"budget": ROOMY, "recompute": "*"}
    with pytest.raises(RuntimeError, match="modified by an inplace") if has_a_switch else nullcontext():
        train_beside_its_copy(InPlace(depth=3, block=Doubling), [tokens()] * 2, **options)
    assert recomputed_ops()
