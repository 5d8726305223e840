"""The hooks that run before the backward of a compiled call.

They check that the weights which the backward recomputes from are as they were, and find the gradients that come only
from outputs which the loss has left unused.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from remat.adapter import autograd
from remat.adapter.aot import Boxed
from remat.adapter.dynamo import untraced
from remat.adapter.leaf_hooks import skip_hooks_without_a_gradient
from remat.runtime.fingerprints import Fingerprint
from remat.runtime.gates import Backward, look_through

# A hook leaves the unused gradients' positions in this attribute of a node, until the node runs.
UNUSED = "remat_unused_gradients"
# CUDA prints at most 255 characters of a failed assertion.
WEIGHT_CHANGED = (
    "A weight that remat recomputes from was modified by an inplace operation after the forward, such as a write to "
    ".data or a fused optimizer's step. Update it after backward(), or name its module in `keep`."
)


@dataclass
class NodeHooks:
    """Adds the hooks to the autograd node of each call of one graph."""

    # This maps each gradient's position among the backward's results to the outputs that the gradient comes from.
    outputs_behind: Mapping[int, frozenset[int]]
    # This maps the same positions to the node's inputs. It is None unless a subclass's gradient comes in parts.
    inputs: Mapping[int, int] | None
    weights_have_passed: bool = False

    def add_to(self, node: Node, fingerprints: list[Fingerprint]) -> None:
        node.register_prehook(self._before_backward)
        if fingerprints:
            node.register_prehook(partial(self._check_weights, fingerprints))

    def fingerprints(self, args: Sequence[Any], positions: Sequence[int]) -> list[Fingerprint]:
        """Return the fingerprints of the weights at these positions among a call's arguments.

        If parameters have hooks, which could update the frozen weights during the backward, those weights get a second
        fingerprint of their own. That one is checked again as the backward ends.
        """
        weights = [args[position] for position in positions]
        has_hooks = any(autograd.hooks_of(arg) for arg in args if isinstance(arg, torch.Tensor))
        frozen = [Fingerprint(weight for weight in weights if not weight.requires_grad)] if has_hooks else []
        return [Fingerprint(weight for weight in weights if weight.requires_grad or not has_hooks), *frozen]

    @untraced
    def _check_weights(self, fingerprints: list[Fingerprint], _: object) -> None:
        # A first backward waits for the device anyway, to tune its kernels, so it can raise an ordinary error.
        may_wait = not self.weights_have_passed
        for fingerprint in fingerprints:
            fingerprint.require_unchanged(WEIGHT_CHANGED, may_wait)
        for frozen in fingerprints[1:]:
            autograd.at_end_of_backward(partial(frozen.require_unchanged, WEIGHT_CHANGED, may_wait))
        self.weights_have_passed = True
        if not autograd.graph_is_retained():
            fingerprints.clear()  # A loss that the caller keeps must not keep the weights alive.

    def _before_backward(self, tangents: Sequence[torch.Tensor | None]) -> None:
        self._find_unused_gradients(tangents)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and (node := autograd.running_node()):
            _refuse_second_derivatives(node)

    def _find_unused_gradients(self, tangents: Sequence[torch.Tensor | None]) -> None:
        """Find the gradients that come only from unused outputs, and have the node give None for them.

        Only a hook can tell which outputs are unused, since the node itself is given zeros in place of None.
        """
        absent = {number for number, tangent in enumerate(tangents) if tangent is None}
        if not absent or torch.compiler.is_compiling() or not (node := autograd.running_node()):
            return
        unused = {position for position, outputs in self.outputs_behind.items() if outputs <= absent}
        for source in look_through(node)[0] if unused else ():
            skip_hooks_without_a_gradient(source)
        if self.inputs is None:
            vars(node)[UNUSED] = unused
        elif unused:
            used = {self.inputs[position] for position in self.outputs_behind.keys() - unused}

            def drop(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
                handle.remove()
                return tuple(gradient if number in used else None for number, gradient in enumerate(gradients))

            handle = node.register_hook(drop)


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("torch.compile does not support double backward, and so neither does remat.")


def _refuse_second_derivatives(node: Node) -> None:
    """Make it an error to differentiate the gradients that this node gives.

    Each gradient is made to depend on the leaves behind it, or autograd would take its derivative for zero.
    """
    leaves = autograd.leaves_under([GradientEdge(node, 0)])

    def tie(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
        handle.remove()
        tied = _NotDifferentiable.apply(torch.empty(0), *leaves)
        return tuple(each if each is None else _NotDifferentiable.apply(each, tied) for each in gradients)

    handle = node.register_hook(tie)


def without_unused_gradients(backward: Boxed) -> Boxed:
    """Return a version of `backward` that gives None for the gradients that the running node's hook found unused."""
    node = autograd.running_node()
    unused = getattr(node, "__dict__", {}).pop(UNUSED, None)
    return partial(_dropping, backward, unused) if unused else backward


def _dropping(backward: Boxed, unused: Collection[int], inputs: list[Any]) -> Backward:
    results = backward(inputs)
    while isinstance(results, GeneratorType):
        try:
            handed = next(results)
        except StopIteration as end:
            results = end.value
        else:
            handed.update(dict.fromkeys(handed.keys() & unused))
            yield handed
    return [None if position in unused else result for position, result in enumerate(results)]
