"""Records the allocations of an optimizer's next step."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from remat.adapter.dynamo import untraced
from remat.adapter.recorder import Recorder


class OptimizerStep(NamedTuple):
    name: str
    state_bytes: int  # The step allocated these bytes and kept them.
    temporary_bytes: int  # The step's peak was this much higher than what it kept.


class OptimizerRecording:
    """Hooks that record an optimizer's next step, and then do nothing.

    A hook cannot be removed while it runs, so `close` has to be called later.
    """

    def __init__(self, optimizer: Optimizer, device_type: str, on_step: Callable[[OptimizerStep], None]) -> None:
        self.device_type, self.on_step = device_type, on_step
        self.recorder: Recorder | None = None
        self.has_stepped = False
        self.handles = [
            optimizer.register_step_pre_hook(_unless_compiled(self._starts)),
            optimizer.register_step_post_hook(_unless_compiled(self._ends)),
        ]

    def _starts(self, _: Optimizer, args: Any, kwargs: Any) -> None:
        # A closure would run the model inside the step.
        runs_the_model = any(map(callable, [*args[1:], *kwargs.values()]))
        if not (self.has_stepped or runs_the_model) and Recorder.can_start():
            self.recorder = Recorder(self.device_type)
        self.has_stepped = True

    def _ends(self, optimizer: Optimizer, *_: Any) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder:
            recorder.close()
            live = list(accumulate((event for event in recorder.events if isinstance(event, int)), initial=0))
            self.on_step(OptimizerStep(type(optimizer).__name__, live[-1], max(live) - max(live[-1], 0)))

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()
        if self.recorder:  # The optimizer's step raised an error.
            self.recorder.close()


def _unless_compiled(hook: Callable[..., None]) -> Callable[..., None]:
    """Make a hook do nothing in a compiled optimizer. Its temporaries are Inductor's, and a hook breaks its graph."""
    hook = untraced(hook)
    return lambda *args: None if torch.compiler.is_compiling() else hook(*args)
