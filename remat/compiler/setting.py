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
    # Many calls are given the arguments at these positions, so none of them should make a copy.
    shared_inputs: tuple[int, ...] = ()
    # The model's own checkpointing would save the arguments at these positions, so its code never edits them later.
    checkpoint_inputs: tuple[int, ...] = ()
    # If this is set, it is the reason why no gradient can be handed over before the backward ends, whatever the graph
    # is.
    why_at_the_end: str | None = "it is not compiled by remat's backend"
    run_ops: bool = True  # Ops may be run, to measure their workspaces.
    # If this is set, plans are made for it, and not for the device that the tensors are on.
    device: Device | None = None
    # This has the traced call's input sizes for the symbols that have no hint.
    hidden_sizes: Mapping[Any, int] = field(default_factory=dict)
