"""What planning needs to know beyond the joint graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from remat.options import Options
from remat.passes.analysis.legality import Replay
from remat.plan.cost.devices import Device


@dataclass(frozen=True)
class Setting:
    options: Options
    inductor: bool
    is_parameter: Callable[[fx.Node], bool] = field(repr=False)
    replay: Callable[[torch.device], Replay] = field(default=lambda device: Replay(), repr=False)
    config: dict[str, Any] | None = field(default=None, repr=False)  # Inductor compiles the functions with this.
    shared_inputs: tuple[int, ...] = ()  # the positions of arguments that many calls get, and that none should copy
    # Why no gradient can be handed over before the backward ends, whatever the graph is.
    why_at_the_end: str | None = "it is not compiled by remat's backend"
    run_ops: bool = True  # to measure their workspaces
    device: Device | None = None  # to plan for, if not the one that the tensors are on
    hidden_sizes: Mapping[Any, int] = field(default_factory=dict)  # of this call's inputs, where a symbol has no hint
