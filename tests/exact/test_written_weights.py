"""Tests weights that eager's backward does not read, and that are written to before it with no new version."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.runtime.fingerprints import Fingerprint
from tests.exact.checks import assert_close, both_compilers, ignore_overruled, recomputing_all
from tests.support import compiled, mlp, recomputed_ops

pytestmark = ignore_overruled
ROWS, WIDTH, WORDS = 128, 32, 2100
REFUSAL = r"modified by an inplace operation.*\.data or a fused optimizer"


def through_data(weights):
    for weight in weights:
        weight.data.mul_(0.5)


def by_new_data(weights):
    for weight in weights:
        weight.data = weight.data * 0.5


def by_a_fused_optimizer(weights):
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, 0.1, fused=True).step()


every_write = pytest.mark.parametrize("write", [through_data, by_new_data, by_a_fused_optimizer])


class Taught(nn.Module):
    def __init__(self, no_grad=False):
        super().__init__()
        torch.manual_seed(0)
        self.student, self.teacher = mlp(1, WIDTH, lambda: nn.LayerNorm(WIDTH)), mlp(1, WIDTH)
        self.teacher.requires_grad_(no_grad)
        self.x, self.no_grad = torch.randn(ROWS, WIDTH), no_grad

    def forward(self):
        with torch.set_grad_enabled(not self.no_grad):
            target = self.teacher(self.x)
        return (self.student(self.x) * target).sin().mean()

    def gradients(self, run, write, pattern):
        loss = run()
        write([weight for name, weight in self.named_parameters() if pattern in name])
        return torch.autograd.grad(loss, list(self.student.parameters()))


def assert_eagers(compile_, write, pattern, **settings):
    model, plain = Taught(**settings), Taught(**settings)
    assert_close(model.gradients(compile_(model), write, pattern), plain.gradients(plain, write, pattern))
    assert recomputed_ops()


@both_compilers
@every_write
def test_small_weights_are_read_from_copies(write, compiler):
    assert_eagers(lambda model: recomputing_all(model, compiler), write, "bias")


@both_compilers
@every_write
def test_a_teacher_that_runs_without_gradients_may_be_updated(write, compiler):
    assert_eagers(lambda model: recomputing_all(model, compiler), write, "teacher", no_grad=True)


@both_compilers
@every_write
def test_a_write_to_a_large_weight_that_is_recomputed_from_is_refused_after_a_restart_too(write, compiler):
    for _ in range(2):
        torch.compiler.reset()
        model = Taught()
        run = recomputing_all(model, compiler)
        assert_close(model.gradients(run, list, "teacher"), model.gradients(model, list, "teacher"))
        with pytest.raises(remat.RematError, match=REFUSAL):
            model.gradients(run, write, "teacher")


def test_a_large_weight_whose_module_is_kept_may_be_written_to():
    assert_eagers(lambda model: recomputing_all(model, keep="teacher*"), through_data, "teacher")


def test_a_weight_whose_cast_eager_saves_is_checked():
    model, x = mlp(3, WIDTH), torch.randn(ROWS, WIDTH, requires_grad=True)
    with torch.autocast("cpu"):
        loss = recomputing_all(model)(x).sum()
    through_data([model[1][0].weight])
    with pytest.raises(remat.RematError, match=REFUSAL):
        loss.backward()


def test_a_weight_that_only_another_outputs_backward_reads_is_checked():
    first, second, x = mlp(1, WIDTH), mlp(1, WIDTH), torch.randn(ROWS, WIDTH, requires_grad=True)

    def losses(x):
        one, other = first(x), second(x)
        return (one * other.detach()).sum(), (other * one.detach()).sum()

    _, loss = recomputing_all(losses)(x)
    through_data([first[0][0].weight])
    with pytest.raises(remat.RematError, match=REFUSAL):
        loss.backward()


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_first_convolutions_weight_is_checked_though_its_backward_is_given_it(make):
    weight = make(torch.randn(8, 8, 3, 3))
    loss = recomputing_all(lambda x: F.conv2d(x, weight).sin().sum())(torch.randn(2, 8, 8, 8))
    through_data([weight])
    with pytest.raises(remat.RematError, match=REFUSAL):
        loss.backward()


def test_a_hook_that_updates_a_frozen_weight_during_the_backward_is_refused():
    early, late, frozen = mlp(2, 512), mlp(2, 512), nn.Linear(512, 512).requires_grad_(False)
    late[1][0].weight.register_post_accumulate_grad_hook(lambda _: through_data([frozen.weight]))
    loss = recomputing_all(lambda x: late(early(x * frozen(x)).detach() + early(frozen(x))).sum())(torch.randn(8, 512))
    with pytest.raises(remat.RematError, match=REFUSAL):
        loss.backward()


@both_compilers
@pytest.mark.parametrize("no_grad", [False, True])
def test_distillation_keeps_its_tiles_and_notices_a_new_head(no_grad, compiler):
    student, teacher = nn.Linear(16, WORDS), nn.Linear(16, WORDS, bias=False).requires_grad_(False)
    x = torch.randn(512, 16)

    def losses():
        with torch.set_grad_enabled(not no_grad):
            target = teacher(x).softmax(-1)
        return F.cross_entropy(student(x), target, reduction="none")

    def gradient(run, write=list):
        loss = run().sum()
        write([teacher.weight])
        return torch.autograd.grad(loss, student.weight)

    run = compiled(losses, compiler, budget="min")
    assert_close(gradient(run), gradient(losses))
    assert remat.report().graphs[0].tiles and remat.measure(lambda: gradient(run)).peak_bytes < 512 * WORDS * 4 / 3
    with pytest.raises(remat.RematError, match=REFUSAL):
        gradient(run, through_data)


def test_a_loss_that_is_kept_keeps_no_weight():
    model = Taught()
    loss = recomputing_all(model)()
    loss.backward()
    weight = weakref.ref(model.teacher[0][0].weight.untyped_storage())
    model.teacher[0][0].weight = None
    assert weight() is None


CHANGES = {
    "every sign": lambda t: t.neg_(),
    "a row's signs": lambda t: t[5].neg_(),
    "the last element": lambda t: t[-1, -1].add_(1),
    "the order of the rows": lambda t: t.copy_(t.flip(0)),
    "a transpose": lambda t: t.copy_(t.T.clone()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_fingerprint_tells_of_a_change_and_of_nothing_else(change, dtype, offset):
    memory = (torch.randn(64 * 64 + 2) * 9).to(dtype)
    tensor = memory[offset : offset + 64 * 64].view(64, 64)
    fingerprint = Fingerprint([tensor])
    memory[-1] += 1
    fingerprint.require_unchanged("changed")
    CHANGES[change](tensor)
    with pytest.raises(remat.RematError, match="changed"):
        fingerprint.require_unchanged("changed")


@pytest.mark.gpu
@pytest.mark.emulated
@both_compilers
def test_a_gpu_checks_its_weights_without_making_the_host_wait(compiler, monkeypatch):
    from tests.emulator import streams

    with torch.device("cuda"):
        model = Taught()
    run = recomputing_all(model, compiler)
    with pytest.raises(remat.RematError, match=REFUSAL):
        model.gradients(run, through_data, "teacher")
    for _ in range(2):
        model.gradients(run, list, "teacher")
    with monkeypatch.context() as patch:
        patch.setattr(streams.Event, "synchronize", lambda _: pytest.fail("the host waits"))
        found = model.gradients(run, list, "teacher")
    assert_close(found, model.gradients(model, list, "teacher"))
    with pytest.raises(RuntimeError, match=REFUSAL):
        model.gradients(run, through_data, "teacher")


@pytest.mark.gpu
@both_compilers
@pytest.mark.parametrize("has_a_hook", [False, True])
def test_a_plan_counts_the_memory_of_checking_weights_on_a_gpu(compiler, has_a_hook):
    from tests.gpu.support import peak_of

    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(64, 64, bias=False).requires_grad_(False), nn.Linear(64, 64), nn.Tanh())
        x = torch.randn(2, 64)
    # The peak is at the check that starts the backward or, with a large gradient and a hook, at the one that ends it.
    model[1].weight.requires_grad_(has_a_hook)
    if has_a_hook:
        model[1].weight.register_post_accumulate_grad_hook(lambda _: None)
    run = recomputing_all(lambda: model(x).sum(), compiler, tile=False)
    run().backward()
    model.zero_grad()
    assert peak_of(lambda: run().backward()) <= remat.report().peak_bytes
    assert "aten.mm" in recomputed_ops()
