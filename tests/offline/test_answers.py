"""Tests what an analysis says: whether a job fits the card, how fast it is, and whether it beats checkpointing."""

import json
from functools import partial, reduce

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import remat
from tests.offline.jobs import HERE, analyze
from tests.offline.llamas import backward, hf_target, llama, tokens
from tests.support import WithLoss, compiled, measured_peak, mlp

EAGER = ("--compiler", "eager")


def blocks():
    return WithLoss(nn.Sequential(*(mlp(2) for _ in range(4)))), (torch.randn(512, 32),)


def test_checkpointings_row_is_what_torchs_checkpoints_take():
    model, (x,) = blocks()
    report = remat.analyze(model, x, budget="min", compiler="eager")
    run = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)

    def step():
        loss = reduce(lambda hidden, block: run(block, hidden), model.body, x).square().mean()
        loss.backward()

    # torch makes a block's output again for its last tanh, where the prediction reads the one that is saved.
    assert report.checkpointing.peak_bytes + x.nbytes == pytest.approx(measured_peak(model, step), rel=0.01)
    assert report.peak_bytes < report.checkpointing.peak_bytes < 0.8 * report.baseline_peak_bytes
    assert report.checkpointing.extra_flops == pytest.approx(4 / 23)  # The input needs no gradient.
    assert json.loads(report.to_json())["checkpointing"] == vars(report.checkpointing)
    assert '<circle class="checkpointing"' in report.to_html()
    compiled(model)(x).backward()
    assert remat.report().checkpointing is None and remat.report().step_seconds > 0


def test_a_model_without_blocks_has_no_such_row():
    model = WithLoss(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)))
    assert remat.analyze(model, torch.randn(8, 32), compiler="eager").checkpointing is None


def test_the_card_comes_first_and_then_the_speed(capsys):
    first, second, *_ = analyze(capsys, f"{HERE}:chain", "--device", "4090", *EAGER).out.splitlines()
    assert first.startswith("Fits: training takes") and "of the rtx4090's 23.5 GiB" in first
    assert "rows a second" in second and "the host's time" in second


@pytest.mark.slow
def test_the_fastest_batch_recomputes_less_than_the_largest(capsys):
    flags = (f"{HERE}:chain", "--budget", "1MiB", "--json", *EAGER)
    found = analyze(capsys, *flags, "--max-batch").json
    batch, seconds = found["fastest_batch"].values()
    assert batch < found["max_batch"] and batch / seconds > found["max_batch"] / found["step_seconds"]
    assert analyze(capsys, *flags, "--batch", batch).json["step_seconds"] == seconds


@pytest.mark.slow
def test_an_hf_target_predicts_the_job_of_remat_compile_and_that_of_checkpointing(capsys, tmp_path):
    found = analyze(capsys, hf_target(tmp_path, 4), "--batch=8", "--seq=256", "--budget=50%", "--json", *EAGER).json
    assert [graph["calls"] for graph in found["graphs"]] == [4, 1]
    assert found["tokens_per_second"] == pytest.approx(8 * 256 / found["step_seconds"])
    model, other, batch = remat.compile(llama(4), budget="50%", compiler="eager"), llama(4), tokens(8, 256)
    other.gradient_checkpointing_enable()
    for _ in range(3):
        backward(model, batch)
        model.zero_grad()
    assert found["peak_bytes"] == pytest.approx(measured_peak(model, lambda: backward(model, batch)), rel=0.02)
    assert found["extra_flops"] == pytest.approx(remat.report().extra_flops, abs=0.02)
    checkpointed = measured_peak(other, lambda: backward(other, batch))
    assert found["checkpointing"]["peak_bytes"] == pytest.approx(checkpointed, rel=0.05)


@pytest.mark.slow
def test_a_budget_that_blocks_cannot_meet_takes_the_whole_graph(capsys, tmp_path):
    found = analyze(capsys, hf_target(tmp_path, 2), "--seq=512", "--budget=1%", "--no-tile", "--json", *EAGER).json
    assert [graph["calls"] for graph in found["graphs"]] == [1] and "compiled whole" in " ".join(found["notes"])


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 64, "num_hidden_layers": 2, **sizes},
        vision_config={"image_size": 28, "patch_size": 14, "num_hidden_layers": 3, **sizes},
        image_token_index=1,
        architectures=["LlavaForConditionalGeneration"],
    )


def whisper():
    sizes = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 16}
    return transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"], **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "module"), [(llava, "vision_tower"), (whisper, "encoder.layers")])
def test_images_and_sound_are_made_up(capsys, tmp_path, config, module):
    config().save_pretrained(tmp_path)
    assert module in json.dumps(analyze(capsys, tmp_path, "--seq=16", "--json", *EAGER).json["graphs"])


@pytest.mark.slow
def test_a_vision_towers_blocks_are_compiled_and_give_the_same_gradients():
    ids = torch.tensor([[1, 1, 1, 1, 2, 3, 4, 5]])
    batch, gradients = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(1, 3, 28, 28)}, []
    model = transformers.LlavaForConditionalGeneration(llava()).train()
    for _ in range(2):
        backward(model, batch)
        gradients.append([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
        remat.compile(model, compiler="eager")
    torch.testing.assert_close(*gradients)
    assert "CLIPEncoderLayer" in [graph.name for graph in remat.report().graphs]
