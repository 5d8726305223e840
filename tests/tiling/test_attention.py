"""Attention holds no mask of queries x keys: the mask is simplified, or made a strip at a time."""

import pytest
import torch
import torch.nn.functional as F

import remat
from tests.exact.checks import assert_close, both_compilers
from tests.support import compiled

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def unpacked(q, k, padding):
    """Return a causal mask that tells packed sequences apart, as transformers does."""
    positions = torch.arange(padding.shape[1], device=q.device)[None].expand(padding.shape[0], -1)
    sequence = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    batch = torch.arange(padding.shape[0], device=q.device)[:, None, None, None]
    return (positions[batch, k] <= positions[batch, q]) & (sequence[batch, q] == sequence[batch, k])


# Each makes a mask from the positions of the queries and of the keys, and the tokens that are not padding.
SIMPLE = {
    "causal": unpacked,
    "padded": lambda q, k, padding: (q >= 0) & padding[:, None, None],
    "causal and padded": lambda q, k, padding: (k <= q) & padding[:, None, None],
    "long window": lambda q, k, padding: (k <= q) & (k > q - 4096),
}
OTHER = {
    "window": lambda q, k, padding: (k <= q) & (k > q - 8) & padding[:, None, None],
    "strictly causal": lambda q, k, padding: (k < q) & padding[:, None, None],
    "anticausal": lambda q, k, padding: (q <= k) & padding[:, None, None],
    "packed": lambda q, k, padding: (k <= q) & (padding[:, None, None] == padding[:, None, :, None]),
}


def attention(allowed):
    def step(x, padding):
        positions = torch.arange(x.shape[2], device=x.device)
        mask = allowed(positions[None, None, :, None], positions[None, None, None], padding)
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x, mask.expand(x.shape[0], -1, -1, -1)).sin().sum()

    return step


def inputs(length, device):
    """Return inputs whose first row is padded on the left, so that some of its queries see no key."""
    torch.manual_seed(0)
    x = torch.randn(2, 2, length, 8, device=device, requires_grad=True)
    padding = torch.ones(2, length, dtype=torch.bool, device=device)
    padding[0, :3] = padding[1, -5:] = False
    return x, padding


def results(run, length, device):
    x, padding = inputs(length, device)
    loss = run(x, padding)
    return [loss, *torch.autograd.grad(loss, x)]


def holds_a_whole_mask(length):
    (graph,) = remat.report().graphs
    values = (graph.graph.values[instance.value] for instance in graph.playback.instances)
    return any(sum(size >= length for size in value.shape) > 1 for value in values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*SIMPLE, *OTHER])
def test_a_mask_is_simplified_only_where_that_says_the_same(name, device):
    step = attention((SIMPLE | OTHER)[name])
    assert_close(results(compiled(step), 21, device), results(step, 21, device))
    assert holds_a_whole_mask(21) == (name in OTHER)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "is_simplified"), [("causal", True), ("causal and padded", True), ("long window", False)]
)
def test_at_changing_lengths_it_must_say_the_same_for_all(name, is_simplified, device):
    step = attention(SIMPLE[name])
    run = compiled(step, dynamic=True)
    for length in (21, 27):
        assert_close(results(run, length, device), results(step, length, device))
    assert holds_a_whole_mask(27) != is_simplified


@pytest.mark.parametrize("device", DEVICES)
@both_compilers
@pytest.mark.parametrize("name", ["window", pytest.param("causal and padded", marks=pytest.mark.slow)])
def test_attention_fits_a_budget_that_is_less_than_its_mask(name, compiler, device):
    step, length = attention((SIMPLE | OTHER)[name]), 500
    budget = 2 * length * length * 4 - 1
    run = compiled(step, compiler, budget=budget)
    assert_close(results(run, length, device), results(step, length, device))
    assert not holds_a_whole_mask(length)
    x, padding = inputs(length, device)
    assert remat.measure(lambda: run(x, padding).backward()).peak_bytes <= budget
