"""An embedding's gradient has eager's sums, and takes no second table."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.passes.cost.estimates import add_rows_bytes
from remat.passes.fx.sizes import Sizes
from remat.plan.graph import Action
from remat.runtime.embedding import ADD_ROWS
from tests.gpu.support import peak_of
from tests.support import compiled

VOCABULARY, WIDTH = 4096, 128
TABLE_BYTES = VOCABULARY * WIDTH * torch.float32.itemsize
PADDING = 3


def table(dtype=torch.float32, device="cpu", rows=VOCABULARY):
    return nn.Parameter((torch.randn(rows, WIDTH) / 8).to(device, dtype))


def tokens(*shape, device="cpu"):
    """Return tokens of which most are repeated, and which include the padding and both ends of the table."""
    ids = torch.randint(8, shape or (2, 8))
    ids.view(-1)[:4] = torch.tensor([PADDING, VOCABULARY - 1, 0, PADDING])
    return ids.to(device)


def head(hidden, weight):
    return F.linear(hidden.tanh(), weight).float().logsumexp(-1).sum()


def tied(weight, ids):
    return head(F.embedding(ids, weight), weight)


def padded(weight, ids):
    return head(F.embedding(ids, weight, padding_idx=PADDING), weight)


def scaled_by_frequency(weight, ids):
    return head(F.embedding(ids, weight, padding_idx=PADDING, scale_grad_by_freq=True), weight)


def narrow_strided_indices(weight, ids):
    return head(F.embedding(ids.int().t(), weight), weight)


def two_lookups(weight, ids):
    return head(F.embedding(ids, weight) * F.embedding(ids.flip(1), weight, padding_idx=0), weight)


def two_lookups_and_no_head(weight, ids):
    return (F.embedding(ids, weight) * F.embedding(ids.flip(1), weight).cos()).sum()


def under_autocast(weight, ids):
    with torch.autocast(weight.device.type, torch.bfloat16):
        return tied(weight, ids)


def gradient(function, weight, *inputs):
    weight.grad = None
    function(weight, *inputs).backward()
    return weight.grad


def rewrites():
    return sum(op.target == "remat.add_rows" for graph in remat.report().graphs for op in graph.graph.ops)


def peak(function, weight, ids):
    gradient(function, weight, ids)
    weight.grad = None
    return remat.measure(lambda: function(weight, ids).backward()).peak_bytes


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (tied, 1),
        (padded, 1),
        (scaled_by_frequency, 1),
        (narrow_strided_indices, 1),
        (two_lookups, 2),
        (two_lookups_and_no_head, 1),
        (under_autocast, 1),
    ],
)
def test_op_by_op_the_gradient_has_eagers_bits(function, count):
    weight, ids = table(), tokens()
    assert torch.equal(gradient(compiled(function), weight, ids), gradient(function, weight, ids))
    assert rewrites() == count
    assert not remat.report().graphs[0].notes


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_tied_table_has_one_gradient_and_its_peak_is_planned(compiler):
    weight, ids = table(), tokens()
    function = compiled(padded, compiler, budget="min")
    assert peak(function, weight, ids) <= remat.report().peak_bytes < 1.3 * TABLE_BYTES
    torch.testing.assert_close(weight.grad, gradient(padded, weight, ids))


@pytest.mark.parametrize("function", [pytest.param(scaled_by_frequency, marks=pytest.mark.slow), two_lookups])
def test_inductors_decomposition_keeps_its_options_at_any_size(function):
    weight, fast = table(), compiled(function, "inductor", dynamic=True)
    for ids in (tokens(2, 8), tokens(3, 11)):
        with deterministic():
            torch.testing.assert_close(gradient(fast, weight, ids), gradient(function, weight, ids))
        assert rewrites()


def weighted(weight, ids, factors):
    return (F.embedding(ids, weight, padding_idx=PADDING) * factors).sum()


def assert_is_summed_in_fp32_and_rounded_once(device):
    """In bf16, a sum of ones stops at 256."""
    weight, ids = table(torch.bfloat16, device), tokens(400, device=device)
    ids[20:] = 5
    factors = torch.ones(400, WIDTH, dtype=torch.bfloat16, device=device)
    factors[ids == PADDING] = torch.nan
    function = compiled(weighted, "inductor")
    expected = gradient(weighted, nn.Parameter(weight.float()), ids, factors.float()).bfloat16()
    assert torch.equal(gradient(function, weight, ids, factors), expected)
    assert expected.max() > 256 and rewrites() == 1
    return lambda: gradient(function, weight, ids, factors)


def test_an_untied_bf16_table_is_summed_in_fp32_without_an_fp32_copy():
    step = assert_is_summed_in_fp32_and_rounded_once("cpu")
    assert remat.measure(step).peak_bytes <= remat.report().peak_bytes < TABLE_BYTES


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_head_is_still_tiled(compiler):
    weight, ids = table(), tokens(2, 256)
    assert peak(compiled(tied, compiler, budget="7MiB"), weight, ids) <= remat.report().budget_bytes
    assert remat.report().graphs[0].tiles and rewrites() == 1
    torch.testing.assert_close(weight.grad, gradient(tied, weight, ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_rows_are_added_to_a_table_that_was_offloaded(compiler, tmp_path):
    def function(weight, ids, up, down):
        wide = (F.embedding(ids, weight) @ up).sin()
        return head(wide @ down, weight)

    weight, ids = table(), tokens(2, 128)
    inputs = ids, torch.randn(WIDTH, 3 * VOCABULARY) / 8, torch.randn(3 * VOCABULARY, WIDTH) / 128
    found = gradient(compiled(function, compiler, budget="min", tile=False, offload=str(tmp_path)), weight, *inputs)
    (report,) = remat.report().graphs
    stored = [report.graph.values[value].shape for action, value in report.plan.schedule if action is Action.STORE]
    assert (VOCABULARY, WIDTH) in stored and rewrites() == 1
    torch.testing.assert_close(found, gradient(function, weight, *inputs), rtol=1e-4, atol=1e-4)


def test_a_sparse_gradient_is_left_alone():
    def function(weight, ids):
        return F.embedding(ids, weight, sparse=True).sin().sum()

    weight, ids = table(), tokens()
    found = gradient(compiled(function), weight, ids)
    assert found.is_sparse and not rewrites()
    assert torch.equal(found.to_dense(), gradient(function, weight, ids).to_dense())


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_retained_graph_gives_the_same_gradient_again(compiler):
    weight, ids = table(), tokens()
    loss = compiled(padded, compiler)(weight, ids)
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr() and rewrites() == 1


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_tangent_is_not_written_over(compiler):
    def function(weight, ids):
        return weight.clone(), F.embedding(ids, weight)

    weight, ids = table(), tokens()
    tangents = torch.ones(VOCABULARY, WIDTH), torch.ones(*ids.shape, WIDTH)
    found = torch.autograd.grad(compiled(function, compiler)(weight, ids), weight, tangents)
    assert (tangents[0] == 1).all() and not rewrites()
    torch.testing.assert_close(found, torch.autograd.grad(function(weight, ids), weight, tangents))


def test_a_table_that_is_also_another_gradient_is_not_written_over():
    def function(weight, offset, ids):
        return head(F.embedding(ids, weight), weight + offset)

    weight, offset, ids = table(), table(), tokens()
    found, expected = (
        torch.autograd.grad(each(weight, offset, ids), (weight, offset)) for each in (compiled(function), function)
    )
    assert all(map(torch.equal, found, expected)) and not rewrites()


@pytest.mark.parametrize(
    ("rows", "dtype", "count"),
    [(64, torch.float32, 8), (VOCABULARY, torch.float32, VOCABULARY), (2 * VOCABULARY, torch.bfloat16, 16)],
    ids=["small table", "many tokens", "bf16 op by op"],
)
def test_a_graph_is_left_alone_where_nothing_is_saved_or_its_bits_would_change(rows, dtype, count):
    weight, ids = table(dtype, rows=rows), torch.randint(8, (count,))
    function = two_lookups_and_no_head
    assert torch.equal(gradient(compiled(function), weight, ids[None]), gradient(function, weight, ids[None]))
    assert not rewrites()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("contiguous", [True, False])
def test_the_ops_workspace_is_within_its_estimate(dtype, contiguous):
    weight, ids, rows = table(dtype).detach(), torch.randint(VOCABULARY, (4, 128)), torch.randn(4, 128, WIDTH)
    rows = rows if contiguous else rows.transpose(0, 1).contiguous().transpose(0, 1)
    measured = remat.measure(lambda: ADD_ROWS(weight, rows, ids, ids[..., None] > 9, -1, True)).peak_bytes
    assert measured <= add_rows_bytes(weight, rows, Sizes({})) < 1.3 * measured


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_on_a_gpu_a_tied_table_has_eagers_gradient(compiler):
    weight, ids = table(device="cuda"), tokens(device="cuda")
    function = compiled(padded, compiler, budget="min")
    torch.testing.assert_close(gradient(function, weight, ids), gradient(padded, weight, ids))
    assert rewrites() == 1
    weight.grad = None
    assert peak_of(lambda: function(weight, ids).backward()) <= remat.report().peak_bytes < 2 * TABLE_BYTES


@pytest.mark.gpu
def test_on_a_gpu_an_untied_bf16_table_is_summed_in_fp32():
    assert_is_summed_in_fp32_and_rounded_once("cuda")
