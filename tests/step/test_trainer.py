"""Compares runs of Trainer and of TRL's trainers under `RematCallback` with the same runs without it."""

import copy
import re
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import replace
from itertools import cycle

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

import remat
from bench.harness.stock import graphs_compiled
from bench.suites.trainers import losses_of, measure_last_step
from bench.workloads.trl_jobs import SMALL, llama, trainer_for
from remat.plan.graph import Action
from remat.trainer import RematCallback
from tests.exact.checks import instructions_of
from tests.support import recomputed_ops

pytestmark = pytest.mark.filterwarnings("error:Most of this step's memory", "error:.*own gradient checkpointing")
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
# Clipping would hide an error in the scale of all gradients, and Adam would magnify the rounding of a tiny one.
PLAIN_SGD = {"optim": "sgd", "max_grad_norm": 0.0}
# A gradient may differ from that of the run without remat by these shares of its norm. The eager compiler runs the same
# kernels as that run. Inductor rounds to bf16 in other places, which moves a gradient by about 0.4%.
EAGER_ERROR, INDUCTOR_ERROR = 1e-6, 0.015


class GradientLog(transformers.TrainerCallback):
    """A callback that copies the gradient of each trained parameter before each step of the optimizer."""

    def __init__(self):
        self.gradients = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.gradients[state.global_step, name] = parameter.grad.clone()


def callback(budget="min", **options):
    return RematCallback(budget=budget, compiler="eager", **options)


def plain_trainer(output, callbacks=(), model=None, lengths=(32,), metrics=None, **changes):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(2, 128, (length,), generator=generator) for length in lengths for _ in range(8)]
    rows = [{"input_ids": row, "labels": row} for row in rows]
    settings = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "save_strategy": "no", "use_cpu": True}
    settings |= {"report_to": "none", "activation_checkpointing": True, "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(output, **settings | changes)
    model = llama(SMALL) if model is None else model
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=list(callbacks), compute_metrics=metrics
    )


def trained(trainer, **arguments):
    trainer.add_callback(log := GradientLog())
    trainer.train(**arguments)
    trainer.gradients = log.gradients
    return trainer


def plan_lines(trainer):
    return [entry["remat"] for entry in trainer.state.log_history if "remat" in entry]


def assert_same_training(ours, plain, gradient_error=EAGER_ERROR, loss_error=1e-6, first_step=0):
    """Compare the losses and gradients. Each gradient is judged by its own norm, since those of adapters are tiny."""
    expected = {(step, name): gradient for (step, name), gradient in plain.gradients.items() if step >= first_step}
    assert ours.gradients.keys() == expected.keys()
    assert {name for (_, name), gradient in expected.items() if gradient.any()} == {name for _, name in expected}
    for key, gradient in expected.items():
        assert (ours.gradients[key] - gradient).norm() <= gradient_error * gradient.norm(), key
    assert losses_of(ours) == pytest.approx(losses_of(plain), abs=loss_error)


def test_importing_remat_and_its_backend_leaves_transformers_alone():
    script = "import sys, remat, remat.backend; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("job", ["sft", *(pytest.param(j, marks=pytest.mark.slow) for j in ("dpo", "grpo", "qlora"))])
def test_a_trl_job_trains_and_evaluates_as_it_does_uncompiled_and_below_checkpointing(job, tmp_path, monkeypatch):
    if job == "qlora":  # To evaluate on a CPU with AVX-512, bitsandbytes repacks weights, which fails on narrow ones.
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    trainers, figures = [], [{}, {}]
    # At this rate the adapters move far enough for the reference model of DPO and GRPO to differ from the trained one.
    settings = {"max_steps": 3, "learning_rate": 1.0, **EVALUATING, **PLAIN_SGD}
    for callbacks, found in zip([[], [callback()]], figures):
        trainers.append(trainer_for(job, SMALL, tmp_path, callbacks, **settings))
        measure_last_step(trainers[-1], found)
        trained(trainers[-1])
    checkpointed, ours = trainers
    assert checkpointed.model.is_activation_checkpointing and not ours.model.is_activation_checkpointing
    assert len(losses_of(ours)) == 5
    assert_same_training(ours, checkpointed)
    assert figures[1]["peak_bytes"] < figures[0]["peak_bytes"]
    report = remat.report()
    # Nearly all of the peak is TRL's head.
    assert report.measured_peak_bytes == pytest.approx(figures[1]["peak_bytes"], rel=0.01)
    assert recomputed_ops() and any("lora_B" in op.module for op in report.graphs[0].graph.ops)
    assert {op.module for op in report.graphs[0].graph.ops} <= dict(ours.model.named_modules()).keys()


