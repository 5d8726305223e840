"""Under "auto", a job follows the card while another process takes memory and gives it back."""

import random

import pytest
import torch
from torch import nn

import remat
from tests import nullgpu
from tests.nullgpu.support import MIB, compiled, empty

pytestmark = [pytest.mark.gpu, pytest.mark.null_gpu]

CARD, WIDTH, LONGEST = 2048 * MIB, 1024, 12_000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Neighbour:
    """Another process, which takes a quarter of the card only when that is free, and never during a call of remat's."""

    def __init__(self):
        self.draws, self.held, self.changes = random.Random(0), 0, 0

    def may_change(self, *_):
        if self.draws.random() < 0.02:
            torch.cuda.empty_cache()
            wanted = CARD // 4 - self.held
            if wanted - self.held <= torch.cuda.mem_get_info()[0]:
                self.hold(wanted)

    def hold(self, size):
        nullgpu.counters().device_bytes += size - self.held
        self.held, self.changes = size, self.changes + 1


@pytest.mark.parametrize(("compiler", "steps"), [("eager", 40), pytest.param("inductor", 200, marks=pytest.mark.slow)])
def test_a_job_survives_random_lengths_while_a_quarter_of_the_card_comes_and_goes(compiler, steps):
    neighbour, lengths, extra_flops = Neighbour(), random.Random(1), set()
    with nullgpu.card(capacity=CARD):
        blocks = [Block().to("cuda", torch.bfloat16) for _ in range(8)]
        runs = [compiled(block, compiler, dynamic=True) for block in blocks]
        optimizer = torch.optim.AdamW(nn.ModuleList(blocks).parameters(), fused=True)
        try:
            for _ in range(steps):
                hidden = empty(lengths.randrange(256, LONGEST), WIDTH)
                for run in runs:
                    neighbour.may_change()
                    hidden = run(hidden)
                    hidden.register_hook(neighbour.may_change)
                hidden.sum().backward()
                del hidden
                optimizer.step()
                optimizer.zero_grad()
                extra_flops.add(remat.report().extra_flops)
        finally:
            neighbour.hold(0)
    assert neighbour.changes > steps // 10 and min(extra_flops) == 0 < max(extra_flops)
