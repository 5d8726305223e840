"""What outlasts a graph when its frame compiles again."""

from dataclasses import dataclass, field

from remat.plan.budget import Capacity
from remat.step.observe import ObservedStep
from remat.step.records import Goal, StepRecord


@dataclass
class FrameHistory:
    """What a frame's next compilation needs to know of its earlier ones."""

    capacity: Capacity | None = None  # with the slack of its latest plan
    step: ObservedStep | None = None  # to plan for
    goal: Goal = Goal.OWN_PEAK
    bounds: dict[str, int] = field(default_factory=dict)  # of its latest graph, by the source of each symbol
    compilations: int = 0
    all_outputs_used: bool = False
    retained: bool = False  # a backward has kept its saved values

    def step_record(self) -> StepRecord | None:
        return self.step.record() if self.step else None
