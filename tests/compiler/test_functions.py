"""Each kernel is compiled once, as a function that every plan calls."""

import logging

import pytest
import torch
from torch import nn

import remat
from bench.harness.stock import graphs_compiled
from bench.workloads.models import WORKLOADS, causal_lm
from remat.adapter import allocations, caches, functions
from remat.compiler import passes
from remat.passes.fx.nodes import BACKWARD
from tests.exact.checks import assert_close, assert_identical
from tests.support import WithLoss, compiled, measured_peak, mlp, recomputed_ops


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """Return a list that gains each function that Inductor is given. No graph comes from remat's cache."""
    modules, compile_function = [], functions.compile_function
    monkeypatch.setattr(functions, "compile_function", lambda *args: modules.append(args[0]) or compile_function(*args))
    monkeypatch.setattr(caches, "cache_directory", lambda: None)
    return modules


def second_step(model, forward, **options):
    """Return the measured peak and the gradients of a model's second step."""
    torch.compiler.reset()
    run = compiled(model, "inductor", **options)
    forward(run).backward()
    torch.manual_seed(1)
    peak = measured_peak(model, lambda: forward(run).backward())
    assert peak <= remat.report().peak_bytes
    return peak, [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]


def test_new_lengths_take_other_plans_with_no_new_trace_or_function(built):
    model, recomputes = WithLoss(mlp(8)), []
    run = compiled(model, "inductor", dynamic=True, budget="500KiB")
    run(torch.randn(300, 32)).backward()
    counts = graphs_compiled(), len(built)
    for rows in (512, 160, 450):
        x = torch.randn(rows, 32)
        assert measured_peak(model, lambda x=x: run(x).backward()) <= 500 * 1024
        recomputes.append(len(recomputed_ops()))
    assert (graphs_compiled(), len(built)) == counts
    assert recomputes[0] > recomputes[2] > recomputes[1] == 0


def test_a_deeper_model_has_no_more_functions(built):
    counts, x = [], torch.randn(512, 32)
    for depth in (4, 12):
        built.clear()
        second_step(WithLoss(mlp(depth)), lambda run: run(x), budget="min", tile=False)
        counts.append(len(built))
    assert counts[0] == counts[1] > 0 and recomputed_ops()


def test_every_budget_gives_the_same_bits():
    model, x = WithLoss(mlp(8, 32, lambda: nn.Dropout(0.2), lambda: nn.LayerNorm(32))), torch.randn(512, 32)
    peaks, gradients = zip(*(second_step(model, lambda run: run(x), budget=b) for b in ("100%", "60%", "min")))
    assert peaks[0] > peaks[1] > peaks[2] and recomputed_ops()
    assert_identical(gradients[1:], gradients[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "lm", "tune"])
def test_a_real_architecture_has_the_same_bits_at_every_budget(name):
    found = []
    for budget in ("100%", "75%", "min"):
        torch.compiler.reset()
        torch.manual_seed(0)
        workload = WORKLOADS[name](small=True)
        workload.model.compile(backend="remat", options={"budget": budget, "tile": False})
        try:
            workload.accumulate()
        except remat.BudgetError:
            continue  # Without tiles, the logits of a language model leave no middle budget.
        workload.model.zero_grad()
        torch.manual_seed(1)
        workload.accumulate()
        found.append([weight.grad for weight in workload.model.parameters()])
    assert recomputed_ops() and len(found) > 1
    assert_identical(found[1:], found[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_language_model_in_tiles_has_the_gradients_of_the_whole(dynamic):
    workload = causal_lm(layers=4, hidden=32, vocabulary=8192, rows=2, length=128)
    for tensor in workload.batch.values() if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 1)
    workload.model(**workload.batch).loss.backward()
    expected = [weight.grad for weight in workload.model.parameters()]
    workload.model.zero_grad()  # Otherwise the next backward would add to the expected gradients.
    assert_close(second_step(workload.model, lambda run: run(**workload.batch).loss, budget="60%")[1], expected)
    assert remat.report().graphs[0].tiles


@pytest.mark.slow
def test_an_optimizer_in_hooks_gets_each_gradient_after_the_last_read_of_its_parameter():
    def trained(compile_):
        torch.manual_seed(0)
        model, x = WithLoss(mlp(32, 256, lambda: nn.LayerNorm(256))), torch.randn(64, 256)

        def update(weight):
            weight.data.sub_(weight.grad)
            weight.grad = None

        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        run = compile_(model)
        peaks = [remat.measure(lambda: run(x).backward()).peak_bytes for _ in range(2)]
        return peaks[-1], [weight.detach() for weight in model.parameters()]

    peak, weights = trained(lambda model: compiled(model, "inductor", budget="min"))
    assert recomputed_ops() and peak <= remat.report().peak_bytes
    assert peak < sum(weight.nbytes for weight in weights) / 2
    assert_close(weights, trained(lambda model: model)[1])


def test_a_kind_of_wrapper_line_that_is_not_known_is_an_error():
    reader = allocations._WrapperReader(type("Graph", (), {"graph_inputs": {}, "graph_input_names": []}))
    with pytest.raises(remat.RematError, match="AllocFromPoolLine"):
        reader.read(type("AllocFromPoolLine", (), {})())


def test_code_with_no_record_of_its_allocations_is_an_error():
    with pytest.raises(remat.RematError, match="no record of its allocations"):
        allocations.allocations_of(object())


def test_each_pass_is_timed_and_given_to_torchs_trace(caplog, monkeypatch):
    dumped = []
    monkeypatch.setattr(passes, "dump_graph", lambda name, module: dumped.append(name))
    with caplog.at_level(logging.DEBUG, "remat.passes"):
        compiled(WithLoss(mlp(2)))(torch.randn(8, 32))
    timed = [record.args[0] for record in caplog.records if record.name == "remat.passes"]
    assert dumped == [f"remat_after_{name}" for name in timed]
    order = [each.name for each in (*passes.DYNAMO_PASSES, *passes.JOINT_PASSES)]
    assert {"autocast", "clean"} < set(timed) and timed == [name for name in order if name in timed]


def test_a_pass_that_leaves_a_node_in_neither_pass_is_caught():
    def unmark(joint, _):
        del next(node for node in joint.graph.nodes if BACKWARD in node.meta and node.op != "placeholder").meta[
            BACKWARD
        ]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="the pass careless"):
        patch.setattr("remat.compiler.program.JOINT_PASSES", (*passes.JOINT_PASSES, passes.Pass("careless", unmark)))
        compiled(WithLoss(mlp(2)))(torch.randn(8, 32))
