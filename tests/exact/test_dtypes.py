"""Every recomputed op's dtype is checked when compiling, whether it is a kernel's last op, inlined, or a tile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.adapter import caches
from remat.passes.codegen import dtypes
from remat.passes.dynamo.autocast import Autocast
from remat.passes.fx.nodes import tensors_of
from remat.passes.lowering import Lowering
from remat.passes.tiling.builder import Builder
from remat.plan.graph import Action
from tests.exact.cases import WIDTH, batch, low_precision, tower
from tests.exact.checks import ignore_overruled, recomputing_all
from tests.support import WithLoss, compiled

aten = torch.ops.aten
pytestmark = ignore_overruled
compilers = pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])


@pytest.fixture
def checked(monkeypatch):
    """Return a dict that gains the annotation of each node whose dtypes are checked."""
    notes, check = {}, dtypes.DtypeChecker.check
    monkeypatch.setattr(
        dtypes.DtypeChecker, "check", lambda self, node, note: notes.update({node: note}) or check(self, node, note)
    )
    return notes


def train(function, *inputs, autocast=False, **options):
    run = compiled(function, **options)
    for _ in range(2):
        with low_precision(enabled=autocast):
            output = run(*inputs)
        (output[0] if isinstance(output, tuple) else output).sum().backward()


def mislabel_sines(monkeypatch):
    """Make each sine claim to have given fp64 in the forward."""
    lower = Lowering.__init__

    def mislabelling(self, joint, facts):
        for module in joint.modules():
            for sine in module.graph.find_nodes(op="call_function", target=aten.sin.default):
                sine.meta["val"] = sine.meta["val"].double()
        lower(self, joint, facts)

    monkeypatch.setattr(Lowering, "__init__", mislabelling)


def train_returned_logits(compiler):
    def head(x, weight, labels):
        logits = (x @ weight).sin()
        return F.cross_entropy(logits, labels), logits

    inputs = batch(132, WIDTH), batch(WIDTH, 2100), torch.zeros(132, dtype=torch.long)
    train(head, *inputs, compiler=compiler, budget=2 * 132 * 2100 * 4)


@compilers
def test_every_recomputed_node_is_checked(compiler, checked):
    model = WithLoss(tower(lambda: nn.LayerNorm(WIDTH), nn.GELU, lambda: nn.Dropout(0.3), depth=2))
    train(model, batch(), autocast=True, compiler=compiler, recompute="*", budget="1MiB")
    (report,) = remat.report().plans
    reruns = {report.graph.ops[index].name for action, index in report.plan.schedule if action is Action.RERUN}
    assert reruns and reruns <= {note.original for note in checked.values()}


@compilers
def test_what_tiles_repeat_is_checked(compiler, checked):
    train_returned_logits(compiler)
    assert any("remat_repeats" in node.meta for node in checked)


def products_in_three_states(x, weight):
    with low_precision(torch.float16):
        x = (x @ weight).sin()
        with low_precision(enabled=False):
            x = (x.float() @ weight).sin()
    return (x @ weight).sin().float().sum()


def train_products(compiler):
    train(products_in_three_states, batch(), batch(WIDTH, WIDTH), autocast=True, compiler=compiler, recompute="*")


@compilers
def test_each_recomputed_node_has_the_autocast_of_its_own_block(compiler, checked):
    train_products(compiler)
    assert all(note.autocast.enabled is not None for note in checked.values())
    assert {(str(note.autocast), note.dtype) for node, note in checked.items() if node.target is aten.mm.default} == {
        ("cpu float16", torch.float16),
        ("", torch.float32),
        ("cpu bfloat16", torch.bfloat16),
    }


@compilers
def test_an_annotation_that_names_another_autocast_is_refused(compiler, monkeypatch):
    monkeypatch.setattr(dtypes, "autocast_of", lambda node: Autocast("cpu", True, torch.bfloat16))
    with pytest.raises(Exception, match=r"recomputing mm\w* would give torch.float(16|32) under autocast cpu bfloat16"):
        train_products(compiler)


def test_a_wrong_dtype_in_an_inlined_op_is_refused(checked, monkeypatch):
    def train_sine():
        torch.compiler.reset()
        train(lambda x: x.sin().cos().sum(), batch(), compiler="inductor", recompute="*")

    monkeypatch.setattr(caches, "cache_directory", lambda: None)
    train_sine()
    assert "sin" in {note.original for note in checked.values()}
    assert "sin" not in {op.name for op in remat.report().graphs[0].graph.ops}
    mislabel_sines(monkeypatch)
    with pytest.raises(Exception, match=r"recomputing sin would give \[torch.float32\], not \[torch.float64\]"):
        train_sine()


def test_a_wrong_dtype_inside_a_branch_is_refused(monkeypatch):
    def branching(x, flag):
        return (x * torch.cond(flag, lambda x: x.sin().float(), lambda x: x.cos(), (x.detach(),))).tanh()

    mislabel_sines(monkeypatch)
    with pytest.raises(Exception, match="recomputing sin in cond would give"):
        recomputing_all(branching)(batch(), torch.tensor(True))


def test_a_tile_is_held_to_the_dtype_of_the_untiled_op(monkeypatch):
    call = Builder.call

    def with_a_wider_sine(self, target, *args, **kwargs):
        if target is aten.sin.default:
            args = (self.cast(args[0], torch.float64),)
        return call(self, target, *args, **kwargs)

    monkeypatch.setattr(Builder, "call", with_a_wider_sine)
    with pytest.raises(Exception, match=r"would give \[torch.float64\], not \[torch.float32\]"):
        train(lambda x, w: (x @ w).sin().cos().sum(1), batch(132, WIDTH), batch(WIDTH, 2100), budget="1MiB")


def test_checking_adds_no_guard_and_no_symbol(monkeypatch):
    run, states = dtypes._run, []

    def state(node):
        env = tensors_of(node)[0].fake_mode.shape_env
        asserts = sum(map(len, env.deferred_runtime_asserts.values()))
        return len(env.guards), asserts, dict(env.var_to_range), dict(env.replacements)

    def comparing(node):
        before, result = state(node), run(node)
        states.append((before, state(node)))
        return result

    def selected(x, rows):
        return (x[rows.nonzero()[:, 0]].cos() + x.sum(0)).softmax(1).sin()

    monkeypatch.setattr(dtypes, "_run", comparing)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        recomputing_all(selected, dynamic=True)(batch(), torch.arange(len(batch())) % 3)
    assert states and all(before == after for before, after in states)
