"""Plans captured graphs again, for another budget, device or loop. This needs no torch."""

from functools import cached_property
from pathlib import Path

from remat.errors import RematError
from remat.offline.captured import CapturedStep, load
from remat.offline.changes import with_changes
from remat.offline.loop import Optimizer, TrainingLoop
from remat.offline.planning import Planning
from remat.offline.request import Request
from remat.offline.step import GradientPolicy
from remat.options import Options
from remat.plan.budget import Budget
from remat.plan.check import InvalidPlanError
from remat.plan.cost.devices import Device
from remat.plan.memory.gradients import GradientUse
from remat.plan.step import StepPlan
from remat.reporting.report import Report
from remat.serialize.graph_file import STEP_FILE
from remat.serialize.schema import StepFile
from remat.util.units import size_text


class _CapturedPlanning(Planning):
    step: CapturedStep

    def __init__(
        self, step: CapturedStep, budget: Budget | None, optimizer: Optimizer, loop: TrainingLoop | None, subject: str
    ):
        """Plan a captured step. If `budget` or `loop` is None, the captured one is used."""
        live = GradientPolicy(loop, step.first.live_policy.for_the_job)
        super().__init__(step, budget or _live_budget(step, live), optimizer, loop or step.live_loop, subject)
        self.policy = self.policy._replace(loop=loop) if budget else live

    @cached_property
    def is_live(self) -> bool:
        """Return whether this is the job that was captured, so that the captured plans and peaks hold.

        It never is under `--optimizer-in-backward`, since those hooks may run another optimizer than the captured ones.
        """
        return (
            self.limit.bytes == self.step.whole.budget_bytes
            and self.occupancy.loop is self.step.live_loop
            and self.policy.loop is not TrainingLoop.IN_BACKWARD
            and all(
                not graph.moved
                and graph.released(graph.live_tiling, self.policy)
                == graph.released(graph.live_tiling, graph.live_policy)
                for graph in self.step.files.values()
            )
        )

    def select(self) -> StepPlan:
        if not self.is_live:
            return super().select()
        choices = {index: graph.live_choice(plan) for index, (graph, plan) in self.step.live_plans.items()}
        return StepPlan(choices, self.peak(choices), self.limit)

    def peaks(self) -> tuple[int, dict[int, int]]:
        (peak, own), step = super().peaks(), self.step
        if not self.is_live:
            return peak, own
        if step.file or len(own) == 1:
            peak = step.whole.peak_bytes if isinstance(step.whole, StepFile) else step.whole.plan.peak_bytes
        return peak, {index: graph.file.plans[plan].peak_bytes for index, (graph, plan) in step.live_plans.items()}

    def notes(self) -> list[str]:
        step, notes = self.step, []
        if len(step.graphs) > 1 and not step.file:
            notes.append(f"There is no {STEP_FILE}, so the graphs are taken to run once each, in order.")
        if step.migrated.notes:
            notes += [*step.migrated.notes, *(step.migrated.notes_for_another_loop if self.policy.loop else ())]
        elif self.policy.loop and not any(record.fates for record in step.gradients):
            notes.append("No backward had run when this was captured, so no parameter is taken to be shared.")
        if self.policy.loop and (buffered := step.bytes_with(GradientUse.BUFFERED, self.policy)):
            notes.append(
                f"{size_text(buffered)} of gradients are not freed as they leave: in the captured step, several calls "
                "shared them or `autograd.grad` returned them."
            )
        return notes


def _live_budget(step: CapturedStep, policy: GradientPolicy) -> Budget:
    """Return the captured budget, adjusted for the gradients that accumulate under this policy.

    What the live run set aside for accumulated gradients is given back first.
    """
    if (size := step.whole.budget_bytes) is None:
        return Budget("min")
    return Budget(
        "bytes", max(size + step.accumulated_bytes(step.first.live_policy) - step.accumulated_bytes(policy), 0)
    )


def analyze_files(
    path: Path,
    budget: Budget | None,
    device: Device | None,
    optimizer: Optimizer = Optimizer.ADAMW,
    loop: TrainingLoop | None = None,
) -> Report:
    """Return the report for graph files. The defaults are the live run's settings, which give its plans."""
    step = load(path, device)
    for graph in step.files.values():
        if budget is None and not graph.moved:
            graph.live_choice(0)  # This refuses a damaged plan before other tilings take up memory.
    if budget is None and device and device.memory_bytes:
        budget = Budget("auto")
    first = _CapturedPlanning(step, budget, optimizer, loop, f"{path} on {step.device.name}")
    asked = Request(Options(budget=first.occupancy.budget), step.device, optimizer, first.occupancy.loop)

    def plan(request: Request) -> Planning:
        new_budget = budget if request.options == asked.options else request.options.budget
        return _CapturedPlanning(
            step, new_budget, request.optimizer, loop if request.loop is asked.loop else request.loop, ""
        )

    try:
        return with_changes(first, asked, plan, None)
    except InvalidPlanError as error:
        fault = str(error).partition(": ")[2]
        raise RematError(f"{path} is damaged: its graph cannot be run safely, since {fault}.") from None
