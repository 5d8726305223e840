"""Tests the callback with TRL's Triton head, 4-bit weights and Liger's kernels."""

from dataclasses import replace
from unittest import mock

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import remat
from tests.exact.checks import assert_close, ignore_overruled, step
from tests.gpu.support import peak_of
from tests.support import WithLoss, compiled, recomputed_ops

pytestmark = [pytest.mark.gpu, ignore_overruled]
both_compilers = pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])


@both_compilers
def test_4_bit_layers_are_recomputed_within_the_plan(compiler):
    layers = [part for _ in range(4) for part in (bnb.nn.Linear4bit(64, 64, quant_type="nf4"), nn.Tanh())]
    model, x = WithLoss(nn.Sequential(*layers)).cuda().requires_grad_(False), torch.randn(128, 64, device="cuda")
    expected, run = step(model, x.requires_grad_()), compiled(model, compiler, budget="min")
    assert_close(step(run, x), expected)
    x.grad = None
    assert peak_of(lambda: run(x).backward()) <= remat.report().peak_bytes < remat.report().baseline_peak_bytes
    assert "bitsandbytes.dequantize_4bit" in recomputed_ops()


@both_compilers
def test_ligers_rotation_is_recomputed_though_it_writes_in_place(compiler):
    rotation = pytest.importorskip("liger_kernel.ops").LigerRopeFunction
    x, angles = torch.randn(1, 2, 4, 16, device="cuda", requires_grad=True), torch.randn(1, 4, 16, device="cuda")

    def model(x):
        query, key = rotation.apply(x.sin(), x.cos(), angles.cos(), angles.sin())
        return (query * key).sin().sum()

    assert_close(step(compiled(model, compiler, recompute="*"), x), step(model, x))
    assert "triton._triton_rope" in recomputed_ops()


def test_sft_keeps_its_losses_below_checkpointing(tmp_path):
    from bench.suites.trainers import losses_of, measure_last_step
    from bench.workloads.trl_jobs import SMALL, trainer_for
    from remat.trainer import RematCallback

    def run(*callbacks):
        figures, size = {}, replace(SMALL, tokens=8)
        trainer = trainer_for("sft", size, tmp_path, callbacks, max_steps=3, use_cpu=False, dataloader_pin_memory=False)
        measure_last_step(trainer, figures)
        trainer.train()
        return losses_of(trainer), figures["peak_bytes"]

    with mock.patch("torch.cuda.device_count", return_value=1):  # With more cards, Trainer would use DataParallel.
        (expected, checkpointed), (losses, peak) = run(), run(RematCallback(budget="min", compiler="eager"))
    assert losses == pytest.approx(expected, rel=1e-5)
    assert peak < checkpointed and recomputed_ops()


def test_several_gpus_in_one_process_are_refused(tmp_path):
    from bench.workloads.trl_jobs import SMALL, trainer_for
    from remat.trainer import RematCallback

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with pytest.raises(remat.RematError, match="DataParallel"):
        trainer_for("sft", SMALL, tmp_path, [RematCallback()], use_cpu=False)
