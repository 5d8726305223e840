"""A GPU's matrix products keep their values when they are padded, and when tiles add them up in fp32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.passes.joint import padding
from tests.gpu.observing import products_in
from tests.gpu.support import error_in_norm

pytestmark = pytest.mark.gpu


class Head(nn.Module):
    def __init__(self, words, bias=False, tied=False):
        super().__init__()
        self.table, self.head = nn.Embedding(words, 16), nn.Linear(16, words, bias=bias)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return F.cross_entropy(self.head(self.table(ids).tanh()).float(), ids.roll(1))


class Batched(nn.Module):
    """A product whose sizes are odd, and whose result is read through a view that needs it to be contiguous."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(2, 11, 13)), nn.Parameter(torch.randn(2, 11, 9))

    def forward(self, ids):
        return (self.left.mT.bmm(self.right).view(-1).float() / 8).sin().sum()


def gradients(run, model, ids):
    return torch.autograd.grad(run(ids), list(model.parameters()))


@pytest.mark.parametrize(
    ("make", "budget"),
    [
        (lambda: Head(509, tied=True), "min"),
        (Batched, "1GiB"),
        pytest.param(lambda: Head(509, bias=True), "1GiB", marks=pytest.mark.slow),
    ],
    ids=["tied head in tiles", "batched", "head with a bias"],
)
def test_padded_products_keep_their_gradients(make, budget, monkeypatch):
    # At sizes that the emulator can compute, padding would not pay.
    monkeypatch.setattr(padding, "_pays", lambda product, paddings, *_: any(paddings))
    model, ids = make().to("cuda", torch.bfloat16), torch.randint(509, (2048,)).cuda()
    run = torch.compile(model, backend="remat", options={"budget": budget})
    for found, expected in zip(gradients(run, model, ids), gradients(model, model, ids)):
        assert error_in_norm([found], [expected]) < 2e-2
    assert all(right[-1] % 8 == 0 for _, right in products_in(lambda: gradients(run, model, ids)))
    assert ("Tiled" in str(remat.report())) == (budget == "min")


def test_a_tiled_heads_gradient_is_rounded_once():
    model, ids = Head(512).to("cuda", torch.bfloat16), torch.randint(512, (2048,)).cuda()
    run = torch.compile(model, backend="remat", options={"budget": "min", "compiler": "eager"})
    found, expected = (gradients(each, model, ids)[1] for each in (run, model))
    assert "Tiled" in str(remat.report()) and error_in_norm([found], [expected]) < 2**-8
