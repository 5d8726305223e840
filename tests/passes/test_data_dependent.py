"""An op whose memory depends on its data stays within the plan on the data that needs the most."""

import pytest
import torch
import torch.nn.functional as F

import remat
from tests.support import compiled, recomputed_ops

SHAPE = (4, 32, 64)


@torch.library.custom_op("remat_test::positive_mean", mutates_args=())
def positive_mean(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0].mean()


positive_mean.register_fake(lambda x: x.new_empty(()))


def assigned(x, where, values):
    x = x.clone()
    x[where] = values
    return x


def scattered(x, mask):
    return x.masked_scatter(mask, x)


def bags(x, mode, weighted=False):
    indices = torch.arange(16, device=x.device).repeat(x.numel() // 2)
    weights = x.flatten().repeat(8) if weighted else None
    return F.embedding_bag(indices, x[0, :16], indices[:4] * 100, mode=mode, per_sample_weights=weights)


# Each takes positive numbers and a mask of their shape that is all true.
OPS = {
    "read": lambda x, mask: x[mask],
    "read rows": lambda x, mask: x[mask[..., 0]],
    "read inner": lambda x, mask: x[:, mask[0]],
    "read by two": lambda x, mask: x[mask[..., 0], torch.zeros(1, dtype=torch.int32, device=x.device)],
    "write": lambda x, mask: assigned(x, mask, x.flatten()),
    "write inner": lambda x, mask: assigned(x, (slice(None), mask[0]), x[:, 0, :1]),
    "write a number": lambda x, mask: assigned(x, mask, 2.0),
    "accumulate": lambda x, mask: x.index_put((mask,), x[0, 0, 0], accumulate=True),
    "select": lambda x, mask: x.masked_select(mask[0]),
    "select a number": lambda x, mask: x[0, 0, 0].masked_select(mask) / 100,
    "select twice": lambda x, mask: (y := x[mask])[y > 0],
    "scatter": lambda x, mask: x.masked_scatter(mask[..., :1], x),
    "scatter a part": lambda x, mask: x[0].masked_scatter(mask[0], x),
    "positions": lambda x, mask: x[0, 0, :3] * torch.nonzero_static(mask, size=2),
    "bags": lambda x, mask: bags(x, "mean"),
    "weighted bags": lambda x, mask: bags(x, "sum", weighted=True),
    "largest of bags": lambda x, mask: bags(x, "max"),
    "membership": lambda x, mask: x[0, 0] * torch.isin(x[0, 0].detach(), x.detach()),
    "distinct rows": lambda x, mask: x[0, 0] * x.detach().view(-1, 2).unique(dim=0).sum() / x.numel(),
    "exponential": lambda x, mask: torch.linalg.matrix_exp(x[0, :, :32] / 4) / 100,
    "exponentials": lambda x, mask: torch.linalg.matrix_exp(x[..., :32] / 4) / 100,
    "in a branch": lambda x, mask: torch.cond(mask.any(), scattered, lambda x, mask: x.cos(), (x, mask)),
    "custom": lambda x, mask: x[0, 0] * positive_mean(x.detach()),
}
QUICK = ("read", "write", "scatter", "weighted bags", "exponential", "custom")


def check(op, compiler, device="cpu", dynamic=None):
    def loss(x, mask, weight):
        return OPS[op](x, mask).sin().sum() + (weight @ weight).sin().sum()

    x, weight = (torch.rand(shape, device=device).add(0.1).requires_grad_() for shape in (SHAPE, (2, 2)))
    mask = torch.ones(SHAPE, dtype=torch.bool, device=device)
    run = compiled(loss, compiler, dynamic, recompute="aten.mm", pure=["remat_test::positive_mean"] * (op == "custom"))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (expected,) = torch.autograd.grad(loss(x, mask, weight), x)
        run(x, mask, weight).backward()
        torch.testing.assert_close(x.grad, expected, rtol=1e-2, atol=1e-2)
        x.grad = weight.grad = None
        measured = remat.measure(lambda: run(x, mask, weight).backward()).peak_bytes
    assert len(remat.report().graphs) == 1
    assert measured <= remat.report().peak_bytes
    assert recomputed_ops()
    return measured


@pytest.mark.parametrize("op", [pytest.param(op, marks=[] if op in QUICK else pytest.mark.slow) for op in OPS])
def test_the_worst_data_fits_the_plan(op):
    loosest = 2.5 if op == "in a branch" else 2  # All the values of a branch are counted at once.
    assert loosest * check(op, "eager") > remat.report().peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_the_worst_data_fits_the_plan_under_inductor(op):
    check(op, "inductor")


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", ["read", "read rows", "select", "select twice", "distinct rows"])
def test_a_selection_from_symbolic_sizes_is_planned_for_all_of_them(op, compiler):
    check(op, compiler, dynamic=True)
    assert "no known bound" not in str(remat.report())


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["read", "write", "accumulate", "select", "scatter", "weighted bags"])
def test_the_worst_data_fits_the_plan_on_a_gpu(op):
    check(op, "eager", "cuda")


def test_a_mask_that_can_select_few_is_planned_for_few():
    x, values = torch.randn(SHAPE, requires_grad=True), torch.randn(3)
    mask = torch.arange(x.numel()).view(SHAPE) < len(values)
    run = compiled(lambda x: assigned(x, mask, values).sum())
    run(x).backward()
    x.grad = None
    assert remat.measure(lambda: run(x).backward()).peak_bytes <= remat.report().peak_bytes < 3 * x.nbytes
