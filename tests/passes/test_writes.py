"""A write to a part of a tensor gives eager's results, and takes the memory that was planned for it."""

import pytest
import torch

import remat
from tests.support import compiled, recomputed_ops

ROWS, WIDTH = 32, 64
ROW_BYTES = WIDTH * WIDTH * torch.float32.itemsize


def one_row(bank, x):
    bank[ROWS - 1] = x.detach()
    return x


def two_rows(bank, x):
    bank[0] = x.detach()
    bank[5] = x.detach().cos()
    return x


def part_of_a_row(bank, x):
    bank[3, 8:16] = x.detach()[:8]
    return x


def cast_and_broadcast(bank, x):
    bank[2:6] = x.detach()[0].double()
    return x


def column(bank, x):
    bank[:, 7] = x.detach()[:ROWS]
    return x


def diagonal(bank, x):
    bank[4].diagonal().copy_(x.detach()[0])
    return x


def several_at_once(bank, x):
    torch._foreach_copy_([bank[1], bank[2]], [x.detach(), x.detach().cos()])
    return x


@torch.library.custom_op("remat_test::store_into", mutates_args=("target",))
def store_into(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)


def by_a_custom_op(bank, x):
    store_into(bank[ROWS - 1], x.detach())
    return x


def moving_average(bank, x):
    bank[9].mul_(0.9).add_(x.detach(), alpha=0.1)
    return x


def swap(bank, x):
    first = bank[0].clone()
    bank[0] = bank[1]
    bank[1] = first
    return x


def shift(bank, x):
    bank[1:4] = bank[:3].clone()
    return x


def shift_and_scale(bank, x):
    bank[1:4] = bank[:3] * 2
    return x


def shift_within_a_row(bank, x):
    bank[2, 1:] = bank[2, :-1].clone()
    return x


def shift_by_index(bank, x):
    bank[torch.arange(1, 4)] = bank[:3].clone()
    return x


def transpose(bank, x):
    bank.copy_(bank.mT.clone())
    return x


def read_before(bank, x):
    y = x * bank[2].cos()
    bank[2] = y.detach()
    return y


def read_after(bank, x):
    bank[2] = x.detach()
    return x * bank.sum(0)


def through_a_reshape(bank, x):
    bank.view(-1, WIDTH)[:WIDTH] = x.detach()
    return x


def by_stride(bank, x):
    bank.as_strided((WIDTH,), (3,)).copy_(x.detach()[0])
    return x


def into_an_activation(bank, x):
    y = bank * x
    y[1] = x.cos()
    y[4, :8] = x[8:16]
    return y


def into_a_view_of_an_activation(bank, x):
    y = (bank * x)[2:4]
    y[1].mul_(2)
    y[0, :8] = x[8:16]
    return y


ONLY_WRITTEN = [one_row, two_rows, part_of_a_row, cast_and_broadcast, column, diagonal]
OTHERS = [moving_average, swap, shift, read_before, read_after, through_a_reshape, by_stride]
OTHERS += [shift_and_scale, shift_within_a_row, shift_by_index, transpose, several_at_once, by_a_custom_op]
WRITES = [*ONLY_WRITTEN, *OTHERS, into_an_activation, into_a_view_of_an_activation]
COMPILERS = ["eager", pytest.param("inductor", marks=pytest.mark.slow)]


def checked_peak(write, compiler, take=lambda banks: banks[0].clone(), device="cpu", dynamic=None):
    """Check a write and return its planned peak. `take` picks the tensor to write to from four in one storage."""

    def loss(bank, x):
        return (write(bank, x) @ x).sin().sum()

    def results(run):
        torch.manual_seed(0)
        banks = torch.randn(4, ROWS, WIDTH, WIDTH, device=device)
        bank, x = take(banks), torch.randn(WIDTH, WIDTH, device=device, requires_grad=True)
        peak = remat.measure(lambda: run(bank, x).backward()).peak_bytes if run in warm else run(bank, x).backward()
        warm.add(run)
        return peak, (banks, bank, x.grad)

    warm, run = set(), compiled(loss, compiler, dynamic, recompute="aten.mm")
    _, expected = results(loss)
    torch.testing.assert_close(results(run)[1], expected, rtol=1e-3, atol=1e-2)
    peak, _ = results(run)
    assert peak <= remat.report().peak_bytes
    assert recomputed_ops()
    return remat.report().peak_bytes


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_no_more_than_planned(write, compiler):
    peak = checked_peak(write, compiler)
    if write in ONLY_WRITTEN:
        assert peak < ROWS * ROW_BYTES / 3


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("write", [one_row, read_after, by_stride, several_at_once, by_a_custom_op])
def test_the_tensor_may_be_a_view_of_a_larger_one(write, compiler):
    checked_peak(write, compiler, lambda banks: banks[2])


@pytest.mark.parametrize("compiler", COMPILERS)
def test_sizes_may_be_symbolic(compiler):
    checked_peak(two_rows, compiler, dynamic=True)


def test_a_later_call_may_pass_a_view_of_a_larger_tensor():
    """No guard tells a view from a whole tensor."""
    run = compiled(lambda bank, x: read_after(bank, x).sin().sum())
    banks, x = torch.randn(4, ROWS, WIDTH, WIDTH), torch.randn(WIDTH, WIDTH, requires_grad=True)
    run(banks[0].clone(), x).backward()
    x.grad = None
    assert remat.measure(lambda: run(banks[0], x).backward()).peak_bytes <= remat.report().peak_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("write", [one_row, read_after, into_a_view_of_an_activation])
def test_writes_on_a_gpu(write):
    checked_peak(write, "eager", device="cuda")


def test_inductor_does_not_scatter_in_place_into_a_broadcast():
    x, weight = (torch.randn(rows, 16, requires_grad=True) for rows in (64, 16))
    mask = torch.rand(64, 16) < 0.5

    def loss(x):
        column = (x @ weight)[:, 3:4].expand(-1, 16)
        return column.index_put((mask,), column.new_ones(())).sin().sum()

    found, expected = (run(x) for run in (compiled(loss, "inductor", budget="min"), loss))
    torch.testing.assert_close([found, *torch.autograd.grad(found, x)], [expected, *torch.autograd.grad(expected, x)])
