"""Every recomputed op's dtype is checked when compiling, whether it is a kernel's last op, inlined, or a tile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.adapter import aot
from remat.passes.codegen import dtypes, emit
from remat.passes.codegen.emit import STORED
from remat.passes.dynamo.autocast import Autocast
from remat.passes.fx.nodes import tensors_of
from remat.passes.lowering import Lowering
from remat.passes.tiling.builder import Builder
from tests.exact.cases import WIDTH, batch, low_precision, tower
from tests.exact.checks import ignore_overruled, recomputing_all
from tests.support import WithLoss

aten = torch.ops.aten
pytestmark = ignore_overruled
compilers = pytest.mark.parametrize("compiler", ["eager", "inductor"])  # `analyze` generates no code, so both are quick


@pytest.fixture
def recomputed(monkeypatch):
    """The nodes that are emitted with `meta["remat"]`."""
    nodes, split = [], aot.split

    def recording(joint, *args):
        nodes.extend(node for node in joint.graph.nodes if "remat" in node.meta)
        return split(joint, *args)

    monkeypatch.setattr(aot, "split", recording)
    return nodes


@pytest.fixture
def checked(monkeypatch):
    nodes, check = [], dtypes.DtypeChecker.check
    monkeypatch.setattr(dtypes.DtypeChecker, "check", lambda self, node: nodes.append(node) or check(self, node))
    return nodes


def mislabel_sines(monkeypatch):
    """Makes each sine claim to have given fp64 in the forward."""
    lower = Lowering.__init__

    def mislabelling(self, joint, facts):
        for module in joint.modules():
            for sine in module.graph.find_nodes(op="call_function", target=aten.sin.default):
                sine.meta["val"] = sine.meta["val"].double()
        lower(self, joint, facts)

    monkeypatch.setattr(Lowering, "__init__", mislabelling)


def analyze_returned_logits(compiler):
    def head(x, weight, labels):
        logits = (x @ weight).sin()
        return F.cross_entropy(logits, labels), logits

    inputs = batch(132, WIDTH), batch(WIDTH, 2100), torch.zeros(132, dtype=torch.long)
    remat.analyze(head, inputs, compiler=compiler, budget=2 * 132 * 2100 * 4)


@compilers
def test_every_recomputed_node_is_checked(compiler, recomputed, checked):
    model = WithLoss(tower(lambda: nn.LayerNorm(WIDTH), nn.GELU, lambda: nn.Dropout(0.3), depth=2))
    remat.analyze(model, batch(), autocast="bf16", compiler=compiler, recompute="*", budget="1MiB")
    assert recomputed and checked == recomputed


@compilers
def test_what_tiles_repeat_is_checked(compiler, recomputed, checked):
    analyze_returned_logits(compiler)
    assert any("remat_repeats" in node.meta for node in recomputed)
    assert checked == recomputed


def products_in_three_states(x, weight):
    with low_precision(torch.float16):
        x = (x @ weight).sin()
        with low_precision(enabled=False):
            x = (x.float() @ weight).sin()
    return (x @ weight).sin().float().sum()


def analyze_products(compiler):
    inputs = batch(), batch(WIDTH, WIDTH)
    remat.analyze(products_in_three_states, inputs, autocast="bf16", compiler=compiler, recompute="*")


@compilers
def test_each_recomputed_node_has_the_autocast_of_its_own_block(compiler, recomputed):
    analyze_products(compiler)
    notes = {node: node.meta["remat"] for node in recomputed}
    assert all(note.autocast.enabled is not None for note in notes.values())
    assert {(str(note.autocast), note.dtype) for node, note in notes.items() if node.target is aten.mm.default} == {
        ("cpu float16", torch.float16),
        ("", torch.float32),
        ("cpu bfloat16", torch.bfloat16),
    }


@compilers
def test_an_annotation_that_names_another_autocast_is_refused(compiler, monkeypatch):
    monkeypatch.setattr(emit, "autocast_of", lambda node: Autocast("cpu", True, torch.bfloat16))
    with pytest.raises(Exception, match=r"recomputing mm\w* would give torch.float(16|32) under autocast cpu bfloat16"):
        analyze_products(compiler)


def test_a_wrong_dtype_in_an_inlined_op_is_refused(recomputed, monkeypatch):
    def analyze():
        remat.analyze(lambda x: x.sin().cos().sum(), batch(), recompute="*")

    analyze()
    (sine,) = (node for node in recomputed if node.meta["remat"].original == "sin")
    assert STORED not in sine.meta
    mislabel_sines(monkeypatch)
    with pytest.raises(Exception, match=r"recomputing sin would give \[torch.float32\], not \[torch.float64\]"):
        analyze()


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
        remat.analyze(lambda x, w: (x @ w).sin().cos().sum(1), (batch(132, WIDTH), batch(WIDTH, 2100)), budget="1MiB")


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
