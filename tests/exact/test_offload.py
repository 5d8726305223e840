"""Offloading to a directory changes no bit, and leaves no file."""

import errno
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy

import remat
import remat.runtime.transfers  # This registers the ops that some tests call directly.
from remat.plan.graph import Action, Kind
from tests.exact.cases import MANY_ROWS, WIDTH, batch, checkpointed, layers, policy, tower
from tests.exact.checks import (
    assert_close,
    assert_identical,
    assert_same,
    both_compilers,
    instructions_of,
    recomputing_nothing,
    step,
)
from tests.support import WithLoss, compiled, measured_peak, recomputed_ops

BLOCKS = {
    "plain": lambda layer, x: layer(x).tanh(),
    "views": lambda layer, x: torch.mul(*layer(x).unflatten(1, (2, -1)).unbind(1)).repeat(1, 2),
    "non-contiguous": lambda layer, x: layer(x).T.contiguous().T.sin().tanh(),
    "in-destination first op": lambda layer, x: layer(x.relu_()) + 0.5,
    "dropout": lambda layer, x: F.dropout(layer(x), 0.3).sin(),
    "several results": lambda layer, x: F.layer_norm(layer(x), (WIDTH,)).sort(1).values,
}


def offloading(function, destination, compiler="eager", **options):
    """Compile a function with recomputation ruled out, so that only offloading can lower its peak."""
    return compiled(function, compiler, budget="min", keep="*", offload=destination, **options)


def stack_of(block):
    model = layers(5)

    def run(x):
        x = x + 0
        for layer in model:
            x = block(layer, x)
        return x

    return model, run


@both_compilers
@pytest.mark.parametrize("block", BLOCKS)
def test_offloaded_values_give_the_same_gradients(block, compiler, tmp_path):
    (model, run), x = stack_of(BLOCKS[block]), batch(MANY_ROWS, WIDTH)
    found = step(offloading(run, tmp_path, compiler), x, model)
    assert instructions_of(Action.LOAD)
    assert_same(found, step(recomputing_nothing(run, compiler), x, model), compiler)


@pytest.mark.slow
def test_a_mask_that_inductor_makes_early_is_offloaded_in_the_forward(tmp_path):
    blocks = (part for _ in range(4) for part in (nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.1)))
    model, x = WithLoss(nn.Sequential(*blocks, nn.MaxPool1d(2))), torch.randn(512, 256)
    found = step(offloading(model, tmp_path, "inductor"), x, model)
    (report,) = remat.report().graphs
    actions = [action for action, _ in report.plan.schedule]
    forward = report.plan.schedule[: actions.index(Action.BEGIN_BACKWARD)]
    assert Kind.TEMPORARY in {report.graph.values[value].kind for action, value in forward if action is Action.STORE}
    assert_same(found, step(recomputing_nothing(model, "inductor"), x, model), "inductor")


def test_offloading_lowers_the_measured_peak_to_the_planned_one(tmp_path):
    model, x = WithLoss(tower(depth=8)), torch.randn(MANY_ROWS, WIDTH)

    def peak(run):
        run(x).backward()
        return measured_peak(model, lambda: run(x).backward())

    assert peak(offloading(model, tmp_path)) <= remat.report().peak_bytes < 0.6 * peak(recomputing_nothing(model))


@both_compilers
def test_finished_gradients_wait_outside_memory(compiler, tmp_path):
    model = WithLoss(nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(128, 128), nn.Tanh()))))
    x = torch.randn(512, 128)
    run = offloading(model, tmp_path, compiler)
    found = step(run, x, model)
    (report,) = remat.report().graphs
    assert Kind.GRADIENT in {
        report.graph.values[value].kind for action, value in report.plan.schedule if action is Action.LOAD
    }
    # An op reads two activations and writes a third. Beside them, the six weights' gradients would take 384 KiB.
    assert measured_peak(model, lambda: run(x).backward()) < 3 * x.nbytes + 128 * 1024
    assert_same(found, step(recomputing_nothing(model, compiler), x, model), compiler)


@pytest.mark.slow
def test_a_value_that_inductor_would_lay_out_differently_leaves_memory(tmp_path):
    def attend(x):
        for _ in range(6):
            heads = x.transpose(1, 2)
            rotated = heads + torch.cat([-heads[..., 16:], heads[..., :16]], -1)
            x = F.scaled_dot_product_attention(rotated, rotated, heads).transpose(1, 2)
        return x.sum()

    x = batch(4, 64, 4, 32)
    run = offloading(attend, tmp_path, "inductor")
    run(x).backward()
    assert instructions_of(Action.LOAD)
    (report,) = remat.report().graphs
    assert remat.measure(lambda: run(x)).peak_bytes <= report.plan.forward_peak_bytes + x.nbytes


@both_compilers
def test_a_retained_graph_loads_its_values_again(compiler, tmp_path):
    model, x = tower(depth=5), batch(MANY_ROWS, WIDTH)
    loss = offloading(model, tmp_path, compiler)(x).square().sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert instructions_of(Action.LOAD)
    assert_identical(torch.autograd.grad(loss, x), first)


