"""What the backward's tiles compute a second time obeys the rules of any other recomputation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.plan.check import InvalidPlanError, check_inlined
from remat.plan.graph import Action
from tests.exact.checks import assert_close, both_compilers, instructions_of
from tests.support import compiled, recomputed_ops

ROWS, HIDDEN, CLASSES = 160, 16, 2100


def tiled(function, compiler):
    return compiled(function, compiler, budget="min", inductor={"cpp.simdlen": 1} if compiler == "inductor" else {})


def operands():
    torch.manual_seed(0)
    return torch.randn(ROWS, HIDDEN, requires_grad=True), nn.Parameter(torch.randn(CLASSES, HIDDEN) / 4)


def assert_tiles_were_recomputed():
    (graph,) = remat.report().graphs
    assert graph.tiles and "aten.mm" in recomputed_ops()


@both_compilers
@pytest.mark.parametrize("alias", [torch.detach, lambda tensor: tensor.data], ids=["detach", "data"])
def test_tiles_read_a_copy_of_an_input_that_may_be_edited(alias, compiler):
    def head(x, weight, centre, labels):
        logits = F.linear(x, weight) - centre
        return F.cross_entropy(logits, labels), logits

    def results(run):
        inputs, centre = operands(), torch.randn(CLASSES)
        loss, _ = run(*inputs, centre, torch.randint(CLASSES, (ROWS,)))
        alias(centre).neg_()
        return torch.autograd.grad(loss, inputs)

    assert_close(results(tiled(head, compiler)), results(head))
    assert_tiles_were_recomputed()
    assert instructions_of(Action.COPY)


# Each loss is listed under the op that makes its discrete choice.
CHOICES = {
    "aten.topk": lambda z: z.topk(4).values.mean(-1),
    "aten.max": lambda z: z.max(-1).values,
    "aten.argmax": lambda z: z.gather(-1, z.argmax(-1, keepdim=True))[:, 0],
    "aten.gt": lambda z: torch.where(z > 1, z, 0).mean(-1),
}


@both_compilers
@pytest.mark.parametrize("op", CHOICES)
def test_a_discrete_choice_in_a_tiled_region_is_the_forwards(op, compiler):
    def head(x, weight):
        logits = F.linear(x, weight)
        return (logits.logsumexp(-1) - CHOICES[op](logits * 2)).mean(), logits

    def gradients(run):
        return torch.autograd.grad(run(*(inputs := operands()))[0], inputs)

    assert_close(gradients(tiled(head, compiler)), gradients(head))
    assert_tiles_were_recomputed()
    assert op not in recomputed_ops()


@both_compilers
def test_logits_are_compared_with_their_maximum_in_the_forward_and_never_again(compiler):
    def head(x, weight):
        logits = F.linear(x, weight)
        return (logits.logsumexp(-1) - logits.amax(-1)).mean(), logits

    def gradients(run):
        return torch.autograd.grad(run(*(inputs := operands()))[0], inputs)

    assert_close(gradients(tiled(head, compiler)), gradients(head))
    assert_tiles_were_recomputed()
    assert {"aten.eq", "aten.amax"}.isdisjoint(recomputed_ops())


def test_the_checker_refuses_a_choice_that_a_kernel_of_the_backward_would_make_again():
    x, _ = operands()
    (report,) = remat.analyze(lambda x: torch.where(x.sin() > 0, x, 0).sum(), x, compiler="eager").graphs
    index = {op.target: index for index, op in enumerate(report.graph.ops)}
    check_inlined(report.graph, [index["aten.sin"]])
    with pytest.raises(InvalidPlanError, match="gt is recomputed inside a kernel"):
        check_inlined(report.graph, [index["aten.gt"]])
