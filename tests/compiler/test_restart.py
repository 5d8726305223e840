"""A restart takes its graphs and their code from the cache, and still plans them and checks them."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import remat
from bench.harness.stock import graphs_compiled
from bench.workloads.models import causal_lm
from remat.adapter import caches, inductor
from remat.passes.cost import workspace
from tests.exact import custom_ops
from tests.exact.checks import assert_close, assert_identical
from tests.support import WithLoss, compiled, measured_peak, mlp, recomputed_ops


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Give each test an empty cache of remat's own entries. Inductor's code is shared with other tests."""
    monkeypatch.setattr(caches, "cache_directory", lambda: tmp_path)
    return tmp_path / "remat"


@pytest.fixture
def traced(monkeypatch):
    """Return a list that gains an item whenever AOTAutograd traces a graph."""
    calls, trace_with = [], inductor.trace_with
    monkeypatch.setattr(inductor, "trace_with", lambda *args: calls.append(None) or trace_with(*args))
    return calls


def job():
    torch.manual_seed(0)
    return WithLoss(mlp(8, 32, lambda: nn.Dropout(0.2))), torch.randn(512, 32)


def restarted(model, x, **options):
    """Reset the compiler as a restart would, and return the measured peak and the gradients of a second step."""
    torch.compiler.reset()
    run = compiled(model, "inductor", **{"budget": "60%"} | options)
    run(x).backward()
    torch.manual_seed(1)
    peak = measured_peak(model, lambda: run(x).backward())
    return peak, [weight.grad.clone() for weight in model.parameters()]


def test_a_restart_traces_nothing_and_has_the_same_results_peak_and_report(traced):
    first, report = restarted(*job()), str(remat.report())
    assert_identical(restarted(*job()), first)
    assert len(traced) == 1 and recomputed_ops()
    assert str(remat.report()) == report


@pytest.mark.slow
def test_a_kept_graph_is_planned_for_the_budget_that_it_has_now(traced):
    peak, expected = restarted(*job())
    lower, gradients = restarted(*job(), budget="min")
    assert lower < peak and lower <= remat.report().peak_bytes
    assert_close(gradients, expected)
    for _ in range(2):
        with pytest.raises(remat.BudgetError) as refusal:
            restarted(*job(), budget=lower // 2)
        assert refusal.value.lowest_peak_bytes >= lower
    assert len(traced) == 1


@pytest.mark.slow
def test_a_restart_on_a_machine_whose_ops_take_more_memory_plans_for_that(traced, monkeypatch):
    measured = workspace._measured
    restarted(*job(), budget="min")
    before = remat.report().peak_bytes
    monkeypatch.setattr(workspace, "_measured", lambda *args: measured(*args)._replace(workspace=2**16))
    restarted(*job(), budget="min")
    assert len(traced) == 2 and remat.report().graphs[0].plan.peak_bytes > before


@pytest.mark.slow
def test_a_restart_checks_where_it_offloads_to(tmp_path):
    restarted(*job(), offload=tmp_path / "values")
    (tmp_path / "values").rmdir()
    (tmp_path / "values").touch()
    torch.compiler.reset()
    model, x = job()
    with pytest.raises(remat.RematError, match="cannot offload 1 bytes"):
        compiled(model, "inductor", budget="60%", offload=tmp_path / "values")(x)


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def test_a_damaged_or_foreign_entry_is_ignored_and_replaced(entries, traced):
    expected = restarted(*job())
    (path,) = entries.glob("trace*")
    for damage in [flipped, lambda content: content[:-9], lambda _: b"another program's file"]:
        path.write_bytes(damage(path.read_bytes()))
        traced.clear()
        assert_identical([restarted(*job()), restarted(*job())], [expected, expected])
        assert len(traced) == 1


@pytest.mark.slow
def test_renamed_modules_are_matched_and_reported_by_their_new_names():
    model, x = job()
    restarted(model, x)
    model.body = nn.Sequential(model.body)
    restarted(model, x)
    assert {op.module for op in remat.report().graphs[0].graph.ops if op.target == "aten.addmm"} >= {"body.0.7.0"}


def test_an_edit_to_the_backward_of_a_custom_op_takes_effect_whatever_its_packages_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "restart", SimpleNamespace(__version__="1.0"))

    @torch.library.custom_op("restart::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    for backward, expected in [(lambda _, tangent: tangent, 1), (lambda _, tangent: None, None)]:
        copy.register_autograd(backward)
        torch.compiler.reset()
        x = torch.zeros((), requires_grad=True)
        compiled(lambda x: copy(x), "inductor")(x).backward()
        assert x.grad == expected


def test_a_custom_op_that_tracing_only_asks_for_its_results_layout_is_kept(traced):
    x = torch.ones(4, requires_grad=True)
    for _ in range(2):
        torch.compiler.reset()
        run = compiled(lambda x: (x * custom_ops.counting_copy(x.detach())).sum(), "inductor")
        assert_identical(torch.autograd.grad(run(x), x), [x.detach()])
    assert len(traced) == 1


@pytest.mark.slow
@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", "Autograd"])
def test_an_edit_to_the_body_of_an_op_that_tracing_looks_into_takes_effect(key):
    x, factors = torch.ones(4, requires_grad=True), []
    with torch.library._scoped_library("edited", "FRAGMENT") as library:
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: x * factors[-1], key)
        for factor in (2, 3):
            factors.append(factor)
            torch.compiler.reset()
            assert compiled(lambda x: (x * torch.ops.edited.scaled(x.detach())).mean(), "inductor")(x) == factor


