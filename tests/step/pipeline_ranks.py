"""Runs one stage of a pipeline on each of two ranks. Each writes what it measured, for test_distributed.py to read."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from tests.step.models import ROWS, UNIT, WIDTH, Block
from tests.support import measured_peak, recomputed_ops

SCHEDULES = {"GPipe": ScheduleGPipe, "1F1B": Schedule1F1B}
MICRO_BATCHES = 4
BUDGETS = {"GPipe": 44 * UNIT, "1F1B": 26 * UNIT}


def figures(name, compiler):
    torch.compiler.reset()
    torch.manual_seed(0)
    rank, stages = dist.get_rank(), [nn.Sequential(*(Block() for _ in range(4))) for _ in range(2)]
    x, target = torch.randn(2, MICRO_BATCHES * ROWS, WIDTH)
    plain = copy.deepcopy(stages)
    F.mse_loss(plain[1](plain[0](x)), target).backward()
    stages[rank].compile(backend="remat", options={"compiler": compiler, "budget": BUDGETS[name]})
    stage = PipelineStage(stages[rank], rank, 2, torch.device("cpu"))
    schedule = SCHEDULES[name](stage, MICRO_BATCHES, loss_fn=F.mse_loss)

    def step():
        schedule.step(x) if rank == 0 else schedule.step(target=target, return_outputs=False)

    for _ in range(3):  # The first step also finds the stages' shapes, and makes the buffers that they receive in.
        stages[rank].zero_grad()
        step()
    peaks = [measured_peak(stages[rank], step) for _ in range(2)]
    pairs = zip(stages[rank].parameters(), plain[rank].parameters())
    error = max(float((ours.grad - theirs.grad).abs().max() / theirs.grad.abs().max()) for ours, theirs in pairs)
    return {"peak": max(peaks), "budget": BUDGETS[name], "recomputed": len(recomputed_ops()), "error": error}


if __name__ == "__main__":
    folder, compiler, *names = sys.argv[1:]
    dist.init_process_group("gloo")
    found = {name: figures(name, compiler) for name in names}
    (Path(folder) / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
