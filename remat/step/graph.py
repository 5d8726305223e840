"""A compiled graph, and a plan for one call of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

from remat.compiler.lowered import Conditions, LoweredGraph
from remat.compiler.program import Program
from remat.passes.dynamo.lazy_outputs import WideOutput
from remat.passes.fx.sizes import Sizes
from remat.plan.candidates import Choice
from remat.plan.check import check
from remat.plan.graph import Plan
from remat.plan.memory.gradients import most_waiting, segments_of
from remat.plan.search.timeline import replanned_for
from remat.plan.stages import CallCost
from remat.runtime.schedule import Schedule
from remat.step.model_call import Strategy
from remat.step.observe.frame import Frame

MOST_SIZES_UNDER_HOOKS = 256  # This is more than the micro-batches that any schedule has in flight.

Values = tuple[int, ...]  # A call gives one integer to each of its graph's symbolic sizes.
Segments = tuple[tuple[int, ...], ...]  # A segment has the positions of the gradients that leave a backward together.


@dataclass(eq=False)
class FrameHistory:
    """What calls have shown about one of Dynamo's frames. It holds for each graph that is traced from that frame."""

    uses_all_outputs: bool = False
    may_go_unreached: bool = False  # A step has waited for a backward of it that never came, as for a metric.
    retains: bool = False  # Its latest backward kept its saved values.


@dataclass(eq=False)
class CompiledGraph:
    """A graph that remat has compiled, with what its calls have shown so far."""

    frame: Frame
    history: FrameHistory
    program: Program
    has_backward: bool
    symbols: Sequence[Any]  # A call's arguments give these their values.
    link: Callable[[LoweredGraph, Plan, Conditions], Schedule] = LoweredGraph.schedule
    is_captured: bool = False  # Its schedules run as CUDA graphs, whose memory no profiler sees.
    wide_outputs: Sequence[WideOutput] = ()
    strategy: Strategy | None = None  # This says how the graph's model is compiled, if `remat.compile` did that.
    notes: Sequence[str] = ()
    has_been_planned: bool = False
    latest_line: str = ""  # This is the line that was last logged about the graph's plan.
    has_run: bool = False  # This is true once a step has run both the graph and a backward.
    largest_found: dict[Any, int] = field(default_factory=dict)  # Each size that depends on data has been this large.
    under_hooks: WeakSet[Any] = field(default_factory=WeakSet)  # Saved-tensor hooks have seen these calls.

    latest_under_hooks: dict[Values, "PlannedCall"] = field(default_factory=dict)

    def add_under_hooks(self, call: Any) -> None:
        self.under_hooks.add(call)
        self.latest_under_hooks.pop(call.planned.values, None)
        self.latest_under_hooks[call.planned.values] = call.planned
        if len(self.latest_under_hooks) > MOST_SIZES_UNDER_HOOKS:
            del self.latest_under_hooks[next(iter(self.latest_under_hooks))]

    def plan_under_hooks(self, values: Values) -> "PlannedCall | None":
        """Return the plan that a call under saved-tensor hooks has to share, if there is one.

        A checkpoint that runs a call again has to save the same values, and does not say which call that is. So such
        calls at equal sizes share a plan for as long as one of them has its saved values.
        """
        waiting = (call for call in self.under_hooks if call.saved and not call.saved.are_freed)
        return next((call.planned for call in waiting if call.planned.values == values), None)

    def sizes(self, values: Values) -> Sizes:
        return self.program.ranges.at(dict(zip(self.symbols, values)), self.largest_found)

    def positions(self, numbers: frozenset[int] | None) -> frozenset[int]:
        """Return the positions, among the graph's arguments, of the trained parameters that have these numbers."""
        return frozenset(position for number, position in enumerate(self.frame.trained) if number in (numbers or ()))


@dataclass(eq=False)
class PlannedCall:
    """A call with its plan. It holds none of the planner's graphs, which are large, as many calls are remembered."""

    graph: CompiledGraph
    values: Values
    shares_plan: bool
    conditions: Conditions
    lowered: LoweredGraph
    chosen: Plan
    # The call copies this many bytes of small weights that its plan does not read, so that it can move to another plan.
    spare_bytes: int = 0
    # If this is set, the plan was chosen for that larger call, and `chosen` has that call's figures.
    larger: "PlannedCall | None" = None

    @cached_property
    def plan(self) -> Plan:
        """Return the plan with the figures that it has at this call's own sizes."""
        if not self.larger:
            return self.chosen
        graph = self.lowered.at(self.conditions, self.chosen).graph
        plan = replanned_for(graph, self.chosen)
        # Its gradients leave in the larger call's segments, which let them wait as long as that call's peak allows.
        waiting = most_waiting(graph) if self.conditions.released else 0
        peak = min(plan.backward_peak_bytes + waiting, self.chosen.backward_peak_bytes)
        return replace(plan, backward_peak_bytes=max(plan.backward_peak_bytes, peak))

    @cached_property
    def _baseline_peaks(self) -> tuple[int, int]:
        baseline = self.graph.program.candidates(self.conditions).baseline
        return baseline.forward_peak_bytes, baseline.peak_bytes

    @property
    def size(self) -> int:
        """Return its forward's peak with nothing recomputed, by which calls are compared."""
        return self._baseline_peaks[0]

    @property
    def baseline_peak(self) -> int:
        return self._baseline_peaks[1]

    @property
    def choice(self) -> Choice:
        return Choice(self.lowered.at(self.conditions, self.plan), self.plan)

    @property
    def with_spare(self) -> Plan:
        """Return the plan with `spare_bytes` added to its figures, which is what the call really takes."""
        forward, held, backward = (int(size) + self.spare_bytes for size in CallCost.of(self.plan)[:3])
        return replace(self.plan, forward_peak_bytes=forward, held_bytes=held, backward_peak_bytes=backward)

    @cached_property
    def schedule(self) -> Schedule:
        return self.graph.link(self.lowered, self.chosen, self.conditions)

    @cached_property
    def segments(self) -> Segments:
        """Return the groups in which gradients leave the backward.

        Gradients wait for each other where the peak allows. That depends on the sizes only if they are freed.
        """

        def find() -> Segments:
            graph = self.choice.variant.graph
            plan = replanned_for(graph, self.plan)
            found = segments_of(graph, plan, check(graph, plan), within_peak=True)
            return tuple(tuple(self.lowered.positions_of(gradients)) for gradients in found)

        if self.larger:
            return self.larger.segments
        return find() if self.conditions.released else self.lowered.segments.get(self.plan.schedule, find)

    def under(self, conditions: Conditions) -> "PlannedCall":
        """Return the same schedule, with the figures that it has under other conditions."""
        if conditions == self.conditions:
            return self
        plan = replanned_for(self.lowered.at(conditions, self.chosen).graph, self.chosen)
        return replace(self, conditions=conditions, chosen=plan, larger=None)
