"""A small model that can be cut into graphs in several ways. One activation of `batch()` is 64 KiB."""

import torch
from torch import nn

import remat
from bench.harness.stock import graphs_compiled
from tests.support import measured_peak

WIDTH, ROWS = 32, 512
UNIT = WIDTH * ROWS * 4


class Block(nn.Module):
    """A block that saves four units beside its input, or none if it is recomputed."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).sin())


class Stack(nn.Module):
    def __init__(self, depth=8, broken=False):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.broken = broken

    def forward(self, x):
        half = len(self.blocks) // 2
        x = through(self.blocks[:half], self.stem(x))
        if self.broken:
            torch._dynamo.graph_break()
        return through(self.blocks[half:], x).square().mean()


def through(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def whole(model, **options):
    model.compile(backend="remat", options={"compiler": "eager", **options})
    return model


def by_block(model, **options):
    for block in model.blocks:
        whole(block, **options)
    return model


def train(model, x, steps=1):
    """Run some steps, and return how many graphs were compiled."""
    before = graphs_compiled()
    for _ in range(steps):
        model.zero_grad()
        model(x).backward()
    return graphs_compiled() - before


def peak(model, x):
    return measured_peak(model, lambda: model(x).backward())


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def notes():
    report = remat.report()
    return " ".join([*report.notes, *(note for graph in report.graphs for note in graph.notes)])