@pytest.mark.slow
def test_the_layers_get_what_trls_head_leaves_of_the_budget(tmp_path):
    size, figures = replace(SMALL, layers=2), {}
    head = size.rows * (size.tokens - 1) * 32768 * 4
    budget = head + 400 * 2**10
    trainer = trainer_for("sft", size, tmp_path, [callback(budget)], max_steps=3)
    measure_last_step(trainer, figures)
    trainer.train()
    assert head < figures["peak_bytes"] <= budget < head + remat.report().baseline_peak_bytes
    assert recomputed_ops() and " in a budget of " in plan_lines(trainer)[-1]


def test_a_budget_that_trls_head_exceeds_is_warned_of_once(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = trained(trainer_for("sft", SMALL, tmp_path, [callback("1MiB")], max_steps=4))
    counts = Counter(str(warning.message)[:18] for warning in caught if "remat" in warning.filename)
    assert counts == {"No plan keeps this": 1}
    assert " over a budget of 1 MiB" in plan_lines(trainer)[-1]


def test_with_changing_lengths_a_block_compiles_once_and_the_line_has_the_highest_peak(tmp_path):
    size, before = replace(SMALL, layers=3), graphs_compiled()
    trainer = trainer_for("sft", size, tmp_path, [callback("64GiB")], max_steps=4, pad_to_multiple_of=None)
    collate, lengths = trainer.data_collator, cycle([16, 28, 32, 8])
    trainer.data_collator = lambda rows: {
        k: v[:, :n].clone() for n in [next(lengths)] for k, v in collate(rows).items()
    }
    trainer.train()
    assert graphs_compiled() - before == 1
    ids = torch.randint(2, size.vocabulary, (size.rows, 32))
    highest = remat.measure(lambda: trainer.model(input_ids=ids, labels=ids, fused_lm_head=True).loss.backward())
    logged = re.fullmatch(r"peak (\S+) MiB in a budget of 64 GiB .*", plan_lines(trainer)[-1])
    assert float(logged[1]) * 2**20 == pytest.approx(highest.peak_bytes, rel=0.02)


def test_a_run_resumes_from_its_checkpoint_which_loads_without_remat(tmp_path, capsys):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "gradient_accumulation_steps": 2}
    saving |= PLAIN_SGD
    plain = trained(plain_trainer(tmp_path / "plain", lengths=[32, 32], **saving))
    ours = trained(plain_trainer(tmp_path, [callback()], lengths=[32, 32], **saving))
    assert_same_training(ours, plain)
    assert recomputed_ops()
    assert plan_lines(ours)[-1] in capsys.readouterr().out and len(set(plan_lines(ours))) == len(plan_lines(ours))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), ours.model.state_dict(), rtol=0, atol=0)
    resumed = plain_trainer(tmp_path, lengths=[32, 32], **saving)
    resumed.add_callback(callback())
    assert_same_training(trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), plain, first_step=2)
    assert recomputed_ops()
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-6)


