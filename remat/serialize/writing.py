"""Writes a step as graph files and a step file. A live run and an analysis both write theirs here."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from remat.plan.graph import Plan
from remat.plan.stages import Moment, Stage, completed
from remat.serialize.graph_file import STEP_FILE, graph_path, write
from remat.serialize.schema import VERSION, GradientsRecord, GraphFile, PlanRecord, StageRecord, StepFile, TilingRecord


class StoredGraph(NamedTuple):
    name: str
    device: str
    offload_to_host: bool
    retained: bool
    notes: Sequence[str]
    tilings: Callable[[], list[TilingRecord]]  # Tilings are large, so they are made for one graph at a time.


class StoredJob(NamedTuple):
    """The facts about the whole job that every file of a step repeats."""

    budget_bytes: int | None
    for_the_job: bool
    resident_bytes: int
    trained_bytes: int
    trained_sizes: list[tuple[int, int]]


class StoredStep(NamedTuple):
    job: StoredJob
    graphs: Mapping[int, StoredGraph]
    stages: Sequence[Stage]  # These stages keep every gradient until the backward ends.
    order: Sequence[Moment]
    plans: Mapping[int, tuple[int, Plan]]  # Each call has a tiling and a plan, by the index of its stage.
    peak_bytes: int
    gradients: Sequence[GradientsRecord] | None  # This is None until a backward has shown how the calls make a step.


def write_step(directory: Path, step: StoredStep) -> None:
    if directory.is_dir():
        # An old step file describes the graphs that are being replaced.
        (directory / STEP_FILE).unlink(missing_ok=True)
    job: dict[str, Any] = {"version": VERSION, **step.job._asdict()}
    numbers: dict[int, int] = {}  # This gives each call's plan its position among the plans of its graph.
    for number, graph in step.graphs.items():
        calls = {index: plan for index, plan in step.plans.items() if step.stages[index].graph == number}
        plans = list(dict.fromkeys(calls.values()))
        numbers |= {index: plans.index(plan) for index, plan in calls.items()}
        first, *others = (_plan_record(*plan) for plan in plans)
        fields: dict[str, Any] = graph._asdict() | {"notes": tuple(graph.notes), "tilings": graph.tilings()}
        record = GraphFile.model_construct(format="remat-graph", plan=first, other_plans=others, **fields, **job)
        write(graph_path(directory, number), record)
    if step.gradients is not None:
        stages = [_stage_record(stage, numbers.get(index, 0)) for index, stage in enumerate(step.stages)]
        order = completed(step.order, len(stages))
        moments = [] if order == completed((), len(stages)) else [(stage, phase.value) for stage, phase in order]
        parts: dict[str, Any] = {"stages": stages, "order": moments, "gradients": list(step.gradients)}
        write(directory / STEP_FILE, StepFile(format="remat-step", peak_bytes=step.peak_bytes, **parts, **job))


def _plan_record(tiling: int, plan: Plan) -> PlanRecord:
    steps = [(action.value, subject) for action, subject in plan.schedule]
    return PlanRecord.model_construct(tiling=tiling, peak_bytes=plan.peak_bytes, steps=steps)


def _stage_record(stage: Stage, plan: int) -> StageRecord:
    forward, held, backward = map(math.ceil, stage.fixed[:3])
    return StageRecord(
        graph=stage.graph,
        plan=plan,
        forward_peak_bytes=forward,
        held_bytes=held,
        backward_peak_bytes=backward,
        left_bytes=math.ceil(stage.gradient_bytes),
        output_bytes=math.ceil(stage.output_bytes),
        retained=stage.retained,
        shares_plan=stage.shares_plan,
    )
