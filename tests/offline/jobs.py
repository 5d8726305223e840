"""Targets for `remat analyze`, and a way to run it."""

import json
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from remat.cli import main
from tests.step.models import Stack
from tests.support import WithLoss, compiled, mlp

HERE = "tests.offline.jobs"
AWKWARD_NAMES = ["<script>alert(1)</script>", "[red]", "\x1b[2J"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def analyze(capsys, *args):
    return Outcome(main(["analyze", *map(str, args)]), *capsys.readouterr())


def memory_of(answer):
    """Return the "device_memory" entry of a report or of the command's JSON."""
    return (answer if isinstance(answer, dict) else json.loads(answer.to_json()))["device_memory"]


def job_peak(answer):
    memory = memory_of(answer)
    return memory["total_bytes"] - memory["slack_bytes"]


def chain():
    print("what a model prints")
    return WithLoss(mlp(8)), (torch.randn(512, 32),)


def broken_in_two():
    return Stack(broken=True), {"x": torch.randn(512, 32)}


def heavy(rows=256):
    """Return a job whose parameters, of 1 MiB a layer, weigh as much as its activations."""
    return WithLoss(mlp(4, 512, nn.GELU)), (torch.randn(rows, 512),)


class Shared(nn.Module):
    """A model of two graphs, each with layers of its own and one that they share."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.last = mlp(2, 512), mlp(1, 512), mlp(2, 512)

    def forward(self, x):
        x = self.shared(self.first(x))
        torch._dynamo.graph_break()
        return self.last(self.shared(x)).square().mean()


def shared():
    return Shared(), (torch.randn(256, 512),)


LOOPS = {"plain": {}, "accumulate": {"accumulate": True}, "hooks": {"optimizer_in_backward": True}}
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


def trained(model, x, loop, optimizer="adamw-fused", **options):
    """Run a real job until its plans have settled. Return a function for one more step, and the optimizers."""
    run, parameters = compiled(model, **options), list(model.parameters())
    groups = [[parameter] for parameter in parameters] if loop == "hooks" else [parameters]
    optimizers = {group[0]: OPTIMIZERS[optimizer](group) for group in groups}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    def step():
        for _ in range(1 + (loop == "accumulate")):
            run(x).backward()
        if loop != "hooks":
            update(parameters[0])

    for parameter in parameters if loop == "hooks" else ():
        parameter.register_post_accumulate_grad_hook(update)
    for _ in range(4):
        step()
    return step, list(optimizers.values())


def awkwardly_named():
    body = nn.Sequential()
    for name in AWKWARD_NAMES:
        body.add_module(name, nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Tanh()))
    return WithLoss(body), (torch.randn(512, 32),)


def terabyte():
    """Return a job whose weight alone is 4 TiB."""
    return nn.Sequential(nn.Linear(2**20, 2**20), nn.Tanh()).cuda(), (torch.randn(8, 2**20, device="cuda"),)


def throws_when_built():
    raise KeyError("no such checkpoint")


def throws_when_called():
    return nn.Linear(3, 3), (torch.randn(2, 4),)


def returns_only_a_model():
    return nn.Linear(3, 3)


def has_no_gradient():
    return nn.Linear(3, 3).requires_grad_(False), (torch.randn(2, 3),)
