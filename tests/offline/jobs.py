"""Targets for `remat analyze`, and a way to run it."""

import json
from typing import NamedTuple

import torch
from torch import nn

from remat.cli import main
from tests.steps.models import Stack
from tests.support import WithLoss, mlp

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


def chain():
    print("what a model prints")
    return WithLoss(mlp(8)), (torch.randn(512, 32),)


def broken_in_two():
    return Stack(broken=True), {"x": torch.randn(512, 32)}


def awkwardly_named():
    body = nn.Sequential()
    for name in AWKWARD_NAMES:
        body.add_module(name, nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Tanh()))
    return WithLoss(body), (torch.randn(512, 32),)


def terabyte():
    """Its first weight alone is 4 TiB."""
    return nn.Sequential(nn.Linear(2**20, 2**20), nn.Tanh()).cuda(), (torch.randn(8, 2**20, device="cuda"),)


def throws_when_built():
    raise KeyError("no such checkpoint")


def throws_when_called():
    return nn.Linear(3, 3), (torch.randn(2, 4),)


def returns_only_a_model():
    return nn.Linear(3, 3)


def has_no_gradient():
    return nn.Linear(3, 3).requires_grad_(False), (torch.randn(2, 3),)
