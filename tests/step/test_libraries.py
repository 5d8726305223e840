"""Runs the examples and real architectures with the real libraries."""

import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

import remat
from bench.harness.stock import graphs_compiled
from bench.suites.trainers import losses_of
from tests.support import measured_peak, recomputed_ops

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", ["accelerate_loop", slow("peft_lora"), slow("lightning_module")])
def test_an_example_learns_within_its_budget_and_compiles_once(name):
    before = graphs_compiled()
    losses = example(name)["main"](["--compiler", "eager", "--steps", "4"])
    report = remat.report()
    assert losses[-1] < losses[0]
    assert report.peak_bytes <= report.budget_bytes < report.baseline_peak_bytes
    assert recomputed_ops()
    assert graphs_compiled() - before == 1


def test_the_optimizer_in_the_backward_learns_as_eager_does():
    module = example("optimizer_in_backward")
    torch.manual_seed(0)
    losses = module["main"](["--compiler", "eager", "--steps", "4"])
    report = remat.report()
    assert report.peak_bytes <= report.budget_bytes < report.baseline_peak_bytes
    assert recomputed_ops()

    torch.manual_seed(0)
    model, tokens = module["build"]()
    optimizer, expected = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in losses:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-5) and losses[-1] < losses[0]


def peak_of(trainer):
    """Return a step's peak, on a batch so large that the activations decide it and not the gradients."""
    passages = sorted(trainer.train_dataset, key=lambda row: len(row["input_ids"]))[-12:]
    model, batch = trainer.model.train(), trainer.data_collator(passages)
    trainer.optimizer.state.clear()

    def step():
        trainer.compute_loss(model, dict(batch), num_items_in_batch=(batch["labels"] != -100).sum()).backward()

    step()
    return measured_peak(model, step)


@pytest.mark.slow
def test_distilgpt2_fine_tunes_through_trainer_with_the_same_losses_and_a_lower_peak(tmp_path):
    script = example("trainer_finetune")
    ours = script["main"](["--output", str(tmp_path / "ours")])
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours" / "checkpoint-20")
    torch.testing.assert_close(saved.state_dict(), ours.model.state_dict(), rtol=0, atol=0)
    our_peak = peak_of(ours)
    assert recomputed_ops()

    torch.compiler.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(script["MODEL"], use_cache=False)
    model.compile()
    stock = script["make_trainer"](model, str(tmp_path / "stock"), 20)
    stock.train()
    stock_peak = peak_of(stock)
    print(f"peaks: {our_peak} and {stock_peak}; losses: {losses_of(ours)} and {losses_of(stock)}")
    assert len(losses_of(ours)) == 21
    assert losses_of(ours) == pytest.approx(losses_of(stock), rel=1e-3)
    assert our_peak < stock_peak


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "budget"), [(None, 6 * 2**20), ("eager", 9 * 2**20)])
def test_a_small_mixtral_trains_under_a_budget(experts, budget):
    config = transformers.MixtralConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
        vocab_size=128,
        use_cache=False,
        experts_implementation=experts,
    )
    model, tokens = transformers.MixtralForCausalLM(config), torch.randint(128, (4, 128))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []

    def step():
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        losses.append(loss.item())

    plain_peak = measured_peak(model, step)
    model.compile(backend="remat", options={"budget": budget, "compiler": "eager"})
    for _ in range(5):
        optimizer.zero_grad()
        step()
        optimizer.step()
    peak = measured_peak(model, step)
    print(f"peaks: {peak} and {plain_peak}; {len(remat.report().graphs)} graphs")
    assert peak <= budget < plain_peak
    assert recomputed_ops()
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("model", [["--model", "distilbert/distilgpt2"], slow([])], ids=["distilgpt2", "default"])
def test_a_pretrained_model_learns_through_trl_with_lora(model, tmp_path, capsys):
    short = ["--steps", "6", "--batch", "2", "--budget", "min", "--compiler", "eager", "--output", str(tmp_path)]
    losses = losses_of(example("trl_lora")["main"]([*model, *short]))
    assert sum(losses[-2:]) < sum(losses[:2]) and recomputed_ops()
    checkpointed, ours = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (checkpointed[0], ours[0]) == ("checkpointing", "remat") and float(ours[1]) < float(checkpointed[1])
    assert float(ours[-1]) == pytest.approx(float(checkpointed[-1]), abs=2e-4)  # Each is printed to four places.
    assert (tmp_path / "checkpoint-6" / "adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_analyze_and_verify_work_after_lightning_has_wrapped_torch_compile():
    # Importing Lightning changes torch for good, so this runs in a process of its own.
    script = """
import lightning, torch, remat
from tests.support import WithLoss, mlp
model, x = WithLoss(mlp(4)), torch.randn(512, 32)
report = remat.analyze(model, x, device="h100", budget="min")
assert report.peak_bytes < report.baseline_peak_bytes
assert remat.verify(model, x, compiler="eager").extra_flops > 0
assert not hasattr(model, "_compile_kwargs")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=EXAMPLES.parent).returncode == 0
