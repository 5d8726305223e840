"""Checkpoints, policies and patterns hold at every budget, and where they cannot, the user is told."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy

import remat
from remat.plan.graph import Action
from tests.exact.cases import batch, checkpointed, policy, tower
from tests.exact.checks import assert_close, assert_same, both_compilers, instructions_of, step
from tests.support import compiled, recomputed_ops

aten = torch.ops.aten
every_budget = pytest.mark.parametrize("budget", ["auto", "min"])


def recomputed_modules():
    (report,) = remat.report().graphs
    return {report.graph.ops[index].module for _, index in instructions_of(Action.RERUN)}


def notes():
    report = remat.report()
    return "\n".join([*report.notes, *(note for graph in report.graphs for note in graph.notes)])


def test_with_room_to_spare_nothing_is_recomputed():
    model = tower()
    step(compiled(model), batch(), model)
    assert not recomputed_ops()


@both_compilers
def test_a_checkpoint_is_recomputed_with_room_to_spare_and_nothing_outside_it_is(compiler):
    model, x = tower(), batch()
    inside, outside = model[:3], model[3]

    def partly(x):
        return outside(checkpointed(inside, x))

    assert_same(step(compiled(partly, compiler), x, model), step(partly, x, model), compiler)
    assert recomputed_ops().count("aten.addmm") == 2  # The region's result is kept for the layer after it.


def test_a_checkpoint_with_dropout_warns_of_nothing():
    model, x = tower(lambda: nn.Dropout(0.3), depth=2), batch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*overruled")
        found = step(compiled(lambda x: checkpointed(model, x)), x, model)
    assert "aten.native_dropout" in recomputed_ops()
    assert_close(found, step(model, x, model))


def under_policy(choices, otherwise, compiler="eager", **options):
    model, x, context = tower(nn.SiLU), batch(), policy(choices, otherwise)
    run = compiled(lambda x: checkpointed(model, x, context_fn=context), compiler, **options)
    assert_same(step(run, x, model), step(model, x, model), compiler)
    return recomputed_ops()


@both_compilers
@every_budget
def test_must_save_is_never_recomputed(budget, compiler):
    choices = {aten.addmm.default: CheckpointPolicy.MUST_SAVE}
    recomputed = under_policy(choices, CheckpointPolicy.PREFER_RECOMPUTE, compiler, budget=budget)
    assert recomputed and "aten.addmm" not in recomputed


@every_budget
def test_must_recompute_is_never_saved(budget):
    choices = {aten.addmm.default: CheckpointPolicy.MUST_RECOMPUTE}
    assert under_policy(choices, CheckpointPolicy.PREFER_SAVE, budget=budget).count("aten.addmm") >= 4


@pytest.mark.parametrize(("budget", "recomputes"), [("auto", False), ("min", True)])
def test_prefer_save_gives_way_to_the_budget(budget, recomputes):
    assert bool(under_policy({}, CheckpointPolicy.PREFER_SAVE, budget=budget)) == recomputes


@pytest.mark.parametrize("pattern", ["aten.addmm", "aten::addmm", "addmm", "aten.addmm.default", "*.0"])
def test_keep_holds_at_the_lowest_peak(pattern):
    model = tower(nn.SiLU)
    step(compiled(model, budget="min", keep=pattern), batch(), model)
    assert recomputed_ops() and "aten.addmm" not in recomputed_ops()


@both_compilers
def test_recompute_names_a_module_and_all_inside_it(compiler):
    model, x = tower(nn.SiLU), batch()
    assert_same(step(compiled(model, compiler, recompute="1"), x, model), step(model, x, model), compiler)
    assert "1.0" in recomputed_modules() and all(name.startswith("1.") for name in recomputed_modules())


GLOBAL_ACTIVATION = nn.SiLU()


class CallsAGlobal(nn.Module):
    def forward(self, x):
        return GLOBAL_ACTIVATION(x)


def test_a_global_module_belongs_to_the_layer_that_calls_it():
    model, x = tower(CallsAGlobal), batch()
    step(compiled(model, recompute="1"), x, model)
    assert "aten.silu" in recomputed_ops()
    assert all(name.startswith("1.") for name in recomputed_modules())


def test_keep_outranks_a_checkpoint():
    model = tower()
    step(compiled(lambda x: checkpointed(model, x), keep="*"), batch(), model)
    assert not recomputed_ops()


def test_keep_outranks_recompute_and_says_so():
    model = tower(nn.SiLU)
    with pytest.warns(UserWarning, match="overruled for aten.addmm: keep pattern 'addmm' names it"):
        step(compiled(model, keep="addmm", recompute="*"), batch(), model)
    assert "aten.addmm" not in recomputed_ops()


@pytest.mark.parametrize("option", ["keep", "recompute", "pure"])
def test_a_name_that_matches_nothing_is_warned_of_and_reported(option):
    model = tower(depth=1)
    with pytest.warns(UserWarning, match="no.such"):
        step(compiled(model, **{option: "no.such"}), batch(), model)
    assert "'no.such'" in notes()


def test_a_pattern_that_safety_overrules_is_warned_of_and_reported():
    def routed(x):
        return x.gather(1, x.sin().argmax(1, keepdim=True))

    with pytest.warns(UserWarning, match="'argmax' is overruled"):
        step(compiled(routed, recompute="argmax"), batch())
    assert "discrete choice" in notes() and "aten.argmax" not in recomputed_ops()
