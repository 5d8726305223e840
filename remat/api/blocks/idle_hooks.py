"""Keeps transformers' hooks that have nothing to collect out of a block's graph.

A vision tower that is asked for its hidden states also gets a hook on each attention, and Dynamo cannot trace those.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from remat.adapter import modules

CAPTURING, HOOK = "transformers.utils.output_capturing", "output_capturing_hook"


def without_idle_hooks(block: nn.Module) -> AbstractContextManager[None]:
    collector = getattr(sys.modules.get(CAPTURING), "_active_collector", None)
    if not (wanted := collector and collector.get()):
        return nullcontext()

    def is_idle(hook: Callable[..., Any]) -> bool:
        is_capturing = getattr(hook, "__name__", "") == HOOK
        return is_capturing and inspect.getclosurevars(hook).nonlocals["key"] not in wanted

    return modules.without_forward_hooks([inner for inner in block.modules() if inner is not block], is_idle)
