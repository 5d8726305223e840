"""What `remat.compile` needs of a sharded model as it runs: which weights are gathered, and the hooks on its head.

FSDP keeps both only in private state.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from remat.adapter.fsdp import HOOKS, PACKAGE, is_distributed, parameter_groups, reshards_after_forward
from remat.errors import RematError


def refuse_unsupported_sharding(model: nn.Module) -> None:
    """Raise for a sharding under which Dynamo traces no block. The job would wait for compilations and save nothing."""
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise RematError(
            "DeepSpeed's ZeRO stage 3 gathers weights in a hook on every layer, which Dynamo cannot trace. "
            "Use stage 1 or 2, or shard the model with FSDP2."
        )
    if any(vars(module).get("_fsdp_use_orig_params") is False for module in model.modules()):
        raise RematError(
            "Dynamo cannot trace a model under FSDP1 unless use_orig_params is true. Set it, or use FSDP2."
        )


def communicates_in_its_forward(model: nn.Module) -> bool:
    """Return whether the model is sharded in any way, or has a batch norm that spans the ranks."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(map(is_distributed, model.parameters())) or any(
        isinstance(m, nn.SyncBatchNorm) or _state_of(m) or hasattr(m, "_fsdp_wrapped_module") for m in model.modules()
    )


def keeps_gathered(model: nn.Module, head: nn.Module | None) -> bool:
    """Return whether FSDP2 shards the model, and leaves its head's weights whole from the forward to the backward."""
    state = _state_of(head) or _state_of(model)
    return bool(state) and not reshards_after_forward(state, is_root=state is _state_of(model))


def gathered_for_the_step(model: nn.Module) -> list[torch.UntypedStorage]:
    """Return the weights that FSDP2 has gathered so far in this forward, and will hold until the backward."""
    states = {state for state in map(_state_of, model.modules()) if state}
    staying = (state for state in states if not reshards_after_forward(state, is_root=state is _state_of(model)))
    groups = (group for state in staying for group in parameter_groups(state) if group.is_unsharded)
    return [whole.untyped_storage() for g in groups for found in g.fsdp_params for whole in found.all_gather_outputs]


def _state_of(module: nn.Module | None) -> Any:
    fsdp = sys.modules.get(PACKAGE)  # If nobody has imported it, nothing is sharded.
    return module._get_fsdp_state() if fsdp and isinstance(module, fsdp.FSDPModule) else None  # type: ignore


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if dtype and t.is_floating_point() else t, tree)


class HeadHooks:
    """Moves FSDP2's hooks away from a head, where they would break the graph between the head and its loss.

    It gathers the head's weights as the backbone returns, and ends the head's forward once the loss is known. In
    between, the head has only the casts of FSDP's policy, which Dynamo can trace. It does nothing for other heads.
    """

    def __init__(self, head: nn.Module | None) -> None:
        self._head, self._state = head, _state_of(head)
        self._hooks: dict[str, Any] = {}  # This keeps the head's original hooks while FSDP's are swapped out.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._hooks:
            vars(self._head).update(self._hooks)

    def _own(self, name: str) -> dict[int, Callable[..., Any]]:
        return {k: hook for k, hook in self._hooks[name].items() if getattr(hook, "__module__", "").startswith(PACKAGE)}

    def run_before(self, outputs: Any) -> Any:
        """Run FSDP's pre-forward hooks for the head on the backbone's outputs, and return the outputs to go on with.

        FSDP reduces the head's gradient when the backward reaches the hidden state in the result.
        """
        if not self._state or self._hooks:
            return outputs
        policy, self._hooks = self._state._mp_policy, {name: vars(self._head)[name] for name in HOOKS}
        input_dtype, output_dtype = policy.param_dtype if policy.cast_forward_inputs else None, policy.output_dtype
        casts = (
            lambda _, args, kwargs: _cast((args, kwargs), input_dtype),
            lambda _, args, output: _cast(output, output_dtype),
        )
        for name, cast in zip(HOOKS, casts):
            vars(self._head)[name] = OrderedDict(self._hooks[name] | dict.fromkeys(self._own(name), cast))
        # The hook would cast a hidden state of another dtype, which other code may read before the head does.
        tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        given = hidden = tuple(tensor for tensor in tensors[:1] if input_dtype in (None, tensor.dtype))
        for hook in self._own(HOOKS[0]).values():
            hidden, _ = hook(self._head, hidden, {})
        if not given or hidden[0] is given[0]:
            return outputs
        return tree_map_only(torch.Tensor, lambda tensor: hidden[0] if tensor is given[0] else tensor, outputs)

    def run_after(self, outputs: Any) -> Any:
        """Run FSDP's post-forward hooks for the head, and return `outputs` as they are.

        A hook's own result is dropped, since it would have the loss in the dtype of the logits.
        """
        for hook in self._own(HOOKS[1]).values() if self._hooks else ():
            hook(self._head, (), outputs)
        return outputs
