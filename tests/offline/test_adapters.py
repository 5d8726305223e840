"""Tests LoRA and quantized weights, both as flags and in a model that has them already."""

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch import nn
from torchao import quantization

import remat
from remat.adapter.autograd import stored_bytes
from remat.offline.layers import head_and_body
from tests.offline import jobs
from tests.offline.jobs import HERE, analyze, job_peak, memory_of
from tests.offline.llamas import hf_target, llama, measured_job, tokens
from tests.support import WithLoss, mlp

JOB = {"optimizer": "adamw-fused", "compiler": "eager", "budget": "min"}
FLAGS = [f"--{name}={value}" for name, value in JOB.items()]
QUANTIZATIONS = {
    "nf4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "double": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao": lambda: transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig()),
    None: lambda: None,
}


def with_adapters(folder, quantized, rank=16):
    llama().save_pretrained(folder)
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=QUANTIZATIONS[quantized](), device_map="cpu"
    )
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")).train()


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [None, "nf4"])
def test_the_flags_predict_a_real_job_with_peft_and_bitsandbytes(capsys, tmp_path, quantized):
    measured = measured_job(with_adapters(tmp_path, quantized), tokens(2, 64), budget="min")
    flags = ["--lora", " 16 ", *["--quantize", "NF4"] * bool(quantized), "--batch", 2, "--seq", 64, "--json"]
    predicted = job_peak(analyze(capsys, f"hf:{tmp_path}", *FLAGS, *flags).json)
    assert predicted == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("quantized", ["nf4", "double", "int8", "torchao"])
def test_a_model_that_is_quantized_already_is_predicted_and_left_alone(tmp_path, quantized):
    model, batch = with_adapters(tmp_path, quantized), tokens(2, 64)
    before = [(type(parameter), parameter.data_ptr, stored_bytes(parameter)) for parameter in model.parameters()]
    predicted = job_peak(remat.analyze(model, batch, **JOB))
    assert before == [(type(p), p.data_ptr, stored_bytes(p)) for p in model.parameters()]
    measured = measured_job(model, batch, budget="min")
    assert predicted == pytest.approx(measured, rel=0.05)


def in_4_bits():
    layers = [nn.Linear(128, 128), bnb.nn.Linear4bit(128, 128, bias=False, compress_statistics=False), nn.Tanh()]
    return WithLoss(nn.Sequential(*layers).to("cpu")), (torch.randn(8, 128),)


def test_packed_weights_and_their_scales_are_resident_whoever_builds_the_model(capsys):
    own = memory_of(remat.analyze(*in_4_bits(), **JOB))["resident_bytes"]
    assert own == 129 * 128 * 4 + 128 * 128 // 2 + (128 * 128 // 64 + 16) * 4 + 8 * 128 * 4
    assert memory_of(analyze(capsys, f"{__name__}:in_4_bits", *FLAGS, "--json").json)["resident_bytes"] == own


def test_any_model_takes_the_keywords_and_stays_as_it_was():
    model, x = nn.Sequential(mlp(2, 128), nn.Linear(128, 10)), torch.randn(8, 128)
    before = str(model)
    report = remat.analyze(lambda x: model(x).sum(), x, lora="4", quantize=" nf4", **JOB)
    adapters, packed = 2 * 2 * 128 * 4 * 4, 2 * (128 * 128 // 2 + (128 * 128 // 64 + 16) * 4 + 128 * 4)
    assert memory_of(report)["optimizer_bytes"] == 2 * adapters
    assert memory_of(report)["resident_bytes"] == adapters + packed + 129 * 10 * 4 + x.nbytes
    assert "The head, 1, is left as it is" in " ".join(report.notes)
    assert str(model) == before and all(parameter.requires_grad for parameter in model.parameters())


def test_only_the_frozen_layers_of_a_model_with_its_own_adapters_are_quantized():
    model = peft.get_peft_model(WithLoss(mlp(2, 128)), peft.LoraConfig(r=4, target_modules=r".*\.0\.0|.*\.1\.0"))
    report = remat.analyze(model, torch.randn(8, 128), quantize="nf4", **JOB)
    assert "2 frozen linear layers are in NF4" in " ".join(report.notes)
    assert memory_of(report)["optimizer_bytes"] == 2 * (2 * 2 * 128 * 4 * 4)


@pytest.mark.parametrize(
    ("model", "head", "others"),
    [
        (lambda: llama(1), "lm_head", 7),
        (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)), "lm_head", 4),
        (lambda: nn.ModuleDict({"head": nn.Linear(2, 2), "stem": nn.Linear(2, 2), "body": mlp(2)}), "head", 3),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)), "2", 1),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 2), None, 4),
        (lambda: nn.Linear(2, 2), None, 1),
    ],
)
def test_the_head_is_told_from_the_other_linear_layers(model, head, others):
    found, body = head_and_body(model())
    assert (found, len(body)) == (head, others)


@pytest.mark.parametrize(
    ("job", "keywords", "cause"),
    [
        (jobs.chain, {"lora": 0}, "lora cannot be 0. It takes a whole number"),
        (jobs.chain, {"lora": True}, "lora cannot be True"),
        (jobs.chain, {"lora": 8.5}, "lora cannot be 8.5"),
        (jobs.chain, {"gpus": 10**9}, "gpus cannot be 1000000000"),
        (jobs.chain, {"quantize": "int8"}, "quantize cannot be 'int8'. It takes nf4"),
        (jobs.chain, {"quantize": "nf4"}, "no linear layer is frozen. Add lora"),
        (lambda: (nn.Conv1d(2, 2, 1), torch.ones(2, 2)), {"lora": 8}, "lora is for nn.Linear layers"),
        (lambda: (torch.sin, torch.ones(2, requires_grad=True)), {"gpus": 2}, "gpus shards an nn.Module"),
    ],
)
def test_a_keyword_that_cannot_apply_is_refused(job, keywords, cause):
    with pytest.raises(remat.RematError, match=cause):
        remat.analyze(*job(), **keywords)


@pytest.mark.slow
def test_lazy_outputs_predict_a_real_job(capsys, tmp_path):
    flags = [hf_target(tmp_path, vocab_size=4096), *FLAGS, "--batch", 2, "--seq", 512, "--json"]
    whole, lazy = (job_peak(analyze(capsys, *flags, *more).json) for more in ([], ["--lazy-outputs"]))
    measured = measured_job(llama(1, vocab_size=4096), tokens(2, 512), budget="min", lazy_outputs=True)
    assert lazy == pytest.approx(measured, rel=0.05)
    assert whole > 1.1 * measured


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        (transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2), 4),
        (transformers.T5Config(num_layers=1, d_model=64, d_ff=64, num_heads=1, decoder_start_token_id=0), 14),
    ],
    ids=["gpt2", "t5"],
)
def test_all_the_flags_go_together_in_other_families(capsys, tmp_path, config, quantized):
    config.save_pretrained(tmp_path)
    flags = ["--lora=4", "--quantize=nf4", "--gpus=2", "--device=t4", "--autocast=bf16", "--compiler=eager", "--seq=8"]
    found = analyze(capsys, f"hf:{tmp_path}", *flags, "--json")
    assert found.status == 0
    assert f"{quantized} frozen linear layers are in NF4" in " ".join(found.json["notes"])


def test_a_function_takes_the_flags(capsys):
    found = analyze(capsys, f"{HERE}:heavy", *FLAGS, "--lora", 2, "--json").json
    assert memory_of(found)["optimizer_bytes"] == 2 * (4 * 2 * 512 * 2 * 4)
