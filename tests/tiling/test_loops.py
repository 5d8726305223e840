"""Tiles run as a loop: any number of them, at any length, with one body for equal layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import remat
from remat.passes.tiling.tiles import Template
from tests.exact.checks import assert_close, both_compilers
from tests.support import compiled, recomputed_ops

CLASSES = 4096


def options(compiler):
    return {"inductor": {"cpp.simdlen": 1}} if compiler == "inductor" else {}


def shifted_loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none")


def gradients(function, *inputs):
    return torch.autograd.grad(function(*inputs).square().mean(), inputs[:2])


def test_there_may_be_hundreds_of_tiles():
    inputs = torch.randn(1, 4096, 4, requires_grad=True), nn.Parameter(torch.randn(CLASSES, 4))
    inputs, budget = (*inputs, torch.randint(CLASSES, (1, 4096))), 1.5 * 2**20
    run = compiled(shifted_loss, budget=budget)

    assert_close(gradients(run, *inputs), gradients(shifted_loss, *inputs))
    assert "in 256 tiles" in remat.report().graphs[0].tiles[0] and "aten.mm" in recomputed_ops()
    assert remat.measure(lambda: gradients(run, *inputs)).peak_bytes <= budget


@both_compilers
def test_one_graph_serves_every_length_even_one_with_fewer_rows_than_tiles(compiler):
    weight, budget = nn.Parameter(torch.randn(CLASSES, 8)), 2 * 2**20
    run = compiled(shifted_loss, compiler, budget=budget, **options(compiler))
    graphs = set()
    for length in (203, 200, 192, 65, *((5, 3) if compiler == "eager" else ())):  # Inductor guards against tiny tiles.
        hidden, labels = torch.randn(2, length, 8, requires_grad=True), torch.randint(CLASSES, (2, length))
        for tensor in (hidden, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        inputs = hidden, weight, labels
        for _ in range(2):
            assert_close(gradients(run, *inputs), gradients(shifted_loss, *inputs))
        assert (remat.report().graphs[0].tiles and "aten.mm" in recomputed_ops()) or length < 65  # These fit whole.
        assert remat.measure(lambda inputs=inputs: gradients(run, *inputs)).peak_bytes <= budget
        graphs.add(counters["stats"]["unique_graphs"])
    assert len(graphs) == 1


@pytest.mark.parametrize("layers", [1, 3])
def test_equal_layers_share_their_bodies(layers, monkeypatch):
    written, write = [], Template.written
    monkeypatch.setattr(Template, "written", lambda self, *args: written.append(self) or write(self, *args))
    blocks = [nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16), nn.Softmax(0)) for _ in range(layers)]

    report = remat.analyze(nn.Sequential(*blocks), torch.randn(512, 16, requires_grad=True), budget="min")

    assert len(report.graphs[0].tiles) == layers
    assert len(set(written)) == 2  # One is the forward's, and one is the backward's.


def test_a_larger_budget_is_never_slower():
    block = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.Softmax(0), nn.Linear(256, CLASSES))
    (graph,) = remat.analyze(lambda x: block(x).logsumexp(-1).mean(), torch.randn(2048, 256), budget="min").graphs
    candidates = graph.variants.__self__
    budgets = torch.linspace(graph.peak_bytes, graph.baseline_peak_bytes, 200, dtype=torch.float64).ceil().tolist()

    choices = [candidates.within(int(budget)) for budget in budgets]

    assert len({choice.variant.number for choice in choices}) > 3
    assert (seconds := [choice.plan.seconds for choice in choices]) == sorted(seconds, reverse=True)
    assert candidates.within(graph.peak_bytes - 1) is None


@pytest.mark.parametrize(("device", "dtypes"), [("cpu", {"bfloat16", "float32"}), ("a100", {"bfloat16"})])
def test_an_analysis_adds_up_a_weights_gradient_as_its_device_would(device, dtypes):
    head = nn.Linear(256, 8 * CLASSES, bias=False, dtype=torch.bfloat16, device="meta")
    x = torch.empty(8192, 256, dtype=torch.bfloat16, device="meta")
    (graph,) = remat.analyze(lambda x: head(x).logsumexp(-1), x, budget="min", device=device).graphs
    assert {kernel.dtype for op in graph.graph.ops for kernel in op.body if kernel.flops} == dtypes
