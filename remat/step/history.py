"""What outlasts a graph when its frame compiles again."""

from dataclasses import dataclass, field

from remat.plan.budget import Capacity
from remat.step.observe import ObservedStep
from remat.step.records import Goal, LastRun, Scope, StepRecord


@dataclass
class FrameHistory:
    """What a frame's next compilation needs to know of its earlier ones."""

    capacity: Capacity | None = None  # with the slack of its latest plan
    step: ObservedStep | None = None  # to plan for
    goal: Goal = Goal.OWN_PEAK
    bounds: dict[str, int] = field(default_factory=dict)  # of its latest graph, by the source of each symbol
    sizes: set[int] = field(default_factory=set)  # that its symbols have had
    compilations: int = 0
    all_outputs_used: bool = False
    retained: bool = False  # a backward has kept its saved values
    last_run: LastRun | None = None  # for its first graph to start from
    first_keys: tuple[str, str] | None = None  # in the cache: of that graph, and of the job that called it

    def scope(self, guess: Scope) -> Scope:
        if not (self.step or self.last_run):
            return guess
        is_whole = len(self.step.calls) == 1 if self.step else self.last_run and self.last_run.is_whole_step
        return Scope.WHOLE if is_whole else Scope.PART

    def step_record(self) -> StepRecord | None:
        return self.step.record() if self.step else None