@pytest.mark.slow
def test_a_custom_function_under_autocast_is_kept_until_its_backward_is_edited(traced):
    def gradient(factor):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.sin()

            @staticmethod
            def backward(ctx, tangent):
                return tangent * factor

        torch.compiler.reset()
        x = torch.zeros((), requires_grad=True)
        compiled(torch.autocast("cpu")(lambda x: Scaled.apply(x)), "inductor", dynamic=False)(x).backward()
        return x.grad.item()

    assert [gradient(2), gradient(2), gradient(3)] == [2, 2, 3]
    assert len(traced) == 2


@pytest.mark.slow
def test_an_edit_to_a_pass_before_tracing_takes_effect():
    def result(op):
        def rewrite(graph):
            for node in graph.find_nodes(op="call_function", target=torch.sin):
                node.target = op

        torch.compiler.reset()
        with torch._inductor.config.patch(pre_grad_custom_pass=rewrite):
            return compiled(lambda x: torch.sin(x), "inductor")(torch.zeros((), requires_grad=True)).item()

    assert [result(torch.cos), result(torch.sin)] == [1, 0]


def test_nothing_is_kept_if_torchs_cache_is_off(entries):
    with torch._functorch.config.patch(enable_autograd_cache=False):
        restarted(*job())
    assert not entries.exists()


def blocks_apart(calls, budget, steps=3):
    """Train a block that is compiled by itself and called in a loop. Return the compilations and the highest peak."""
    torch.compiler.reset()
    torch.manual_seed(0)
    block, x, before = mlp(4), torch.randn(512, 32, requires_grad=True), graphs_compiled()
    run = compiled(block, "inductor", budget=budget)

    def step():
        hidden = x * 2
        for _ in range(calls):
            hidden = run(hidden)
        hidden.sum().backward()

    peaks = [measured_peak(block, step) for _ in range(steps)]
    return graphs_compiled() - before, max(peaks)


def test_a_restart_needs_nothing_of_the_last_runs_step(traced):
    counts, peaks = zip(*[blocks_apart(calls, "0.9MiB") for calls in (4, 4, 8)])
    assert counts == (1, 1, 1) and len(traced) == 1
    assert peaks[0] == peaks[1] and max(peaks) <= 0.9 * 2**20 and recomputed_ops()


@pytest.mark.slow
def test_a_backward_that_the_cache_lacks_is_compiled_when_it_is_needed(traced):
    model, x = job()
    _, once = restarted(model, x)
    torch.compiler.reset()
    run = compiled(model, "inductor", budget="60%")
    torch.manual_seed(1)
    model.zero_grad()
    (loss := run(x)).backward(retain_graph=True)
    loss.backward()
    assert len(traced) == 1
    assert_close([weight.grad / 2 for weight in model.parameters()], once)


@pytest.mark.slow
def test_a_kept_graph_with_tiles_takes_a_gradient_for_an_output_that_it_expected_none_for(traced):
    workload = causal_lm(layers=1, hidden=32, vocabulary=4096, rows=2, length=128)
    model, batch = workload.model, workload.batch

    def gradients(run, weight):
        model.zero_grad()
        output = run(**batch)
        (output.loss + output.logits.mean() if weight else output.loss).backward()
        return [parameter.grad for parameter in model.parameters()]

    for weight in (0, 0, 1):
        torch.compiler.reset()
        assert_close(gradients(compiled(model, "inductor", budget="min"), weight), gradients(model, weight))
        assert len(traced) == 1 and remat.report().graphs[0].tiles


@pytest.mark.slow
def test_a_kept_graph_keeps_the_guards_that_tracing_added(traced):
    weight, counts = torch.randn(32, 32, requires_grad=True), []

    def loss(x, y):
        return (torch.cat([x @ weight, y]).view(-1, 4, 32).tanh() ** 2).sum()

    for _ in range(2):
        torch.compiler.reset()
        run = compiled(loss, "inductor", dynamic=True, budget="min")
        for rows in ((40, 24), (36, 20), (200, 4)):
            inputs = [torch.randn(count, 32, requires_grad=True) for count in rows]
            assert_close(*(torch.autograd.grad(f(*inputs), [weight, *inputs]) for f in (run, loss)))
        counts.append(len(traced))
    assert counts[0] == counts[1] > 0


SCRIPT = """
import logging, torch
from tests.compiler.test_restart import job, restarted
logging.basicConfig(format="%(message)s")
logging.getLogger("remat").setLevel(logging.DEBUG)
peak, gradients = restarted(*job())
print(peak, sum(gradient.double().sum().item() for gradient in gradients))
"""


@pytest.mark.slow
def test_ranks_share_a_cache_and_a_later_process_finds_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def start():
        command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[2]
        return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    ranks = [process.communicate() for process in [start(), start()]]
    later = start().communicate()
    shutil.rmtree(tmp_path / "fxgraph")
    without_code = start().communicate()
    assert len({output for output, _ in [*ranks, later, without_code]}) == 1 and later[0]
    assert "comes from the cache" in later[1] and "comes from the cache" in without_code[1]
