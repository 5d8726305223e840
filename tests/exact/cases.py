"""The registry of programs on which recomputation has gone wrong somewhere, and the pieces that they are made of.

A case takes a function like torch.compile, and returns tensors. Given the identity, it is its own eager reference.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.support import mlp

DEVICE = "cpu"  # Autocast uses this device. The GPU tests change it, and make it torch's default.
ROWS, WIDTH = 48, 8  # At these sizes activations outweigh parameters. Using one shape lets Inductor reuse its kernels.
# With this many rows a mask outweighs the state of the CPU's generator, and an activation may be offloaded.
MANY_ROWS = 2048


@dataclass(frozen=True)
class Case:
    run: Callable
    report: str  # The case is modelled on this public bug report.
    random: bool
    recomputes: bool  # The lowest peak needs recomputation.
    dtype: torch.dtype  # This is the coarsest dtype that its results pass through.


CASES: dict[str, Case] = {}


def case(report, *, random=False, recomputes=True, dtype=torch.float32):
    def register(run):
        CASES[run.__name__] = Case(run, report, random, recomputes, dtype)
        return run

    return register


def tower(*extras, depth=4):
    return mlp(depth, WIDTH, *extras)


def layers(depth=4, **options):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, **options) for _ in range(depth))


def batch(*shape):
    return torch.randn(shape or (ROWS, WIDTH), requires_grad=True)


def low_precision(dtype=torch.bfloat16, **options):
    return torch.autocast(DEVICE, dtype=dtype, **options)


def weighted_sum(output):
    """Return a sum that gives every element a gradient of its own, without drawing random numbers."""
    return (output.float().flatten() * torch.linspace(0, 40, output.numel()).sin()).sum()


def gradients(*owners):
    found = [t for owner in owners for t in (owner.parameters() if isinstance(owner, nn.Module) else [owner])]
    return [None if tensor.grad is None else tensor.grad.clone() for tensor in found]


def backpropagate(output, *owners):
    weighted_sum(output).backward()
    return [output, *gradients(*owners)]


def checkpointed(function, *args, **options):
    """Checkpoint only when compiled, since eager checkpointing has several of these faults and is no reference."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False, **options)
    return function(*args)


def policy(choices, otherwise=CheckpointPolicy.PREFER_RECOMPUTE):
    """Return a `context_fn` that gives each op in `choices` its policy."""

    def choose(context, op, *args, **kwargs):
        return choices.get(op, otherwise)

    return functools.partial(create_selective_checkpoint_contexts, choose)
