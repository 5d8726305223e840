"""Tests wide values that no matrix product of the forward makes, and ops that cut or join the rows."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import remat
from remat.passes.fx.nodes import computes, is_tensor
from remat.passes.tiling.rules import compares_floats
from tests.exact.checks import assert_close, both_compilers
from tests.support import compiled
from tests.tiling.joints import assert_same_results, hint, trace

DIALECTS = ["aten", pytest.param("inductor", marks=pytest.mark.slow)]


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def distances(power):
    def loss(first, second):
        return torch.cdist(first, second, power).neg().sigmoid().sum(-1)

    return loss, leaves((2, 380, 3), (2, 350, 3))


def resized_scores(batch=2, mode="bilinear", **options):
    def loss(scores, labels):
        return F.cross_entropy(F.interpolate(scores, (61, 64), mode=mode, **options), labels)

    return loss, [*leaves((batch, 36, 9, 8)), torch.randint(36, (batch, 61, 64))]


def sampled_features():
    def loss(features, grid):
        return F.grid_sample(features, grid.tanh(), align_corners=False).sin().sum(1)

    return loss, leaves((8, 32, 5, 6), (8, 40, 30, 2))


def sampled_negatives():
    def loss(hidden, table, tokens):
        return (F.embedding(tokens, table, padding_idx=3) * hidden[:, None]).sum(-1).logsumexp(-1)

    return loss, [*leaves((256, 32), (100, 32)), torch.randint(100, (256, 40))]


def pairs():
    def loss(first, second):
        return F.logsigmoid((2 * torch.eye(600) - 1) * (first @ second.T)).sum(-1)

    return loss, leaves((600, 8), (600, 8))


def matches_on_the_diagonal():
    def loss(queries, passages):
        scores = queries @ passages.T
        return scores.log_softmax(1).diag() + scores.diagonal().sin()

    return loss, leaves((500, 8), (600, 8))


def reduced(reduce, include_self):
    """Leave some nodes with no message, which keep their own values."""

    def add(nodes, target, sent):
        return nodes.scatter_reduce(0, (target // 2)[:, None].expand_as(sent), sent, reduce, include_self=include_self)

    return messages(add)


def messages(add):
    def loss(nodes, weight, source, target):
        return add(nodes, target, (torch.cat([nodes[source], nodes.index_select(0, target)], 1) @ weight).tanh())

    return loss, [*leaves((64, 32), (64, 32)), *torch.randint(64, (2, 8200)).unbind()]


def crops(cut):
    def loss(hidden, weight):
        first, *others = cut(hidden @ weight)
        return sum((first.softmax(-1) * other.log_softmax(-1)).sum(-1) for other in others)

    return loss, leaves((6 * 22, 8), (8, 2100))


def groups(cut):
    def loss(hidden, weight):
        return torch.cat([(part * scale).logsumexp(-1) for scale, part in enumerate(cut(hidden @ weight), 1)])

    return loss, leaves((7 * 20, 8), (8, 2100))


def contraction():
    return lambda left, right: (left[:, :, None] * right[:, None]).sum(-1), leaves((4, 48, 32), (4, 44, 32))


def best_matches():
    """Return a loss and inputs in which equal keys tie, so that the gradient of `amax` is shared among them."""

    def loss(queries, keys):
        return (queries @ torch.cat([keys, keys[:70]]).T).unflatten(1, (-1, 107)).amax(-1).sin()

    keys = torch.randn(100, 8).round().repeat(10, 1).requires_grad_()
    return loss, [torch.randn(256, 8).round().requires_grad_(), keys]


def broadcast_product():
    def loss(queries, passages):
        return (queries[:, None] @ passages[None].mT).logsumexp(-1).sum(-1)

    return loss, leaves((16, 16, 24), (16, 72, 24))


def strongest_responses():
    def loss(images, weight):
        return F.adaptive_max_pool2d(F.conv2d(images, weight, padding=1), 3)

    return loss, leaves((8, 3, 32, 32), (36, 3, 3, 3))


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
    "sum_of_messages": lambda: reduced("sum", include_self=False),
    "bicubic": lambda: resized_scores(mode="bicubic"),
    "antialiased": lambda: resized_scores(batch=8, antialias=True),
    "sampled_features": sampled_features,
    "sampled_negatives": sampled_negatives,
    "diagonal": matches_on_the_diagonal,
    "crops": lambda: crops(lambda scores: scores.chunk(6)),
    "sliced_crops": lambda: crops(lambda scores: [scores[22 * crop : 22 * (crop + 1)] for crop in (3, 0, 5, 1)]),
    "unbound_crops": lambda: crops(lambda scores: scores.view(6, 22, -1).unbind()),
    "indexed_crops": lambda: crops(lambda scores: [scores.view(6, 22, -1)[crop] for crop in range(6)]),
    "uneven_groups": lambda: groups(lambda scores: scores.split([40, 20, 80])),
    "short_last_group": lambda: groups(lambda scores: scores.split(60)),
    "sliced_groups": lambda: groups(lambda scores: [scores[:40], scores[40:], scores[-80:-20]]),
    "contraction": contraction,
    "best_matches": best_matches,
    "broadcast_product": broadcast_product,
    "strongest_responses": strongest_responses,
    "packed_documents": packed_documents,
    "forces": forces,
}

# Inductor's graphs of these have ops that only its kernels can run, or fills that only its kernels leave out.
COMPILED_KINDS = {
    "mean_of_messages": lambda: reduced("mean", include_self=False),
    "mean_with_the_node": lambda: reduced("mean", include_self=True),
    "pairs": pairs,
}


def largest_value(nodes):
    return max(hint(node.meta["val"].numel()) for node in nodes if computes(node) and is_tensor(node))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_wide_value_is_whole_and_the_results_are_the_same(kind, dialect):
    torch.manual_seed(0)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        joint = trace(*KINDS[kind](), dialect)
    tiling = joint.finest()

    assert 4 * largest_value(tiling.nodes()) <= largest_value(joint.module.graph.nodes)
    assert_same_results(joint, tiling, joint.inputs)


@both_compilers
@pytest.mark.parametrize("kind", COMPILED_KINDS)
def test_the_lowest_peak_is_a_small_share_of_eagers(kind, compiler):
    loss, inputs = COMPILED_KINDS[kind]()
    tiled = compiled(loss, compiler, budget="min")

    def gradients(function):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs[:2])

    for _ in range(2):
        assert_close(gradients(tiled), gradients(loss))
    assert 4 * remat.measure(lambda: gradients(tiled)).peak_bytes < remat.measure(lambda: gradients(loss)).peak_bytes


@both_compilers
@pytest.mark.parametrize("retain_graph", [False, True])
def test_gradients_of_untiled_slices_add_up_in_no_more_memory_than_in_eager(compiler, retain_graph):
    def loss(hidden, weight):
        scores = hidden @ weight
        return sum(scores[first::2].log_softmax(-1)[:, first].mean() for first in range(2))

    inputs = leaves((256, 8), (8, 1024))
    lowest = compiled(loss, compiler, budget="min", tile=False)

    def gradients(function):
        result = function(*inputs)
        if retain_graph:
            torch.autograd.grad(result, inputs, retain_graph=True)
        return torch.autograd.grad(result, inputs)

    for _ in range(3):
        assert_close(gradients(lowest), gradients(loss))
    peak, eagers = (remat.measure(lambda f=f: gradients(f)).peak_bytes for f in (lowest, loss))
    assert peak <= eagers + 2**16


@pytest.mark.parametrize("seed", range(12))
def test_random_splits_and_slices_of_the_rows_give_the_same_results(seed):
    rng = random.Random(seed)
    block, count = rng.choice([16, 20, 33]), rng.randint(8, 10)
    edges = [0, *sorted(rng.sample(range(1, count), 3)), count]
    spans = [(block * start, block * end) for start, end in itertools.pairwise(edges)]
    order, splits, shifts = rng.sample(range(4), 4), rng.random() < 0.5, rng.random() < 0.3

    def loss(hidden, weight):
        scores = hidden @ weight
        parts = scores.split([end - start for start, end in spans]) if splits else [scores[a:b] for a, b in spans]
        joined = torch.cat([parts[index].sin() * (index + 1) for index in order])
        return (joined[block:] * scores[:-block] if shifts else joined * scores).logsumexp(-1)

    torch.manual_seed(seed)
    joint = trace(loss, leaves((block * count, 4), (4, 2100)), "aten")
    tiling = joint.finest()

    assert 4 * largest_value(tiling.nodes()) <= largest_value(joint.module.graph.nodes)
    assert_same_results(joint, tiling, joint.inputs)


def test_a_loop_adds_up_the_scatters_of_a_resize_and_returns_one_gradient():
    tiling = trace(*resized_scores(mode="bicubic"), "aten").finest()

    assert [len(result.order) for result in tiling.tiling.rewritten.calls[-1].layout.results].count(4) == 1


WRITTEN_MASKS = {
    "blocks": lambda mask: mask.slice_scatter(torch.ones(250, 600, dtype=torch.bool), 0, 100, 350),
    "later_rows": lambda mask: torch.cat([mask, mask.flip(1)], 1).repeat(2, 1)[70:670, 9:609],
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", WRITTEN_MASKS)
def test_a_mask_whose_rows_are_moved_stays_in_step_with_the_queries(name, dialect):
    def loss(queries, documents):
        mask = WRITTEN_MASKS[name](documents[:, None] == documents) | (documents == 0)
        return F.scaled_dot_product_attention(queries, queries, queries, mask)

    joint = trace(loss, packed_documents()[1], dialect)

    assert_same_results(joint, joint.finest(), joint.inputs)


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
