"""A model returns its logits, and the caller's own code turns them into a loss."""

import gc
import weakref
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LabelSmoother

import remat
from bench.harness.stock import graphs_compiled
from bench.workloads.trl_jobs import SMALL, llama
from remat.trainer import RematCallback
from tests.exact.checks import assert_close, both_compilers
from tests.support import compiled

LENGTH, HIDDEN, WORDS = 128, 8, 2100
LOGITS_BYTES = 2 * LENGTH * WORDS * 4
TIGHT = LOGITS_BYTES - 1
slow = pytest.mark.slow


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, HIDDEN), nn.Linear(HIDDEN, WORDS)

    def forward(self, tokens):
        return self.head(self.embed(tokens).sin())


def tokens(length=LENGTH):
    return torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(0))


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def trained(model, step):
    """Return the step's own results, followed by the gradients that it leaves."""
    model.zero_grad()
    torch.manual_seed(0)
    return [*step(), *(parameter.grad for parameter in model.parameters())]


def stepping(run, criterion, length=LENGTH):
    inputs, labels = tokens(length), tokens(length).flip(1)

    def step():
        loss = criterion(run(inputs), labels)
        loss.backward()
        return [loss]

    return step


def assert_as_in_eager(criterion, compiler="eager", budget=TIGHT, dtype=None, model=None):
    """Under a tight budget, also assert that the step takes less than the logits alone would."""
    model = model or Model()
    run = compiled(model, compiler, budget=budget, lazy_outputs=True)
    expected = trained(model, stepping(model, criterion))
    assert_close(trained(model, stepping(run, criterion)), expected, dtype)
    if budget == TIGHT:
        model.zero_grad()
        assert remat.measure(stepping(run, criterion)).peak_bytes <= TIGHT


def shifted(logits, labels):
    logits = logits.float()[..., :-1, :].contiguous()
    return nn.CrossEntropyLoss()(logits.view(-1, logits.size(-1)), labels[..., 1:].reshape(-1))


def with_z_loss(logits, labels):
    normalizer = logits.logsumexp(-1)
    loss = (normalizer - logits.gather(-1, labels[..., None]).squeeze(-1)).mean()
    loss *= 3
    return loss + 0.1 * normalizer.square().mean()


def focal(logits, labels):
    probabilities = F.softmax(logits, -1)
    return -((1 - probabilities) ** 2 * probabilities.log()).take_along_dim(labels[..., None], -1).mean()


