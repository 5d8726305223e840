"""Tests wide values that no matrix product of the forward makes, and ops that cut or join the rows."""

import pytest
import torch
import torch.nn.functional as F

import remat
from remat.passes.tiling.rules import compares_floats
from tests.support import compiled
from tests.tiling.joints import assert_same_results, hint, trace

DIALECTS = ["aten", pytest.param("inductor", marks=pytest.mark.slow)]


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def distances(power):
    def loss(first, second):
        return torch.cdist(first, second, power).neg().sigmoid().sum(-1)

    return loss, leaves((2, 380, 3), (2, 350, 3))


def resized_scores():
    def loss(scores, labels):
        return F.cross_entropy(F.interpolate(scores, (61, 64), mode="bilinear"), labels)

    return loss, [*leaves((2, 36, 9, 8)), torch.randint(36, (2, 61, 64))]


def messages(add):
    def loss(nodes, weight, source, target):
        return add(nodes, target, (torch.cat([nodes[source], nodes.index_select(0, target)], 1) @ weight).tanh())

    return loss, [*leaves((64, 32), (64, 32)), *torch.randint(64, (2, 8200)).unbind()]


def crops():
    def loss(hidden, weight):
        first, *others = (hidden @ weight).chunk(6)
        return sum((first.softmax(-1) * other.log_softmax(-1)).sum(-1) for other in others)

    return loss, leaves((6 * 22, 8), (8, 2100))


def contraction():
    return lambda left, right: (left[:, :, None] * right[:, None]).sum(-1), leaves((4, 48, 32), (4, 44, 32))


def best_matches():
    """Return a loss and inputs in which equal keys tie, so that the gradient of `amax` is shared among them."""

    def loss(queries, keys):
        return (queries @ torch.cat([keys, keys[:70]]).T).unflatten(1, (-1, 107)).amax(-1).sin()

    keys = torch.randn(100, 8).round().repeat(10, 1).requires_grad_()
    return loss, [torch.randn(256, 8).round().requires_grad_(), keys]


def packed_documents():
    def loss(queries, documents):
        earlier = torch.ones(600, 600, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(queries, queries, queries, (documents[:, None] == documents) & earlier)

    return loss, [*leaves((1, 2, 600, 8)), torch.arange(600) // 130]


def forces():
    def loss(points, weight):
        energy = F.silu((points[:, :, None] - points[:, None]) @ weight).sum()
        return torch.autograd.grad(energy, points, create_graph=True)[0].square().sum()

    return loss, leaves((8, 16, 3), (3, 130))


KINDS = {
    "euclidean": lambda: distances(2),
    "manhattan": lambda: distances(1),
    "resized_scores": resized_scores,
    "index_add": lambda: messages(lambda nodes, target, sent: nodes.index_add(0, target, sent, alpha=0.5)),
    "scatter_add": lambda: messages(
        lambda nodes, target, sent: nodes.scatter_add(0, target[:, None].expand_as(sent), sent)
    ),
    "index_put": lambda: messages(lambda nodes, target, sent: nodes.index_put((target,), sent, accumulate=True)),
    "crops": crops,
    "contraction": contraction,
    "best_matches": best_matches,
    "packed_documents": packed_documents,
    "forces": forces,
}


def largest_value(nodes):
    values = (node.meta["val"] for node in nodes if node.op == "call_function")
    return max(hint(value.numel()) for value in values if torch.is_tensor(value) and not value._is_view())


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_wide_value_is_whole_and_the_results_are_the_same(kind, dialect):
    torch.manual_seed(0)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        joint = trace(*KINDS[kind](), dialect)
    tiling = joint.finest()

    assert 4 * largest_value(tiling.nodes()) <= largest_value(joint.module.graph.nodes)
    assert_same_results(joint, tiling, joint.inputs)


def test_the_backward_of_a_tiled_maximum_compares_no_floats():
    tiling = trace(*best_matches(), "aten").finest()

    assert [node for node in tiling.nodes(backward=False) if compares_floats(node)]
    assert not [node for node in tiling.nodes(backward=True) if compares_floats(node)]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_maximum_saves_a_bit_for_each_element_of_its_input(compiler):
    torch.manual_seed(0)
    loss, inputs = best_matches()
    tiled = compiled(loss, compiler, budget="min")

    def gradients(function):
        return torch.autograd.grad(function(*inputs).sum(), inputs)

    for _ in range(2):
        torch.testing.assert_close(gradients(tiled), gradients(loss))
    assert remat.measure(lambda: gradients(tiled)).peak_bytes < 256 * 1070 * torch.float32.itemsize / 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.sin().exp().sum(), "does not lie between much smaller values"),
        (lambda x: x.sin(), "the graph returns it"),
        (
            lambda x: torch.fft.rfft(x).abs().sum(),
            r"aten._fft_r2c at test_kinds.py:\d+ is not known to work row by row",
        ),
    ],
)
def test_a_refusal_names_a_large_value_that_no_region_starts_from(function, reason):
    with pytest.raises(remat.BudgetError, match=f"is not tiled: .*{reason}"):
        compiled(function, budget="1KiB")(*leaves((512, 600)))