def test_logits_are_lazy_in_training_and_right_in_evaluation(tmp_path):
    def run(*callbacks):
        model, metrics = llama(replace(SMALL, vocabulary=2048)), lambda found: {"logit": found.predictions.std().item()}
        trainer = plain_trainer(tmp_path, callbacks, model, metrics=metrics, max_steps=1)
        return trainer.evaluate()["eval_logit"], trained(trainer).evaluate()["eval_logit"]

    assert run(callback("1GiB")) == pytest.approx(run(), rel=1e-4)
    assert "An output of 2 MiB is computed only if it is read." in remat.report().graphs[0].notes


def test_generation_and_copies_of_the_model_are_not_compiled(tmp_path):
    prompt = torch.tensor([[5, 6, 7]])
    expected = llama(SMALL).generate(prompt, max_new_tokens=3)
    model, before = plain_trainer(tmp_path, [callback()]).model, graphs_compiled()
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
    copy.deepcopy(model)(prompt)
    assert graphs_compiled() == before


def test_checkpointing_that_peft_turned_on_leaves_nothing_behind(tmp_path):
    model = prepare_model_for_kbit_training(llama(SMALL, quantized=True))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    trainer = trained(plain_trainer(tmp_path, [callback()], model, max_steps=1))
    assert not trainer.model.get_input_embeddings()(torch.tensor([2])).requires_grad
    assert len(remat.report().graphs) == 1 and "aten.mm" in recomputed_ops()


@pytest.mark.filterwarnings("error:Dynamo has nearly")
def test_dynamos_limit_is_raised_only_while_the_model_runs(tmp_path):
    with torch.compiler.config.patch(recompile_limit=1):
        before = graphs_compiled()
        trained(plain_trainer(tmp_path, [callback("1GiB")], max_steps=1)).evaluate()
        assert graphs_compiled() - before == 2 and torch.compiler.config.recompile_limit == 1


def test_a_model_that_never_reaches_remat_is_warned_of(tmp_path):
    trainer = plain_trainer(tmp_path, [callback()])
    with pytest.warns(UserWarning, match="no budget and no check") as caught, torch.compiler.set_stance("force_eager"):
        trainer.train()
    assert sum("no budget" in str(warning.message) for warning in caught) == 1


def test_mistakes_are_found_before_any_step(tmp_path):
    with pytest.raises(remat.RematError, match="unknown option 'budgte'"):
        RematCallback(budgte="1GiB")
    with pytest.raises(remat.RematError, match="Leave out torch_compile"):
        plain_trainer(tmp_path, [callback()], torch_compile=True)


def test_a_models_own_checkpointing_is_warned_of_once_however_often_it_compiles():
    model = llama(SMALL).train()
    model.activation_checkpointing_enable()
    model.compile(backend="remat", options={"budget": "1GiB", "compiler": "eager"})
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for length in (4, 5):
            model(torch.ones(1, length, dtype=torch.long), use_cache=False)
    assert sum("own gradient checkpointing" in str(warning.message) for warning in caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("job", ["sft", "grpo"])
def test_a_full_fine_tune_under_inductor_and_autocast(job, tmp_path):
    def run(*callbacks):
        changes = {"max_steps": 3, "bf16": True, "lora": False} | ({"beta": 0.0} if job == "grpo" else {})
        return trained(trainer_for(job, SMALL, tmp_path, callbacks, **changes, **PLAIN_SGD))

    assert_same_training(run(RematCallback(budget="min")), run(), INDUCTOR_ERROR, loss_error=1e-3)
    assert recomputed_ops()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_trains_under_autocast(bits, tmp_path):
    """The model has bf16 products and quantized scales, as in most QLoRA scripts."""
    four = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_use_double_quant": True}
    settings = transformers.BitsAndBytesConfig(**(four if bits == 4 else {"load_in_8bit": True}))
    llama(replace(SMALL, width=64)).save_pretrained(tmp_path)

    def run(*callbacks):
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        return trained(plain_trainer(tmp_path, callbacks, model, bf16=True, **PLAIN_SGD))

    assert_same_training(run(callback()), run())
    (graph,) = remat.report().graphs
    assert any("base_layer" in graph.graph.ops[index].module for _, index in instructions_of(Action.RERUN))
