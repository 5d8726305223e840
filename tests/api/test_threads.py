"""`remat.analyze` and `remat.verify` patch torch for their own thread only, and undo it."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import remat
from remat.adapter.fake_cuda import cuda_rules
from remat.adapter.isolation import compiling_aside

DEADLOCK = 120  # Only a failing test waits this many seconds.

analyze = partial(remat.analyze, compiler="eager", device="h100", autocast="bf16")
verify = partial(remat.verify, compiler="eager")
both = pytest.mark.parametrize("tool", [analyze, verify], ids=["analyze", "verify"])


class Pausing(nn.Module):
    """A model that calls `pause` between its two graphs, in its first step."""

    def __init__(self, pause):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))
        pending = [pause]
        self.pause = torch.compiler.disable(lambda: pending and pending.pop()())

    def forward(self, x):
        x = x.sin()
        self.pause()
        return (x @ self.weight).softmax(-1)


class Counting:
    """A backend that counts its graphs."""

    graphs = 0

    def __call__(self, module, inputs):
        self.graphs += 1
        return module.forward


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(DEADLOCK)


def during(tool, work):
    """Return the result of `work`, run in another thread while `tool` is in the middle of a step."""
    results = []
    tool(Pausing(lambda: results.append(in_another_thread(work))), torch.ones(4, 4))
    return results[0]


def double(x):
    return x * 2


def torch_state():
    config, frames = torch._dynamo.config, torch._dynamo.eval_frame
    keys = ("AutocastCPU", "AutogradCPU", "DeferredInit")
    log = logging.getLogger("torch._subclasses.fake_tensor")
    return {
        "stance": (frames._stance, frames._callback_from_stance, frames._is_skip_guard_eval_unsafe_stance),
        "config": (config.recompile_limit, config.suppress_errors, config.automatic_dynamic_shapes),
        "sizes": repr(torch._dynamo.pgo._CODE_STATE),
        "backends": list(frames.cached_backends.keys() - {id(None)}),
        "kernels": [len(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys],
        "fallback": torch._C._dispatch_has_backend_fallback("DeferredInit"),
        "keys": (
            torch._C._dispatch_tls_local_include_set().raw_repr(),
            torch.ops.higher_order.cond.non_fallthrough_keys,
        ),
        "backward threads": torch.autograd.is_multithreading_enabled(),
        "log": (log.disabled, list(log.filters)),
    }


@both
def test_another_thread_compiles_with_its_own_backend_and_keeps_the_code(tool):
    backend, x = Counting(), torch.ones(3)
    run = torch.compile(double, backend=backend)
    assert torch.equal(during(tool, lambda: run(x)), x * 2)
    assert backend.graphs == 1
    run(x)
    assert backend.graphs == 1


def test_another_thread_trains_with_remat():
    weight = torch.ones(3, requires_grad=True)
    run = torch.compile(lambda weight: weight.exp().sum(), backend="remat", options={"compiler": "eager"})
    during(analyze, lambda: run(weight).backward())
    assert torch.equal(weight.grad, weight.exp())


def test_another_thread_keeps_the_cpus_autocast_and_attention():
    def train():
        heads = torch.ones(1, 2, 4, 8, requires_grad=True)
        F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).sum().backward()
        with torch.autocast("cpu", torch.bfloat16):
            low = heads.bfloat16()
            return heads.grad.shape, low.softmax(-1).dtype, low[0, 0].trace().dtype

    assert during(analyze, train) == ((1, 2, 4, 8), torch.bfloat16, torch.float32)


def test_another_thread_keeps_its_log(caplog):
    log = logging.getLogger("torch._subclasses.fake_tensor")

    def pause():
        log.error("ours")
        in_another_thread(lambda: log.error("theirs"))

    log.addHandler(caplog.handler)
    try:
        analyze(Pausing(pause), torch.ones(4, 4))
    finally:
        log.removeHandler(caplog.handler)
    assert set(caplog.messages) == {"theirs"}


def test_overlapping_analyses_may_end_in_the_order_they_began():
    def plan(pause):
        report = analyze(Pausing(pause), torch.ones(4, 4))
        return report.peak_bytes, [value.dtype for graph in report.graphs for value in graph.graph.values]

    alone, before = plan(lambda: None), torch_state()
    second_began, first_ended, second = threading.Event(), threading.Event(), []

    def outlast_the_first():
        second_began.set()
        assert first_ended.wait(DEADLOCK)

    def begin_the_second():
        second.append(pool.submit(plan, outlast_the_first))
        second[0].add_done_callback(lambda _: second_began.set())
        assert second_began.wait(DEADLOCK)

    with ThreadPoolExecutor(1) as pool:
        try:
            first = plan(begin_the_second)
        finally:
            first_ended.set()
    assert first == second[0].result() == alone
    assert torch_state() == before


@both
def test_torch_is_left_as_it_was_after_an_error(tool):
    before = torch_state()
    with pytest.raises((ZeroDivisionError, remat.RematError), match="division by zero"):
        tool(Pausing(lambda: 1 / 0), torch.ones(4, 4))
    assert torch_state() == before


def test_each_thread_has_its_own_limit_of_compilations():
    ours, theirs = Counting(), Counting()
    run = torch.compile(double, backend=theirs, dynamic=False)

    def call(*sizes):
        with torch._dynamo.config.patch(recompile_limit=1):
            for size in sizes:
                run(torch.ones(size))

    with compiling_aside(ours):
        call(2, 3, 4, 5)
        in_another_thread(partial(call, 2, 3))
    assert (ours.graphs, theirs.graphs) == (2, 1)  # `compiling_aside` doubles its own thread's limit.


def test_each_thread_learns_its_own_dynamic_sizes():
    theirs = Counting()
    run = torch.compile(double, backend=theirs)
    with compiling_aside(Counting()):
        run(torch.ones(2))
        in_another_thread(lambda: run(torch.ones(3)))
    run(torch.ones(4))  # This is the second size that this backend sees, so its graph takes any size.
    run(torch.ones(5))
    assert theirs.graphs == 2


def test_a_thread_that_only_runs_cached_code_does_not_get_ours():
    x = torch.ones(3)
    with compiling_aside(lambda module, inputs: lambda x: (x * 0,)):
        assert torch.equal(torch.compile(double)(x), x * 0)
        assert torch.equal(in_another_thread(lambda: torch._dynamo.run(double)(x)), x * 2)


@pytest.mark.parametrize("stance", [{"stance": "force_eager"}, {"skip_guard_eval_unsafe": True}], ids=str)
def test_another_threads_stance_does_not_reach_us(stance):
    ours = Counting()
    with torch.compiler.set_stance("default"), compiling_aside(ours):
        in_another_thread(lambda: torch.compiler.set_stance(**stance))
        torch.compile(double)(torch.ones(3))
    assert ours.graphs == 1


def test_a_function_that_is_disabled_without_its_callees_stays_uncompiled():
    ours, disabled = Counting(), torch.compiler.disable(double, recursive=False)
    with compiling_aside(ours):
        torch.compile(lambda x: disabled(x))(torch.ones(3))
    assert ours.graphs == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_that_a_checkpoint_runs_again_keeps_our_backend(device):
    ours, theirs = Counting(), Counting()
    block, x = torch.compile(lambda x: x.sin(), backend=theirs), torch.ones(3, device=device, requires_grad=True)
    with compiling_aside(ours):
        checkpoint(block, x, use_reentrant=False).sum().backward()
    assert (ours.graphs, theirs.graphs) == (1, 0)


def test_cudas_rules_apply_only_under_autocast():
    def dtypes():
        low = torch.ones(2, 2, dtype=torch.bfloat16)
        return low.softmax(-1).dtype, low.trace().dtype, F.cross_entropy(low, torch.tensor([0, 1])).dtype

    with cuda_rules():
        assert dtypes() == (torch.bfloat16,) * 3
        with torch.autocast("cpu", torch.bfloat16):
            assert dtypes() == (torch.float32, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("autocast", [None, "bf16"])
def test_attention_with_dropout_stays_fused_inside_a_checkpoint(autocast):
    def attend(heads):
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)

    heads = torch.ones(1, 1, 256, 8, requires_grad=True)
    report = analyze(lambda heads: checkpoint(attend, heads, use_reentrant=False), heads, autocast=autocast)
    values = report.graphs[0].graph.values
    assert max(value.bytes for value in values) < 256 * 256
    assert {value.dtype for value in values if value.kind == "output"} == {"bfloat16" if autocast else "float32"}
