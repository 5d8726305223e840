"""Models and checks that several test files share."""

import torch
from torch import nn

import remat
from remat.plan.graph import Action


def mlp(depth=6, width=32, *extras):
    """Return blocks of Linear, one module from each factory in `extras`, and Tanh."""
    blocks = (nn.Sequential(nn.Linear(width, width), *(make() for make in extras), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*blocks)


class WithLoss(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x).float().square().mean()


def compiled(model, compiler="eager", dynamic=None, **options):
    return torch.compile(model, backend="remat", dynamic=dynamic, options={"compiler": compiler, **options})


def measured_peak(model, step):
    model.zero_grad()
    return remat.measure(step).peak_bytes


def recomputed_ops():
    """Return the name of each op that the latest step ran again, once for each time."""
    graphs = remat.report().plans
    return [g.graph.ops[index].target for g in graphs for action, index in g.plan.schedule if action is Action.RERUN]
