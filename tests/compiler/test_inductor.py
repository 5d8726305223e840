"""Under Inductor a step keeps its budget, and has the results that stock Inductor gives."""

import uuid

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import remat
from bench.workloads.models import WORKLOADS
from remat.adapter import inductor
from remat.passes.analysis.storages import addresses_storage
from tests.support import WithLoss, compiled, measured_peak, mlp, recomputed_ops


def seeded_step(model, run, x):
    """Return the measured peak and the gradients of a warm step."""
    run(x).backward()
    torch.manual_seed(1)
    return measured_peak(model, lambda: run(x).backward()), [weight.grad.clone() for weight in model.parameters()]


def dropout_mlp():
    return WithLoss(mlp(8, 32, lambda: nn.Dropout(0.2))), torch.randn(512, 32)


def test_budgets_hold_with_the_gradients_of_stock_inductor_and_dropout_on():
    model, x = dropout_mlp()
    _, expected = seeded_step(model, torch.compile(model), x)
    for budget in ("auto", "60%", "min"):
        peak, found = seeded_step(model, compiled(model, "inductor", budget=budget), x)
        report = remat.report()
        assert 0.95 * report.peak_bytes <= peak <= report.peak_bytes <= (report.budget_bytes or report.peak_bytes)
        assert bool(recomputed_ops()) == (budget != "auto")
        torch.testing.assert_close(found, expected)


def test_a_warm_cache_gives_each_budget_its_own_plan_and_report():
    model, x = dropout_mlp()
    peaks = []
    for budget in ("60%", "min", "60%", "min"):
        torch.compiler.reset()
        counters.clear()
        peaks.append((seeded_step(model, compiled(model, "inductor", budget=budget), x)[0], remat.report().peak_bytes))
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]
    assert peaks[:2] == peaks[2:]
    assert peaks[1] < peaks[0]


def test_code_that_another_remat_compiled_is_not_reused(monkeypatch):
    model, x, hits = WithLoss(mlp(1)), torch.randn(8, 32), []
    for digest in (inductor.SOURCE_DIGEST, inductor.SOURCE_DIGEST, uuid.uuid4().hex):
        monkeypatch.setattr(inductor, "SOURCE_DIGEST", digest)
        torch.compiler.reset()
        counters.clear()
        compiled(model, "inductor")(x).backward()
        hits.append(counters["inductor"]["fxgraph_cache_hit"])
    assert hits[1] and not hits[2]


@pytest.mark.parametrize("file", ["backend.py", "plan/memory/allocator.py", "passes/tiling/rules.py"])
def test_an_edit_to_any_source_file_changes_the_caches_key(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("old")
    before = inductor.digest_of(tmp_path)
    (tmp_path / file).write_text("new")
    assert inductor.digest_of(tmp_path) != before


def test_the_workspace_of_an_op_that_inductor_leaves_to_torch_is_counted():
    model, x = nn.Dropout(0.3), torch.randn(1024, 16, requires_grad=True)
    run = compiled(lambda x: model(x).sum(), "inductor", inductor={"fallback_random": True})
    mask_and_its_cast_and_result = x.numel() * (1 + 4 + 4)
    assert mask_and_its_cast_and_result <= seeded_step(model, run, x)[0] <= remat.report().peak_bytes


def test_saved_values_are_donated_and_a_graph_can_still_be_retained_at_any_step():
    x, weight = torch.randn(256, 64, requires_grad=True), torch.eye(64)
    run = compiled(lambda x: (x @ weight).sin().sum(), "inductor")
    run(x).backward()
    expected, x.grad = x.grad, None
    assert remat.measure(lambda: run(x).backward()).peak_bytes <= remat.report().peak_bytes < 2.1 * x.nbytes
    loss = run(x)
    for retain_graph in (True, True, False):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=retain_graph)[0], expected)


