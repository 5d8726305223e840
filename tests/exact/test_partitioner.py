"""Tests `remat.partitioner()` under functorch.compile, and the marks that recomputed nodes carry."""

import pytest
import torch
from functorch.compile import aot_function, aot_module, make_boxed_func
from torch import nn

import remat
from remat.adapter import aot
from remat.passes.dynamo.autocast import Autocast
from remat.plan.check import InvalidPlanError
from tests.exact.cases import ROWS, WIDTH, backpropagate, batch, low_precision, tower
from tests.exact.checks import assert_close, assert_identical, ignore_overruled, step
from tests.support import WithLoss, measured_peak

aten = torch.ops.aten
pytestmark = ignore_overruled


class Graphs(list):
    """A compiler that runs a graph as it is, and keeps it."""

    def __call__(self, module, _=None):
        self.append(module)
        return make_boxed_func(module)


def make_boxed(module):
    """Return a function that runs a graph op by op, and lets go of each input after its last use."""

    def run(inputs):
        return torch.fx.Interpreter(module).boxed_run(inputs)

    return aot.boxed(run)


def marked(module):
    return {node: node.meta["remat"] for node in module.graph.nodes if "remat" in node.meta}


def chain(x, *weights):
    for weight in weights:
        x = (x @ weight).tanh()
    return x


def test_aot_function_marks_each_recomputed_node_with_its_original():
    graphs, inputs = Graphs(), [batch(), *(batch(WIDTH, WIDTH) for _ in range(6))]
    run = aot_function(chain, graphs, partition_fn=remat.partitioner(budget="min"))
    assert_identical(step(run, *inputs, inputs=inputs), step(chain, *inputs, inputs=inputs))
    forward, backward = graphs
    originals = {node.name: node.target for node in forward.graph.nodes}
    marks = marked(backward)
    assert marks and not marked(forward)
    assert all(originals[mark.original] is node.target for node, mark in marks.items())
    assert {node for node in backward.graph.nodes if node.target is aten.tanh.default} <= marks.keys()
    regions = [mark.region for mark in marks.values()]
    assert regions == sorted(regions) and len(set(regions)) > 1
    assert not any(mark.autocast.enabled for mark in marks.values())


def test_aot_module_under_autocast_marks_the_dtype_and_leaves_the_state_unknown():
    graphs, model, x = Graphs(), tower(), batch()
    run = aot_module(model, graphs, partition_fn=remat.partitioner(recompute="*"))
    assert_identical(step(run, x, model, around=low_precision), step(model, x, model, around=low_precision))
    products = [mark for node, mark in marked(graphs[1]).items() if node.target is aten.addmm.default]
    assert {(mark.autocast, mark.dtype) for mark in products} == {(Autocast("cpu", None, None), torch.bfloat16)}


def test_an_autocast_inside_the_function_is_not_reported_as_off():
    def inner(x, weight):
        with low_precision():
            return (x @ weight).sin().sin()

    graphs, inputs = Graphs(), (batch(), batch(WIDTH, WIDTH))
    step(aot_function(inner, graphs, partition_fn=remat.partitioner(recompute="*")), *inputs, inputs=inputs)
    (mark,) = (mark for node, mark in marked(graphs[1]).items() if node.target is aten.mm.default)
    assert (mark.autocast.enabled, str(mark.autocast), mark.dtype) == (None, "unknown", torch.bfloat16)


def test_aot_module_replays_dropout_and_updates_buffers_once():
    def results(wrap):
        torch.manual_seed(0)
        model = tower(lambda: nn.BatchNorm1d(WIDTH), lambda: nn.Dropout(0.3), depth=2)
        return [*step(wrap(model), batch(), model), *model.buffers()]

    partition = remat.partitioner(recompute="*")
    assert_close(results(lambda model: aot_module(model, Graphs(), partition_fn=partition)), results(lambda m: m))


@pytest.mark.parametrize("edited", ["inside", "afterwards"])
def test_aot_function_does_not_recompute_from_an_edited_input(edited):
    def shifted(x, shift):
        output = (x.cos() + shift).sin()
        if edited == "inside":
            shift.add_(1)
        return output

    def results(run):
        torch.manual_seed(0)
        x, leaf = batch(), batch()
        shift = leaf + 0
        output = run(x, shift)
        shift.mul_(2)
        return backpropagate(output, x, leaf)

    run = aot_function(shifted, Graphs(), partition_fn=remat.partitioner(recompute="*"))
    assert_identical(results(run), results(shifted))


def test_the_budget_holds_for_graphs_that_are_run_op_by_op():
    model, x = WithLoss(tower(depth=8)), torch.randn(16 * ROWS, WIDTH)

    def peak(budget):
        run = aot_module(model, lambda graph, _: make_boxed(graph), partition_fn=remat.partitioner(budget=budget))
        run(x).backward()
        return measured_peak(model, lambda: run(x).backward())

    budget = peak("100%") * 2 // 3
    assert peak(budget) <= budget


def test_a_budget_out_of_reach_and_an_option_of_the_backend_are_refused():
    with pytest.raises(remat.BudgetError):
        aot_function(chain, Graphs(), partition_fn=remat.partitioner(budget=8))(batch(), batch(WIDTH, WIDTH))
    with pytest.raises(remat.RematError, match="unknown option 'compiler'"):
        remat.partitioner(compiler="eager")


def test_a_pattern_that_matches_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="'conv' matches no op"):
        aot_function(chain, Graphs(), partition_fn=remat.partitioner(keep="conv"))(batch(), batch(WIDTH, WIDTH))


def test_a_recomputation_that_would_give_another_dtype_is_refused():
    def mislabelling(joint, inputs, **context):
        sine = joint.graph.find_nodes(op="call_function", target=aten.sin.default)[0]
        sine.meta["val"] = sine.meta["val"].double()
        return remat.partitioner(recompute="*")(joint, inputs, **context)

    with pytest.raises(InvalidPlanError, match="recomputing sin"):
        aot_function(lambda x: x.sin().cos(), Graphs(), partition_fn=mislabelling)(batch())
