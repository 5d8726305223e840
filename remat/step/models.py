"""Makes the planner's model of a live step, from the calls that it has made and those that are expected."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from remat.compiler.lowered import Conditions
from remat.plan.stages import NOTHING, CallCost, Stage, stage_of
from remat.plan.step import SizedGraph, StepModel
from remat.step.events import Event, Forward, order_of
from remat.step.graph import CompiledGraph, PlannedCall, Values
from remat.step.history import KnownStep, size_of
from remat.step.observe.frame import RestOfStep, Scope
from remat.step.observe.gradients import GradientHistory

# A first step takes the fastest plans, and so spares a search, if they need no more than this share of the limit. The
# share is small where nothing tells what else the step will run.
ROOMY, SURELY_ROOMY = 1 / 4, 1 / 64


class Expected(NamedTuple):
    """A call that is about to be made, or is predicted, and has no plan yet."""

    graph: CompiledGraph
    values: Values
    shares_plan: bool
    conditions: Conditions
    growth: float = 1  # Its inputs are expected to grow by this factor, which its graph's sizes cannot express.


AnyCall = PlannedCall | Expected


def part_of(call: AnyCall) -> SizedGraph:
    return SizedGraph(call.graph.program.candidates(call.conditions), call.growth if isinstance(call, Expected) else 1)


def size_at(graph: CompiledGraph, conditions: Conditions) -> int:
    return graph.program.candidates(conditions).baseline.forward_peak_bytes


def size_of_parts(parts: Iterable[SizedGraph]) -> int:
    return round(sum(part.candidates.baseline.forward_peak_bytes * part.growth for part in parts))


@dataclass
class Guess:
    """What is assumed about a step that has not run before."""

    fixed: Sequence[CallCost]  # Each stage took this beyond its plan in another step that began alike.
    rest: RestOfStep | None = None


def model_of(
    calls: Sequence[AnyCall], events: Sequence[Event], past: int, basis: KnownStep | Guess, gradients: GradientHistory
) -> tuple[StepModel, float]:
    """Return a step's model, and the factor by which the step has grown since it was measured.

    `past` is the number of the `events` that have already happened.
    """
    numbers: dict[object, int] = {}
    parts, own, stages = {}, [], [Stage(None)]
    for call in calls:
        key = call.graph, call.conditions, call.growth if isinstance(call, Expected) else 1
        if key not in numbers:
            numbers[key] = len(numbers)
            parts[numbers[key]] = part_of(call)
        part, retained = parts[numbers[key]], call.conditions.retained
        own.append(part)
        is_left = call.graph.has_backward and not retained  # What a retained graph holds includes its outputs.
        outputs = part.candidates.untiled.output_bytes * part.growth * is_left
        stages += [Stage(numbers[key], NOTHING, outputs, 0, retained, call.shares_plan), Stage(None)]
    growth, share = 1.0, None
    if isinstance(basis, KnownStep):
        growth = max(size_of_parts(own), 1) / size_of(basis.sized)
        fixed = [Stage(None, cost).grown(growth).fixed for cost in basis.fixed]
        stages = [replace(stage, fixed=cost) for stage, cost in zip(stages, fixed)]
    else:
        is_estimated = basis.rest or (len(calls) == 1 and calls[0].graph.frame.scope is Scope.WHOLE)
        stages, share = _guessed(stages, basis), ROOMY if is_estimated else SURELY_ROOMY
        share = share if calls[0].graph.has_backward else None
    stages = _with_gradients(stages, own, events, basis, gradients)
    order = order_of(events)
    chosen = {stage_of(number): call.with_spare for number, call in enumerate(calls) if isinstance(call, PlannedCall)}
    model = StepModel(
        parts,
        stages,
        order,
        len(order_of(events[:past])),
        chosen,
        sizes_change=any(call.graph.program.sizes_change for call in calls),
        share_for_a_guess=share,
        may_stand_alone=isinstance(basis, KnownStep) or calls[0].conditions.is_alone,
    )
    return model, growth


def _guessed(stages: list[Stage], guess: Guess) -> list[Stage]:
    fixed = list(guess.fixed)
    if rest := guess.rest:
        fixed[0], fixed[-1] = CallCost(0, rest.held_bytes, 0), CallCost(rest.later_bytes, 0, 0)
    return [replace(stage, fixed=cost) for stage, cost in zip(stages, fixed)]


def _with_gradients(
    stages: list[Stage],
    parts: Sequence[SizedGraph],
    events: Sequence[Event],
    basis: KnownStep | Guess,
    history: GradientHistory,
) -> list[Stage]:
    """Give each stage the gradients that it leaves behind.

    If no backward has been observed, those are taken to be the gradients of its graph's parameters.
    """
    if isinstance(basis, KnownStep) and (observed := basis.observed):
        freed = (
            sum(p.bytes for p in observed.parameters.get(n, ()) if history.is_released(p)) for n in range(len(stages))
        )
        left = [max(observed.gradient_bytes.get(index, 0) - size, 0) for index, size in enumerate(freed)]
        return [replace(stage, gradient_bytes=size) for stage, size in zip(stages, left)]
    stages, owners = list(stages), [(e.frame, e.owner) for e in events if isinstance(e, Forward)]
    for number in {owner: number for number, owner in enumerate(owners)}.values():
        size = parts[number].candidates.untiled.parameter_gradient_bytes
        stages[stage_of(number)] = replace(stages[stage_of(number)], gradient_bytes=size)
    if isinstance(basis, Guess) and basis.rest:
        others = max(basis.rest.gradient_bytes - sum(stage.gradient_bytes for stage in stages), 0)
        stages[-1] = replace(stages[-1], gradient_bytes=others)
    return stages