def test_a_tensor_that_a_custom_op_keeps_is_not_donated():
    table = torch.randn(256, 64)
    before = table.clone()

    @torch.library.custom_op("exact::table_like", mutates_args=())
    def table_like(x: torch.Tensor) -> torch.Tensor:
        return table

    table_like.register_fake(torch.empty_like)
    x = torch.randn(256, 64, requires_grad=True)
    compiled(lambda x: (x * table_like(x.detach())).sum(), "inductor")(x).backward(torch.tensor(2.0))
    assert torch.equal(table, before) and torch.equal(x.grad, 2 * before)


def test_stock_inductor_is_unaffected_in_the_same_process():
    model, x = dropout_mlp()
    before = seeded_step(model, torch.compile(model), x)
    seeded_step(model, compiled(model, "inductor", budget="min"), x)
    assert recomputed_ops()
    torch.compiler.reset()
    torch.testing.assert_close(seeded_step(model, torch.compile(model), x), before, rtol=0, atol=0)


def test_a_changing_batch_stays_within_the_budget():
    model = WithLoss(mlp(8))
    run, budget = compiled(model, "inductor", dynamic=True, budget="500KiB"), 500 * 1024
    for rows in (500, 300, 512):
        assert seeded_step(model, run, torch.randn(rows, 32))[0] <= budget
    assert recomputed_ops()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "t5", "unet", "lora"])
def test_a_real_architecture_keeps_its_budget(name):
    workload = WORKLOADS[name](small=True)
    workload.model.compile(backend="remat", options={"budget": "70%"})
    workload.step()
    peak, report = measured_peak(workload.model, workload.accumulate), remat.report()
    assert 0.95 * report.peak_bytes <= peak <= report.budget_bytes
    assert recomputed_ops()


def test_a_draw_is_sized_when_tracing_later_finds_its_symbol_equal_to_another():
    def loss(x, y):
        return (torch.nn.functional.dropout(x, 0.5) @ x.t() * torch.nn.functional.dropout(y, 0.5).sum(1)).sum()

    x, y = (torch.randn(37, 16, requires_grad=True) for _ in range(2))
    for each in (x, y):
        torch._dynamo.maybe_mark_dynamic(each, 0)
    function = compiled(loss, "inductor", budget="20KiB")
    function(x, y).backward()
    x.grad = y.grad = None
    assert remat.measure(lambda: function(x, y).backward()).peak_bytes <= remat.report().budget_bytes


def test_only_ops_that_go_by_strides_keep_a_convolutions_operands_from_being_copied():
    graph, prims, aten = torch.fx.Graph(), torch.ops.prims, torch.ops.aten
    ops = [aten.as_strided, aten.as_strided_scatter, aten.resize, prims._low_memory_max_pool_with_offsets, aten.view]
    assert [addresses_storage(graph.call_function(op.default)) for op in ops] == [True, True, True, False, False]


def test_the_copies_for_a_convolution_are_planned_beside_a_group_norm():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8))
    graph = remat.analyze(model, torch.randn(2, 8, 6, 6), budget="100%").graphs[0].graph
    copies = [graph.values[op.outputs[0]].shape for op in graph.ops if op.target == "aten.clone" and not op.backward]
    assert copies[:2] == [(2, 8, 6, 6), (8, 8, 3, 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y,
        torch.relu,
        lambda y: y.relu().flatten(2).mT,
        lambda y: y.relu().as_strided((36, 16), (16, 1)) * 2,
        lambda y: y.relu().as_strided((36, 16), (1, 36)) * 2,
        lambda y: nn.functional.group_norm(y, 2, torch.arange(8.0), torch.ones(8)),
    ],
    ids=["itself", "elementwise", "view", "as_strided as a reshape", "as_strided", "group norm"],
)
def test_what_follows_a_convolution_has_eagers_values_and_strides(tail):
    weight, x = torch.randn(8, 8, 3, 3, requires_grad=True), torch.randn(2, 8, 6, 6)

    def function(x):
        return tail(nn.functional.conv2d(x, weight, padding=1))

    found, expected = compiled(function, "inductor", budget="min")(x), function(x)
    assert found.stride() == expected.stride()
    gradients = [torch.autograd.grad(output.sin().sum(), weight)[0] for output in (found, expected)]
    torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]], rtol=1e-3, atol=1e-3)
