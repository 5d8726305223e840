"""On code that Dynamo cannot trace, `remat.compile` compiles what it can, checkpoints blocks, and says so."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn

import remat
from tests.api.blocks.models import Gpt, LanguageModel, calls, peak, step, tokens, train_beside_its_copy, with_lora
from tests.step.models import UNIT, WIDTH, Block, notes
from tests.support import WithLoss, recomputed_ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning:remat")


class Checking(Gpt):
    def forward(self, ids):
        x = self.parts.embedding(ids)
        for block in self.parts.blocks:
            if (x := block(x)).isnan().any():
                raise ValueError("NaN")
        return x.square().mean()


@pytest.mark.parametrize("budget", [18 * UNIT, "min"])
def test_a_break_in_the_loop_leaves_the_blocks_compiled(budget):
    model, batch = Checking(), tokens()
    train_beside_its_copy(model, [batch] * 3, budget=budget)
    assert calls() == {"Block": 6} and recomputed_ops() and peak(model, batch) <= 18 * UNIT


def test_a_model_of_which_nothing_compiles_is_warned_of_once_with_dynamos_reason():
    model = remat.compile(nn.LSTM(WIDTH, WIDTH), compiler="eager")
    with pytest.warns(UserWarning, match=r"(?s)no budget and no checkpointing.*RNN") as caught:
        for _ in range(2):
            model(torch.randn(8, 2, WIDTH))[0].sum().backward()
    assert len(caught) == 1


def test_uncompiled_code_that_misses_the_budget_is_warned_of_with_dynamos_reason():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(WIDTH, WIDTH, 4), WithLoss(Block())

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    model = remat.compile(Recurrent(), budget=16 * UNIT, compiler="eager")
    with pytest.warns(UserWarning, match=r"(?s)No plan keeps this step within the budget.*RNN"):
        for _ in range(4):
            step(model, {"x": torch.randn(128, 4, WIDTH)})


class Untraceable(Block):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("NaN")
        return super().forward(x)


class WithState(Untraceable):
    """A block whose second run would see other buffers, attributes, draws and input than its first."""

    def __init__(self):
        super().__init__()
        self.norm, self.scales = nn.BatchNorm1d(128), []
        self.register_buffer("mean", torch.ones(WIDTH))

    def forward(self, x):
        self.scales.append(random.random())
        x = torch.dropout(self.norm(x.mul_(0.9)), 0.1, True) * self.mean.clone() * sum(self.scales)
        self.mean.data.lerp_(x.detach().abs().mean((0, 1)), 0.5)
        return super().forward(x)


def test_a_block_that_dynamo_gives_up_on_is_checkpointed():
    model, batch = LanguageModel(depth=8, block=Untraceable), tokens()
    uncompiled = peak(model, batch)
    train_beside_its_copy(model, [batch] * 2, budget="16GiB")
    assert peak(model, batch) < 0.5 * uncompiled and "Each Untraceable is checkpointed" in notes()


def test_a_checkpointed_block_changes_its_state_once_and_is_recomputed_from_the_old():
    model, found = LanguageModel(depth=3, block=WithState), []
    for each in (copy.deepcopy(model), remat.compile(model, budget="16GiB", compiler="eager")):
        torch.manual_seed(0)
        random.seed(0)
        losses = [step(each, tokens()) for _ in range(2)]
        scales = [block.scales for block in each.backbone.blocks]
        found.append([losses, [p.grad for p in each.parameters()], list(each.buffers()), scales, random.random()])
    torch.testing.assert_close(*found)
    assert "Each WithState is checkpointed" in notes()


def test_checkpointed_blocks_with_nothing_compiled_are_warned_of():
    with pytest.warns(UserWarning, match=r"(?s)no budget, and with its blocks checkpointed.*Data-dependent branching"):
        train_beside_its_copy(Gpt(block=Untraceable), [tokens()], budget="16GiB")


def test_checkpointed_blocks_that_miss_the_budget_are_warned_of_with_dynamos_reason():
    model = remat.compile(LanguageModel(depth=8, block=Untraceable), budget=8 * UNIT, compiler="eager")
    with pytest.warns(UserWarning) as caught:
        for _ in range(5):
            step(model, tokens())
    assert any("No plan keeps" in (text := str(w.message)) and "Data-dependent branching" in text for w in caught)


def test_a_mistake_in_one_batch_leaves_the_blocks_compiled():
    model = remat.compile(nn.Sequential(Block(), Block()), budget="16GiB", compiler="eager")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(8, WIDTH + 1))
    model(torch.randn(8, WIDTH)).sum().backward()
    assert calls() == {"Block": 2}


IMAGE, START = 101, 102


def vision_language_model():
    text = {"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [2]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=IMAGE, vision_start_token_id=START
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config).train()


def with_an_image(height, width, words):
    ids = torch.tensor([[START, *[IMAGE] * (height * width // 4), *torch.randint(2, 100, (words,)).tolist()]] * 2)
    image = {
        "pixel_values": torch.randn(2 * height * width, 24),
        "image_grid_thw": torch.tensor([[1, height, width]] * 2),
    }
    return {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == IMAGE).int(), **image}


@pytest.mark.parametrize("budget", [pytest.param("16GiB", marks=pytest.mark.slow), "min"])
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["full", "lora"])
def test_a_vision_language_model_settles_with_images_of_changing_sizes(budget, lora):
    model = with_lora(vision_language_model()) if lora else vision_language_model()
    checkpointed = copy.deepcopy(model)
    checkpointed.activation_checkpointing_enable()
    batches = [
        with_an_image(*sizes) for sizes in [(16, 12, 200), (8, 8, 150), (12, 20, 180), (20, 8, 90), (6, 10, 220)]
    ]
    counts = train_beside_its_copy(model, batches, budget=budget, lazy_outputs=True)
    assert sum(counts[:2]) <= 4 and counts[2:] == [0, 0, 0] and "VisionBlock is checkpointed" in notes()
    assert budget != "min" or (peak(model, batches[0]) < peak(checkpointed, batches[0]) and recomputed_ops())


@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        (lambda model: vars(model.head.weight).update(ds_id=0), "ZeRO stage 3"),
        (lambda model: vars(model.head).update(_fsdp_use_orig_params=False), "use_orig_params"),
    ],
    ids=["deepspeed", "fsdp1"],
)
def test_sharding_under_which_no_block_can_be_traced_is_refused(mark, cause):
    """The marks are those that each library leaves on a model that it has sharded."""
    mark(model := remat.compile(LanguageModel(), compiler="eager"))
    with pytest.raises(remat.RematError, match=cause):
        step(model, tokens())


def test_the_measured_peak_has_what_a_checkpointed_tower_holds_and_follows_its_growth():
    model = vision_language_model()
    batches = [with_an_image(8, 8, 200), with_an_image(8, 8, 200), with_an_image(24, 24, 72)]  # All are of one length.
    train_beside_its_copy(model, batches, budget="16GiB")
    assert remat.report().measured_peak_bytes == pytest.approx(peak(model, batches[-1]), rel=0.02)