def test_another_size_is_offloaded_by_the_same_code(tmp_path):
    model = tower(depth=5)
    run = offloading(model, tmp_path, dynamic=True)
    for x in (batch(MANY_ROWS, WIDTH), batch(5, WIDTH), batch(MANY_ROWS + 5, WIDTH)):
        assert_identical(step(run, x, model), step(model, x, model))
    assert instructions_of(Action.LOAD)


def test_small_values_are_not_offloaded(tmp_path):
    model = tower(depth=5)
    step(offloading(model, tmp_path), batch(), model)
    assert not instructions_of(Action.STORE)


def with_offloaded_products(choice):
    model, context = tower(nn.SiLU), policy({torch.ops.aten.addmm.default: choice})
    return model, lambda x: checkpointed(model, x, context_fn=context)


@both_compilers
@pytest.mark.parametrize("choice", [CheckpointPolicy.MUST_CPU_OFFLOAD, CheckpointPolicy.PREFER_CPU_OFFLOAD])
def test_a_policy_offloads_even_small_values_with_room_to_spare(choice, compiler, tmp_path):
    (model, run), x = with_offloaded_products(choice), batch()
    assert_same(step(compiled(run, compiler, offload=tmp_path), x, model), step(model, x, model), compiler)
    assert len(instructions_of(Action.STORE)) == 4 and "aten.addmm" not in recomputed_ops()


def test_a_policy_with_nowhere_to_offload_to_saves_in_place_and_warns():
    model, run = with_offloaded_products(CheckpointPolicy.MUST_CPU_OFFLOAD)
    with pytest.warns(UserWarning, match="`offload` option is not set"):
        step(compiled(run, budget="min"), batch(), model)
    assert not instructions_of(Action.STORE) and "aten.addmm" not in recomputed_ops()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5), (2, 3, 4)])
def test_a_value_comes_back_from_a_file_with_its_numbers_and_strides(dtype, shape, tmp_path):
    value = (torch.randn(shape) * 9).to(dtype).permute(list(reversed(range(len(shape)))))
    loaded = torch.ops.remat.load(torch.ops.remat.store(value, str(tmp_path)), value.device)
    torch.testing.assert_close(loaded, value, rtol=0, atol=0, check_stride=True)


def test_a_value_that_was_loaded_leaves_resident_memory_and_loads_again(tmp_path):
    value, process = torch.randn(2**23), psutil.Process()
    stored = torch.ops.remat.store(value, str(tmp_path))
    torch.ops.remat.load(stored, value.device)
    mapped = [mapping.rss for mapping in process.memory_maps() if str(tmp_path) in mapping.path]
    assert mapped == [0]
    assert torch.equal(torch.ops.remat.load(stored, value.device), value)


def test_host_is_refused_for_a_model_on_the_cpu():
    with pytest.raises(remat.RematError, match="Give a directory instead"):
        offloading(tower(depth=1), "host")(batch())


def test_a_directory_that_cannot_be_written_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(remat.RematError, match=r"cannot offload .*file.below"):
        offloading(tower(depth=1), tmp_path / "file" / "below")(batch())


@pytest.mark.parametrize(("code", "advice"), [(errno.ENOSPC, "with room"), (errno.EMFILE, "ulimit")])
def test_a_failing_write_stops_the_step_and_the_next_one_is_right(code, advice, tmp_path, monkeypatch):
    model, x = tower(depth=5), batch(MANY_ROWS, WIDTH)
    run, make_file = offloading(model, tmp_path), tempfile.TemporaryFile
    expected = step(run, x, model)

    def fail(data):
        raise OSError(code, "the write failed")

    def failing_file(**options):
        file = make_file(**options)
        file.write = fail
        return file

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", failing_file)
        with pytest.raises(remat.RematError, match=f"the write failed.*{advice}"):
            run(x)
    assert_identical(step(run, x, model), expected)


def test_no_file_has_a_name_while_a_step_is_under_way(tmp_path):
    output = offloading(tower(depth=5), tmp_path)(batch(MANY_ROWS, WIDTH))
    assert output.grad_fn and instructions_of(Action.STORE) and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_killed_process_leaves_no_file(tmp_path):
    script = (
        "import sys, torch, remat.runtime.transfers\n"
        "stored = torch.ops.remat.store(torch.ones(2**16), sys.argv[1])\n"
        "print('stored', flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as child:
        said = child.stdout.readline()
        child.kill()
    assert said == "stored\n" and not list(tmp_path.iterdir())


@pytest.mark.gpu
@both_compilers
def test_values_offloaded_to_the_host_give_the_same_gradients(compiler):
    model, x = WithLoss(tower(depth=8)).cuda(), torch.randn(2 * MANY_ROWS, WIDTH, device="cuda")

    def gradients(run):
        return list(torch.autograd.grad(run(x), list(model.parameters())))

    found = gradients(offloading(model, "host", compiler))
    assert instructions_of(Action.LOAD)
    assert_close(found, gradients(model))
