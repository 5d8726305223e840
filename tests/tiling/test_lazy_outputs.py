"""Tests logits that are computed only if they are read."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import remat
from tests.exact.checks import assert_close, both_compilers
from tests.support import compiled

ROWS, HIDDEN, WORDS = 256, 16, 2100
LOGITS_BYTES = ROWS * WORDS * 4


class Model(nn.Module):
    def __init__(self, finish=lambda logits: torch.tanh(logits / 3) * 3):
        super().__init__()
        self.embed, self.head, self.finish = nn.Embedding(WORDS, HIDDEN), nn.Linear(HIDDEN, WORDS), finish

    def forward(self, tokens):
        logits = self.finish(self.head(self.embed(tokens).sin()))
        return logits, F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def tokens(length=ROWS // 2):
    return torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(0))


def gradients(model, run, objective=lambda logits, loss: loss):
    return torch.autograd.grad(objective(*run(tokens())), list(model.parameters()))


@both_compilers
def test_a_step_that_only_casts_its_logits_never_holds_them(compiler):
    def objective(logits, loss):
        assert logits.detach().double().cpu().shape == (2, ROWS // 2, WORDS) and "Lazy" in repr(logits)
        return loss

    model, budget = Model(), int(LOGITS_BYTES * 0.95)
    options = {"inductor": {"cpp.simdlen": 1}} if compiler == "inductor" else {}
    run = compiled(model, compiler, budget=budget, lazy_outputs=True, **options)
    assert_close(gradients(model, run, objective), gradients(model, model))
    assert remat.measure(lambda: gradients(model, run, objective)).peak_bytes <= budget


def test_a_refusal_that_the_option_would_cure_names_it():
    with pytest.raises(remat.BudgetError, match=r"With the option lazy_outputs, an output of 2.05 MiB"):
        compiled(Model(), budget=LOGITS_BYTES)(tokens())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def test_logits_that_are_read_have_their_values_and_their_gradient():
    model = Model()
    run = compiled(model, lazy_outputs=True)
    for read in (torch.sin, Doubled.apply, lambda z: z.double()[:, -1], lambda z: z.clone().mul_(3), lambda z: z * z):
        objective = lambda logits, loss, read=read: loss + read(logits).square().mean()  # noqa: E731
        assert_close(gradients(model, run, objective), gradients(model, model, objective))
    expected = model(tokens())[0].detach()
    for read in (lambda z: z.numpy(), lambda z: z.tolist(), copy.deepcopy, lambda z: pickle.loads(pickle.dumps(z))):
        torch.testing.assert_close(torch.as_tensor(read(run(tokens())[0].detach())), expected)


def test_they_are_computed_under_the_autocast_of_the_call_at_any_length_and_with_no_gradient():
    model = Model()
    run = compiled(model, lazy_outputs=True)
    for length, mode in [(256, torch.enable_grad), (300, torch.enable_grad), (300, torch.inference_mode)]:
        with mode(), torch.autocast("cpu", torch.bfloat16):
            (lazy, _), (expected, _) = run(tokens(length)), model(tokens(length))
        assert "Lazy" in repr(lazy) and (lazy.dtype, lazy.requires_grad) == (expected.dtype, expected.requires_grad)
        assert torch.equal(lazy, expected)


WRITES = {
    "in place": lambda model: model.head.bias.detach().zero_(),
    "through data": lambda model: model.head.weight.data[7, 3].add_(1e-6),
    "by a fused optimizer": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
}


@both_compilers
def test_a_first_read_is_refused_once_the_weights_have_changed_and_no_sooner(compiler):
    model = Model()
    run = compiled(model, compiler, lazy_outputs=True)
    for write in WRITES.values():
        (read, _), (unread, loss), (expected, _) = run(tokens()), run(tokens()), model(tokens())
        loss.backward()
        assert_close([read + 0], [expected])
        write(model)
        assert_close([read + 0], [expected])
        with pytest.raises(remat.RematError, match=r"was changed.*leave out the option lazy_outputs"):
            unread.float().sum()


def test_their_gradient_is_refused_if_it_would_be_made_from_other_weights():
    model = Model()
    objective = compiled(model, lazy_outputs=True)(tokens())[0].logcumsumexp(-1).sum()
    model.head.bias.data.add_(1)
    with pytest.raises(remat.RematError, match="was changed"):
        objective.backward()


@both_compilers
def test_an_evaluation_may_swap_a_small_heads_weights_before_it_reads_them(compiler):
    model = Model()
    with torch.no_grad():
        (lazy, _), (expected, _) = compiled(model, compiler, lazy_outputs=True)(tokens()), model(tokens())
    for parameter in model.parameters():
        parameter.data.normal_()
    assert "Lazy" in repr(lazy)
    assert_close([lazy + 0], [expected])


def test_compiled_code_can_read_them():
    model = Model()
    run = compiled(model, lazy_outputs=True)
    objective = torch.compile(lambda logits, loss: loss + logits.sin().mean(), backend="aot_eager")
    assert_close(gradients(model, run, objective), gradients(model, model, lambda z, loss: loss + z.sin().mean()))


@pytest.mark.parametrize(
    ("finish", "why"), [(lambda z: F.dropout(z, 0.1), "dropout at"), (lambda z: (z.mul_(2), z)[1], "edited in place")]
)
def test_an_output_that_could_differ_later_is_not_lazy_and_the_report_says_so(finish, why):
    logits, _ = compiled(Model(finish), lazy_outputs=True)(tokens())
    assert type(logits) is torch.Tensor
    assert any("is not lazy" in note and why in note for note in remat.report().graphs[0].notes)


@pytest.mark.gpu
@both_compilers
def test_a_llama_with_adapters_trains_and_evaluates_on_a_gpu_in_less_than_its_logits(compiler):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8192, use_cache=False))
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(llama, adapters).cuda(), tokens(256).cuda()
    batch = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(256).cuda() < 250).expand(2, -1).long()}
    budget, trained = ids.numel() * 8192 * 2 - 1, [p for p in model.parameters() if p.requires_grad]

    def step(run):
        with torch.autocast("cuda", torch.bfloat16):
            output = run(**batch)
        assert output.logits.float().shape == (2, 256, 8192)  # accelerate casts the logits like this.
        return [output.loss, *(torch.autograd.grad(output.loss, trained) if output.loss.requires_grad else ())]

    run = compiled(model, compiler, budget=budget, lazy_outputs=True)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_close(step(run), step(model), torch.bfloat16)
            assert remat.measure(lambda: step(run)).peak_bytes <= budget
    assert "in the forward" in remat.report().graphs[0].tiles[0]
