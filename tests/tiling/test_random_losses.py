"""Random losses of a wide value, through the backend. `REMAT_EXAMPLES`, `REMAT_SEED` and `REMAT_COMPILER` run more."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.support import compiled

HIDDEN, WIDE = 8, 1200
COMPILER, FIRST = os.environ.get("REMAT_COMPILER", "eager"), int(os.environ.get("REMAT_SEED", 0))


def in_a_window(labels):
    mask = torch.zeros(*labels.shape, WIDE, dtype=torch.bool)
    mask[:, 3:11, 100:700] = True
    return mask


# Each takes a wide value of [batch, length, WIDE], and one label for each of its rows.
STEPS = [
    lambda z, y: z.tanh() * 3,
    lambda z, y: z.log_softmax(-1),
    lambda z, y: z.softmax(1) * 9,
    lambda z, y: z - z.mean((0, 1)),
    lambda z, y: z / z.std(-1, keepdim=True),
    lambda z, y: F.layer_norm(z, [WIDE]),
    lambda z, y: F.normalize(z, dim=-1) * 30,
    lambda z, y: z[:, 1:],
    lambda z, y: z[:, :-2],
    lambda z, y: z.flip(-1) + z,
    lambda z, y: z.masked_fill(y[..., None] % 3 == 0, 0.5) + z.sin(),
    lambda z, y: z + F.one_hot(y, WIDE),
    lambda z, y: z * z.sigmoid().mean(-1, keepdim=True).cumsum(1),
    lambda z, y: torch.stack([z, z.cos()]).logsumexp(0),
    lambda z, y: z.transpose(1, 2).contiguous().sin().transpose(1, 2),
    lambda z, y: z - z.flatten(0, 1).logsumexp(0),
    lambda z, y: z.scatter(-1, y[..., None], 0.0),
    lambda z, y: z.sort(-1, descending=True).values,
    lambda z, y: z - z.median(-1, keepdim=True).values + z.kthvalue(3, keepdim=True).values,
    lambda z, y: z.logcumsumexp(-1) - z.cummax(-1).values + (1 + z.tanh() / 99).cumprod(-1),
    lambda z, y: z + 2 * torch.eye(z.size(1), WIDE),
    lambda z, y: z + 2 * F.one_hot(y, WIDE).roll(1, 1),
    lambda z, y: z.masked_fill(in_a_window(y), 0.5),
    lambda z, y: z.masked_fill(F.pad(F.one_hot(y, WIDE) > 0, (0, 0, 3, 0))[:, 2:-1], 0.5),
]
ENDS = [
    lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()),
    lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1, reduction="none"),
    lambda z, y: z.gather(-1, y[..., None])[..., 0].sum(1),
    lambda z, y: z.flatten(0, 1)[torch.arange(y.numel()), y.flatten()],
    lambda z, y: z.flatten(0, 1)[y[0, :3] % y.numel()].sin(),
    lambda z, y: z.square().mean(),
    lambda z, y: z.sin().sum((0, 1)),
    lambda z, y: z.detach().argmax(-1).eq(y).sum() + z.norm(dim=-1),
    lambda z, y: F.kl_div(z.log_softmax(-1), z.detach().roll(1, -1).softmax(-1), reduction="batchmean"),
]


def random_loss(rng):
    steps, ends = rng.choices(STEPS, k=rng.randint(0, 3)), rng.choices(ENDS, k=rng.randint(1, 2))
    is_one_number, returns_it = rng.random() < 0.5, rng.random() < 0.15

    def loss(hidden, weight, labels):
        wide = first = F.linear(hidden, weight)
        for step in steps:
            wide = step(wide, labels[:, : wide.size(1)])
        results = [end(wide, labels[:, : wide.size(1)]) for end in ends]
        return [sum(r.mean() for r in results)] if is_one_number else results, first if returns_it else None

    return loss


def check(seed):
    """Check one seed's loss, and return whether it was tiled."""
    torch.compiler.reset()
    torch.manual_seed(seed)
    rng = random.Random(seed)
    loss, batch, dynamic = random_loss(rng), rng.choice([1, 2, 3, 8]), rng.random() < 0.15
    length = rng.randint(130, 150) // batch + 5
    hidden, labels = torch.randn(batch, length, HIDDEN, dtype=torch.float64), torch.randint(WIDE, (batch, length))
    inputs = hidden.requires_grad_(), nn.Parameter(torch.randn(WIDE, HIDDEN, dtype=torch.float64) / 2), labels
    for tensor in (hidden, labels) if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(tensor, 1)

    def results(function):
        found, _ = function(*inputs)
        return [*found, *torch.autograd.grad(sum(result.sin().sum() for result in found), inputs[:2])]

    run = compiled(loss, COMPILER, budget="min")
    for _ in range(2):
        torch.testing.assert_close(results(run), results(loss), rtol=1e-8, atol=1e-9)
    peak, report = remat.measure(lambda: results(run)).peak_bytes, remat.report()
    # The caller's `sin` is not compiled.
    assert peak <= report.peak_bytes + 3 * sum(result.nbytes for result in results(loss)[:-2])
    return bool(report.graphs[0].tiles)


@pytest.mark.parametrize("start", range(FIRST, FIRST + int(os.environ.get("REMAT_EXAMPLES", 8)), 4))
def test_the_results_are_the_same_and_the_peak_is_as_planned(start):
    assert any([check(seed) for seed in range(start, start + 4)])  # noqa: C419 (every seed has to run)
