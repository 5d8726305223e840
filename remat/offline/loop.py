"""The training loop around a step: what becomes of the gradients, and what the optimizer takes."""

import re
from collections.abc import Sequence
from enum import Enum, StrEnum
from itertools import pairwise
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from remat.errors import OptionError
from remat.plan.cost.devices import Device
from remat.plan.memory.gradients import GradientUse

FLOAT_BYTES = 4
# bitsandbytes gives each block of a moment a scale in fp32, and leaves the moments of small parameters in fp32.
BLOCK_ELEMENTS, SMALLEST_QUANTIZED = 256, 4096


class Parameter(NamedTuple):
    elements: int
    itemsize: int

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize


class TrainingLoop(Enum):
    """A kind of training loop. Its value is the set of uses that it makes of a gradient."""

    PLAIN = frozenset({GradientUse.KEPT})
    # The first micro-batch keeps a gradient, and the others add to it.
    ACCUMULATE = frozenset({GradientUse.KEPT, GradientUse.ADDED})
    IN_BACKWARD = frozenset({GradientUse.CONSUMED})


class Optimizer(StrEnum):
    ADAMW = "adamw"
    ADAMW_FUSED = "adamw-fused"
    ADAMW_8BIT = "adamw-8bit"
    SGD = "sgd"  # This is SGD with momentum. Without momentum, SGD takes what NONE does.
    NONE = "none"

    def state_bytes(self, parameters: Sequence[Parameter]) -> int:
        """Return the bytes of the optimizer's state. torch's optimizers keep moments in their parameter's dtype."""
        if self is Optimizer.ADAMW_8BIT:
            return 2 * sum(_quantized_bytes(parameter.elements) for parameter in parameters)
        moments = {Optimizer.SGD: 1, Optimizer.NONE: 0}.get(self, 2)
        return moments * sum(parameter.bytes for parameter in parameters)

    def temporary_bytes(self, sizes: Sequence[int], device: Device) -> int:
        """Return the bytes of the temporaries that one `step()` makes for parameters of these sizes in bytes.

        Only unfused AdamW has any, because it makes its denominator out of place.
        """
        if self is not Optimizer.ADAMW:
            return 0
        if device.type == "cuda":  # On a GPU, `foreach` takes every square root at once.
            return sum(sizes)
        # On a CPU, torch's loop makes a square root and its quotient while the previous parameter's denominator is
        # alive.
        return max((before + 2 * size for before, size in pairwise([0, *sizes])), default=0)


def _quantized_bytes(elements: int) -> int:
    if elements < SMALLEST_QUANTIZED:
        return FLOAT_BYTES * elements
    return elements + FLOAT_BYTES * -(-elements // BLOCK_ELEMENTS)


def optimizer_named(name: object) -> Optimizer:
    def bare(text: str) -> str:
        return re.sub(r"[\s_-]", "", text.lower())

    for optimizer in Optimizer:
        if bare(optimizer) == bare(str(name)):
            return optimizer
    raise OptionError(f"unknown optimizer {name!r}. The optimizers are {', '.join(Optimizer)}.")


def loop_asked_for(accumulate: object, optimizer_in_backward: object) -> TrainingLoop | None:
    """Return the loop that these two flags ask for, or None if neither is set."""
    accumulates, in_backward = _flag("accumulate", accumulate), _flag("optimizer_in_backward", optimizer_in_backward)
    if accumulates and in_backward:
        raise OptionError(
            "choose either to accumulate or to run the optimizer in the backward, which leaves no gradient to add to."
        )
    return TrainingLoop.ACCUMULATE if accumulates else TrainingLoop.IN_BACKWARD if in_backward else None


def _flag(name: str, given: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(given)
    except ValidationError:
        raise OptionError(f"{name} cannot be {given!r}. It takes True or False.") from None
