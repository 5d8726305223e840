"""The frozen values that the policy reads and returns. Nothing here needs torch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from remat.plan.allot import NOTHING, Cost, Stage, step_peak
from remat.plan.budget import Budget
from remat.plan.graph import Plan
from remat.plan.memory.audit import Footprint
from remat.plan.select import Audits, Candidates, Choice, expected_footprint

NEGLIGIBLE = 1 / 128  # of the budget: so small a graph fits even if it is each block of a very deep model


class Phase(Enum):
    """Where a compiled graph is in its life. The TRANSITIONS in `phases.py` lead from one to the next."""

    INITIAL = auto()  # not yet reviewed; it was planned by its own peak, as if nothing else shared the budget
    PROVISIONAL = auto()  # not yet reviewed; its plan is a guess, since other graphs may share the budget
    SETTLED = auto()  # its plan was made for a step that has run, or has been kept after one
    LOWEST = auto()  # a review found no plans that fit its step, and asked for the lowest
    STALE = auto()  # its guard fails, so Dynamo compiles a successor at its next call


class Scope(Enum):
    """How much of its step a graph is."""

    WHOLE = auto()
    UNKNOWN = auto()  # it could be one block of several
    PART = auto()


class Goal(Enum):
    """What the graphs of a step are planned for when they compile again."""

    OWN_PEAK = auto()  # the step is one call with next to nothing around it, so only the graph's own peak counts
    STEP_PEAK = auto()  # the fastest plans with which the whole step fits
    LOWEST_PEAK = auto()  # nothing fitted, and a refusal has to name a peak that was really compiled


@dataclass(frozen=True)
class RestOfStep:
    """Estimates what a step takes around a graph, before any step has run. Only `remat.compile` knows enough."""

    calls: int  # of the graph, from this one on
    held_bytes: int  # by the forward so far
    later_bytes: int  # that uncompiled code takes after the last of those calls, as for a head with its loss
    gradient_bytes: int  # of the model's other parameters
    possible_bytes: int = 0  # that uncompiled code may take too. They rule out the fastest plan, but not the blocks.

    def peak(self, plan: Plan) -> int:
        """The step peaks as the forward ends, in the backward of the graph's last call, or in that of its first."""
        earlier = self.held_bytes + (self.calls - 1) * plan.held_bytes
        first_backward = self.held_bytes + self.gradient_bytes + plan.backward_peak_bytes if self.calls > 1 else 0
        return max(earlier + plan.held_bytes + self.later_bytes, earlier + plan.peak_bytes, first_backward)


@dataclass(frozen=True)
class Frame:
    """The piece of a model that Dynamo has handed over. It becomes a new graph each time that it is compiled."""

    key: Hashable  # the same in all those compilations
    name: str
    scope: Scope
    resident_bytes: int = 0  # its arguments or, if those are more, the whole model's parameters and buffers
    parameter_bytes: int = 0  # among its arguments
    trained_bytes: int = 0  # the parameters that need gradients, in the whole model if that is known
    trained_sizes: tuple[tuple[int, int], ...] = ()  # the elements of each of those, and the bytes of an element
    # Of the trained parameters among its arguments, as it is compiled: the position of each, and those of the ones that
    # have a `.grad` or a hook that may consume one.
    trained: tuple[int, ...] = ()
    with_gradients: frozenset[int] = frozenset()
    with_hooks: frozenset[int] = frozenset()
    gradient_bytes: int = 0
    shared_inputs: frozenset[int] = frozenset()  # the positions of the arguments that every block of a stack gets
    rest_of_step: RestOfStep | None = None


@dataclass(frozen=True)
class SizeRange:
    """Input sizes that one plan serves. With no symbolic size, both mappings are empty."""

    candidates: Candidates  # at `sizes`
    sizes: Mapping[Any, int] = field(default_factory=dict)  # symbol -> the size to plan for
    bounds: Mapping[Any, int] = field(default_factory=dict)  # symbol -> the largest size that the guards let in


@dataclass(frozen=True)
class Compilation:
    """A graph that needs a plan, with the ranges that it could be planned for."""

    frame: Frame
    exact: SizeRange  # the sizes of this call, or their declared maxima
    wide: Sequence[SizeRange]  # far larger sizes, the largest first
    tight: Sequence[SizeRange]  # from the next round size down to the call's own
    doubled: SizeRange  # up to the next power of two
    attempt: int = 1  # there is another whenever the compiled code overshoots
    audits: Audits = field(default_factory=dict)  # of the earlier attempts


@dataclass(frozen=True)
class GraphRecord:
    """A compiled graph and its plan."""

    frame: Frame
    range: SizeRange
    choice: Choice
    budget: Budget  # of its step
    phase: Phase
    audits: Audits = field(default_factory=dict)
    replans: int = 0  # how many of its predecessors went stale
    previous_phase: Phase | None = None
    successor: "GraphRecord | None" = None  # a later compilation that takes its calls, until it is called again

    @property
    def footprint(self) -> Footprint:
        return expected_footprint(self.choice.plan, self.audits)

    @property
    def phase_of_plan(self) -> Phase | None:
        """A stale graph still has the plan of the phase that it left."""
        return self.previous_phase if self.phase is Phase.STALE else self.phase


@dataclass(frozen=True)
class StepRecord:
    """What one backward reached: calls of compiled graphs, and uncompiled code between them."""

    graphs: Sequence[GraphRecord]  # a graph's number is its index here
    stages: Sequence[Stage]
    # For each graph that is guarded to larger sizes than it was called with: how many times larger.
    headroom: Mapping[int, float] = field(default_factory=dict)
    retains: bool = False  # its backward keeps saved values that a plan expects it to free

    @property
    def calls(self) -> list[GraphRecord]:
        return [self.graphs[stage.graph] for stage in self.stages if stage.graph is not None]

    @property
    def peak(self) -> int:
        return step_peak(self.stages, {number: Cost(*graph.footprint) for number, graph in enumerate(self.graphs)})

    @property
    def planned_peak(self) -> int:
        """Without what was found by measuring."""
        return replace(self, stages=[replace(stage, fixed=NOTHING) for stage in self.stages]).peak

    @property
    def seconds(self) -> float:
        return sum(graph.choice.plan.seconds for graph in self.calls)


@dataclass(frozen=True)
class LastRun:
    """What a graph had come to, by being compiled again for its step, when the same job last ran."""

    variant: int
    ops: tuple[str, ...]  # the names of that variant's
    plan: Plan
    sizes: Mapping[Any, int]
    bounds: Mapping[Any, int]
    baseline_peak: int  # of its step
    is_whole_step: bool
    backwards: int  # that it took to get there
    plan_key: str  # under which its code is kept


@dataclass(frozen=True)
class Decision:
    """The policy's plan for a graph that is being compiled."""

    record: GraphRecord
    fits: bool = True  # if not, no plan did, and this is the lowest
    limit: int | None = None  # the most that the graph's own peak could be, where that is known
    may_refuse: bool = True
    last_run: LastRun | None = None  # if the plan is taken from that


class Verdict(Enum):
    """On the code that a plan compiled to."""

    ACCEPT = auto()
    RETRY = auto()
    WARN = auto()  # it is over the budget, but only its whole step can tell which budget would hold
    REFUSE = auto()


@dataclass(frozen=True)
class Revision:
    """The policy's answer to a step that has run."""

    goal: Goal
    stale: frozenset[int] = frozenset()  # the graphs to compile again; the others keep their plans
    refuse: bool = False
    review_again: bool = False  # the next time that the same calls are made
    is_only_faster: bool = False  # the stale graphs' plans fit too
