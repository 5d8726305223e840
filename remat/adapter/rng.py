"""Runs a random op from a given generator state, and makes Inductor's draws the same under every plan."""

from typing import Any

import torch
import torch._inductor.config
from torch._guards import active_fake_mode
from torch._ops import HigherOrderOperator, OpOverload

from remat.adapter import generators
from remat.adapter.version import NEWEST, TORCH

CPU_STATE_BYTES = torch.get_rng_state().numel()
CUDA_STATE_BYTES = 32  # This holds the generator's seed and offset, both before the op and after it.


class _RunAndSaveState(HigherOrderOperator):
    """Calls a random op, and returns what its replay needs and its result. `gpu` is None on a CPU."""

    def __call__(self, op: OpOverload, /, *args: Any, gpu: int | None, **kwargs: Any) -> Any:
        draw = generators.Draw(op, args, kwargs)
        if active_fake_mode():
            size = state_bytes(op, torch.device("cpu" if gpu is None else "cuda"))
            return torch.empty(size, dtype=torch.uint8, device="cpu"), draw()
        return generators.save_on_cpu(draw) if gpu is None else generators.save_on_cuda(draw, gpu)


class _RunWithState(HigherOrderOperator):
    """Calls a random op again from the state that `_RunAndSaveState` returned, so that it draws the same numbers."""

    def __call__(self, state: torch.Tensor, op: OpOverload, /, *args: Any, gpu: int | None, **kwargs: Any) -> Any:
        draw = generators.Draw(op, args, kwargs)
        if active_fake_mode():
            return draw()
        return generators.replay_on_cpu(state, draw) if gpu is None else generators.replay_on_cuda(state, draw, gpu)


run_and_save_rng_state = _RunAndSaveState("remat_run_and_save_rng_state", cacheable=True)
run_with_rng_state = _RunWithState("remat_run_with_rng_state", cacheable=True)


def state_bytes(op: Any, device: torch.device) -> int:
    on_cpu = CPU_STATE_BYTES + generators.CHECKSUM_BYTES * generators.is_custom(op)
    return on_cpu if device.type == "cpu" else CUDA_STATE_BYTES


def draws_repeat(device: torch.device, config: dict[str, Any]) -> bool:
    """Return whether a number that Inductor draws is known to depend on its seed and its position alone."""
    option, generator = {"cpu": ("cpu_backend", "cpp"), "cuda": ("cuda_backend", "triton")}.get(device.type, ("", ""))
    return bool(option) and config.get(option, getattr(torch._inductor.config, option)) == generator and TORCH <= NEWEST


def draw_by_position(scheduler: Any) -> None:
    """Have every kernel that this scheduler generates take one number from each call of the Philox generator.

    From torch 2.13 a 1-D Triton kernel takes four, and any other kernel takes one. A draw may be inlined in a kernel of
    the forward and in one of the backward, so they have to agree. `align_random_eager` sees to that, and its other
    effects are on lowering, which is over by now.
    """
    if hasattr(torch._inductor.config, "align_random_eager"):
        scheduler.codegen = torch._inductor.config.patch(align_random_eager=True)(scheduler.codegen)
