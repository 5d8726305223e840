"""A kernel from the Hugging Face hub has the hash of its build in its namespace, and is known without it."""

import pytest
import torch

import remat
from tests.exact.checks import ignore_overruled

pytestmark = ignore_overruled


def times_run(name, **options):
    """Count an op's runs in a step that recomputes everything. It has this name, and flash-attn's first arguments."""
    calls = []

    @torch.library.custom_op(name, mutates_args=())
    def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        calls.append(name)
        return q * k * v

    kernel.register_fake(lambda q, k, v: torch.empty_like(q))

    def loss(x):
        return (kernel(*[x.detach()] * 3) * x).sin().sum()

    x = torch.randn(2, 16, 2, 8, requires_grad=True)
    run = torch.compile(loss, backend="remat", options={"compiler": "eager", "recompute": "*", **options})
    torch.testing.assert_close(torch.autograd.grad(run(x), x), torch.autograd.grad(loss(x), x))
    calls.clear()
    run(x).backward()
    return len(calls)


@pytest.mark.parametrize("namespace", ["_flash_attn3_cuda_8a730d9", "_flash_attn_2b4ec51_dirty"])
def test_flash_attention_from_the_hub_is_recomputed(namespace):
    assert times_run(f"{namespace}::_flash_attn_forward") == 2


@pytest.mark.parametrize(("build", "pure"), [("1a2b3c4", "gate::apply"), ("5d6e7f8", "_gate_cuda_5d6e7f8::apply")])
def test_another_kernel_is_named_with_or_without_its_hash(build, pure):
    assert times_run(f"_gate_cuda_{build}::apply", pure=[pure]) == 2


def test_an_unknown_kernel_is_saved_and_reported_by_the_name_to_give():
    assert times_run("_gate_cuda_9a8b7c6::apply") == 1
    assert "not counted: gate.apply" in str(remat.report())
