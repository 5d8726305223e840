"""Makes calls that are in flight drop saved values when a step needs the room. Their backwards recompute them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from remat.plan.candidates import Candidates, Variant
from remat.plan.giving_back import restricted
from remat.plan.stages import Moment, Phase, Stage, completed, stage_of
from remat.plan.step import SizedGraph, StepModel, StepPlan, plan_step
from remat.step.graph import PlannedCall
from remat.step.models import ROOMY
from remat.step.running import Call, Step


class Lower(NamedTuple):
    """Plans that lower a step's peak by having calls in flight drop saved values."""

    found: StepPlan
    calls: dict[int, Call]  # These calls are to take other plans. Each key is the index of the call's stage.


def allow_for(calls: Sequence[PlannedCall], found: StepPlan) -> None:
    """Have calls copy the small weights that other plans would need, if the step is near its limit and those fit."""
    if (limit := found.limit.bytes) and found.peak_bytes > ROOMY * limit:
        spare = {call: _spare_bytes(call) for call in set(calls)}
        if found.peak_bytes + sum(map(spare.__getitem__, calls)) <= limit:
            for call, size in spare.items():
                call.spare_bytes = size


def _spare_bytes(call: PlannedCall) -> int:
    """Return the bytes of the small weights that a call has to copy so that another plan can recompute from them."""
    if call.shares_plan or call.graph.is_captured or not call.graph.has_backward:
        return 0
    values = call.choice.variant.graph.values
    return sum(values[int(name[1:])].bytes for name in call.schedule.spare)


def plan(model: StepModel, found: StepPlan, step: Step) -> Lower | None:
    """Return plans with a lower peak than those `found`, if calls in flight can reach one by dropping saved values."""
    calls = {stage_of(call.number): call for call in step.alive() if call.may_give_back}
    carried = (call for call in step.still_carried() if call.may_give_back)
    earlier = dict(enumerate(carried, len(model.stages)))
    if not calls and not earlier:
        return None
    parts, stages = dict(model.parts), [*model.stages, *(Stage(None) for _ in earlier)]
    numbers: dict[object, int] = {}
    for index, call in (calls | earlier).items():
        assert call.saved
        if (key := (call.planned, call.saved.available)) not in numbers:
            numbers[key] = len(parts)
            parts[numbers[key]] = _part_of(*key)
        stages[index] = replace(stages[index], graph=numbers[key])
    # The calls of earlier steps hold their memory from the start, and `model` counted it in `held_bytes`.
    order = [*(Moment(index, Phase.FORWARD) for index in earlier), *completed(model.order, len(model.stages))]
    freer = replace(
        model,
        parts=parts,
        stages=stages,
        order=order,
        start=model.start + len(earlier),
        chosen={index: plan for index, plan in model.chosen.items() if index not in calls},
        held_bytes=model.held_bytes - sum(call.planned.plan.held_bytes for call in earlier.values()),
        may_stand_alone=False,
    )
    lower = plan_step(freer, found.limit, finds_slack=False)
    spare = sum(call.planned.spare_bytes for call in calls.values())
    if spare:
        lower = plan_step(replace(freer, held_bytes=freer.held_bytes + spare), found.limit, finds_slack=False)
    return Lower(lower, calls | earlier) if lower.peak_bytes < found.peak_bytes else None


def _part_of(planned: PlannedCall, available: frozenset[str]) -> SizedGraph:
    saved, offloaded, states = ({int(name[1:]) for name in available if name[0] == kind} for kind in "vhr")
    code = planned.lowered.fused.code(planned.conditions.sizes, planned.conditions.absent_tangents)
    copied = {weight for weight, name in code.marked_weights.items() if name in available - planned.schedule.originals}
    checked = {*planned.schedule.weights, *copied}
    graph = planned.choice.variant.graph
    unchecked = {index for index in range(graph.boundary) if not code.weights(index) <= checked}
    variant = Variant(restricted(graph, saved, offloaded, states, unchecked))
    return SizedGraph(Candidates(lambda number: None if number else variant))


def apply(lower: Lower, step: Step) -> None:
    for index, call in lower.calls.items():
        assert call.saved
        before = call.planned
        call.planned = replace(before, chosen=lower.found.choices[index].plan, larger=None)
        call.saved.keep_only({*call.planned.schedule.saved, *call.planned.schedule.spare})
        if call.step is step:
            step.calls[call.number] = call.planned