TEACHER = torch.randn(2, LENGTH, WORDS, generator=torch.Generator().manual_seed(1)).softmax(-1)
CRITERIA = {
    "shifted": shifted,
    "used twice": with_z_loss,
    "in halves": lambda z, y: torch.sub(*map(cross_entropy, z.chunk(2), y.chunk(2))).sigmoid(),
    "smoothed by Trainer": lambda z, y: LabelSmoother()({"logits": z}, y.masked_fill(y < 99, -100), shift_labels=True),
}
MORE_CRITERIA = {
    "smoothed and weighted": lambda z, y: cross_entropy(z, y, weight=torch.linspace(1, 2, WORDS), label_smoothing=0.1),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "masked": lambda z, y: (cross_entropy(z, y, reduction="none") * (y > 99).flatten()).mean() + z.new_zeros(()),
    "distilled": lambda z, y: F.kl_div(F.log_softmax(z / 2, -1), TEACHER, reduction="batchmean"),
    "indexed": lambda z, y: -z.log_softmax(-1).view(-1, WORDS)[torch.arange(y.numel()), y.flatten()].mean(),
    "focal": focal,
    "by codebook": lambda z, y: sum(cross_entropy(each, y // 3) for each in z.unflatten(-1, (3, -1)).unbind(2)),
    "in uneven parts": lambda z, y: cross_entropy(torch.cat(z.split([700, 1400], -1)[::-1], -1), y),
    "ordinal": lambda z, y: F.pad(z.softmax(-1).cumsum(-1), (1, 0)).flip(-1).gather(-1, y[..., None]).mean(),
}


@both_compilers
@pytest.mark.parametrize("name", [*CRITERIA, *(pytest.param(name, marks=slow) for name in MORE_CRITERIA)])
def test_the_logits_are_never_whole(name, compiler):
    assert_as_in_eager((CRITERIA | MORE_CRITERIA)[name], compiler)


def test_each_op_keeps_the_operands_and_the_grad_mode_of_its_own_time():
    def criterion(logits, labels):
        offsets = torch.linspace(0, 3, WORDS)
        moved = logits + offsets
        offsets.zero_()
        with torch.no_grad():
            constant = logits.sigmoid()
        return cross_entropy(moved * constant - logits.detach().tanh(), labels)

    assert_as_in_eager(criterion)


def test_each_op_keeps_the_autocast_of_its_own_time_and_operands_get_their_gradients():
    model = Model()
    model.scale, model.mix = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.randn(WORDS, 4))

    def criterion(logits, labels):
        logits = logits * model.scale
        with torch.autocast("cpu", torch.bfloat16):
            mixed = logits @ model.mix
        assert (logits.dtype, mixed.dtype) == (torch.float32, torch.bfloat16)
        return mixed.float().square().mean()

    assert_as_in_eager(criterion, dtype=torch.bfloat16, model=model)


def test_a_large_operand_that_is_edited_before_the_loss_is_refused():
    run = compiled(Model(), lazy_outputs=True)
    for read in (torch.sum, lambda z: z.logcumsumexp(-1)):
        target = TEACHER.clone()
        difference = run(tokens()) - target
        target.numpy()[0, 0, 0] += 1
        with pytest.raises(remat.RematError, match="was changed"):
            read(difference)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Tagged(torch.Tensor):
    pass


def edited_through_a_view(logits, labels):
    doubled = logits * 2
    logits[..., :1000].mul_(3)
    logits.data[0] += 1
    return cross_entropy(logits, labels) + doubled.logcumsumexp(-1).mean()


def hooked(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(min=0))
    return cross_entropy(logits / 2, labels)


READERS = [
    edited_through_a_view,
    hooked,
    lambda z, y: cross_entropy(F.dropout(z / 2, 0.3), y) * torch.rand(()),
    lambda z, y: cross_entropy(Reversed.apply(z), y),
    lambda z, y: F.cross_entropy(z[y > 99], y[y > 99]),
    lambda z, y: cross_entropy(F.relu(z * 2, inplace=True), y),
    lambda z, y: checkpoint(cross_entropy, z / 2, y, use_reentrant=False),
    lambda z, y: sum(F.cross_entropy(z[:, n], y[:, n]) for n in range(20)),
    lambda z, y: cross_entropy(z + torch.ones(WORDS).as_subclass(Tagged), y).as_subclass(torch.Tensor),
]


def test_code_that_cannot_be_recorded_reads_the_logits_and_the_report_names_it():
    model = Model()
    run = compiled(model, lazy_outputs=True)
    for criterion in READERS:
        assert_close(trained(model, stepping(run, criterion)), trained(model, stepping(model, criterion)))
    assert len(remat.report().graphs) == 1
    assert any(f"{__name__.rpartition('.')[2]}.py:" in note for note in remat.report().graphs[0].notes)


def test_the_gradient_of_the_logits_can_be_asked_for_after_the_loss_and_a_graph_can_be_retained():
    def by_a_hook(logits, loss):
        logits.register_hook(lambda gradient: gradient.clamp(min=0))
        loss.backward()
        return []

    def by_retaining(logits, loss):
        logits.retain_grad()
        loss.backward()
        return [logits.grad * LENGTH]

    def as_an_input(logits, loss):
        loss.backward(inputs=[logits])
        return [logits.grad * LENGTH]

    def by_its_node(logits, loss):
        found = []
        logits.grad_fn.register_prehook(found.extend)
        loss.backward()
        return [found[0] * LENGTH]

    def twice(logits, loss):
        loss.backward(retain_graph=True)
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
        (loss + 100 * gradient.square().sum()).backward()
        return [gradient * LENGTH]

    def retained(logits, loss):
        loss.backward(retain_graph=True)
        (loss * 2).backward()
        return []

    def step(run, finish):
        logits = run(tokens())
        return finish(logits, 100 * cross_entropy(logits / 2, tokens()))

    model = Model()
    run = compiled(model, budget="min", lazy_outputs=True)
    for finish in (by_a_hook, by_retaining, as_an_input, by_its_node, twice, retained):
        assert_close(*(trained(model, lambda each=each, f=finish: step(each, f)) for each in (run, model)))


def test_metrics_need_no_whole_logits_until_the_weights_change():
    def step(run):
        logits = run(tokens())
        cross_entropy(logits, tokens()).backward()
        best = torch.max(logits.data, -1)
        return [logits.argmax(-1), best.values, best.indices]

    model = Model()
    run = compiled(model, budget=TIGHT, lazy_outputs=True)
    assert_close(trained(model, lambda: step(run)), trained(model, lambda: step(model)))
    assert remat.measure(lambda: step(run)).peak_bytes <= TIGHT
    logits = run(tokens())
    torch.optim.SGD(model.parameters(), fused=True).step()
    with pytest.raises(remat.RematError, match="was changed"):
        logits.argmax(-1)


@slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_keeps_the_budget(mode):
    model = Model()
    run = compiled(model, budget=TIGHT, lazy_outputs=True)
    with mode():
        assert_close([shifted(run(tokens()), tokens())], [shifted(model(tokens()), tokens())])
        assert remat.measure(lambda: shifted(run(tokens()), tokens())).peak_bytes <= TIGHT


@slow
@both_compilers
def test_changing_lengths_and_numbers_stop_compiling(compiler):
    model, counts = Model(), []
    run = compiled(model, compiler, budget=TIGHT, lazy_outputs=True)
    for length in (128, 144, 150, 131, 177):

        def criterion(logits, labels, length=length):
            return F.cross_entropy(logits.view(2 * length, WORDS) / (length / 100), labels.view(-1))

        assert_close(*(trained(model, stepping(each, criterion, length)) for each in (run, model)))
        counts.append(graphs_compiled())
    assert counts[1] == counts[-1]
    model.zero_grad()
    assert remat.measure(stepping(run, criterion, length)).peak_bytes <= TIGHT


@pytest.mark.filterwarnings("ignore:.*budget")
@pytest.mark.parametrize("is_read", [False, True])
def test_the_budget_that_a_refusal_names_holds(is_read):
    model, criterion = Model(), lambda z, y: cross_entropy(z.logcumsumexp(-1) if is_read else z, y)
    step = stepping(compiled(model, budget=1000, lazy_outputs=True), criterion)
    with pytest.raises(remat.BudgetError) as refusal:
        trained(model, step), trained(model, step)
    budget = refusal.value.lowest_peak_bytes
    step = stepping(compiled(model, budget=budget, lazy_outputs=True), criterion)
    for _ in range(2):
        trained(model, step)
    model.zero_grad()
    assert remat.measure(step).peak_bytes <= budget
    assert ("reads it whole" in str(refusal.value)) == is_read == (budget > LOGITS_BYTES / 2)


def test_a_detached_output_keeps_no_graph_and_can_be_saved(tmp_path):
    model, leaf = nn.Linear(HIDDEN, WORDS), torch.randn(2 * LENGTH, HIDDEN, requires_grad=True)
    run, features = compiled(nn.Sequential(model), lazy_outputs=True), leaf.sin()
    logits, expected = run(features).detach(), model(features).detach()
    features = weakref.ref(features)
    gc.collect()
    assert features() is None and "Lazy" in repr(logits)
    safetensors.torch.save_file({"logits": logits, "half": logits.half()}, tmp_path / "saved")
    saved = safetensors.torch.load_file(tmp_path / "saved")
    assert_close([saved["logits"], saved["half"]], [expected, expected.half()])


def test_a_head_that_is_compiled_alone_is_tiled():
    model = Model()
    head = compiled(nn.Sequential(model.head), budget=TIGHT, lazy_outputs=True)
    step = stepping(lambda inputs: head(model.embed(inputs).sin()), cross_entropy)
    assert_close(trained(model, step), trained(model, stepping(model, cross_entropy)))
    model.zero_grad()
    assert remat.measure(step).peak_bytes <= TIGHT


def test_the_loss_of_a_convolution_that_is_resized_is_compiled_with_it():
    model = nn.Sequential(nn.Conv2d(3, 20, 1), nn.Upsample(scale_factor=8, mode="bilinear"))
    images, labels = torch.randn(2, 3, 12, 12), torch.randint(20, (2, 96, 96))

    def step(run):
        loss = F.cross_entropy(logits := run(images), labels)
        loss.backward()
        assert run is model or "Lazy" in repr(logits)
        return [loss, logits]

    run = compiled(model, lazy_outputs=True)
    assert_close(trained(model, lambda: step(run)), trained(model, lambda: step(model)))


@slow
def test_a_policy_and_its_reference_under_autocast_share_one_loss():
    def step(policy, reference):
        with torch.autocast("cpu", torch.bfloat16):
            logits = policy(inputs).float()
            with torch.no_grad():
                target = reference(inputs).float()
        loss = F.kl_div(logits.log_softmax(-1), target.log_softmax(-1), reduction="batchmean", log_target=True)
        loss.backward()
        return [loss]

    models, inputs = [Model(), Model()], tokens(2 * LENGTH)
    runs = [compiled(model, budget=TIGHT, lazy_outputs=True) for model in models]
    assert_close(trained(models[0], lambda: step(*runs)), trained(models[0], lambda: step(*models)), torch.bfloat16)
    assert all(parameter.grad is None for parameter in models[1].parameters())
    models[0].zero_grad()
    assert remat.measure(lambda: step(*runs)).peak_bytes <= TIGHT


@slow
@pytest.mark.gpu
@both_compilers
def test_a_loss_is_recorded_on_a_gpu(compiler):
    def step(run):
        with torch.autocast("cuda", torch.bfloat16):
            loss = shifted(run(inputs), inputs)
        loss.backward()
        return [loss]

    model, inputs = Model().cuda(), tokens(2 * LENGTH).cuda()
    run = compiled(model, compiler, budget=TIGHT, lazy_outputs=True)
    assert_close(trained(model, lambda: step(run)), trained(model, lambda: step(model)), torch.bfloat16)
    model.zero_grad()
    assert remat.measure(lambda: step(run)).peak_bytes <= TIGHT


@slow
def test_a_loop_that_keeps_its_predictions_keeps_the_budget():
    model, kept = Model(), []
    run = compiled(model, budget=TIGHT, lazy_outputs=True)

    def step():
        logits = run(tokens())
        cross_entropy(logits, tokens()).backward()
        kept[:] = torch.max(logits, -1)

    for _ in range(4):
        model.zero_grad()
        assert remat.measure(step).peak_bytes <= TIGHT
    assert_close(kept, list(torch.max(model(tokens()), -1)))


@slow
def test_a_criterion_that_is_compiled_itself_is_recorded():
    model = Model()
    step = stepping(compiled(model, budget=TIGHT, lazy_outputs=True), torch.compile(shifted, backend="aot_eager"))
    assert_close(trained(model, step), trained(model, stepping(model, shifted)))
    model.zero_grad()
    assert remat.measure(step).peak_bytes <= TIGHT


@slow
@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp_reduces_the_gradients_of_a_recorded_loss(finds_unused, monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)  # Dynamo then cuts even a model this small.

    def doubled(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() * 2)
        return future

    model = Model()
    expected = trained(model, stepping(model, lambda z, y: 200 * cross_entropy(z, y)))[1:]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05, find_unused_parameters=finds_unused)
        parallel.register_comm_hook(None, doubled)
        step = stepping(compiled(parallel, budget=TIGHT, lazy_outputs=True), lambda z, y: 100 * cross_entropy(z, y))
        for _ in range(3):
            assert_close(trained(model, step)[1:], expected)
        model.zero_grad()
        assert finds_unused or remat.measure(step).peak_bytes <= TIGHT
    finally:
        dist.destroy_process_group()


def by_the_callers_function(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1], labels[:, 1:], reduction="sum") / num_items_in_batch


@slow
@pytest.mark.parametrize(
    ("smoothing", "function", "is_whole"), [(0.1, None, False), (0, by_the_callers_function, True)]
)
def test_trainer_never_holds_the_logits_of_its_own_loss(smoothing, function, is_whole, tmp_path):
    def run(*callbacks):
        settings = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": "none"}
        trainer = transformers.Trainer(
            llama(replace(SMALL, vocabulary=words)),
            transformers.TrainingArguments(tmp_path, label_smoothing_factor=smoothing, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            compute_loss_func=function,
            callbacks=list(callbacks),
        )
        trainer.train()
        return [entry[name] for entry in trainer.state.log_history[:3] for name in ("loss", "grad_norm")]

    rows, words = tokens(256).view(8, 64), 8192
    budget = rows.numel() * words * 4 - 1
    callback = RematCallback(budget="min" if is_whole else budget, compiler="eager")
    assert run(callback) == pytest.approx(run(), rel=1e-3)
    assert remat.report().measured_peak_bytes <= budget
