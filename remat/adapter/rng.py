"""Random ops: running one from a given generator state, and making Inductor's draws the same under every plan."""

from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch._inductor.config
from torch._ops import HigherOrderOperator
from torch._prims import rng_prims

from remat.adapter.version import NEWEST, TORCH

DRAWS = "remat_draws"  # in the meta of a node that advances a generator


class _OnDevice(HigherOrderOperator):
    """Wraps torch's op that saves or replays a state. That uses the current GPU's generator, and not the op's."""

    def __init__(self, inner: HigherOrderOperator) -> None:
        super().__init__(f"remat_{inner.name()}", cacheable=True)
        self.inner = inner

    def __call__(self, /, *args: Any, gpu: int | None, **kwargs: Any) -> Any:
        with nullcontext() if gpu is None else torch.cuda.device(gpu):
            return self.inner(*args, **kwargs)


run_and_save_rng_state = _OnDevice(rng_prims.run_and_save_rng_state)
run_with_rng_state = _OnDevice(rng_prims.run_with_rng_state)


def draws_repeat(device: torch.device, config: dict[str, Any]) -> bool:
    """Whether a number that Inductor draws is known to depend on its seed and its position alone."""
    option, generator = {"cpu": ("cpu_backend", "cpp"), "cuda": ("cuda_backend", "triton")}.get(device.type, ("", ""))
    return bool(option) and config.get(option, getattr(torch._inductor.config, option)) == generator and TORCH <= NEWEST


def draw_by_position(scheduler: Any) -> None:
    """From 2.13 a 1-D Triton kernel takes four numbers from each Philox call, and any other kernel takes one.

    Which kernel a draw is fused into depends on the plan, so every kernel has to take one. `align_random_eager` does
    that, and its other effects are on lowering, which is over by now.
    """
    if hasattr(torch._inductor.config, "align_random_eager"):
        scheduler.codegen = torch._inductor.config.patch(align_random_eager=True)(scheduler.codegen)


def keep_draws_in_order(scheduler: Any, nodes: list[Any]) -> None:
    """Inductor sees no dependency between two calls that advance one generator, and may swap them."""
    from torch._inductor import ir
    from torch._inductor.dependencies import WeakDep

    calls = (n for n in nodes if isinstance(n.node, ir.ExternKernel) and not isinstance(n.node, ir.MultiOutput))
    draws = [call for call in calls if call.node.fx_node is not None and call.node.fx_node.meta.get(DRAWS)]
    for earlier, later in pairwise(draws):
        later.add_fake_dep(WeakDep(earlier.get_outputs()[0].get_name(), later.get_name(), is_fake=True))
    if len(draws) > 1:
        scheduler.compute_ancestors()
