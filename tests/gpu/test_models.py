"""Tests real architectures under Inductor."""

import logging

import peft
import pytest
import torch
import transformers

import remat
from tests import emulator
from tests.gpu.support import FAMILIES, build, error_in_norm, peak_of
from tests.support import compiled, recomputed_ops

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
LENGTHS = (32, 24, 28, 32)
PRECISIONS = {"bf16": (torch.bfloat16, False), "autocast": (torch.float32, True)}


def train(family, precision, **options):
    """Return each step's gradients, the report of the step with the highest peak, and the recomputed ops.

    The weights move by a fixed rule, so they are the same in every run.
    """
    torch.compiler.reset()
    dtype, autocast = PRECISIONS[precision]
    model, batch = build(family, dtype)
    run, steps, reports = compiled(lambda **inputs: model(**inputs).loss, "inductor", **options), [], []
    for number, length in enumerate(LENGTHS):
        inputs = batch(8, length)
        torch.manual_seed(number)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = run(**inputs)
        steps.append(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))
        reports.append(remat.report())
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)
    return steps, max(reports, key=lambda report: report.peak_bytes), recomputed_ops()


@pytest.mark.filterwarnings("ignore:The keep pattern")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_those_with_nothing_recomputed(family, precision):
    expected, _, nothing = train(family, precision, keep="*")
    lowest = train(family, precision, budget="min")
    low, high = lowest[1].peak_bytes, lowest[1].baseline_peak_bytes
    middle = train(family, precision, budget=(low + high) // 2)
    assert not nothing and low < middle[1].peak_bytes < high
    for found, _, recomputed in (lowest, middle):
        errors = [error_in_norm(*pair) for pair in zip(found, expected)]
        print(f"{family} {precision}: {len(recomputed)} ops recomputed, errors {errors}")
        # T5's gradients in bf16 are 6% from its own in fp32.
        assert recomputed and max(errors) < (5e-2 if family == "t5" else 2e-2)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES[:3])
def test_the_default_peaks_no_higher_than_stock_inductor(family, precision):
    dtype, autocast = PRECISIONS[precision]
    peaks = []
    with emulator.allocating_only():
        model, batch = build(family, dtype, wide=True)
        inputs = batch(32, 224) if family == "resnet" else batch(8, 1024)
        for backend in ("inductor", "remat"):
            run = torch.compile(lambda: model(**inputs).loss, backend=backend)

            def step(run=run):
                with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                    loss = run()
                loss.backward()
                model.zero_grad()

            step()
            torch.cuda.empty_cache()
            peaks.append(peak_of(step))
    print(f"{family} {precision}: {[peak / 2**20 for peak in peaks]}, reported {remat.report().peak_bytes / 2**20}")
    assert peaks[1] <= min(1.02 * peaks[0], remat.report().peak_bytes)


def test_resnet_is_offloaded_without_a_race():
    with emulator.allocating_only():
        model, batch = build("resnet", torch.bfloat16, wide=True)
        inputs = batch(32, 224)
        run = compiled(lambda: model(**inputs).loss, "inductor", budget="60%", offload="host", keep="*")
        assert peak_of(lambda: run().backward()) <= remat.report().budget_bytes
    assert "offloaded" in str(remat.report())


def test_a_deep_model_at_real_widths_keeps_its_budget_and_restarts_from_the_cache(caplog):
    caplog.set_level(logging.DEBUG, "remat")
    config = transformers.LlamaConfig(
        vocab_size=32001, hidden_size=2048, intermediate_size=5504, num_hidden_layers=12, use_cache=False
    )
    peaks, budget = [], 2**30
    with emulator.allocating_only():
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.05))
        ids = torch.zeros(2, 2048, dtype=torch.long, device="cuda")
        for _ in range(2):
            torch.compiler.reset()
            run = compiled(lambda: model(input_ids=ids, labels=ids).loss, "inductor", budget=budget)

            def step(run=run):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = run()
                loss.backward()
                model.zero_grad()

            step()
            peaks.append(peak_of(step))
            assert recomputed_ops() and peaks[-1] <= remat.report().peak_bytes <= budget
    print(*caplog.messages, peaks, sep="\n")
    assert peaks[0] == pytest.approx(peaks[1], rel=0.01)
    assert "comes from the cache" in caplog.text
