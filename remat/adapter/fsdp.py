"""Reads how FSDP2 has sharded a model, and lets `deepcopy` give it back whole, with no collective.

FSDP2 keeps its groups, its policies and the layout of its shards only in private state.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from remat.errors import RematError

PACKAGE = "torch.distributed.fsdp"
HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@dataclass(frozen=True)
class FsdpGroup:
    """The modules and parameters that one call of `fully_shard` covers, as they are in the model's copy."""

    modules: Sequence[nn.Module]
    # Each item has a gathered parameter, the dtype of its shards, and the dimension along which it is sharded.
    parameters: Sequence[tuple[torch.Tensor, torch.dtype, int]]
    reshards: bool  # If this is true, the gathered parameters are freed after the group's forward.
    gpus: int = 1
    reduce_dtype: torch.dtype | None = None
    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None


def is_distributed(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def unshard_in(
    memo: dict[int, Any], modules: Sequence[nn.Module], whole: Callable[[torch.Size, torch.dtype], torch.Tensor]
) -> tuple[list[FsdpGroup], Callable[[], None]]:
    """Put whole parameters and empty modules in `deepcopy`'s memo, in the place of the sharded ones.

    Return FSDP2's groups, and a function that fills the empty modules.
    """
    fsdp = sys.modules.get(PACKAGE)  # If nobody has imported it, nothing is sharded.
    sharded: list[Any] = [m for m in modules if fsdp and isinstance(m, fsdp.FSDPModule) and id(m) not in memo]
    for module in sharded:
        memo[id(module)] = object.__new__(type(module).__bases__[1])
    inner = {found for module in sharded for found in list(module.modules())[1:]}
    states = dict.fromkeys(module._get_fsdp_state() for module in sharded)

    def fill() -> None:
        for module in sharded:
            memo[id(module)].__setstate__(copy.deepcopy(_without_fsdp(module), memo))

    return [_group(state, state._modules[0] not in inner, memo, whole) for state in states], fill


def parameter_groups(state: Any) -> list[Any]:
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def reshards_after_forward(state: Any, is_root: bool) -> bool:
    stays = is_root and state._auto_reshard_after_forward
    return not stays and any(group.post_forward_mesh_info is not None for group in parameter_groups(state))


def _group(state: Any, is_root: bool, memo: dict[int, Any], whole: Callable[..., torch.Tensor]) -> FsdpGroup:
    groups, policy, parameters = parameter_groups(state), state._mp_policy, []
    for found in (found for group in groups for found in group.fsdp_params):
        if found.is_dtensor or found.offload_to_cpu:
            beside = "tensor parallelism" if found.is_dtensor else "CPUOffloadPolicy"
            raise RematError(f"FSDP2 with {beside} cannot be analysed offline. Capture a real step instead.")
        shard, place = found.sharded_param, found._module_info
        dtype = policy.param_dtype if policy.param_dtype and shard.is_floating_point() else shard.dtype
        gathered = nn.Parameter(whole(shard.shape, dtype), shard.requires_grad)
        # The module holds either the shard or, if it is unsharded at the moment, FSDP2's gathered parameter.
        memo[id(shard)] = memo[id(getattr(place.module, place.param_name))] = gathered
        parameters.append((gathered, shard.dtype, found.fsdp_placement.dim))
    return FsdpGroup(
        [memo[id(module)] for module in state._modules],
        parameters,
        reshards_after_forward(state, is_root),
        max((getattr(group.mesh_info, "shard_mesh_size", 1) for group in groups), default=1),
        policy.reduce_dtype,
        policy.param_dtype if policy.cast_forward_inputs else None,
        policy.output_dtype,
    )


def _without_fsdp(module: nn.Module) -> dict[str, Any]:
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY

    state = {name: value for name, value in module.__getstate__().items() if name not in (REGISTRY_KEY, STATE_KEY)}
    for name in HOOKS:
        own = (item for item in state[name].items() if not getattr(item[1], "__module__", "").startswith(PACKAGE))
        state[name] = OrderedDict(own)
    return state
